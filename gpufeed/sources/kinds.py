"""What sets one kind of file apart from others, for the sources that list files or find them in a table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

from PIL import Image

# Pillow knows these, but in a folder of images they are documents, video or data.
_NOT_PICTURES = {".bufr", ".emf", ".eps", ".grib", ".h5", ".hdf", ".iim", ".mpeg", ".mpg", ".pdf", ".ps", ".wmf"}


@dataclass(frozen=True)
class FileKind:
    """Images, sound or video."""

    #: The field that the files become.
    field: str
    #: What messages call one file. An `s` makes the plural.
    noun: str
    #: The extensions, in lower case, by which a folder's files are chosen. The content decides the format.
    extensions: Callable[[], Collection[str]]
    #: The extensions that are tried, in order, where a table's names lack theirs.
    usual_extensions: tuple[str, ...]
    #: The usual names of a table's column of file names, and of one that holds the files' bytes.
    name_columns: tuple[str, ...]
    byte_columns: tuple[str, ...]
    #: The fields that a pipeline works out from the files, which a table's column of that name does not replace.
    derived: tuple[str, ...] = ()

    @property
    def a_noun(self) -> str:
        return f"{'an' if self.noun[0] in 'aeiou' else 'a'} {self.noun}"

    def has(self, name: str) -> bool:
        """Whether the name has an extension of this kind."""
        return name[name.rfind(".") :].lower() in self.extensions()


@functools.cache
def _image_extensions() -> frozenset[str]:
    readable = {extension for extension, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    # Phone formats count even without a plugin, so that they give an error and do not vanish.
    return frozenset(readable - _NOT_PICTURES | {".avif", ".heic", ".heif", ".jxl"})


IMAGES = FileKind(
    "image",
    "image",
    _image_extensions,
    (".jpg", ".jpeg", ".png", ".JPG", ".JPEG", ".PNG", ".tif", ".tiff", ".bmp", ".webp"),
    (
        "filename", "file", "filepath", "path", "image_path", "img_path", "image_file", "image_name", "img_name",
        "image", "img", "image_id", "img_id", "id",
    ),
    (
        "image", "img", "image_bytes", "img_bytes", "jpg", "jpeg", "png", "webp", "photo", "picture", "pixel_values",
        "bytes", "content", "data",
    ),
)  # fmt: skip
