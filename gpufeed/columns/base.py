"""What a column is, and the two ways in which it loads its rows."""

from __future__ import annotations

import functools
import itertools
import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from gpufeed.backends.choice import led_by
from gpufeed.backends.images import ImageBatch
from gpufeed.backends.running import Runner
from gpufeed.backends.torch.backend import TorchBackend
from gpufeed.base.devices import CPU
from gpufeed.base.nested import send_tensors
from gpufeed.base.workspace import Workspace
from gpufeed.decoders.base import Decoder
from gpufeed.decoders.host import ON_THE_HOST
from gpufeed.io.files import Files
from gpufeed.io.npy import MappedFile
from gpufeed.io.pictures import Decoding
from gpufeed.memory.cache import SampleCache
from gpufeed.primitives import Primitive

#: `value` is untouched, and `features` only takes table steps and `output.dtype`. `image` takes all image steps,
#: `map` geometry with interpolation, and `mask` geometry with the nearest pixel. `objects` are boxes. They and
#: `keypoints` follow the geometry.
Kind = Literal["value", "features", "image", "map", "mask", "objects", "keypoints", "sound"]
PIXEL_KINDS = ("image", "map", "mask")


@dataclass(frozen=True)
class SampleSpec:
    """One sample as a column holds it. Pixels are (C, H, W) or (H, W), with None for a side that varies."""

    dtype: torch.dtype
    shape: tuple[int | None, ...]

    @functools.cached_property
    def channels(self) -> int:
        return (self.shape[0] or 1) if len(self.shape) == 3 else 1

    @property
    def size(self) -> tuple[int | None, ...] | None:
        """The height and width, if all samples share them."""
        return None if None in self.shape else self.shape[-2:]


class Selection(NamedTuple):
    """The samples that a column is asked for."""

    #: Their rows in the column, and in the whole source, by which a cache knows them.
    rows: np.ndarray
    keys: np.ndarray
    #: The size of each batch among them. Small batches are loaded several at a time.
    sizes: Sequence[int]

    @classmethod
    def of(cls, rows: Sequence[int] | np.ndarray) -> Selection:
        """One batch of these rows."""
        return cls(np.asarray(rows), np.asarray(rows), [len(rows)])


@dataclass(frozen=True, eq=False)
class Loading:
    """What a plan gives a column to load with. By default that is this thread and the CPU."""

    workspace: Workspace = field(default_factory=Workspace)
    decoders: Sequence[Decoder] = ON_THE_HOST
    runner: Runner = field(default_factory=lambda: Runner(led_by(TorchBackend())))
    #: The field's cache, or the copy of its `data` on the device, if it has one.
    cache: SampleCache | None = None
    upload: torch.Tensor | None = None


class Opened:
    """Samples that steps apply to, of which the sizes are known and no pixel has moved yet.

    They are loaded a part at a time, and the steps that come with a part are for its samples alone.
    """

    #: The (N, 2) heights and widths, and the bytes that each takes while it is loaded.
    sizes: np.ndarray
    weights: np.ndarray

    def load(self, part: slice, steps: list[Primitive], finishes: bool) -> tuple[ImageBatch, list[Primitive]]:
        """The images on the device, and those of the `steps` that they still need.

        It may run leading steps itself, as when it reads only a crop. With `finishes`, it may also run the last.
        """
        raise NotImplementedError

    def load_cached(self, part: slice, fixed: list[Primitive], rest: list[Primitive]) -> ImageBatch:
        """In place of `load`, for a column that was opened with a cache: the images after the `fixed` steps."""
        raise NotImplementedError


class LoadedOnce(Opened):
    """Samples that several sets of steps start from. One part of them is loaded whole, and then given to each."""

    def __init__(self, opened: Opened) -> None:
        self._opened, self.sizes, self.weights = opened, opened.sizes, opened.weights
        self._images: ImageBatch | None = None

    def load(self, part: slice, steps: list[Primitive], finishes: bool) -> tuple[ImageBatch, list[Primitive]]:
        if self._images is None:
            self._images, _ = self._opened.load(part, [], False)
        return self._images, steps


class Picture(NamedTuple):
    """One image or mask, with its upright (H, W, C) pixels."""

    name: str
    height: int
    width: int
    pixels: np.ndarray


