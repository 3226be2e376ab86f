"""Decoded pictures on the device, as they are after the steps that never change."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gpufeed.backends.torch import Pixels
from gpufeed.backends.torch.gather import gather_rows
from gpufeed.base import devices
from gpufeed.errors import warn
from gpufeed.memory.holdings import Budget, Holding, lock
from gpufeed.primitives.base import all_equal

_ABSENT, _CLAIMED = -1, -2
_DTYPES = (torch.uint8, torch.int32, torch.float32)
_HOST_DTYPES = (np.dtype("u1"), np.dtype("i4"), np.dtype("f4"))
_ENTRY = np.dtype(
    [("slab", "i4"), ("dtype", "i4"), ("offset", "i8"), ("shape", "i4", 3), ("original", "i4", 2)], align=True
)


class PictureCache(Holding):
    """Pictures of any sizes, packed into a few large slabs. Nothing is ever evicted.

    With a true shuffle every sample is equally likely to come next, so evicting one for another would gain nothing.
    """

    def __init__(self, rows: int, expected: int, device: torch.device, budget: Budget) -> None:
        super().__init__()
        self._entries = np.zeros(rows, _ENTRY)
        self._entries["slab"] = _ABSENT
        self._expected, self._device, self._budget = expected, device, budget
        self._slabs: list[torch.Tensor] = []
        self._used = 0  # of the last slab
        self._full = self._interleaved = False
        self.count = self.size = 0

    def lookup(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The entries of these rows, and which of them are cached."""
        with lock:
            entries = self._entries[keys]
        return entries, entries["slab"] >= 0

    def views(self, entries: np.ndarray) -> list[torch.Tensor]:
        """Each entry as (1, C, H, W). They are the cache's own memory."""
        return [self._view(slab, _DTYPES[dtype], offset, *shape) for slab, dtype, offset, shape in _listed(entries)]

    def host_views(self, entries: np.ndarray) -> list[np.ndarray]:
        """Like `views` for a cache on the CPU, and several times cheaper."""
        slabs, views = [slab.numpy() for slab in self._slabs], []
        for slab, dtype, offset, (height, width, channels) in _listed(entries):
            kind = _HOST_DTYPES[dtype]
            strides = [step * kind.itemsize for step in self._strides(height, width, channels)]
            views.append(np.ndarray((1, channels, height, width), kind, slabs[slab], offset, strides))
        return views

    def gather(self, entries: np.ndarray) -> Pixels:
        """The entries, in one operation if they are alike."""
        if len(entries) == 1 or not all(all_equal(entries[name]) for name in ("shape", "slab", "dtype")):
            views = self.views(entries)
            return views[0] if len(views) == 1 else views
        dtype, (height, width, channels) = _DTYPES[entries["dtype"][0]], entries["shape"][0].tolist()
        values, size = self._slabs[entries["slab"][0]].view(dtype), height * width * channels
        starts = values.as_strided((len(values) - size + 1, size), (1, 1))
        batch = gather_rows(starts, entries["offset"] // dtype.itemsize)
        return batch.as_strided((len(entries), channels, height, width), self._strides(height, width, channels))

    def store(self, keys: np.ndarray, originals: np.ndarray, images: list[torch.Tensor], interleaved: bool) -> None:
        """Keep as many of the (1, C, H, W) `images` as the budget allows. The first call decides the layout."""
        sizes = [-(-image.nbytes // 4) * 4 for image in images]
        placed = []
        with lock:
            if not self._slabs:
                self._interleaved = interleaved
            for key, size, image, original in zip(keys.tolist(), sizes, images, originals.tolist(), strict=True):
                if self._entries["slab"][key] == _ABSENT and self._make_room(size, sizes):
                    shape = (*image.shape[2:], image.shape[1])
                    entry = (len(self._slabs) - 1, _DTYPES.index(image.dtype), self._used, shape, original)
                    placed.append((key, entry, image))
                    self._entries["slab"][key] = _CLAIMED
                    self._used, self.size, self.count = self._used + size, self.size + size, self.count + 1
        for _, (slab, _, offset, shape, _), image in placed:
            self._view(slab, image.dtype, offset, *shape).copy_(image)
        if placed:
            devices.drain(self._device)  # other streams may read an entry as soon as it is listed
        with lock:
            for key, entry, _ in placed:
                self._entries[key] = entry

    def _view(self, slab: int, dtype: torch.dtype, offset: int, height: int, width: int, channels: int) -> torch.Tensor:
        values = self._slabs[slab] if dtype == torch.uint8 else self._slabs[slab].view(dtype)
        strides = self._strides(height, width, channels)
        return values.as_strided((1, channels, height, width), strides, offset // dtype.itemsize)

    def _strides(self, height: int, width: int, channels: int) -> tuple[int, ...]:
        within = (1, width * channels, channels) if self._interleaved else (height * width, width, 1)
        return height * width * channels, *within

    def _make_room(self, size: int, batch: list[int]) -> bool:
        if self._slabs and self._used + size <= len(self._slabs[-1]):
            return True
        if self._full:
            return False
        # Equal pictures get one slab, so that a batch of them is one gather. Others get slabs of an eighth of the
        # estimate, so that a wrong estimate wastes little.
        wanted = sum(batch) * max(self._expected - self.count, 1) // len(batch)
        if len(batch) == 1 or min(batch) < max(batch):
            wanted = min(wanted, max(wanted // 8, 2**24))
        wanted = min(max(wanted, size), self._budget.left) // 4 * 4
        if wanted < size:
            self._full = self._budget.left < min(batch)
            return False
        try:
            if self._device == devices.CPU:  # NumPy asks for huge pages, which makes scattered reads cheaper
                self._slabs.append(torch.from_numpy(np.empty(wanted, np.uint8)))
            else:
                self._slabs.append(torch.empty(wanted, dtype=torch.uint8, device=self._device))
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
            warn(f"{self._device} ran out of memory for the cache, so the other images keep streaming.")
            self._full = True
            return False
        # The block may be one that this stream's queued kernels still use, and other streams are about to write to it.
        devices.drain(self._device)
        self._budget.charge(wanted, self._slabs[-1])
        self._used = 0
        return True


def _listed(entries: np.ndarray) -> list[Any]:
    return list(zip(*(entries[name].tolist() for name in ("slab", "dtype", "offset", "shape")), strict=True))
