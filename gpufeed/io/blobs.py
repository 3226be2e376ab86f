"""Many values by key in one entry of the cache folder, which any number of processes read and add to at once.

`data` holds the values, and `index` a header and then a record for each. Both grow under a lock, and a record is
written after its value, so a killed writer leaves nothing that can be found. A checksum over the value, its record and
the entry's key exposes whatever else may happen to the files, so readers need no lock and writers no fsync.

Values are read, and not mapped: a mapped file that is cut short, or removed by another NFS client, ends the process
with SIGBUS. Processes share the system's page cache either way.
"""

from __future__ import annotations

import contextlib
import errno
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import xxhash
from filelock import FileLock

from gpufeed.base.process import ProcessBound
from gpufeed.errors import warn
from gpufeed.io.cache_folder import Entry, digest, entry_path, is_foreign, without_cache

#: It is part of the entry's name too, so that two versions of gpufeed do not keep rebuilding each other's files.
_FORMAT = b"gpufeed blobs 1\n"
#: The format, the entry's key, and 16 random bytes that change whenever the files start anew.
_HEADER = 48
#: How many whole numbers can be kept with each value.
NUMBERS = 8
_DESCRIPTION = [("key", "<u8", 2), ("slot", "<u8"), ("size", "<u8"), ("numbers", "<i4", NUMBERS)]
RECORD = np.dtype([*_DESCRIPTION, ("start", "<u8"), ("checksum", "<u8")])
_DESCRIBED = np.dtype(_DESCRIPTION).itemsize
_NO_KEY = bytes(16)
_LOCK_S, _POLL_S = 60, 0.002


class Blob(NamedTuple):
    #: A `digest`.
    key: bytes
    #: Its bytes, as uint8.
    data: np.ndarray
    numbers: Sequence[int] = (0,) * NUMBERS
    #: Unless it is 0, a later value with this number outdates this one, whose room is then taken back.
    slot: int = 0


