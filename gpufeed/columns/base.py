"""The kinds of column that a source can hold. Row i of each belongs to the same sample."""

from __future__ import annotations

import functools
import math
import os
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import default_collate

from gpufeed.errors import Declined
from gpufeed.io.files import Files, JoinedFiles
from gpufeed.io.npy import MappedFile
from gpufeed.io.pictures import Decoding, Picture, inspect

#: `value` is untouched, and `features` only takes table steps and `output.dtype`. `image` takes all image steps,
#: `map` geometry with interpolation, and `mask` geometry with the nearest pixel. `objects` are boxes.
Kind = Literal["value", "features", "image", "map", "mask", "objects"]
PIXEL_KINDS = ("image", "map", "mask")


@dataclass(frozen=True)
class SampleSpec:
    """One sample as a column holds it. Pixels are (C, H, W) or (H, W), with None for a side that varies."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]

    @property
    def channels(self) -> int:
        return (self.shape[0] or 1) if len(self.shape) == 3 else 1

    @property
    def size(self) -> tuple[int | None, ...] | None:
        """The height and width, if all samples share them."""
        return None if None in self.shape else self.shape[-2:]


class Column:
    """What every column says about itself. A new kind is one subclass, which gives its rows in one of three ways:

    as `data`, from which batches are gathered; as pictures from `read`; or as whole batches from `read_batch`.
    """

    kind: Kind = "value"
    #: All samples along the first axis, where they lie in memory or in a mapped file.
    data: Any = None
    #: The file that `data` maps, which must not change.
    mapped: MappedFile | None = None
    #: The encoded files behind the pictures, which the cache can keep decoded, and how they become pixels.
    files: Files | None = None
    decoding: Decoding = Decoding()
    #: What each batch is cast to, if anything.
    dtype: torch.dtype | None = None
    #: True where nobody else can reach the data, so that a copy on the device never goes stale.
    constant: bool = True
    #: What a map or a mask holds where geometry pads it.
    fill: float = 0
    #: For a table's numbers: the name of each entry of the last axis.
    names: tuple[str, ...] = ()

    @property
    def spec(self) -> SampleSpec | None:
        """None where the samples are Python objects."""
        return None

    @property
    def row_bytes(self) -> int:
        """What one sample of `data`, or of a field of values in files, takes."""
        return 0

    @property
    def picture_bytes(self) -> int:
        """What each picture will take, where all are alike and `read` touches no file. Otherwise 0."""
        return 0

    @property
    def stored_bytes(self) -> int:
        """What all of `data` takes."""
        return 0

    @property
    def is_virtual(self) -> bool:
        """Whether a plain copy would take more memory than the data takes now."""
        return False

    @property
    def form(self) -> object:
        """Equal for columns that can be joined. None if this one cannot."""
        return None

    def read(self, row: int) -> Picture:
        raise NotImplementedError

    def read_batch(self, rows: np.ndarray) -> Any:
        """The field's batch, made on the host. Tensors in it are moved to the device."""
        raise NotImplementedError

    def joined(self, pieces: Sequence[tuple[Any, np.ndarray]]) -> Column:
        """One column with the given rows of each of several that have this one's `form`."""
        raise NotImplementedError

    def head(self, count: int) -> Column:
        """A column that holds at least the first `count` samples, and no more `data` than theirs."""
        return self

    def mark(self, row: int) -> float | None:
        """A number by which the sample can be told from others. Stored states hold it, so it must never change."""
        return None


@dataclass(frozen=True, eq=False)
class Array(Column):
    """Equal-sized samples along the first axis, read in place.

    Pixels are (N, C, H, W), or (N, H, W) for a map or a mask. Any strides will do, so an NHWC file is a transposed
    view, and sliding windows are a view whose rows overlap.
    """

    data: Any = field()
    kind: Kind = "value"
    dtype: torch.dtype | None = None
    constant: bool = False
    fill: float = 0
    names: tuple[str, ...] = ()
    #: For `features`: which of the `names` encode categories.
    categorical: frozenset[str] = frozenset()
    mapped: MappedFile | None = None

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
    def device(self) -> torch.device:
        return self.data.device if isinstance(self.data, torch.Tensor) else torch.device("cpu")

    @functools.cached_property
    def spec(self) -> SampleSpec:
        return SampleSpec(_torch_dtype(self.data.dtype), tuple(self.data.shape[1:]))

    @property
    def row_bytes(self) -> int:
        return math.prod(self.data.shape[1:]) * self.data.itemsize

    @property
    def stored_bytes(self) -> int:
        """Overlapping rows are counted once."""
        data = self.data
        strides = data.strides if isinstance(data, np.ndarray) else [step * data.itemsize for step in data.stride()]
        span = data.itemsize + sum((size - 1) * abs(step) for size, step in zip(data.shape, strides, strict=True))
        return max(min(span, len(data) * self.row_bytes), 0)

    @property
    def is_virtual(self) -> bool:
        return isinstance(self.data, np.memmap) or self.stored_bytes < len(self) * self.row_bytes

    @property
    def form(self) -> object:
        return self.kind, self.dtype, self.fill, self.spec, type(self.readable), self.device

    def joined(self, pieces: Sequence[tuple[Array, np.ndarray]]) -> Array:
        parts: list[Any] = [column.readable[rows] for column, rows in pieces]
        with torch.inference_mode(False):
            data = np.concatenate(parts) if isinstance(parts[0], np.ndarray) else torch.cat(parts)
        return replace(self, data=data, mapped=None, constant=all(column.constant for column, _ in pieces))

    def head(self, count: int) -> Array:
        return self if count == len(self) else replace(self, data=self.data[:count])

    def mark(self, row: int) -> float:
        return value_mark(self.data[row])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "readable"}


