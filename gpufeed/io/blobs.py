"""Many values by key in one entry of the cache folder, which any number of processes read and add to at once.

`data` holds the values, and `index` a record for each. Both only grow, under a lock, and a record is written after its
value, so a killed writer leaves nothing that can be found. A checksum over the value, its key and the entry's key
exposes whatever else may happen to the files.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from gpufeed.base.process import ProcessBound
from gpufeed.errors import warn
from gpufeed.io.cache_folder import Entry, digest, without_cache

_FORMAT = 1
#: How many whole numbers can be kept with each value.
NUMBERS = 8
_RECORD = np.dtype(
    [("key", "S16"), ("start", "<u8"), ("size", "<u8"), ("checksum", "<u8"), ("numbers", "<i4", NUMBERS)]
)
_LOCK_S, _POLL_S = 60, 0.002


class Blob(NamedTuple):
    key: bytes
    #: Its bytes: when it is found, a view of the mapped file.
    data: np.ndarray
    numbers: Sequence[int] = (0,) * NUMBERS
    checksum: int = 0


class Blobs(ProcessBound):
    """If the folder cannot be used or is full, it warns, and goes on with what it has."""

    def __init__(self, kind: str, key: bytes, about: str) -> None:
        super().__init__()
        self._key, self._records = digest(_FORMAT, key), _Records()
        self._map = np.empty(0, np.uint8)
        self._mapped_file = 0
        self._damaged: set[bytes] = set()
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._entry: Entry | None = None
        self.has_room = True
        try:
            self._entry = Entry(kind, self._key, about)
        except OSError as error:
            self._give_up(error)

    def disown(self) -> None:
        self._reading, self._writing, self._records = threading.Lock(), threading.Lock(), _Records()

    def find(self, keys: Sequence[bytes | None]) -> list[Blob | None]:
        """The values that any process has added. Each must pass `is_intact` before it is used."""
        with self._reading:
            self._catch_up()
            records, mapped = [self._records.get(key) if key else None for key in keys], self._map
        return [
            Blob(key, mapped[record[1] : record[1] + record[2]], record[4].tolist(), record[3])
            if key and record
            else None
            for key, record in zip(keys, records, strict=True)
        ]

    def is_intact(self, blob: Blob) -> bool:
        if self._checksum(blob) == blob.checksum:
            return True
        if not self._damaged and self._entry:
            warn(f"Some of the cache in {self._entry.path} is damaged, and is made again.")
        self._damaged.add(blob.key)
        return False

    def get(self, key: bytes | None) -> np.ndarray | None:
        (blob,) = self.find([key])
        return blob.data if blob and self.is_intact(blob) else None

    def add(self, blobs: Sequence[Blob]) -> None:
        """Those that another process has added in the meantime are left out."""
        if not (self.has_room and self._entry and blobs):
            return
        sealed = {blob.key: blob._replace(checksum=self._checksum(blob)) for blob in blobs}
        with self._writing:
            try:
                with self._entry.lock().acquire(_LOCK_S, _POLL_S):
                    found = zip(sealed.values(), self.find([*sealed]), strict=True)
                    new = [blob for blob, old in found if self.has_room and (old is None or blob.key in self._damaged)]
                    self._append(self._entry, new)
            except OSError as error:
                self._give_up(error)

    def _append(self, entry: Entry, blobs: list[Blob]) -> None:
        """As many as fit, and then the OSError."""
        records = []
        with open(entry.path / "data", "ab") as data, open(entry.path / "index", "ab") as index:
            try:
                for blob in blobs:
                    entry.make_room(blob.data.nbytes + _RECORD.itemsize)
                    start = data.tell()
                    data.write(blob.data.data)
                    data.flush()
                    records.append((blob.key, start, blob.data.nbytes, blob.checksum, blob.numbers))
            finally:
                if torn := index.tell() % _RECORD.itemsize:  # by a writer that was killed
                    index.truncate(index.tell() - torn)
                index.write(np.array(records, _RECORD).tobytes())

    def _catch_up(self) -> None:
        """Read the records that are new. The file is mapped anew if it has changed, as a shorter one means SIGBUS."""
        if self._entry is None:
            return
        try:
            self._records.read_on(self._entry.path / "index")
            status = os.stat(self._entry.path / "data")
            if (status.st_ino, status.st_size) != (self._mapped_file, len(self._map)):
                self._map, self._mapped_file = np.empty(0, np.uint8), status.st_ino
                with open(self._entry.path / "data", "rb") as file, contextlib.suppress(ValueError):  # it is empty
                    self._map = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        except OSError:
            self._records, self._map = _Records(), np.empty(0, np.uint8)

    def _checksum(self, blob: Blob) -> int:
        seed = int.from_bytes(digest(self._key, blob.key, [*blob.numbers])[:8], "little")
        return xxhash.xxh3_64_intdigest(blob.data.data, seed)

    def _give_up(self, error: OSError) -> None:
        if self.has_room:
            self.has_room = False
            warn(f"The loader goes on without keeping more on disk, as {without_cache(error)}")


class _Records:
    """The last record of each key. Most lie in one sorted array, so that millions take no Python objects."""

    def __init__(self) -> None:
        self._sorted, self._keys = np.empty(0, _RECORD), np.empty(0, "S16")
        self._recent: dict[bytes, Any] = {}
        self._read = 0

    def get(self, key: bytes) -> Any:
        key = key.rstrip(b"\0")  # as NumPy holds it
        if key in self._recent:
            return self._recent[key]
        at = self._keys.searchsorted(key, "right") - 1  # type: ignore[call-overload]
        return self._sorted[at].item() if at >= 0 and self._keys[at] == key else None

    def read_on(self, path: os.PathLike[str]) -> None:
        count = os.stat(path).st_size // _RECORD.itemsize
        if count < self._read:
            raise OSError("the index has been replaced")
        if count == self._read:
            return
        new = np.fromfile(path, _RECORD, count - self._read, offset=self._read * _RECORD.itemsize)
        self._read += len(new)
        if len(self._recent) + len(new) <= max(4096, len(self._sorted) // 16):
            self._recent.update((record[0], record) for record in new.tolist())
            return
        every = np.concatenate([self._sorted, np.array([*self._recent.values()], _RECORD), new])
        self._sorted, self._recent = every[every["key"].argsort(kind="stable")], {}
        self._keys = np.ascontiguousarray(self._sorted["key"])
