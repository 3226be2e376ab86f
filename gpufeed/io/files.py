"""Lists of files that hold no Python object per file."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable

import numpy as np

from gpufeed.errors import DataError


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


class Files(ABC):
    """Encoded files by number. Any thread may read them."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, row: int) -> str:
        """What messages and the `path` field call the file."""

    @abstractmethod
    def read(self, row: int) -> bytearray:
        """The file's bytes, or a DataError that names it."""

    def holder(self, row: int) -> str:
        """The path on disk that holds the file."""
        return self.name(row)

    def stamp(self, row: int) -> tuple[int, int] | None:
        """A value that changes when the file does."""
        try:
            status = os.stat(self.holder(row))
        except (OSError, ValueError):
            return None
        return status.st_mtime_ns, status.st_size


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


class JoinedFiles(Files):
    """Some rows of each of several lists."""

    def __init__(self, pieces: list[tuple[Files, np.ndarray]]) -> None:
        self._files = [files for files, _ in pieces]
        self._owners = np.repeat(np.arange(len(pieces), dtype=np.int32), [len(rows) for _, rows in pieces])
        self._rows = np.concatenate([rows for _, rows in pieces])

    def __len__(self) -> int:
        return len(self._rows)

    def name(self, row: int) -> str:
        return self._files[self._owners[row]].name(int(self._rows[row]))

    def read(self, row: int) -> bytearray:
        return self._files[self._owners[row]].read(int(self._rows[row]))

    def holder(self, row: int) -> str:
        return self._files[self._owners[row]].holder(int(self._rows[row]))


def read_file(path: str) -> bytearray:
    """A file's bytes, in a buffer that torch can wrap without a copy."""
    try:
        with open(path, "rb", buffering=0) as file:
            return bytearray(file.readall())
    except FileNotFoundError:
        raise DataError(f"{path}: the file is not there. Restore it, or correct the path that names it.") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"{path}: cannot be read ({reason}). Check that it is a file that you may read.") from None
