"""Images whose bytes are in a table, read one at a time and in any order.

Parquet gives a row only with its whole page, which in the hub's files is a hundred images or more. So the first read
of a row group copies its images into the cache folder, where each can be read alone. Arrow tables are read in place.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from filelock import FileLock

from gpufeed.base.workspace import Workspace
from gpufeed.errors import DataError, warn, without_secrets
from gpufeed.io import locations
from gpufeed.io.cache_folder import Entry, digest, without_cache
from gpufeed.io.file_batch import FileBatch
from gpufeed.io.files import Files, Strings
from gpufeed.io.headers import ADDRESS
from gpufeed.io.locations import Location
from gpufeed.io.one_file import Judge
from gpufeed.io.urls import Url
from gpufeed.sources.tables.places import Places

#: An unpacked row group starts with one of these for each row: where its bytes start, their number, and their hash.
_ENTRY = struct.Struct("<QQQ")
#: How many row groups a machine unpacks at once. Each holds a page in memory.
_LOCKS = 8
_BATCH_ROWS, _BUFFER_BYTES = 64, 2**20
#: What row groups may take in memory where they cannot be unpacked.
_HELD_BYTES = 2**28


@dataclass(frozen=True, eq=False)
class InTable:
    """A column of a table that is in memory, or that Arrow maps. The table is kept, as it may pickle by its file."""

    table: Any
    column: int
    #: Whether every row is known to have bytes.
    complete: bool
    #: The table's rows in the order in which they are shown. None means all.
    order: np.ndarray | None = None

    def read(self, row: int) -> bytearray:
        return bytearray(self._bytes(row))

    def identity(self, row: int) -> bytes:
        """No file stands for the table, and hashing an image takes far less time than decoding it."""
        return xxhash.xxh3_128_digest(self._bytes(row))

    def _bytes(self, row: int) -> Any:
        cell = self.table.column(self.column)[row if self.order is None else int(self.order[row])]
        return _buffer(cell["bytes"] if cell.is_valid and pa.types.is_struct(cell.type) else cell)


@dataclass(frozen=True, eq=False)
class InParquet:
    """A column of one Parquet file."""

    place: Location
    identity: bytes | None
    #: The path of its bytes, such as `image.bytes`.
    column: str
    #: Whether every row is known to have bytes.
    complete: bool
    #: The number of rows in each row group, and about how many bytes they hold.
    lengths: tuple[int, ...]
    sizes: tuple[int, ...]

    def values(self, group: int) -> Iterator[pa.Array]:
        import pyarrow.parquet

        try:
            found = locations.info(self.place)
            if found is None or locations.identity(self.place, found) != self.identity:
                raise DataError(f"{self.place}: it has changed or gone since it was opened. Build the pipeline again.")
            with locations.open_file(self.place, found) as file:
                parquet = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                count = 0
                for batch in parquet.iter_batches(_BATCH_ROWS, [group], [self.column], use_threads=False):
                    count += len(cells := batch.column(0))
                    yield pc.struct_field(cells, "bytes") if pa.types.is_struct(cells.type) else cells
                if count != self.lengths[group]:
                    raise ValueError(f"it has {count} rows and not {self.lengths[group]}")
        except (pa.ArrowException, OSError, ValueError) as error:
            raise DataError(f"{self.place}: row group {group} is damaged or cut short ({error}). Restore it.") from None


class _Unpacked:
    """The row groups of a table's Parquet files, each as a file in one entry of the cache folder."""

    def __init__(self, shards: Sequence[InParquet], about: str) -> None:
        self._groups = [(shard, group) for shard in shards for group in range(len(shard.lengths))]
        self._starts = [0, *itertools.accumulate(shard.lengths[group] for shard, group in self._groups)]
        self._start_array, self._file_names = np.array(self._starts), Strings(map(str, range(len(self._groups))))
        self._key = digest(*((shard.identity or os.urandom(16), shard.column) for shard in shards))
        self._about = about
        self._entry: Entry | None = None
        self._has_room: bool | None = None
        self._held: dict[int, pa.ChunkedArray] = {}

    def read(self, row: int) -> bytearray:
        number = bisect.bisect_right(self._starts, row) - 1
        try:
            self._entry = self._entry or Entry("unpacked", self._key, self._about)
            if (data := self._stored(self._entry.path, number, row)) is not None:
                return data
            if self._has_room is not False:
                return self._unpack(self._entry, number, row)
        except OSError as error:
            if self._has_room is not False:
                warn(f"{self._about}: reading one image now reads its whole row group, as {without_cache(error)}")
            self._has_room = False
        return bytearray(_buffer(self._in_memory(number)[row - self._starts[number]]))

    def read_together(self, rows: np.ndarray, places: np.ndarray, batch: FileBatch, workspace: Workspace) -> None:
        """From the groups that have been unpacked: first each row's entry, and then the bytes that it points to."""
        if (entry := self._entry) is None:
            return
        numbers = self._start_array.searchsorted(rows, "right") - 1
        files = self._file_names.as_ranges(numbers, str(entry.path))
        entries, offsets = (
            FileBatch.empty(len(rows), _ENTRY.size * len(rows)),
            _ENTRY.size * (rows - self._start_array[numbers]),
        )
        entries.read_ranges(np.arange(len(rows)), files._replace(offsets=offsets, lengths=_ENTRY.size), workspace)
        found = entries.table[:, ADDRESS].nonzero()[0]
        if len(found):
            starts, sizes, hashes = np.concatenate(entries.heads(found, _ENTRY.size)).view("<i8").reshape(-1, 3).T
            seeds = np.frombuffer(self._key[:8], "<i8") ^ rows[found]
            files = files._replace(starts=files.starts[found], ends=files.ends[found])
            ranges = files._replace(offsets=starts, lengths=sizes.clip(0), checksums=hashes, seeds=seeds)
            batch.read_ranges(places[found], ranges, workspace)

    def shard(self, row: int) -> InParquet:
        return self._groups[bisect.bisect_right(self._starts, row) - 1][0]

    def identity(self, row: int) -> bytes | None:
        number = bisect.bisect_right(self._starts, row) - 1
        shard, group = self._groups[number]
        return shard.identity and digest(shard.identity, shard.column, group, row - self._starts[number])

    def _stored(self, folder: Path, number: int, row: int) -> bytearray | None:
        """None if the group's file is not there, or is damaged."""
        with contextlib.suppress(OSError, struct.error), open(f"{folder}{os.sep}{number}", "rb", buffering=0) as file:
            file.seek(_ENTRY.size * (row - self._starts[number]))
            start, size, hashed = _ENTRY.unpack(file.read(_ENTRY.size))
            if start + size <= file.seek(0, os.SEEK_END):
                file.seek(start)
                file.readinto(data := bytearray(size))
                return data if self._hash(data, row) == hashed else None
        return None

    def _unpack(self, entry: Entry, number: int, row: int) -> bytearray:
        if not entry.path.is_dir():  # the cache has been cleared
            self._entry, self._has_room = (entry := Entry("unpacked", self._key, self._about)), None
        if self._has_room is None:
            with entry.lock():
                if self._has_room is None:
                    there = set(os.listdir(entry.path))
                    wanted = (
                        shard.sizes[at] for name, (shard, at) in enumerate(self._groups) if str(name) not in there
                    )
                    entry.make_room(sum(wanted))
                    self._has_room = True
        with FileLock(entry.path / f"lock {number % _LOCKS}").acquire(poll_interval=0.002):
            if (data := self._stored(entry.path, number, row)) is None:
                unfinished = entry.path / f"unfinished {number % _LOCKS}"
                try:
                    data = self._write(unfinished, number, row)
                    os.replace(unfinished, entry.path / str(number))
                finally:
                    unfinished.unlink(missing_ok=True)
        return data

    def _write(self, path: Path, number: int, wanted: int) -> bytearray:
        """Gives the bytes of the row `wanted`."""
        (shard, group), entries, found = self._groups[number], bytearray(), bytearray()
        start = _ENTRY.size * shard.lengths[group]
        with open(path, "wb") as file:
            file.seek(start)
            for row, cell in enumerate(itertools.chain.from_iterable(shard.values(group)), self._starts[number]):
                data = _buffer(cell)
                entries += _ENTRY.pack(start, len(data), self._hash(data, row))
                start += file.write(data)
                found = bytearray(data) if row == wanted else found
            file.seek(0)
            file.write(entries)
        return found

    def _hash(self, data: Any, row: int) -> int:
        """The bytes of another row or another table do not pass for this one's."""
        return xxhash.xxh3_64_intdigest(data, int.from_bytes(self._key[:8], "little") ^ row)

    def _in_memory(self, number: int) -> pa.ChunkedArray:
        if (cells := self._held.get(number)) is None:
            shard, group = self._groups[number]
            cells = pa.chunked_array(list(shard.values(group)))
            # Under a shuffle, no group is more worth keeping than those that are held already.
            full = sum(held.nbytes for held in self._held.values()) > _HELD_BYTES
            self._held = dict(list(self._held.items())[: -1 if full else None]) | {number: cells}
        return cells

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_entry": None, "_held": {}}


