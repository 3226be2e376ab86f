"""Find the image files in a folder."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator

from PIL import Image

from gpufeed.errors import DataError

_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
# Pillow knows these, but in a folder of images they are documents, video or data.
_NOT_PICTURES = {".bufr", ".emf", ".eps", ".grib", ".h5", ".hdf", ".iim", ".mpeg", ".mpg", ".pdf", ".ps", ".wmf"}


def is_hidden(name: str) -> bool:
    """Whether a file or folder is what an operating system or a notebook leaves behind."""
    return name.startswith(".") or name.lower() in _CLUTTER


def is_image(name: str) -> bool:
    """Whether the name's extension is an image's. The content decides the format."""
    return name[name.rfind(".") :].lower() in _extensions()


@functools.cache
def _extensions() -> frozenset[str]:
    readable = {extension for extension, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    # Phone formats count even without a plugin, so that they give an error and do not vanish.
    return frozenset(readable - _NOT_PICTURES | {".avif", ".heic", ".heif", ".jxl"})


def entries(folder: str | os.PathLike[str]) -> tuple[list[str], list[str]]:
    """The names of a folder's visible subfolders and files, each sorted."""
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as found:
            for entry in found:
                if not is_hidden(entry.name):
                    (folders if entry.is_dir() else files).append(entry.name)
    except OSError as error:
        raise DataError(f"{folder}: cannot be listed ({error.strerror}). Check its permissions and links.") from None
    return sorted(folders), sorted(files)


def walk(root: str | os.PathLike[str]) -> Iterator[str]:
    """The visible files under `root`, relative to it, in torchvision's order. Links are followed."""
    listed: dict[str, list[str]] = {}
    pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
    while pending:
        folder, above = pending.pop()
        real = os.path.realpath(os.path.join(root, folder))
        if real in above:
            raise DataError(f"{os.path.join(root, folder)}: this link leads back to {real}. Remove the link.")
        subfolders, listed[folder] = entries(os.path.join(root, folder))
        pending += [(os.path.join(folder, name), (*above, real)) for name in subfolders]
    for folder in sorted(listed):
        prefix = os.path.join(folder, "")
        for name in listed.pop(folder):
            yield prefix + name
