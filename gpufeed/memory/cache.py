"""Decoded pictures on the device, as they are after the steps that never change."""

from __future__ import annotations

import functools

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.base import devices
from gpufeed.base.process import process
from gpufeed.errors import warn
from gpufeed.memory.disk import DiskCache
from gpufeed.memory.holdings import Budget, Holding

_ABSENT, _CLAIMED = -1, -2
_DTYPES = (torch.uint8, torch.int32, torch.float32, torch.int64, torch.float64)
_ENTRY = np.dtype(
    [("slab", "i2"), ("dtype", "i2"), ("strides", "i4", 3), ("offset", "i8"), ("size", "i4", 2), ("original", "i4", 2)]
)
_SMALLEST_SLAB = 2**24


class PictureCache(Holding):
    """Pictures of any sizes, packed into a few large slabs, where backends read them in place. Nothing is evicted.

    With a true shuffle every sample is equally likely to come next, so evicting one for another would gain nothing.
    """

    def __init__(self, rows: int, expected: int, device: torch.device, budget: Budget, disk: DiskCache | None) -> None:
        super().__init__()
        #: Where the pictures are kept too, and where those that it lacks are looked for.
        self.disk = disk
        self._entries = np.zeros(rows, _ENTRY)
        self._entries["slab"] = _ABSENT
        self._expected, self._device, self._budget = expected, device, budget
        self._slabs: list[torch.Tensor] = []
        self._used = 0  # of the last slab
        self._full = False
        self.count = self.size = self._channels = 0

    def lookup(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The entries of these rows, and which of them are cached. An entry's `original` is its file's size."""
        with process.accounts:
            entries = self._entries.take(keys)
        return entries, entries["slab"] >= 0

    def images(self, entries: np.ndarray) -> list[tuple[np.ndarray, ImageBatch]]:
        """The cached ones of `entries`, in the cache's own memory: for each dtype, their places and their pixels."""
        found, kinds = [], np.where(entries["slab"] >= 0, entries["dtype"], -1)
        for kind in sorted(set(kinds.tolist()) - {-1}):
            places, dtype = np.flatnonzero(kinds == kind), _DTYPES[kind]
            numbers = (
                entries[name].take(places, axis=0).astype(np.int64) for name in ("slab", "offset", "size", "strides")
            )
            slabs = tuple(slab if dtype == torch.uint8 else slab.view(dtype) for slab in self._slabs)
            homes, offsets, sizes, strides = numbers
            found.append((places, ImageBatch(slabs, homes, offsets, sizes, strides, self._channels)))
        return found

    def store(self, keys: np.ndarray, originals: np.ndarray, images: ImageBatch, on_disk: np.ndarray) -> None:
        """Keep as many of the packed `images` as the budget allows.

        The host has those that are `on_disk` in its page cache, once for all ranks, so it gets no second copy.
        """
        spared = on_disk & (self._device == devices.CPU)
        if self._full or spared.all():
            return
        itemsize, entries = images.dtype.itemsize, np.zeros(len(keys), _ENTRY)
        entries["dtype"], entries["strides"] = _DTYPES.index(images.dtype), images.strides
        entries["size"], entries["original"] = images.sizes, originals
        sizes, starts = (images.volumes * itemsize).tolist(), (images.offsets * itemsize).tolist()
        placed: list[int] = []
        copies: list[list[int]] = []  # a slab, a start in it, a start in `images` and a length, all in bytes
        with process.accounts:
            self._channels, self._used = images.channels, -(-self._used // itemsize) * itemsize
            for place, (key, size, start) in enumerate(zip(keys.tolist(), sizes, starts, strict=True)):
                if spared[place] or self._entries["slab"][key] != _ABSENT or not self._make_room(size, sizes):
                    continue
                slab = len(self._slabs) - 1
                entries["slab"][place], entries["offset"][place] = slab, self._used // itemsize
                if placed and placed[-1] == place - 1 and copies[-1][0] == slab:
                    copies[-1][3] += size
                else:
                    copies.append([slab, self._used, start, size])
                placed.append(place)
                self._entries["slab"][key] = _CLAIMED
                self._used, self.size, self.count = self._used + size, self.size + size, self.count + 1
        source = images.buffers[0].view(torch.uint8)
        for slab, target, start, size in copies:
            self._slabs[slab][target : target + size].copy_(source[start : start + size])
        if placed:
            devices.drain(self._device)  # other streams may read an entry as soon as it is listed
        with process.accounts:
            self._entries[keys[placed]] = entries[placed]

    def _make_room(self, size: int, batch: list[int]) -> bool:
        if self._slabs and self._used + size <= len(self._slabs[-1]):
            return True
        if self._full:
            return False
        # Equal pictures get one slab. Others get a little less than the estimate, so that a wrong one wastes little.
        wanted = sum(batch) * max(self._expected - self.count, 1) // len(batch)
        if len(batch) == 1 or min(batch) < max(batch):
            share = wanted * 3 // 4 if len(batch) >= 16 or self.count >= 64 else wanted // 8
            wanted = min(wanted * 5 // 4, max(share, _SMALLEST_SLAB))
        wanted = min(max(wanted, size) + 7, self._budget.left) // 8 * 8
        if wanted < size:
            self._full = self._budget.left < min(batch)
            return False
        try:
            self._slabs.append(devices.with_memory(functools.partial(self._slab, wanted), self._device))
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

    def _slab(self, size: int) -> torch.Tensor:
        if self._device == devices.CPU:  # NumPy asks for huge pages, which makes scattered reads cheaper
            return torch.from_numpy(np.empty(size, np.uint8))
        return torch.empty(size, dtype=torch.uint8, device=self._device)
