"""Reuse the host memory of batches that have died. Page faults on fresh memory would halve the fastest paths."""

from __future__ import annotations

import collections
import math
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

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST:
            return torch.empty(shape, dtype=dtype, device=CPU)
        buffer = self._take(size + _ALIGNMENT)
        start = -buffer.ctypes.data % _ALIGNMENT
        # torch keeps `lease` alive as long as the storage, which every view of the tensor shares.
        lease = buffer[start : start + size]
        weakref.finalize(lease, _give_back, weakref.ref(self._free), buffer).atexit = False
        return torch.empty(0, dtype=dtype, device=CPU).set_(torch.from_numpy(lease).untyped_storage()).resize_(shape)

    def _take(self, size: int) -> np.ndarray:
        for _ in range(len(self._free)):
            try:
                buffer = self._free.pop()
            except IndexError:
                break
            if size <= len(buffer) <= 2 * size:
                return buffer
            self._free.appendleft(buffer)
        return np.empty(size, np.uint8)


def _give_back(free: weakref.ref[collections.deque[np.ndarray]], buffer: np.ndarray) -> None:
    if (spare := free()) is not None:
        spare.append(buffer)
