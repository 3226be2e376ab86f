"""A batch's files as one buffer and one table. Files on a local disk are read with no Python for any."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from gpufeed.base import c_functions
from gpufeed.base.workspace import Workspace
from gpufeed.io import headers
from gpufeed.io.headers import ADDRESS, COLUMNS, LENGTH

#: A larger file is left to Python, which looks at its header before it reads it whole.
LARGEST_BYTES = 2**26
#: A thread's scratch memory holds a path, and what the system says of its file.
LONGEST_PATH, SCRATCH_BYTES = 4096, 8192
#: The files for which it is worth waking a thread.
_FILES_A_THREAD = 8


class Ranges(NamedTuple):
    """Where the bytes of some files lie on disk. Each array has a row for each."""

    #: The paths: a folder, and the bytes of a UTF-8 text in which each name lies between a start and an end.
    root: str
    names: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    #: The part to read. A negative length is the whole file.
    offsets: np.ndarray | int = 0
    lengths: np.ndarray | int = -1
    #: What each part's XXH3 hash must be, with its seed, as int64.
    checksums: np.ndarray | None = None
    seeds: np.ndarray | int = 0


class WantedRange(NamedTuple):
    """One row of `Ranges`, as the kernel reads it."""

    place: Any
    name_start: Any
    name_end: Any
    offset: Any
    length: Any
    checksum: Any
    seed: Any


class FileJob(NamedTuple):
    """What the threads that work through one batch's files share. All that is no count is an address."""

    #: How many of the `count` ranges have been begun.
    begun: int
    count: int  # type: ignore[assignment]
    ranges: int
    table: int
    root: int
    root_length: int
    names: int
    #: The buffer, its size, and the counter of the bytes that have been given out.
    buffer: int = 0
    room: int = 0
    used: int = 0
    #: C functions, and the flags for `open`.
    checksum: int = 0
    open: int = 0
    lseek: int = 0
    pread: int = 0
    close: int = 0
    statx: int = 0
    flags: int = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)


