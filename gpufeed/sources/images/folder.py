"""Images in a folder per class."""

from __future__ import annotations

from dataclasses import dataclass

from gpufeed.sources.base import ImageSource
from gpufeed.sources.listing.folder import FolderSource


@dataclass(frozen=True)
class ImageFolder(FolderSource, ImageSource):
    """Images labelled by their subfolder, with torchvision's classes and order.

    Args:
        root: The folder. In Python also a list of files, or of (file, label) pairs.
        labels: For a list of files, each one's name, number or row of numbers.
        mode: `rgb`, or `gray` to decode to one channel.
        exif: Whether to apply the EXIF orientation.
        max_pixels: The most pixels that an image may have.
        draft: Whether a large JPEG may be decoded at a reduced scale that keeps twice the size of its result.
        storage_options: What fsspec needs for URLs, such as an endpoint or credentials.
    """