@dataclass(frozen=True, eq=False)
class FileColumn(Column):
    """A file for each sample."""

    files: Files = field()

    def __len__(self) -> int:
        return len(self.files)

    @property
    def form(self) -> object:
        return type(self), *(value for name, value in vars(self).items() if name != "files")

    def joined(self, pieces: Sequence[tuple[FileColumn, np.ndarray]]) -> Column:
        return replace(self, files=JoinedFiles([(column.files, rows) for column, rows in pieces]))


@dataclass(frozen=True, eq=False)
class ImageFiles(FileColumn):
    """Encoded images."""

    decoding: Decoding = field(default_factory=Decoding)
    kind = "image"

    @property
    def spec(self) -> SampleSpec:
        return SampleSpec(torch.uint8, (self.decoding.channels, None, None))

    def read(self, row: int) -> Picture:
        return inspect(self.files.read_judged(row, self.decoding.judge), self.files.name(row), self.decoding)

    def mark(self, row: int) -> float:
        return name_mark(self.files.name(row))


@dataclass(frozen=True, eq=False)
class MaskFiles(FileColumn):
    """Encoded masks of class indices. They arrive as int64, H×W."""

    #: From a file's bytes and name to (H, W) uint8 or int32, or a DataError. It must pickle.
    decode: Callable[[bytearray, str], np.ndarray]
    fill: int = 0
    decoding: Decoding = field(default=Decoding("gray"))
    kind = "mask"

    @property
    def spec(self) -> SampleSpec:
        return SampleSpec(torch.uint8, (None, None))

    def read(self, row: int) -> Picture:
        name = self.files.name(row)
        mask = self.decode(self.files.read_judged(row, self.decoding.judge), name)
        if not 0 <= self.fill <= 255:
            mask = mask.astype(np.int32)
        return Picture(name, mask.shape[0], mask.shape[1], mask[:, :, None])


@dataclass(frozen=True, eq=False)
class Decoded(Column):
    """Images that somebody else has decoded, as (H, W, C) pixels of any sizes."""

    pictures: list[Picture]
    kind: Kind = "image"

    def __len__(self) -> int:
        return len(self.pictures)

    @property
    def spec(self) -> SampleSpec:
        first: Any = self.pictures[0].pixels
        return SampleSpec(_torch_dtype(first.dtype), (*first.shape[2 : 2 if self.kind == "mask" else 3], None, None))

    def read(self, row: int) -> Picture:
        return self.pictures[row]


@dataclass(frozen=True, eq=False)
class Host(Column):
    """Values that a function makes on the host: `collate` turns rows into the field's batch."""

    collate: Callable[[np.ndarray], Any]

    @property
    def form(self) -> object:
        return Host

    def read_batch(self, rows: np.ndarray) -> Any:
        return self.collate(rows)

    def joined(self, pieces: Sequence[tuple[Host, np.ndarray]]) -> Items:
        return Items([item for column, rows in pieces for item in column.collate(rows)], list)


@dataclass(frozen=True, eq=False)
class Items(Column):
    """Python objects by row, for `default_collate`, which hands strings back in the `container` that it got."""

    items: Any
    container: type

    @property
    def form(self) -> object:
        return self.container

    def read_batch(self, rows: np.ndarray) -> Any:
        try:
            return default_collate(self.container([self.items[row] for row in rows.tolist()]))
        except Exception as error:
            raise Declined(f"its samples cannot be collated ({error})") from None

    def joined(self, pieces: Sequence[tuple[Items, np.ndarray]]) -> Items:
        return replace(self, items=[column.items[row] for column, rows in pieces for row in rows.tolist()])


def name_mark(path: str) -> float:
    name = os.path.basename(path)  # so that the folder may move
    return float(zlib.crc32(name.encode("utf-8", "surrogatepass")) % 10_000)


def value_mark(sample: Any) -> float:
    if isinstance(sample, torch.Tensor):
        sample = sample.detach().cpu()
        sample = (sample.real if sample.is_complex() else sample).double().numpy()
    values = np.nan_to_num(np.real(sample).astype(np.float64), posinf=0, neginf=0)
    return float(values.mean()) if values.size else 0.0


def _torch_dtype(dtype: np.dtype | torch.dtype) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, dtype.name)


def workable(kind: str, stored: torch.dtype, fill: float) -> torch.dtype:
    """A dtype that backends take: uint8 or float32, and for a mask the first that holds its values and its fill."""
    if kind != "mask":
        return torch.uint8 if kind == "image" and stored == torch.uint8 else torch.float32
    if stored.is_floating_point:
        return torch.float64 if stored == torch.float64 else torch.float32
    if stored in (torch.uint8, torch.bool) and 0 <= fill <= 255:
        return torch.uint8
    narrow = (stored.itemsize < 4 or stored == torch.int32) and abs(fill) < 2**31
    return torch.int32 if narrow else torch.int64