@dataclass(eq=False)
class FileBatch:
    """The `table` has a row for each file, with the columns of `io/headers.py`. One that is unread has no address."""

    table: np.ndarray
    #: The bytes of the files that were read together, and by place those of each that was read apart.
    buffer: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))
    apart: dict[int, bytearray] = field(default_factory=dict)
    #: How many bytes those files take, with any for which there was no room.
    used: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    room: int = 0

    @classmethod
    def empty(cls, count: int, room: int = 0) -> FileBatch:
        """For `count` files that are still to be read, of which `room` bytes may be read together."""
        return cls(np.zeros((count, COLUMNS), np.int64), room=room)

    def read_ranges(self, places: np.ndarray, ranges: Ranges, workspace: Workspace) -> None:
        """Read those that give no trouble and for which there is room. A system without the kernel reads none."""
        kernel, checksum = _read_kernel(), 0 if ranges.checksums is None else _checksum_function()
        if kernel is None or checksum is None or not len(places):
            return
        if not len(self.buffer):  # pages that no file reaches cost nothing
            self.buffer = workspace.buffers.empty(self.room, torch.uint8).numpy()
        memory = {"buffer": self.buffer.ctypes.data, "room": len(self.buffer), "used": self.used.ctypes.data}
        self.run(kernel, places, ranges, workspace, checksum=checksum, **memory, **_file_functions())

    def run(
        self, kernel: Callable[..., int], places: np.ndarray, ranges: Ranges, workspace: Workspace, **fields: int
    ) -> None:
        """Let threads work through the ranges with a kernel of `io/kernels.py`. `fields` are more of its FileJob."""
        checksums = 0 if ranges.checksums is None else ranges.checksums
        columns = WantedRange(
            places, ranges.starts, ranges.ends, ranges.offsets, ranges.lengths, checksums, ranges.seeds
        )
        wanted = np.empty((len(places), len(columns)), np.int64)
        for number, values in enumerate(columns):
            wanted[:, number] = values
        root = np.frombuffer(os.path.join(ranges.root, "").encode("utf-8", "surrogateescape"), np.uint8)
        paths = root.ctypes.data, len(root), ranges.names.ctypes.data
        job = FileJob(0, len(places), wanted.ctypes.data, self.table.ctypes.data, *paths, **fields)
        threads = -(-len(places) // _FILES_A_THREAD)
        workspace.run_kernel(kernel, job, SCRATCH_BYTES, threads, (self, wanted, root, ranges), waits=True)

    def add(self, place: int, data: bytearray) -> None:
        """Note a file that was read apart."""
        self.apart[place] = data
        self.table[place, [ADDRESS, LENGTH]] = np.frombuffer(data, np.uint8).ctypes.data, len(data)

    def parse_headers(self, turns: bool, channels: int) -> None:
        """Fill in the rest of the table, as `headers.parse` does."""
        if (kernel := c_functions.kernel("gpufeed.io.kernels", "parse_jpegs")) is not None:
            kernel(self.table.ctypes.data, len(self.table), turns)
            if (self.table[:, headers.FORMAT] == headers.JPEG).all():
                return
            if (kernel := c_functions.kernel("gpufeed.io.kernels", "parse_pngs")) is not None:
                kernel(self.table.ctypes.data, len(self.table), channels)
                return
        rows = self.table.tolist()
        for place, data in enumerate(self.contents()):
            headers.parse(data.data, rows[place], turns, channels)
        self.table[:] = rows

    def content(self, place: int) -> bytearray:
        """One file's bytes."""
        if place in self.apart:
            return self.apart[place]
        start = int(self.table[place, ADDRESS]) - self.buffer.ctypes.data
        return bytearray(self.buffer[start : start + self.table[place, LENGTH]].data)

    def contents(self) -> list[np.ndarray]:
        """A view of each file's bytes, which is empty for one that is unread."""
        views = self.heads(slice(None), LARGEST_BYTES)
        for place, data in self.apart.items():
            views[place] = np.frombuffer(data, np.uint8)
        return views

    def heads(self, places: np.ndarray | slice, most: int) -> list[np.ndarray]:
        """Views of the first `most` bytes of files that were read together."""
        addresses, lengths = self.table[places, ADDRESS], self.table[places, LENGTH]
        starts = addresses - self.buffer.ctypes.data
        ends = starts + np.minimum(lengths, most) * (addresses != 0)
        return list(map(self.buffer.__getitem__, map(slice, starts.tolist(), ends.tolist())))

    def skip(self, places: np.ndarray, count: int, sound: np.ndarray) -> None:
        """Let these files start `count` bytes later. Those that are not `sound` become unread."""
        read = sound & (self.table[places, ADDRESS] != 0)
        self.table[places, ADDRESS] = (self.table[places, ADDRESS] + count) * read
        self.table[places[read], LENGTH] -= count

    def take(self, places: np.ndarray) -> FileBatch:
        """Some of the files. No byte moves."""
        apart = {new: self.apart[old] for new, old in enumerate(places.tolist()) if old in self.apart}
        return FileBatch(self.table[places], self.buffer, apart, self.used)


def stamps_of(files: Ranges, workspace: Workspace) -> bytes | None:
    """The files' sizes and times of change, with no Python for any. None on a system that cannot tell them so."""
    statx = c_functions.addresses(None, "statx")
    if not (statx and _read_kernel() and (kernel := c_functions.kernel("gpufeed.io.kernels", "stamp_files"))):
        return None
    found = FileBatch.empty(len(files.starts))
    found.run(kernel, np.arange(len(found.table)), files, workspace, statx=statx[0])
    return found.table.tobytes() if found.table[:, 0].all() else None


@functools.cache
def _file_functions() -> dict[str, int]:
    names = "open", "lseek", "pread", "close"
    return dict(zip(names, c_functions.addresses(None, *names) or (), strict=False))


@functools.cache
def _checksum_function() -> int | None:
    found = c_functions.addresses("xxhash._xxhash", "XXH3_64bits_withSeed")
    return found[0] if found else None


@functools.cache
def _read_kernel() -> Callable[..., int] | None:
    usable = _file_functions() and sys.getfilesystemencoding() == "utf-8"
    return c_functions.kernel("gpufeed.io.kernels", "read_files") if usable else None
