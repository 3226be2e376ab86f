"""What `cache` keeps for a dataset whose own code has to run for each sample.

Files and what openers return lie on the host, where all workers find them. Recorded images lie on the device.
"""

from __future__ import annotations

import collections
import contextlib
import io
import itertools
import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from gpufeed.base.devices import CPU
from gpufeed.base.process import ProcessBound, process
from gpufeed.base.units import size_text
from gpufeed.io.blobs import Blob, Blobs
from gpufeed.io.cache_folder import cache_folder, digest
from gpufeed.memory.cache import SampleCache
from gpufeed.memory.holdings import Budget

#: A value is its bytes, a pickled description, and that description's length in four bytes.
_FORMAT = 2
#: A smaller result is read and decoded faster than it is found.
_LEAST_BYTES = 2**15
_DESCRIBING = {("PIL.PngImagePlugin", "iTXt"), ("PIL.TiffImagePlugin", "IFDRational"), ("fractions", "Fraction")}
#: A file's size, its time of change and its inode.
Stamp = tuple[int, int, int]
Found = tuple[Any, np.ndarray]


def is_worth_keeping(decoded: int, stored: int) -> bool:
    """Whether a result of this many bytes is found faster than it is made from a file of so many."""
    return decoded >= max(_LEAST_BYTES, stored * 1.1)


class _Descriptions(pickle.Unpickler):
    """An unpickler that loads only plain values and a few of Pillow's classes.

    Others may be able to write to the cache folder, so nothing in it may run code.
    """

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _DESCRIBING:
            raise pickle.UnpicklingError(f"{module}.{name} does not describe an image")
        return super().find_class(module, name)


class OpenerCache:
    """Caches what openers return, in shared memory or on disk, where every worker can add and find it.

    A value is a description and some bytes. The cache pickles for a new worker.

    Attributes:
        keeps_all: Whether it keeps even what is quicker to read again.
        decodes_all: Whether it keeps the pixels of JPEGs too, as no cache on the device will.
    """

    def __init__(self, folder: Path, limit: torch.Tensor, on_disk: str | None, keeps_all: bool, decodes_all: bool):
        """`folder` lasts for this run, and may grow to `limit`. `on_disk` names the dataset in the cache folder."""
        self._arguments = folder, limit, on_disk, keeps_all, decodes_all
        self._limit, self.keeps_all, self.decodes_all = limit, keeps_all, decodes_all
        self._memory = Blobs("opened", digest(_FORMAT), "", folder)
        self._disk = None
        if on_disk is not None:
            self._disk = Blobs("opened", digest(_FORMAT, on_disk), f"files as {on_disk} opens them")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    @property
    def has_room(self) -> bool:
        return bool(self._disk and self._disk.has_room) or self._memory.size < self._limit.item()

    def wants(self, decoded: int, stored: int) -> bool:
        return self.keeps_all or is_worth_keeping(decoded, stored)

    @staticmethod
    def stamp(path: Any) -> Stamp | None:
        with contextlib.suppress(OSError, ValueError):
            status = os.stat(path)
            return status.st_size, status.st_mtime_ns, status.st_ino
        return None

    def find(self, opener: str, path: Any) -> Found | None:
        """What was added for a file, unless that has changed since. One that is gone is known only to this run."""
        stamp, key = self.stamp(path), _path_key(opener, path)
        for blobs in self._stores(lasting=stamp is not None):
            if (found := _unpacked(blobs.get(key))) is not None and stamp in (found[0][0], None):
                return found[0][1], found[1]
        return None

    def add(self, opener: str, path: Any, description: Any, data: bytes, stamp: Stamp | None) -> bool:
        """Keep a value for a file, and say whether there was room. `stamp` is from before the file was read."""
        return stamp is not None and self._add(_path_key(opener, path), (stamp, description), data)

    def by_content(self, opener: str, content: bytes, name: str, decode: Callable[[], tuple[Any, Any]]) -> Found | None:
        """What `decode` makes of a file's bytes. None if that fails, or if there is no room for more."""
        key = digest(opener, xxhash.xxh3_128_digest(content))
        for blobs in self._stores(lasting=True):
            if (found := _unpacked(blobs.get(key))) is not None:
                return found
        if not self.has_room:
            return None
        try:
            description, data = decode()
        except Exception:  # the user's code is to meet this by itself
            return None
        self._add(key, description, data, int.from_bytes(_path_key(opener, name)[:8], "little") if name else 0)
        return description, np.frombuffer(data, np.uint8)

    def _stores(self, lasting: bool) -> list[Blobs]:
        return [self._disk, self._memory] if self._disk and lasting else [self._memory]

    def _add(self, key: bytes, description: Any, data: bytes, slot: int = 0) -> bool:
        """Store a value, and return whether there was room. The memory only gets what finds no room on disk."""
        try:
            pickled = pickle.dumps(description)
            _Descriptions(io.BytesIO(pickled)).load()
        except Exception:
            return False
        blobs = [Blob(key, np.frombuffer(data + pickled + len(pickled).to_bytes(4, "little"), np.uint8), slot=slot)]
        if self._disk is not None:
            self._disk.add(blobs, replaces=True)
            if self._disk.has_room:
                return True
        if fits := self._memory.size + len(blobs[0].data) <= self._limit.item():
            self._memory.add(blobs, replaces=True)
        return fits

    @property
    def is_empty(self) -> bool:
        return all(blobs.is_empty for blobs in self._stores(lasting=True))


