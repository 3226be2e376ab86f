"""Reuse the host memory of batches that have died. Page faults on fresh memory would halve the fastest paths."""

from __future__ import annotations

import collections
import weakref

import numpy as np
import torch

from gpufeed.base.devices import CPU

_SMALLEST = 2**20  # below this, malloc reuses memory well by itself
_ALIGNMENT = 64


class Buffers:
    """Any thread may call it. A buffer comes back only once no tensor or array can reach it."""

    def __init__(self, spare: int = 16) -> None:
        self._free: collections.deque[np.ndarray] = collections.deque(maxlen=spare)

    def empty(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """A flat tensor of `count` values."""
        size = count * dtype.itemsize
        if size < _SMALLEST:
            return torch.empty(count, dtype=dtype, device=CPU)
        buffer = self._take(size + _ALIGNMENT)
        start = -buffer.ctypes.data % _ALIGNMENT
        # torch keeps `lease` alive as long as the storage, which every view of the tensor shares.
        lease = buffer[start : start + size]
        weakref.finalize(lease, _give_back, weakref.ref(self._free), buffer).atexit = False
        return torch.empty(0, dtype=dtype, device=CPU).set_(torch.from_numpy(lease).untyped_storage())

    def _take(self, size: int) -> np.ndarray:
        outgrown = None
        for _ in range(len(self._free)):
            try:
                buffer = self._free.pop()
            except IndexError:
                break
            if outgrown is None and size // 2 <= len(buffer) < size:
                outgrown = buffer  # the new one takes its place, unless another fits
            elif size <= len(buffer) <= 2 * size:
                self._free.extend(() if outgrown is None else [outgrown])
                return buffer
            else:
                self._free.appendleft(buffer)
        return np.empty(size + size // 4, np.uint8)  # pages that no batch reaches cost nothing


def _give_back(free: weakref.ref[collections.deque[np.ndarray]], buffer: np.ndarray) -> None:
    if (spare := free()) is not None:
        spare.append(buffer)
