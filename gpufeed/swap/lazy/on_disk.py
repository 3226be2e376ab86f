"""What a dataset's openers return, kept in the cache folder for later runs."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np
import PIL

from gpufeed.io.blobs import NUMBERS, Blob, Blobs
from gpufeed.io.cache_folder import digest

#: A value is a pickled description, whose length is the record's first number, and then the pixels.
_FORMAT = 1
_DESCRIBING = {
    ("PIL.ImagePalette", "ImagePalette"),
    ("PIL.PngImagePlugin", "iTXt"),
    ("PIL.TiffImagePlugin", "IFDRational"),
    ("builtins", "bytearray"),
    ("fractions", "Fraction"),
}


class _Descriptions(pickle.Unpickler):
    """Others may be able to write to the folder, so nothing in it may run code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _DESCRIBING:
            raise pickle.UnpicklingError(f"{module}.{name} does not describe an image")
        return super().find_class(module, name)


class OpenedOnDisk:
    """A file is known by a hash of its opener and its path or content, and by a `stamp` that changes with it."""

    def __init__(self, dataset_name: str) -> None:
        self._name = dataset_name
        self._blobs = Blobs("opened", digest(_FORMAT, dataset_name), f"images as {dataset_name} opens them")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._name,)

    @property
    def is_empty(self) -> bool:
        return self._blobs.is_empty

    @property
    def has_room(self) -> bool:
        return self._blobs.has_room

    def find(self, file: bytes, stamp: int) -> tuple[Any, bytearray] | None:
        records, found = self._blobs.find([_key(file, stamp)])
        value = bytearray(int(records["size"][0]) if found[0] else 0)
        if not (found[0] and self._blobs.read(records, np.frombuffer(value, np.uint8))[0]):
            return None
        described = int(records["numbers"][0, 0])
        description = _description(value[:described])
        del value[:described]
        return None if description is None else (description, value)

    def add(self, file: bytes, stamp: int, description: bytes, pixels: bytearray) -> bool:
        """Whether it is on disk now."""
        if not self.has_room or _description(description) is None:
            return False
        numbers, slot = (len(description), *[0] * (NUMBERS - 1)), int.from_bytes(file[:8], "little")
        self._blobs.add([Blob(_key(file, stamp), np.frombuffer(description + pixels, np.uint8), numbers, slot)])
        return self.has_room


def _key(file: bytes, stamp: int) -> bytes:
    return digest(file, stamp, PIL.__version__)


def _description(pickled: bytes | bytearray) -> Any:
    try:
        return _Descriptions(io.BytesIO(pickled)).load()
    except pickle.UnpicklingError:
        return None