class Blobs(ProcessBound):
    """If the folder cannot be used or is full, it warns, and goes on with what it has."""

    def __init__(self, kind: str, key: bytes, about: str, folder: Path | None = None) -> None:
        """With a `folder` it lies there and not in the cache folder, and its size is up to the caller."""
        super().__init__()
        self._naming, self._is_entry = (kind, digest(_FORMAT, key), about), folder is None
        self.path = folder or blobs_path(kind, key)
        if is_foreign(self.path):
            self.path = Path(os.devnull)  # nothing is found there, and the first `add` warns
        self._seed = xxhash.xxh3_64_intdigest(self._naming[1])
        self._index = _Index(self.path / "index", _FORMAT + self._naming[1])
        self._damaged: set[bytes] = set()
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._entry: Entry | None = None
        self._has_warned = self._has_refused = False
        self.has_room = True
        with contextlib.suppress(OSError), self._locked():  # a folder that cannot be written to can still be read
            self._compact()

    def disown(self) -> None:
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._index = _Index(self._index.path, self._index.start)

    @property
    def is_empty(self) -> bool:
        return not self.size

    def find(self, keys: Sequence[bytes | None]) -> tuple[np.ndarray, np.ndarray]:
        """A RECORD for each key, and which of them any process has added. Only `read` shows that a record is true."""
        wanted = np.frombuffer(b"".join(key or _NO_KEY for key in keys), "<u8").reshape(-1, 2)
        with self._reading:
            self._index.catch_up()
            records, found = self._index.look_up(wanted)
            foreign = self._index.is_foreign
        length = self.size
        beyond = found & ((records["size"] > length) | (records["start"] > length - records["size"]))
        if foreign or beyond.any():
            self._note_damage(records[beyond])
        return records, found & ~beyond

    def read(self, records: np.ndarray, out: np.ndarray) -> list[bool]:
        """Put the values one after another into `out`. Gives which of them are whole."""
        whole, at, view = [], 0, out.data
        rows = zip(*(records[name].tolist() for name in ("start", "size", "checksum")), strict=True)
        # A handle for each call, as one that is kept would be shared by threads and by forked workers.
        with contextlib.suppress(OSError), open(self.path / "data", "rb", buffering=0) as file:
            for (start, size, checksum), seed in zip(rows, self._seeds(records), strict=True):
                file.seek(start)
                value, at = view[at : at + size], at + size
                whole.append(file.readinto(value) == size and xxhash.xxh3_64_intdigest(value, seed) == checksum)
        whole += [False] * (len(records) - len(whole))
        if not all(whole):
            self._note_damage(records[~np.array(whole)])
        return whole

    def get(self, key: bytes | None) -> np.ndarray | None:
        records, found = self.find([key])
        value = np.empty(int(records["size"][0]) if found[0] else 0, np.uint8)
        return value if found[0] and self.read(records, value)[0] else None

    def add(self, blobs: Sequence[Blob], replaces: bool = False) -> None:
        """Unless it `replaces` them, those that another process has added in the meantime are left out."""
        if not (self.has_room and blobs):
            return
        blobs = list({blob.key: blob for blob in blobs}.values())
        described = [(np.frombuffer(one.key, "<u8"), one.slot, one.data.nbytes, one.numbers, 0, 0) for one in blobs]
        records = np.array(described, RECORD)
        seeds = self._seeds(records)
        records["checksum"] = [xxhash.xxh3_64_intdigest(one.data.data, next(seeds)) for one in blobs]
        with self._writing:
            for cleared_before in (False, True):
                try:
                    if self.has_room:
                        with self._locked() as entry:
                            self._append(entry, blobs, records, replaces)
                    return
                except OSError as error:
                    if cleared_before or not isinstance(error, FileNotFoundError):
                        self.has_room = False
                        warn(f"The loader goes on without keeping more on disk, as {without_cache(error)}")

    def can_take(self, size: int) -> bool:
        """Whether `size` more bytes fit, for values that are of use only together. Smaller ones may still fit."""
        try:
            with self._writing, self._locked() as entry:
                if entry is not None:
                    entry.make_room(size)
        except OSError as error:
            if self.has_room and not self._has_refused:
                warn(f"Some samples are not kept on disk, as {without_cache(error)}")
            self._has_refused = True
            return False
        return self.has_room

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Entry | None]:
        if not self._is_entry:
            with FileLock(self.path / "lock").acquire(_LOCK_S, _POLL_S):
                yield None
            return
        if self._entry is None or self._entry.is_removed:
            self._entry = Entry(*self._naming)
        with self._entry.lock().acquire(_LOCK_S, _POLL_S):
            yield self._entry

    def _append(self, entry: Entry | None, blobs: list[Blob], records: np.ndarray, replaces: bool) -> None:
        """As many as fit, and then the OSError."""
        _, found = self.find([blob.key for blob in blobs])
        with open(self.path / "data", "ab", buffering=0) as data, open(self._index.path, "ab", buffering=0) as index:
            if not self._index.header or index.tell() < _HEADER:
                data.truncate(0)
                self._begin(index)
            elif torn := (index.tell() - _HEADER) % RECORD.itemsize:  # by a writer that was killed
                index.truncate(index.tell() - torn)
            for place, blob in enumerate(blobs):
                if replaces or not found[place] or blob.key in self._damaged:
                    if entry is not None:
                        entry.make_room(blob.data.nbytes + RECORD.itemsize)
                    records["start"][place] = _write(data, blob.data.data)
                    _write(index, records[place].tobytes())
                    self._damaged.discard(blob.key)

    def _begin(self, index: IO[bytes]) -> None:
        index.truncate(0)
        _write(index, self._index.start + os.urandom(_HEADER - len(self._index.start)))

    def _compact(self) -> None:
        """Close the gaps, if outdated values and what killed writers left take more than a third of the file.

        It needs no second copy. The index is empty meanwhile, so a kill only loses the values.
        """
        self.find([])
        records, length = self._index.current(), self.size
        records = records[(records["size"] <= length) & (records["start"] <= length - records["size"])]
        if int(records["size"].sum()) >= length * 2 // 3:
            return
        with open(self.path / "data", "r+b") as data, open(self._index.path, "ab", buffering=0) as index:
            self._begin(index)
            end = 0
            for place, (start, size) in enumerate(records[["start", "size"]].tolist()):
                if start != end:
                    data.seek(start)
                    value = data.read(size)
                    data.seek(end)
                    data.write(value)
                records["start"][place], end = end, end + size
            data.truncate(end)
            _write(index, records.tobytes())

    @property
    def size(self) -> int:
        """The bytes of all values."""
        with contextlib.suppress(OSError):
            return os.stat(self.path / "data").st_size
        return 0

    def _seeds(self, records: np.ndarray) -> Iterator[int]:
        raw = records.tobytes()
        starts = range(0, len(raw), RECORD.itemsize)
        return (xxhash.xxh3_64_intdigest(raw[at : at + _DESCRIBED], self._seed) for at in starts)

    def _note_damage(self, records: np.ndarray) -> None:
        """Files that have been cleared or compacted since the records were found are not damaged."""
        with self._reading:
            self._index.catch_up()
            now, listed = self._index.look_up(records["key"])
            still = records[listed & (now == records)]
            self._damaged.update(key.tobytes() for key in still["key"])
            damaged = self._index.is_foreign or (len(still) and os.path.exists(self.path / "data"))
            is_news, self._has_warned = damaged and not self._has_warned, bool(damaged or self._has_warned)
        if is_news:
            warn(f"Some of the cache in {self.path} is damaged, and is made again.")


