"""Open `.npy` files and `.npz` members in place, or read them whole. Nothing here loads a pickle."""

from __future__ import annotations

import contextlib
import functools
import io
import math
import os
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import numpy as np

from gpufeed.base.progress import progress
from gpufeed.errors import ConfigError, DataError, GpufeedError, suggest
from gpufeed.io.files import READ_ONLY

_ZIP_ENTRY = struct.Struct("<4s22xHH")
_CHUNK_BYTES, _LONGEST_HEADER = 1 << 24, 1 << 16
# Reading fewer bytes takes less time than another call.
_WORTH_SKIPPING = 1 << 16


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class MappedFile:
    """A file as it was when it was mapped. Reading the map of one that has shrunk ends the process with SIGBUS."""

    path: str
    size: int
    #: None where its owner may write through the map.
    modified: int | None

    @classmethod
    def under(cls, data: object, written: bool) -> MappedFile | None:
        """The file of which `data` is a view, if there is one."""
        while isinstance(data, np.ndarray) and not isinstance(data, np.memmap):
            data = data.base
        if not isinstance(data, np.memmap) or not data.filename or not os.path.isfile(data.filename):
            return None
        status = os.stat(data.filename)
        return cls(os.fspath(data.filename), status.st_size, None if written else status.st_mtime_ns)

    def require_unchanged(self) -> None:
        try:
            status = os.stat(self.path)
        except OSError:  # the map of a deleted file stays whole
            return
        if status.st_size != self.size or self.modified not in (None, status.st_mtime_ns):
            raise changed(self.path)


def changed(path: object) -> DataError:
    return DataError(
        f"{path}: the file has changed since it was opened, and it is read in place. "
        "Build the pipeline again, or save new data under another name."
    )


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except GpufeedError:
        raise
    except Exception as error:  # NumPy's header parser and zipfile raise nearly every type on damaged input
        reason = str(error)[:200].partition("\n")[0]
        raise DataError(f"{name}: the file is damaged or cut short ({reason}). Save it again.") from None


def open_array(path: Path, name: str, key: str | None, field: str) -> np.ndarray:
    """The array in a file: memory-mapped, unless it is compressed.

    In an archive it is the member `key`, else the one named like the `field`, else the only one.
    """
    with _reading(name), open(path, "rb") as file:
        if file.peek(2).startswith(b"PK"):
            return _open_member(path, name, file, key, field)
        if key is not None:
            raise ConfigError(f"{name} is one array, not an archive. Remove `key`.", key=("fields", field, "key"))
        header = _header(file, name, os.fstat(file.fileno()).st_size)
        return _map(path, header, file.tell())


def read_array(file: IO[bytes], name: str) -> np.ndarray:
    with _reading(name):
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        return _values(file, _header(file, name, size))


def read_member(file: IO[bytes], name: str, key: str | None, field: str) -> np.ndarray:
    with _reading(name), zipfile.ZipFile(file) as archive:
        info, name = _chosen(archive, name, key, field)
        with archive.open(info) as stream:
            return _values(stream, _header(stream, name, info.file_size))


def member_names(file: IO[bytes], name: str) -> list[str]:
    with _reading(name), zipfile.ZipFile(file) as archive:
        return list(_members(archive, name))


def read_lines(path: str, header: bytes, shape: tuple[int, ...], dtype: np.dtype, lines: slice) -> np.ndarray | None:
    """`array[:, lines]` of a whole file that starts with `header`. None for any other.

    Each system call hands the GIL away, so it makes as few as it can.
    """
    start, line = len(header), math.prod(shape[2:]) * dtype.itemsize
    plane, wanted = shape[1] * line, (lines.stop - lines.start) * line
    size = start + shape[0] * plane
    try:
        file = os.open(path, READ_ONLY)
        try:
            if plane - wanted < _WORTH_SKIPPING:
                data = os.read(file, size)
                whole = len(data) == size and data.startswith(header)
                return np.ndarray(shape, dtype, data, start)[:, lines] if whole else None
            if os.read(file, start) != header or os.fstat(file).st_size < size:
                return None
            parts = []
            for first in range(start + lines.start * line, size, plane):
                os.lseek(file, first, os.SEEK_SET)
                parts.append(os.read(file, wanted))
            return np.frombuffer(b"".join(parts), dtype).reshape(shape[0], lines.stop - lines.start, *shape[2:])
        finally:
            os.close(file)
    except (OSError, ValueError):
        return None


