"""Images in a folder per class."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from gpufeed.io.text import Encoding
from gpufeed.sources.base import ImageSource, Split
from gpufeed.sources.images.captions import with_captions
from gpufeed.sources.listing.folder import FolderSource
from gpufeed.sources.samples import Samples


@dataclass(frozen=True)
class ImageFolder(FolderSource, ImageSource):
    """Images labelled by their subfolder, with torchvision's classes and order.

    A file is a sample if it has an image's extension, in any letter case, and its content decides the format. Images
    that lie beside the class folders are left out, with a warning.

    Labels that are whole numbers stay as they are, negative ones included, and the classes are then 0 to the highest.

    Captions are read when the pipeline opens, and lose the white space at their ends. A missing one is a DataError for
    its sample, which `on_error` covers.

    Args:
        root: The folder. In Python also a list of files, or of (file, label) pairs.
        labels: For a list of files, each one's name, number or row of numbers.
        captions: Whether to add the field `caption`, from the `.txt` file beside each image.
        mode: `rgb`, or `gray` to decode to one channel.
        exif: Whether to apply the EXIF orientation.
        max_pixels: The most pixels that an image may have.
        draft: Whether a large JPEG may be decoded at a reduced scale that keeps twice the size of its result.
        encoding: The encoding of text that has no byte-order mark, such as `cp1252`. The default is UTF-8.
        storage_options: What fsspec needs for URLs, such as an endpoint or credentials.
    """

    _: KW_ONLY
    captions: bool = False
    encoding: Encoding | None = None

    @property
    def _read_beside(self) -> tuple[str, ...]:
        return (".txt",) if self.captions else ()

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        samples = super()._open(fitted, split)
        return with_captions(samples, self.encoding) if self.captions else samples