def blobs_path(kind: str, key: bytes) -> Path:
    return entry_path(kind, digest(_FORMAT, key))


def _write(file: IO[bytes], value: bytes | memoryview) -> int:
    """Append all of it or nothing, and give where it starts."""
    view, written = memoryview(value), 0
    try:
        while written < len(view):
            if not (count := file.write(view[written:])):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            written += count
    except OSError:
        if written:
            file.truncate(file.tell() - written)
        raise
    return file.tell() - written


class _Index:
    """The records of an index file, in a few sorted arrays, so that millions take no Python objects."""

    def __init__(self, path: Path, start: bytes) -> None:
        self.path, self.start = path, start
        #: Empty unless the file is there, and is this entry's.
        self.header, self.is_foreign = b"", False
        #: The first halves of keys, in order, and their records. Each run is newer and smaller than the one before.
        self._runs: list[tuple[np.ndarray, np.ndarray]] = []
        self._count = 0

    def catch_up(self) -> None:
        try:
            with open(self.path, "rb") as file:
                header, count = file.read(_HEADER), (file.seek(0, os.SEEK_END) - _HEADER) // RECORD.itemsize
                header = header if count >= 0 else b""  # it is just starting anew
                ours = header.startswith(self.start)
                if header != self.header or count < self._count:
                    self.header, self._runs, self._count = header if ours else b"", [], 0
                self.is_foreign = bool(header) and not ours
                file.seek(_HEADER + self._count * RECORD.itemsize)
                new = file.read((count - self._count) * RECORD.itemsize) if ours else b""
        except OSError:
            self.header, self.is_foreign, self._runs, self._count, new = b"", False, [], 0, b""
        if records := len(new) // RECORD.itemsize:
            self._count += records
            self._extend(np.frombuffer(new, RECORD, records))

    def _extend(self, records: np.ndarray) -> None:
        while self._runs and len(self._runs[-1][0]) <= 2 * len(records):
            records = np.concatenate([self._runs.pop()[1], records])
        records = records.take(records["key"][:, 0].argsort(kind="stable"))
        self._runs.append((records["key"][:, 0].copy(), records))

    def look_up(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The last record of each of the (N, 2) keys, and which have one."""
        result, found = np.zeros(len(keys), RECORD), np.zeros(len(keys), bool)
        for halves, records in self._runs:
            near = records.take(halves.searchsorted(keys[:, 0], "right") - 1)
            same = (near["key"] == keys).all(axis=1)
            result[same], found = near[same], found | same
        return result, found & keys.any(axis=1)

    def current(self) -> np.ndarray:
        """The records that no later one outdates, in the order of their values."""
        if not self._runs:
            return np.empty(0, RECORD)
        slots, halves, starts = (
            np.concatenate([records[name] for _, records in self._runs]) for name in ("slot", "key", "start")
        )
        latest_first = starts.argsort()[::-1]
        _, kept = np.unique(np.where(slots != 0, slots, halves[:, 0])[latest_first], return_index=True)
        return np.concatenate([records for _, records in self._runs]).take(latest_first[np.sort(kept)[::-1]])
