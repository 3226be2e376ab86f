"""The column of samples that lie in one array, from which batches are gathered."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.base import devices
from gpufeed.base.workspace import Workspace
from gpufeed.columns.base import Column, Kind, Loading, Opened, SampleSpec, Selection, value_mark, workable
from gpufeed.columns.rows import NUMPYS_TYPES, row_reader
from gpufeed.io.npy import MappedFile
from gpufeed.primitives import Primitive, Window
from gpufeed.primitives.base import all_equal

# index_select lacks the wide unsigned types.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_ONE_THREAD_BYTES = 2**18


@dataclass(frozen=True, eq=False)
class Array(Column):
    """Equal-sized samples along the first axis, read in place.

    Pixels are (N, C, H, W), or (N, H, W) for a map or a mask. Any strides will do, so an NHWC file is a transposed
    view, and sliding windows are a view whose rows overlap.
    """

    data: Any = field()
    kind: Kind = "value"
    dtype: torch.dtype | None = None
    never_changes: bool = False
    fill: float = 0
    names: tuple[str, ...] = ()
    #: For `features`: which of the `names` encode categories.
    categorical: frozenset[str] = frozenset()
    mapped: MappedFile | None = None
    from_images: bool = False
    #: The `mode` of the memory map that `data` is, or is a view of.
    map_mode: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.data, np.memmap):
            object.__setattr__(self, "map_mode", self.data.mode)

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

    @property
    def is_shared(self) -> bool:
        """Whether another process would see this very memory, and not a copy."""
        return self.map_mode not in (None, "c") or (isinstance(self.data, torch.Tensor) and self.data.is_shared())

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

    def load(self, selection: Selection, loading: Loading) -> list[Any]:
        base = self.readable if loading.upload is None else loading.upload
        block = gather_rows(base, selection.rows, loading.workspace)
        return loading.workspace.split(block if self.dtype is None else block.to(self.dtype), selection.sizes)

    def gatherer(self, loading: Loading) -> Callable[[np.ndarray], Any]:
        in_general, dtype, from_numpy = super().gatherer(loading), self.dtype, torch.from_numpy
        if (base := self.for_numpy(loading)) is None:
            return in_general
        read, most = row_reader(base), self.rows_for_one_thread
        if dtype is None:
            return lambda rows: from_numpy(read(rows)) if len(rows) <= most else in_general(rows)
        return lambda rows: from_numpy(read(rows)).to(dtype) if len(rows) <= most else in_general(rows)

    def for_numpy(self, loading: Loading) -> torch.Tensor | None:
        """The tensor on the host from which batches are gathered, if NumPy can do that."""
        base = self.readable if loading.upload is None else loading.upload
        return base if isinstance(base, torch.Tensor) and base.dtype in NUMPYS_TYPES else None

    @property
    def rows_for_one_thread(self) -> int:
        """So many rows are gathered sooner than torch's threads would have started on them."""
        return _ONE_THREAD_BYTES // max(self.row_bytes, 1)

    def open(self, selection: Selection, loading: Loading) -> Opened:
        return _OpenedRows(self, selection.rows, loading)

    def joined(self, pieces: Sequence[tuple[Array, np.ndarray]]) -> Array:
        parts: list[Any] = [column.readable[rows] for column, rows in pieces]
        with torch.inference_mode(False):
            data = np.concatenate(parts) if isinstance(parts[0], np.ndarray) else torch.cat(parts)
        return replace(
            self, data=data, mapped=None, map_mode=None, never_changes=all(column.never_changes for column, _ in pieces)
        )

    def head(self, count: int) -> Array:
        return self if count == len(self) else replace(self, data=self.data[:count])

    def mark(self, row: int) -> float:
        return value_mark(self.data[row])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "readable"}


class _OpenedRows(Opened):
    """Rows of an array of pixels. Backends read them in place if they can, and otherwise only a crop is gathered."""

    def __init__(self, column: Array, rows: np.ndarray, loading: Loading) -> None:
        self._column, self._rows, self._workspace = column, rows, loading.workspace
        self._base = column.readable if loading.upload is None else loading.upload
        self.sizes = np.broadcast_to(column.data.shape[-2:], (len(rows), 2))
        self.weights = np.zeros(len(rows), np.int64)

    def load(self, part: slice, steps: list[Primitive], finishes: bool) -> tuple[ImageBatch, list[Primitive]]:
        base, column, rows, workspace = self._base, self._column, self._rows[part], self._workspace
        base, dtype = base[:, None] if base.ndim == 3 else base, workable(column.kind, column.spec.dtype, column.fill)
        if isinstance(base, np.ndarray):
            x = gather_rows(base, rows, workspace)
        elif (base.device, base.dtype) == (workspace.device, dtype):
            return ImageBatch.of(base, rows), steps
        else:
            images, first = ImageBatch.of(base, rows), next(iter(steps), None)
            if isinstance(first, Window) and first.interpolation is None and all_equal(first.scaled):
                images, steps = images.cropped(first.source), steps[1:]
            starts, back = images.by_start()
            x = gather_rows(starts, images.offsets, workspace).permute(back)
        sixteen_bit = column.kind == "image" and x.dtype == torch.uint16
        return ImageBatch.of(x.to(dtype).div_(65535) if sixteen_bit else x.to(dtype)), steps


def gather_rows(base: torch.Tensor | np.ndarray, rows: np.ndarray, workspace: Workspace) -> torch.Tensor:
    """`base[rows]`, contiguous and on the device."""
    if isinstance(base, np.ndarray):
        return devices.send(np.ascontiguousarray(base[rows], base.dtype.newbyteorder("=")), workspace.device)
    if base.dtype in _SIGNED:
        return gather_rows(base.view(_SIGNED[base.dtype]), rows, workspace).view(base.dtype)
    index = (
        torch.from_numpy(np.ascontiguousarray(rows)) if base.device == devices.CPU else devices.send(rows, base.device)
    )
    is_labels = base.ndim == 1 and base.dtype == index.dtype == torch.int64
    select = torch.gather if is_labels else torch.index_select  # on a CPU it takes a third of the time for these
    if base.device != devices.CPU:
        return workspace.send(select(base, 0, index))
    shape = (len(rows), *base.shape[1:])
    out = workspace.staging(math.prod(shape), base.dtype).resize_(shape)
    return workspace.send(select(base, 0, index, out=out))


def _torch_dtype(dtype: np.dtype | torch.dtype) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else getattr(torch, dtype.name)
