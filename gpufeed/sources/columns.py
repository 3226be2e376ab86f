"""The kinds of column that a source can hold. Row i of each belongs to the same sample."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from gpufeed.io.files import Files
from gpufeed.io.pictures import Decoding, Picture, inspect
from gpufeed.sources.objects import Objects

#: `value` is untouched, and `features` only takes table steps and `output.dtype`. `image` takes all image steps,
#: `map` geometry with interpolation, and `mask` geometry with the nearest pixel.
Kind = Literal["value", "features", "image", "map", "mask"]
PIXEL_KINDS = ("image", "map", "mask")


@dataclass(frozen=True, eq=False)
class Array:
    """Equal-sized samples along the first axis, read in place.

    Pixels are (N, C, H, W), or (N, H, W) for a map or a mask. Any strides will do, so an NHWC file is a transposed
    view, and sliding windows are a view whose rows overlap.
    """

    data: np.ndarray | torch.Tensor
    kind: Kind = "value"
    #: What each batch is cast to, if anything.
    dtype: torch.dtype | None = None
    #: True where nobody else can reach the data, so that a copy on the device never goes stale.
    constant: bool = False
    #: What a map or a mask holds where geometry pads it.
    fill: float = 0
    #: For `features`: the name of each entry of the last axis, and which of them encode categories.
    names: tuple[str, ...] = ()
    categorical: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.data)

    @functools.cached_property
    def readable(self) -> np.ndarray | torch.Tensor:
        """The same memory as a tensor, unless torch cannot express its strides or byte order."""
        if isinstance(self.data, torch.Tensor):
            return self.data.detach()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
                return torch.from_numpy(self.data)
        except (TypeError, ValueError):
            return self.data

    @property
    def row_bytes(self) -> int:
        return math.prod(self.data.shape[1:]) * self.data.itemsize

    @property
    def stored_bytes(self) -> int:
        """The memory that the data needs. Overlapping rows are counted once."""
        data = self.data
        strides = data.strides if isinstance(data, np.ndarray) else [step * data.itemsize for step in data.stride()]
        span = data.itemsize + sum((size - 1) * abs(step) for size, step in zip(data.shape, strides, strict=True))
        return max(min(span, len(data) * self.row_bytes), 0)

    @property
    def is_virtual(self) -> bool:
        """Whether a plain copy would take more memory than the data takes now."""
        return isinstance(self.data, np.memmap) or self.stored_bytes < len(self) * self.row_bytes

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "readable"}


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """Encoded images."""

    files: Files
    decoding: Decoding = field(default_factory=Decoding)
    kind: ClassVar[Kind] = "image"

    def __len__(self) -> int:
        return len(self.files)

    def read(self, row: int) -> Picture:
        return inspect(self.files.read(row), self.files.name(row), self.decoding)


@dataclass(frozen=True, eq=False)
class MaskFiles:
    """Encoded masks of class indices. They arrive as int64, H×W."""

    files: Files
    #: From a file's bytes and name to (H, W) uint8 or int32, or a DataError. It must pickle.
    decode: Callable[[bytearray, str], np.ndarray]
    fill: int = 0
    kind: ClassVar[Kind] = "mask"
    decoding: ClassVar[Decoding] = Decoding("gray")

    def __len__(self) -> int:
        return len(self.files)

    def read(self, row: int) -> Picture:
        name = self.files.name(row)
        mask = self.decode(self.files.read(row), name)
        if not 0 <= self.fill <= 255:
            mask = mask.astype(np.int32)
        return Picture(name, mask.shape[0], mask.shape[1], mask[:, :, None])


@dataclass(frozen=True, eq=False)
class Decoded:
    """Images that somebody else has decoded, as (H, W, C) pixels of any sizes."""

    pictures: list[Picture]
    kind: Kind = "image"
    decoding: ClassVar[Decoding] = Decoding()

    def __len__(self) -> int:
        return len(self.pictures)

    def read(self, row: int) -> Picture:
        return self.pictures[row]


@dataclass(frozen=True, eq=False)
class Host:
    """Values made on the host: `collate` turns rows into the field's batch. Tensors in it are moved to the device."""

    collate: Callable[[np.ndarray], Any]
    kind: ClassVar[Kind] = "value"


PictureColumn = ImageFiles | MaskFiles | Decoded
Column = Array | PictureColumn | Objects | Host