def header_for(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    """As numpy.save writes it for an array in C order."""
    described = {"descr": np.lib.format.dtype_to_descr(np.dtype(dtype.str)), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), described)
    return file.getvalue()


def as_bytes(values: np.ndarray) -> bytearray:
    return bytearray().join([header_for(values.shape, values.dtype), np.ravel(values).view(np.uint8).data])


@functools.lru_cache(256)
def _parsed(major: int, text: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parsing takes longer than reading a small sample, and the samples of a field share their header."""
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    return read(io.BytesIO(text))


def _values(stream: IO[bytes], header: _Header) -> np.ndarray:
    return np.frombuffer(stream.read(header.nbytes), header.dtype).reshape(header.shape, order=header.order)


def _header(file: IO[bytes], name: str, size: int) -> _Header:
    major, _ = np.lib.format.read_magic(file)
    length = file.read(2 if major == 1 else 4)
    shape, fortran, dtype = _parsed(major, length + file.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER)))
    if dtype.hasobject:
        raise DataError(
            f"{name}: it holds Python objects, which are a pickle, and pickles are never loaded. "
            "Save a numeric array whose samples have equal sizes."
        )
    header = _Header(shape, dtype, "F" if fortran else "C")
    if min(shape, default=0) < 0:
        raise ValueError(f"its header declares the shape {shape}")
    if header.nbytes > size - file.tell():
        raise DataError(
            f"{name}: the file is cut short. Its header declares {dtype}{list(shape)}, which is {header.nbytes:,} "
            f"bytes, but {size - file.tell():,} follow. Copy or save it again."
        )
    return header


def _map(path: Path, header: _Header, offset: int) -> np.ndarray:
    if not header.nbytes or not header.shape:
        return np.zeros(header.shape, header.dtype)  # it has no samples, which the caller words
    return np.memmap(path, header.dtype, "r", offset, header.shape, header.order)


def _members(archive: zipfile.ZipFile, name: str) -> dict[str, zipfile.ZipInfo]:
    members = {info.filename[:-4]: info for info in archive.infolist() if info.filename.endswith(".npy")}
    if not members:
        raise DataError(f"{name}: the archive holds no arrays. Use numpy.savez. Pickles are never loaded.")
    return members


def _chosen(archive: zipfile.ZipFile, name: str, key: str | None, field: str) -> tuple[zipfile.ZipInfo, str]:
    members = _members(archive, name)
    if key is None:
        key = next(iter(members)) if len(members) == 1 else field
    if key not in members:
        raise ConfigError(
            f"{name} has no array {key!r}. Give the field {field!r} a `key`. {suggest(key, members)}",
            key=("fields", field),
        )
    return members[key], f"{name}[{key!r}]"


def _open_member(path: Path, name: str, file: IO[bytes], key: str | None, field: str) -> np.ndarray:
    with zipfile.ZipFile(file) as archive:
        info, name = _chosen(archive, name, key, field)
        with archive.open(info) as stream:
            header = _header(stream, name, info.file_size)
            if info.compress_type != zipfile.ZIP_STORED:
                return _inflate(stream, header, name)
            skipped = stream.tell()
    file.seek(info.header_offset)
    _, name_length, extra_length = _ZIP_ENTRY.unpack(file.read(_ZIP_ENTRY.size))
    return _map(path, header, file.tell() + name_length + extra_length + skipped)


def _inflate(stream: IO[bytes], header: _Header, name: str) -> np.ndarray:
    import psutil

    if header.nbytes > psutil.virtual_memory().available:
        raise DataError(
            f"{name}: it is compressed, and its {header.nbytes:,} bytes do not fit in the free memory. "
            "Save it with numpy.save or numpy.savez, whose files are read in place."
        )
    data = np.empty(header.nbytes, np.uint8)
    with progress(f"Decompressing {name}", header.nbytes) as advance:
        for start in range(0, header.nbytes, _CHUNK_BYTES):
            part = data[start : start + _CHUNK_BYTES]
            part.data[:] = stream.read(len(part))
            advance(len(part))
    return data.view(header.dtype).reshape(header.shape, order=header.order)
