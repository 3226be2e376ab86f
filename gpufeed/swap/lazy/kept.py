"""What a dataset's openers return, kept in memory that all its workers share."""

from __future__ import annotations

import contextlib
import hashlib
import multiprocessing
import os
import pickle
import shutil
import struct
import sys
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import numpy as np

from gpufeed.base.process import ProcessBound
from gpufeed.base.units import size_text
from gpufeed.io.cache_folder import cache_folder
from gpufeed.memory.holdings import Budget
from gpufeed.swap.lazy.on_disk import OpenedOnDisk

#: The memory starts with where its records end, and where they may end. Each record starts with its key, its file's
#: stamp, and the lengths of its description and of its pixels.
_ENDS, _RECORD = struct.Struct("qq"), struct.Struct("20sqqq")
_PATIENCE_S = 5


class FileKey(NamedTuple):
    digest: bytes
    #: It changes when the file does. 0 if there is no file to look at.
    stamp: int
    #: Whether it shows the file to be unchanged in a later run too.
    is_lasting: bool


def file_key(opener: str, path: Any, content: bytes = b"") -> FileKey:
    """A file is known by its path, or by its `content` if it has none."""
    stamp, name = 0, os.fsencode(os.path.abspath(path)) if path else content
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(path)
        stamp = hash((status.st_mtime_ns, status.st_size, status.st_ino))
    return FileKey(hashlib.sha1(opener.encode() + name, usedforsecurity=False).digest(), stamp, bool(stamp or not path))


class KeptImages:
    """Records that any process appends, and that never change. It pickles for a worker that is being started."""

    def __init__(self, capacity: int) -> None:
        self._memory = SharedMemory(create=True, size=capacity + _ENDS.size)  # a page counts once it is written
        self._lock = multiprocessing.get_context("spawn").Lock()  # a fork can use this kind too
        self._index: dict[bytes, int] = {}
        self._indexed, self._full = _ENDS.size, False
        _ENDS.pack_into(self._bytes, 0, _ENDS.size, _ENDS.size)
        #: With it, the memory only gets what finds no room there.
        self.disk: OpenedOnDisk | None = None

    @property
    def _bytes(self) -> Any:
        return self._memory.buf

    @property
    def size(self) -> int:
        return _ENDS.unpack_from(self._bytes)[0] - _ENDS.size

    @property
    def count(self) -> int:
        self._catch_up()
        return len(self._index)

    def allow(self, more: int) -> None:
        with self._locked() as locked:
            if locked:
                end = self.size + _ENDS.size
                _ENDS.pack_into(self._bytes, 0, end, min(end + more, self._memory.size))
        self._full = False
        self._catch_up()  # once here, and not in each worker

    def get(self, key: FileKey, decode: Callable[[], tuple[Any, Any]]) -> tuple[Any, bytearray] | None:
        """A description and a copy of the pixels. None if `decode` fails, or if there is no room for more."""
        if (found := self._find(key)) is None and not self._full:
            self._catch_up()
            found = self._find(key)
        disk = self.disk if key.is_lasting else None
        if found is None and disk is not None:
            found = disk.find(key.digest, key.stamp)
        if found is not None or (self._full and not (disk and disk.has_room)):
            return found
        try:
            description, pixels = decode()
            pickled, pixels = pickle.dumps(description), bytearray(pixels)
        except Exception:  # the user's code is to meet this by itself
            return None
        if not (disk and disk.add(key.digest, key.stamp, pickled, pixels)):
            self._append(key, pickled, pixels)
        return description, pixels

    def _find(self, key: FileKey) -> tuple[Any, bytearray] | None:
        if (at := self._index.get(key.digest)) is None:
            return None
        _, stamp, described, length = _RECORD.unpack_from(self._bytes, at)
        if key.stamp not in (stamp, 0):
            return None
        start = at + _RECORD.size + described
        return pickle.loads(self._bytes[start - described : start]), bytearray(self._bytes[start : start + length])

    def _append(self, key: FileKey, description: bytes, pixels: bytearray) -> None:
        with self._locked() as locked:
            at, limit = _ENDS.unpack_from(self._bytes)
            start = at + _RECORD.size + len(description)
            if not locked or start + len(pixels) > limit:
                self._full = True
                return
            self._bytes[at:start] = _RECORD.pack(key.digest, key.stamp, len(description), len(pixels)) + description
            self._bytes[start : start + len(pixels)] = pixels
            _ENDS.pack_into(self._bytes, 0, start + len(pixels), limit)

    def _catch_up(self) -> None:
        with self._locked() as locked:
            end = self.size + _ENDS.size if locked else 0
        while (at := self._indexed) < end:
            digest, _, described, length = _RECORD.unpack_from(self._bytes, at)
            self._index[digest], self._indexed = at, at + _RECORD.size + described + length

    @contextlib.contextmanager
    def _locked(self) -> Iterator[bool]:
        """A worker that was killed may hold the lock for ever."""
        locked = self._lock.acquire(timeout=_PATIENCE_S)
        try:
            yield locked
        finally:
            if locked:
                self._lock.release()


class ImageKeeper:
    """The loop's side: it pays for the memory, and frees it."""

    def __init__(self, budget: Budget, on_disk: str | None) -> None:
        """`on_disk` is the dataset's name, if the images are to be kept in the cache folder."""
        self._on_disk = on_disk
        # Writing beyond what /dev/shm holds ends a process, and torch's workers need room there too.
        room = shutil.disk_usage("/dev/shm").free // 2 if sys.platform == "linux" else budget.limit
        self.capacity = min(budget.limit, room)
        self.images, self._budget, self._charged, self.passes = KeptImages(self.capacity), budget, 0, 0
        weakref.finalize(self, _free, self.images._memory, ProcessBound())

    @property
    def description(self) -> str:
        room = min(self.capacity, self._charged + self._budget.left)
        if self._on_disk:
            return f"cache: the dataset draws, so what its openers return is kept in {cache_folder()}, at full size"
        return (
            f"cache: the dataset draws, so what its openers return is kept, in up to {size_text(room)} of shared "
            f"memory, and the rest runs anew; {self.images.count:,} images so far"
        )

    @property
    def is_empty(self) -> bool:
        return not self.images.size and (self.images.disk is None or self.images.disk.is_empty)

    def begin(self) -> None:
        if self._on_disk and self.images.disk is None:
            self.images.disk = OpenedOnDisk(self._on_disk)
        self._budget.charge(self.images.size - self._charged, self)
        self._charged, self.passes = self.images.size, self.passes + 1
        self.images.allow(self._budget.left)


def _free(memory: SharedMemory, witness: ProcessBound) -> None:
    if not witness.inherited:
        memory.unlink()


def imread(run: Any, original: Callable[..., Any], filename: Any = None, *given: Any, **named: Any) -> Any:
    """`cv2.imread`, whose result is always a real array."""
    flags = [*given, *named.values()]
    run.opens()
    if run.kept is None:
        run.note("OpenCV decodes the file there, as your code gets a real array. With cache=True it does so only once.")
    if run.kept is not None and isinstance(filename, str | os.PathLike) and all(type(flag) is int for flag in flags):

        def decode() -> tuple[Any, Any]:
            image = original(filename, *given, **named)
            return (image.dtype.str, image.shape), image.data.cast("B")

        if found := run.kept.get(file_key(f"opencv {sys.modules['cv2'].__version__} {flags}", filename), decode):
            (dtype, shape), pixels = found
            return np.frombuffer(pixels, dtype).reshape(shape)
    return original(filename, *given, **named)
