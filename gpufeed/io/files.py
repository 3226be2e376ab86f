"""Lists of files that hold no Python object per file."""

from __future__ import annotations

import io
import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from gpufeed.base.workspace import Workspace
from gpufeed.io import locations
from gpufeed.io.file_batch import FileBatch, Ranges, stamps_of
from gpufeed.io.headers import ADDRESS, LENGTH
from gpufeed.io.one_file import Judge, judged, read_file, unreadable
from gpufeed.io.urls import Url

#: A batch first gets this much room for each file. If that proves too little, it is read again.
_USUAL_BYTES = 1 << 19

READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class Strings:
    """Many strings in one buffer."""

    def __init__(self, strings: Iterable[str] = ()) -> None:
        self._text = bytearray()
        self._ends = array("q", [0])
        for string in strings:
            self.append(string)

    def append(self, string: str) -> None:
        self._text += string.encode("utf-8", "surrogatepass")
        self._ends.append(len(self._text))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> str:
        return self._text[self._ends[row] : self._ends[row + 1]].decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def as_ranges(self, rows: np.ndarray, root: str) -> Ranges:
        """The whole files that these rows name."""
        ends = np.frombuffer(self._ends, np.int64)
        return Ranges(root, np.frombuffer(self._text, np.uint8), ends[rows], ends[rows + 1])

    def holds(self, text: str) -> bool:
        """A quick look, which may also find `text` across two strings."""
        return text.encode() in self._text


class Files(ABC):
    """Encoded files by number. Any thread may read them."""

    #: Whether `read` waits for a server, so that a loader calls it ahead of decoding, and may keep what it gives.
    remote = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, row: int) -> str:
        """What messages and the `path` field call the file."""

    @abstractmethod
    def read(self, row: int) -> bytearray:
        """The file's bytes, or a DataError that names it."""

    def read_judged(self, row: int, judge: Judge) -> bytearray:
        """As `read`, for lists that can show a file to `judge` first."""
        return self.read(row)

    def open(self, row: int) -> IO[bytes]:
        """The file, to seek in and to close, or a DataError that names it. One on disk is not read whole."""
        return io.BytesIO(self.read(row))

    def read_together(  # noqa: B027
        self, rows: np.ndarray, places: np.ndarray, batch: FileBatch, workspace: Workspace
    ) -> None:
        """Read what can be read with no Python for each file, into these `places` of the batch. It raises nothing."""

    def read_batch(self, rows: np.ndarray, judge: Judge, workspace: Workspace) -> tuple[FileBatch, dict[int, str]]:
        """As many of the leading rows as make one piece, and why some of those cannot be read, by place."""
        batch = FileBatch.empty(len(rows), min(len(rows) * _USUAL_BYTES, workspace.piece_bytes))
        self.read_together(rows, np.arange(len(rows)), batch, workspace)
        if batch.room < (needed := min(int(batch.used[0]), workspace.piece_bytes)):
            batch = FileBatch.empty(len(rows), needed)
            self.read_together(rows, np.arange(len(rows)), batch, workspace)
        count = min(int(batch.table[:, LENGTH].cumsum().searchsorted(workspace.piece_bytes)) + 1, len(rows))
        failures: dict[int, str] = {}
        if unread := (batch.table[:count, ADDRESS] == 0).nonzero()[0].tolist():
            contents, failures, stop = workspace.read_within(
                lambda place: self.read_judged(int(rows[place]), judge), unread, len
            )
            count = stop or count
            for place, data in contents.items():
                batch.add(place, data)
        if count < len(rows):
            batch = batch.take(np.arange(count))
        return batch, {place: reason for place, reason in failures.items() if place < count}

    def location(self, row: int) -> str | Url:
        """For a list of whole files: what `read_file` takes."""
        return self.name(row)

    def holder(self, row: int) -> str:
        """The path or the URL of what holds the file."""
        return self.name(row)

    def stamp(self, row: int) -> tuple[int, int] | None:
        """A value that changes when the file does."""
        try:
            status = os.stat(self.holder(row))
        except (OSError, ValueError):
            return None
        return status.st_mtime_ns, status.st_size

    def stamps(self, rows: np.ndarray, workspace: Workspace) -> object:
        """A value that changes when one of these files does."""
        return list(map(self.stamp, rows.tolist()))

    def identity(self, row: int) -> bytes | None:
        """A `digest` that no other content has, in any run. Without one, nothing of the file is kept on disk."""
        return None

    def gave_other_version(self, row: int) -> bool:
        """Whether `read` has given other content than `identity` stands for, of which nothing may be kept then."""
        return False