class Column:
    """One field of all samples. A new kind is one subclass, which loads its rows in one of two ways.

    A column that steps apply to has `open`. Any other has `read_batch`, or `load` if it wants the plan's help.
    """

    kind: Kind = "value"
    #: All samples along the first axis, where they lie in memory or in a mapped file.
    data: Any = None
    #: The file that `data` maps, which must not change.
    mapped: MappedFile | None = None
    #: The files behind the samples, which the cache can keep decoded, and how they become pixels.
    files: Files | None = None
    decoding: Decoding = Decoding()
    #: Whether steps treat its pixels as Pillow treats an image. Arrays and video are treated as tensors are.
    from_images: bool = True
    #: What each batch is cast to, if anything.
    dtype: torch.dtype | None = None
    #: True where nobody else can reach the data, so that a copy on the device never goes stale.
    never_changes: bool = True
    #: What a map or a mask holds where geometry pads it.
    fill: float = 0
    #: For a table's numbers: the name of each entry of the last axis.
    names: tuple[str, ...] = ()
    #: Whether its samples last some time, as sound and video do. Clips then apply, and `length` can be asked for.
    timed: bool = False
    #: How many of its pixels lie along one of those in which the steps count, as in the larger picture of a pair.
    scale: int = 1

    @property
    def role(self) -> str:
        """What decides which steps apply to it. See `Primitive.on`."""
        return self.kind

    @property
    def spec(self) -> SampleSpec | None:
        """None where the samples are Python objects."""
        return None

    @property
    def row_bytes(self) -> int:
        """What one sample of `data`, or of a field of values in files, takes."""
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

    def name(self, row: int) -> str:
        """What messages call a sample."""
        return f"sample {row}"

    def open(self, selection: Selection, loading: Loading) -> Opened:
        """Find the samples' sizes. It may stop after any leading ones that make a piece, and is then called again."""
        raise NotImplementedError

    def load(self, selection: Selection, loading: Loading) -> list[Any]:
        """The field's value for each batch, on the device."""
        ends = list(itertools.accumulate(selection.sizes))
        batches = [self.read_batch(rows) for rows in np.split(selection.rows, ends[:-1])]
        return batches if loading.workspace.device == CPU else send_tensors(batches, loading.workspace.device)

    def gatherer(self, loading: Loading) -> Callable[[np.ndarray], Any]:
        """A function from the rows of one batch to its value, for a plan that only gathers on the host."""
        return lambda rows: self.load(Selection.of(rows), loading)[0]

    def read_batch(self, rows: np.ndarray) -> Any:
        """The field's value for one batch, made on the host."""
        raise NotImplementedError

    def read(self, row: int) -> Picture:
        """One sample of a column that has `open`, whole and on the host, for whoever wants to look at it."""
        images, _ = self.open(Selection.of([row]), Loading()).load(slice(0, 1), [], False)
        pixels = images.on_host(0)
        return Picture(self.name(row), pixels.shape[0], pixels.shape[1], pixels)

    def joined(self, pieces: Sequence[tuple[Any, np.ndarray]]) -> Column:
        """One column with the given rows of each of several that have this one's `form`."""
        raise NotImplementedError

    def head(self, count: int) -> Column:
        """A column that holds at least the first `count` samples, and no more `data` than theirs."""
        return self

    def mark(self, row: int) -> float | None:
        """A number by which the sample can be told from others. Stored states hold it, so it must never change."""
        return None


class Lengths(Column):
    """The field `length`: int64, how much of each sample is no padding. What makes the timed field makes this too."""

    @property
    def form(self) -> object:
        return Lengths

    def joined(self, pieces: Sequence[tuple[Any, np.ndarray]]) -> Column:
        return self


def name_mark(path: str) -> float:
    name = os.path.basename(path)  # so that the folder may move
    return float(zlib.crc32(name.encode("utf-8", "surrogatepass")) % 10_000)


def value_mark(sample: Any) -> float:
    if isinstance(sample, torch.Tensor):
        sample = sample.detach().cpu()
        sample = (sample.real if sample.is_complex() else sample).double().numpy()
    values = np.nan_to_num(np.real(sample).astype(np.float64), posinf=0, neginf=0)
    return float(values.mean()) if values.size else 0.0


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
