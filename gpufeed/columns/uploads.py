"""Whole arrays on the device."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np
import torch

from gpufeed.base import private
from gpufeed.base.devices import CPU
from gpufeed.base.process import process
from gpufeed.base.progress import progress
from gpufeed.columns.array import Array
from gpufeed.columns.rows import host_view
from gpufeed.memory.holdings import Budget, Holding

_STEP_BYTES = 2**26


def needs_upload(column: Array, device: torch.device) -> bool:
    """Data that is on the device already is read in place. A user's own memory map counts as being on the CPU."""
    if isinstance(column.data, torch.Tensor):
        return column.data.device != device
    return device != CPU or (column.never_changes and isinstance(column.data, np.memmap))


def upload_key(column: Array, device: torch.device) -> Hashable:
    """Equal for all views that show the same memory in the same way, such as those that Subsets of one parent get."""
    data = column.data
    where = (data.ctypes.data, data.strides) if isinstance(data, np.ndarray) else (data.data_ptr(), data.stride())
    return "upload", device, where, tuple(data.shape), str(data.dtype)


class Upload(Holding):
    """A copy of an array with the same order of axes in memory, in which overlapping rows still overlap."""

    def __init__(self, column: Array, device: torch.device, budget: Budget) -> None:
        super().__init__()
        self._column = column  # keeps the memory, and so the key, from being reused
        #: The version of the array that was copied last. None until the copy has been filled.
        self._version: int | None = None
        #: Gives what a pass holds while it needs the copy to stay as it is, and None after that.
        self.needed_by: Callable[[], object] = lambda: None
        data = column.readable
        if isinstance(data, np.ndarray):
            dtype = torch.from_numpy(np.empty(0, data.dtype.newbyteorder("="))).dtype
            self._source, self._copy = data, torch.empty(data.shape, dtype=dtype, device=device)
            self.tensor = self._copy
        elif column.stored_bytes < len(column) * column.row_bytes:
            self._source = data.as_strided((column.stored_bytes // data.itemsize,), (1,))  # type: ignore[assignment]
            self._copy = torch.empty_like(self._source, device=device)  # type: ignore[arg-type]
            self.tensor = self._copy.as_strided(data.shape, data.stride())
        else:
            self._source = data  # type: ignore[assignment]
            self.tensor = self._copy = torch.empty_like(data, device=device)
        budget.charge(self._copy.nbytes, self._copy)

    @property
    def is_current(self) -> bool:
        """Whether it has been filled since torch last wrote to the array. Other edits leave no trace."""
        return self._version == self._version_now()

    def fill(self) -> None:
        """Copy in steps, so that a memory-mapped file never has to fit the host's memory."""
        rows = max(1, _STEP_BYTES * len(self._copy) // max(self._copy.nbytes, 1))
        with progress(f"Copying to {self._copy.device}", len(self._copy)) as advance:
            for start in range(0, len(self._copy), rows):
                part = self._source[start : start + rows]
                if isinstance(part, np.ndarray):
                    part = torch.from_numpy(np.array(part, part.dtype.newbyteorder("="), order="C"))  # type: ignore[assignment]
                _copy(part, self._copy[start : start + rows])  # type: ignore[arg-type]
                advance(len(part))
        self._version = self._version_now()

    def _version_now(self) -> int:
        return private.version_of(self._source) if isinstance(self._source, torch.Tensor) else 0


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    if process.forked and source.device == target.device == CPU:  # torch's threads hang if the parent had used them
        host_view(target, writable=True)[...] = host_view(source)
    else:
        target.copy_(source)
