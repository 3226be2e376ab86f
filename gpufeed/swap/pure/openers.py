"""Image files as a user's own opener would decode them."""

from __future__ import annotations

import io
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import xxhash
from PIL import Image

from gpufeed.columns import ImageFiles
from gpufeed.errors import DataError, Declined
from gpufeed.io import locations
from gpufeed.io.file_batch import FileBatch
from gpufeed.io.files import Files
from gpufeed.io.headers import CHANNELS, FORMAT, ODD, header_of
from gpufeed.io.one_file import read_file
from gpufeed.io.pictures import MAX_PIXELS, Decoding, decode_with_pillow, load_with_pillow
from gpufeed.swap.inspecting import origin


def pillow_decoding(mode: Literal["rgb", "gray"]) -> Decoding:
    limit = 2 * int(Image.MAX_IMAGE_PIXELS) if Image.MAX_IMAGE_PIXELS else MAX_PIXELS  # where Pillow raises
    return Decoding(mode, exif=False, max_pixels=limit, as_pillow=True)


def is_rgb_loader(function: Any) -> bool:
    """Whether it is torchvision's loader, which opens a file with Pillow and converts it to RGB."""
    if origin(function) == "torchvision.datasets.folder.default_loader":
        with_pillow = sys.modules["torchvision"].get_image_backend() == "PIL"
        return with_pillow and is_rgb_loader(function.__globals__["pil_loader"])
    return origin(function) == "torchvision.datasets.folder.pil_loader" and origin(vars(Image)["open"]).startswith(
        ("PIL.", "gpufeed.")
    )


class Named(Files):
    """The files of one batch, by row: paths, or the bytes of files that the user's code had open."""

    def __init__(self, items: Mapping[int, Any]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def name(self, row: int) -> str:
        item = self._items[row]
        return item if isinstance(item, str) else f"an open file of {len(item):,} bytes"

    def identity(self, row: int) -> bytes | None:
        item = self._items[row]
        return locations.identity(item) if isinstance(item, str) else xxhash.xxh3_128_digest(item)

    def read(self, row: int) -> bytearray:
        item = self._items[row]
        return read_file(item) if isinstance(item, str) else bytearray(memoryview(item))


@dataclass(frozen=True, eq=False)
class Opened(ImageFiles):
    """A column of image files, decoded as the user's opener would decode them.

    Plain JPEGs and PNGs decode alike everywhere. Any other file is decoded by the user's `library` itself.
    """

    library: Literal["pillow", "opencv", "torchvision"] = "pillow"
    #: False where the file keeps its own channels, which then have to be those of `decoding`.
    converts: bool = True

    def parse(self, files: FileBatch, rows: np.ndarray) -> None:
        super().parse(files, rows)
        if not self.converts:  # those with other channels are declined as odd ones
            files.table[files.table[:, CHANNELS] != self.decoding.channels, FORMAT] = ODD

    def decode_odd(self, data: bytearray, name: str) -> np.ndarray:
        if not self.converts and self.channels_of(data, name) != self.decoding.channels:
            raise Declined(f"{name} differs in its channels from the first file. Convert each image as it is opened")
        pixels = self._decode(data, name)
        if pixels.dtype != np.uint8:
            raise Declined(f"{name} has more than 8 bits in a channel")
        return pixels

    def channels_of(self, data: bytearray, name: str) -> int | None:
        """The file's channels if it is plainly grey or RGB, and otherwise None."""
        try:
            with Image.open(io.BytesIO(data)) as image:
                mode, keyed = image.mode, "transparency" in image.info
        except Exception:
            mode, keyed = load_with_pillow(data, name, self.decoding).mode, False  # it words the error
        if self.library == "torchvision" and header_of(data, turns=False)[FORMAT] == ODD:
            return None if keyed or mode not in ("L", "RGB") else self._decode(data, name).shape[2]
        return {"L": 1, "RGB": 3}.get(mode)

    def _decode(self, data: bytearray, name: str) -> np.ndarray:
        if self.library == "pillow":
            return decode_with_pillow(data, name, self.decoding)
        try:
            return self._with_opencv(data) if self.library == "opencv" else self._with_torchvision(data)
        except Exception:
            raise DataError(f"{name}: {self.library} cannot decode it. Restore it or delete it.") from None

    def _with_opencv(self, data: bytearray) -> np.ndarray:
        cv2, colour = sys.modules["cv2"], self.decoding.mode == "rgb"
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR if colour else cv2.IMREAD_GRAYSCALE)
        return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if colour else pixels[:, :, None]

    def _with_torchvision(self, data: bytearray) -> np.ndarray:
        mode = self.decoding.mode.upper() if self.converts else "UNCHANGED"
        decode = sys.modules["torchvision.io"].decode_image
        image = decode(torch.frombuffer(data, dtype=torch.uint8), mode, self.decoding.exif)
        return image.permute(1, 2, 0).contiguous().numpy()