class EmbeddedImages(Files):
    """The `rows` of a column. A row that has no bytes is the file of its number among the `named` ones."""

    def __init__(
        self, stores: Sequence[Any], places: Places, rows: np.ndarray, paths: Strings, named: Files, noun: str
    ) -> None:
        self._noun = noun
        self._places, self._rows, self._paths, self._named = places, rows, paths, named
        shards = [store for store in stores if isinstance(store, InParquet)]
        self._store: _Unpacked | InTable = _Unpacked(shards, places.name) if shards else stores[0]
        self._complete = all(store.complete for store in stores)
        self.remote = any(isinstance(shard.place, Url) for shard in shards) or (named.remote and not self._complete)

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, row: int) -> str:
        path = os.path.basename(without_secrets(self._paths[row]))
        return self._places(int(self._rows[row])) + (f", {path}" if path else "")

    def stored_paths(self, rows: np.ndarray) -> list[str]:
        """What the table calls these images, or else where they are."""
        return [self._paths[row] or self.name(row) for row in rows.tolist()]

    def read(self, row: int) -> bytearray:
        return self.read_judged(row, lambda file, name, size: None)

    def read_judged(self, row: int, judge: Judge) -> bytearray:
        if data := self._store.read(int(self._rows[row])):
            return data
        if not self._may_be_named(row):
            raise DataError(f"{self.name(row)}: it has no {self._noun}. Remove the row.")
        try:
            return self._named.read_judged(row, judge)
        except DataError as error:
            raise type(error)(f"{self.name(row)}: it holds no bytes, only the path {error}") from None

    def read_together(self, rows: np.ndarray, places: np.ndarray, batch: FileBatch, workspace: Workspace) -> None:
        if isinstance(self._store, _Unpacked):
            self._store.read_together(self._rows[rows].astype(np.int64), places, batch, workspace)

    def holder(self, row: int) -> str:
        if isinstance(self._store, InTable):
            return self._places.name
        return str(self._store.shard(int(self._rows[row])).place)

    def stamp(self, row: int) -> tuple[int, int] | None:
        """Bytes are read as they were when the table was opened, or not at all."""
        return self._named.stamp(row) if self._may_be_named(row) else None

    def gave_other_version(self, row: int) -> bool:
        return self._may_be_named(row) and self._named.gave_other_version(row)

    def stamps(self, rows: np.ndarray, workspace: Workspace) -> object:
        return None if self._complete else super().stamps(rows, workspace)

    def identity(self, row: int) -> bytes | None:
        own = self._store.identity(int(self._rows[row]))
        if own is None or not self._may_be_named(row):
            return own
        named = self._named.identity(row)
        return digest(own, named) if named or self._store.read(int(self._rows[row])) else None

    def _may_be_named(self, row: int) -> bool:
        return not self._complete and bool(self._paths[row])


def _buffer(cell: pa.Scalar) -> Any:
    return cell.as_buffer() if cell.is_valid else b""
