"""One sample's video: a file, and the stretch of it that the sample stands for."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import xxhash

from gpufeed.base.process import ProcessBound, process
from gpufeed.io.files import Files
from gpufeed.io.video.frames import read_frames
from gpufeed.io.video.index import VideoIndex, read_index

#: What the indexes of one source may take, and what Python takes for each beside its arrays.
_INDEXES_BYTES, _OBJECT_BYTES = 2**27, 1000


class Indexes(ProcessBound):
    """The indexes that have been read, so that a file is searched once. Any thread may call it.

    Under a shuffle no index is more worth keeping than those that are kept already, so none is evicted.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Hashable, VideoIndex] = {}
        self._size = 0
        #: Many rows of a batch may be stretches of one long file, which only one of them is to search.
        self._searching: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def disown(self) -> None:
        self._searching = weakref.WeakValueDictionary()

    def of(self, file: IO[bytes], name: str, max_pixels: int) -> VideoIndex:
        if isinstance(file, io.BytesIO):
            key: Hashable = xxhash.xxh3_128_digest(file.getvalue())
        else:
            status = os.fstat(file.fileno())
            key = name, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        with process.accounts:
            lock = self._searching.setdefault(key, threading.Lock())
        with lock:
            if (index := self._known.get(key)) is None:
                index = read_index(file, name, max_pixels)
                if self._size < _INDEXES_BYTES:
                    self._known[key] = index
                    self._size += index.nbytes + _OBJECT_BYTES
        return index

    def __reduce__(self) -> tuple[Any, ...]:
        return Indexes, ()


@dataclass(frozen=True, eq=False)
class Video:
    """A video whose frames are known. It holds no file open, as a process may have only so many."""

    name: str
    open: Callable[[], IO[bytes]]
    index: VideoIndex
    #: The file's frames that are this video's.
    stretch: range
    max_pixels: int

    @classmethod
    def of(cls, files: Files, row: int, seconds: tuple[float, float], indexes: Indexes, max_pixels: int) -> Video:
        """From the start until the end that `seconds` gives."""
        name, fetched = files.name(row), None
        with files.open(row) as file:
            index = indexes.of(file, name, max_pixels)
            if isinstance(file, io.BytesIO):  # a server is not asked twice
                fetched = file.getvalue()

        def again() -> IO[bytes]:
            return files.open(row) if fetched is None else io.BytesIO(fetched)

        return cls(name, again, index, index.between(*seconds, name), max_pixels)

    @property
    def seconds(self) -> float:
        return float(self.index.times[self.stretch.stop] - self.index.times[self.stretch.start])

    def frames(self, numbers: np.ndarray) -> Generator[np.ndarray, None, None]:
        """The pixels, as they are stored, for each of the sorted `numbers`. A frame that repeats is decoded once.

        The file and its decoder are closed before the last frame is given, as nobody need ask for one more.
        """
        distinct, repeats = np.unique(numbers + self.stretch.start, return_counts=True)
        with self.open() as file:
            frames = read_frames(file, self.name, self.index, distinct, self.max_pixels)
            with contextlib.closing(frames):
                for count in repeats[:-1]:
                    yield from itertools.repeat(next(frames), count)
                last = next(frames)
        yield from itertools.repeat(last, repeats[-1])