class Paths(Files):
    """Files on disk, each named relative to `root` or absolutely."""

    def __init__(self, names: Iterable[str] | Strings, root: str | os.PathLike[str] = "") -> None:
        self._names = names if isinstance(names, Strings) else Strings(names)
        self._root = os.fspath(root)

    def __len__(self) -> int:
        return len(self._names)

    def name(self, row: int) -> str:
        return os.path.join(self._root, self._names[row])

    def read(self, row: int) -> bytearray:
        return read_file(self.name(row))

    def read_judged(self, row: int, judge: Judge) -> bytearray:
        return read_file(self.name(row), judge)

    def open(self, row: int) -> IO[bytes]:
        try:
            return open(self.name(row), "rb")
        except (OSError, ValueError) as error:
            raise unreadable(self.name(row), error) from None

    def read_together(self, rows: np.ndarray, places: np.ndarray, batch: FileBatch, workspace: Workspace) -> None:
        batch.read_ranges(places, self._names.as_ranges(rows, self._root), workspace)

    def stamps(self, rows: np.ndarray, workspace: Workspace) -> object:
        return stamps_of(self._names.as_ranges(rows, self._root), workspace) or super().stamps(rows, workspace)

    def identity(self, row: int) -> bytes | None:
        return locations.identity(self.name(row))


class JoinedFiles(Files):
    """Some rows of each of several lists."""

    def __init__(self, pieces: list[tuple[Files, np.ndarray]]) -> None:
        self._files = [files for files, _ in pieces]
        self._owners = np.repeat(np.arange(len(pieces), dtype=np.int32), [len(rows) for _, rows in pieces])
        self._rows = np.concatenate([rows for _, rows in pieces])
        self.remote = any(files.remote for files in self._files)

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, row: int) -> str:
        return self._files[self._owners[row]].name(int(self._rows[row]))

    def read(self, row: int) -> bytearray:
        return self._files[self._owners[row]].read(int(self._rows[row]))

    def read_judged(self, row: int, judge: Judge) -> bytearray:
        return self._files[self._owners[row]].read_judged(int(self._rows[row]), judge)

    def open(self, row: int) -> IO[bytes]:
        return self._files[self._owners[row]].open(int(self._rows[row]))

    def read_together(self, rows: np.ndarray, places: np.ndarray, batch: FileBatch, workspace: Workspace) -> None:
        owners = self._owners[rows]
        for owner in np.unique(owners).tolist():
            own = owners == owner
            self._files[owner].read_together(self._rows[rows[own]], places[own], batch, workspace)

    def holder(self, row: int) -> str:
        return self._files[self._owners[row]].holder(int(self._rows[row]))

    def identity(self, row: int) -> bytes | None:
        return self._files[self._owners[row]].identity(int(self._rows[row]))

    def gave_other_version(self, row: int) -> bool:
        return self._files[self._owners[row]].gave_other_version(int(self._rows[row]))


class FilesThrough(Files):
    """The files of another list, which a subclass reads in a way of its own."""

    def __init__(self, inner: Files) -> None:
        self.inner, self.remote = inner, inner.remote

    def __len__(self) -> int:
        return len(self.inner)

    def name(self, row: int) -> str:
        return self.inner.name(row)

    def read_judged(self, row: int, judge: Judge) -> bytearray:
        return judged(self.read(row), self.name(row), judge)

    def holder(self, row: int) -> str:
        return self.inner.holder(row)

    def identity(self, row: int) -> bytes | None:
        return self.inner.identity(row)

    def gave_other_version(self, row: int) -> bool:
        return self.inner.gave_other_version(row)
