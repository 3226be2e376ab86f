"""Keep decoded samples on the device, as they are after the steps that are the same in every epoch."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from gpufeed.base import devices
from gpufeed.base.process import ProcessBound, process
from gpufeed.errors import warn
from gpufeed.memory.disk import DiskCache
from gpufeed.memory.holdings import Budget, Holding
from gpufeed.memory.packed import DTYPES, NUMBERS, Packed

_ABSENT, _CLAIMED = -1, -2
_ENTRY = np.dtype([("slab", "i2"), ("dtype", "i2"), ("numbers", "i4", NUMBERS), ("offset", "i8"), ("length", "i8")])
_SMALLEST_SLAB = 2**24


class Reserved(NamedTuple):
    """The bytes in a cache that one sample is written to."""

    key: int
    values: torch.Tensor
    entry: np.ndarray


class SampleCache(Holding, ProcessBound):
    """Keeps samples of any sizes in a few large buffers, called slabs, where backends read them in place.

    Nothing is evicted. With a true shuffle every sample is equally likely to come next, so evicting one for another
    would gain nothing.
    """

    def __init__(self, rows: int, expected: int, device: torch.device, budget: Budget, disk: DiskCache | None) -> None:
        Holding.__init__(self)
        ProcessBound.__init__(self)
        #: Where the samples are kept too, and where those that it lacks are looked for.
        self.disk = disk
        self._entries = np.zeros(rows, _ENTRY)
        self._entries["slab"] = _ABSENT
        self._expected, self._device, self._budget = expected, device, budget
        self._slabs: list[torch.Tensor] = []
        self._used = 0  # of the last slab
        self._full = False
        self.count = self.size = 0
        #: Held while samples are written bit by bit, so that none is decoded twice.
        self.filling = threading.Lock()

    def disown(self) -> None:
        """Replace the lock after a fork, as a thread of the parent may have held it."""
        self.filling = threading.Lock()

    def grow(self, rows: int) -> None:
        """Extend the table to at least this many rows, for a caller that does not know its samples beforehand."""
        with process.accounts:
            if rows > len(self._entries):
                more = np.zeros(max(rows - len(self._entries), len(self._entries)), _ENTRY)
                more["slab"] = _ABSENT
                self._entries = np.concatenate([self._entries, more])

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Which of these rows are cached."""
        return self._entries["slab"][keys] >= 0

    def has_room(self, size: int) -> bool:
        """Whether a sample of `size` bytes would be kept now."""
        spare = len(self._slabs[-1]) - self._used if self._slabs else 0
        return not self._full and size <= max(spare, self._budget.left)

    def find(self, keys: np.ndarray) -> tuple[list[tuple[np.ndarray, Packed]], np.ndarray]:
        """Look up a batch's samples, without copying them.

        Returns the cached ones, as their places in the batch and their values for each dtype, and the places of the
        others.
        """
        with process.accounts:
            entries = self._entries.take(keys)
        found, kinds = [], np.where(entries["slab"] >= 0, entries["dtype"], -1)
        for kind in sorted(set(kinds.tolist()) - {-1}):
            places, dtype = (kinds == kind).nonzero()[0], DTYPES[kind]
            own = entries if len(places) == len(keys) else entries.take(places)
            slabs = tuple(self._slabs if dtype == torch.uint8 else [slab.view(dtype) for slab in self._slabs])
            homes, numbers = own["slab"].astype(np.int64), own["numbers"].astype(np.int64)
            found.append((places, Packed(slabs, homes, own["offset"], own["length"], numbers)))
        return found, (kinds < 0).nonzero()[0]

    def store(self, keys: np.ndarray, samples: Packed, on_disk: np.ndarray) -> None:
        """Keep as many of the `samples`, which lie in order in one buffer, as the budget allows.

        The host has those that are `on_disk` in its page cache, once for all ranks, so it gets no second copy.
        """
        spared = on_disk & (self._device == devices.CPU)
        if self._full or spared.all():
            return
        itemsize, entries = samples.dtype.itemsize, np.zeros(len(keys), _ENTRY)
        entries["dtype"], entries["numbers"] = DTYPES.index(samples.dtype), samples.numbers
        entries["length"] = samples.lengths
        sizes, starts = (samples.lengths * itemsize).tolist(), (samples.offsets * itemsize).tolist()
        placed: list[int] = []
        copies: list[list[int]] = []  # a slab, a start in it, a start in `samples` and a length, all in bytes
        with process.accounts:
            self._used = -(-self._used // itemsize) * itemsize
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
        source = samples.buffers[0].view(torch.uint8)
        for slab, target, start, size in copies:
            self._slabs[slab][target : target + size].copy_(source[start : start + size])
        if placed:
            devices.drain(self._device)  # other streams may read an entry as soon as it is listed
        with process.accounts:
            self._entries[keys[placed]] = entries[placed]

    def reserve(self, key: int, size: int, numbers: Sequence[int]) -> Reserved | None:
        """Set aside room for one sample of `size` bytes, which the caller then writes bit by bit.

        Returns None if the sample has room already, or does not fit. `find` gives it only after `publish`.
        """
        with process.accounts:
            # Asking first keeps one long sample that does not fit from marking the cache as full.
            if self._entries["slab"][key] != _ABSENT or not (self.has_room(size) and self._make_room(size, [size])):
                return None
            entry = np.array((len(self._slabs) - 1, DTYPES.index(torch.uint8), numbers, self._used, size), _ENTRY)
            values = self._slabs[-1][self._used : self._used + size]
            self._entries["slab"][key] = _CLAIMED
            self._used, self.size, self.count = self._used + size, self.size + size, self.count + 1
        return Reserved(key, values, entry)

    def publish(self, written: Reserved) -> None:
        """Let `find` give a reserved sample, once all of it has been written."""
        devices.drain(self._device)  # other streams may read an entry as soon as it is listed
        with process.accounts:
            self._entries[written.key] = written.entry

    def _make_room(self, size: int, batch: list[int]) -> bool:
        """Make sure that the last slab has `size` bytes free, and return whether that worked.

        A new slab is sized for the samples still to come, whose sizes are estimated from those of this `batch`.
        """
        if self._slabs and self._used + size <= len(self._slabs[-1]):
            return True
        if self._full:
            return False
        # Equal samples get one slab. Others get a little less than the estimate, so that a wrong one wastes little.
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