def _path_key(opener: str, path: Any) -> bytes:
    return xxhash.xxh3_128_digest(opener.encode() + b"\0" + os.fsencode(os.path.abspath(path)))


def _unpacked(value: np.ndarray | None) -> Found | None:
    """Split a stored value into its description and its bytes. Returns None if it is missing or not allowed."""
    if value is None:
        return None
    end = len(value) - 4 - int.from_bytes(value[-4:].tobytes(), "little")
    try:
        return _Descriptions(io.BytesIO(value[end:-4].data)).load(), value[:end]
    except pickle.UnpicklingError:
        return None


class DeviceImages:
    """The cache of recorded images on one device, which gives each new image the next row."""

    def __init__(self, expected: int, device: torch.device, budget: Budget) -> None:
        self.cache = SampleCache(expected, expected, device, budget, None)
        self.is_on_host = device == CPU
        self._rows: dict[int, int] = collections.defaultdict(itertools.count().__next__)

    def rows(self, keys: np.ndarray) -> np.ndarray:
        rows = np.fromiter(map(self._rows.__getitem__, keys.tolist()), np.int64, len(keys))
        self.cache.grow(int(rows.max()) + 1)
        return rows


class RecordingCaches:
    """Owns a recorded dataset's caches in the loop's process. It charges the budget for them, and frees them."""

    def __init__(self, budget: Budget, on_disk: str | None) -> None:
        """`on_disk` is the dataset's name, if its files are to be kept in the cache folder."""
        self._budget, self._on_disk, self._charged, self.passes = budget, on_disk, 0, 0
        self._folder = Path(tempfile.mkdtemp(prefix="gpufeed-"))
        self._limit = torch.zeros((), dtype=torch.int64, device=CPU).share_memory_()
        self._on_devices: dict[torch.device, DeviceImages] = {}
        descriptors = []
        # Files in memory need no room in /dev/shm, and go when the process does, however it ends.
        for name in ("data", "index") if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd") else ():
            descriptors.append(os.memfd_create("gpufeed"))
            (self._folder / name).symlink_to(f"{os.path.realpath('/proc/self')}/fd/{descriptors[-1]}")
        self._memory = Blobs("opened", digest(_FORMAT), "", self._folder)
        weakref.finalize(self, _free, self._folder, descriptors, ProcessBound())

    def files(self, keeps_all: bool, decodes_all: bool) -> OpenerCache:
        """The cache for openers, in a form that can be given to workers."""
        on_disk = self._on_disk if self.passes else None  # a plan alone makes no entry
        return OpenerCache(self._folder, self._limit, on_disk, keeps_all, decodes_all or self._on_disk is not None)

    def on_device(self, expected: int, device: torch.device, budget: Budget) -> DeviceImages:
        if device not in self._on_devices:
            self._on_devices[device] = DeviceImages(expected, device, budget)
        return self._on_devices[device]

    @property
    def description(self) -> str:
        """The line on these caches for `explain()`."""
        if self._on_disk:
            return f"cache: the dataset draws, so what its openers return is kept in {cache_folder()}, at full size"
        images = sum(one.cache.count for one in self._on_devices.values())
        return (
            f"cache: the dataset draws, so its recorded images are kept on the device ({images:,} so far), and what "
            f"its openers return in shared memory ({size_text(self._memory.size)} so far). The rest runs anew"
        )

    @property
    def is_empty(self) -> bool:
        return self.files(False, False).is_empty and not any(one.cache.count for one in self._on_devices.values())

    def begin(self) -> None:
        self.passes += 1
        self.charge_budget()

    def charge_budget(self) -> None:
        """Charge the budget for what the workers have added, and let them have what is left of it."""
        with process.accounts:
            size = self._memory.size
            added, self._charged = size - self._charged, size
        if added:
            self._budget.charge(added, self)
        self._limit.fill_(size + self._budget.left)


def _free(folder: Path, descriptors: list[int], witness: ProcessBound) -> None:
    if not witness.inherited:
        shutil.rmtree(folder, ignore_errors=True)
        for descriptor in descriptors:
            os.close(descriptor)
