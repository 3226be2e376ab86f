"""Read one whole file, from disk or from a server."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import IO

from gpufeed.errors import DataError
from gpufeed.io import remote
from gpufeed.io.urls import Url

#: A file of up to this size is read without a look at its header.
SMALL_BYTES = 1 << 20
#: Raises a DataError if a large file should not be read whole. It gets the open file, its name and its size.
Judge = Callable[[IO[bytes], str, int], None]


def judged(data: bytearray, name: str, judge: Judge | None) -> bytearray:
    """For a file that has had to be fetched whole."""
    if judge is not None and len(data) > SMALL_BYTES:
        judge(io.BytesIO(data), name, len(data))
    return data


def read_file(path: str | Url, judge: Judge | None = None) -> bytearray:
    """A file's bytes, in a buffer that torch can wrap without a copy."""
    if isinstance(path, Url):
        return judged(bytearray(remote.read(path)), str(path), judge)
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= SMALL_BYTES:
                return bytearray(file.read(SMALL_BYTES))
            if judge is not None:
                judge(file, path, size)
                file.seek(0)
            data = bytearray(size)
            del data[file.readinto(data) :]
            return data
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from None


def unreadable(path: str, error: Exception) -> DataError:
    """The error to raise for a file that the system could not open or read."""
    if isinstance(error, FileNotFoundError):
        return DataError(f"{path}: the file is not there. Restore it, or correct the path that names it.")
    reason = getattr(error, "strerror", None) or error
    return DataError(f"{path}: cannot be read ({reason}). Check that it is a file that you may read.")
