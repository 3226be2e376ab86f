"""Open `.npy` files and `.npz` members in place. Nothing here loads a pickle."""

from __future__ import annotations

import math
import os
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import numpy as np

from gpufeed.base.progress import progress
from gpufeed.errors import ConfigError, DataError, GpufeedError, suggest

_ZIP_ENTRY = struct.Struct("<4s22xHH")
_CHUNK_BYTES = 1 << 24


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
            raise DataError(
                f"{self.path}: the file has changed since it was opened, and it is read in place. "
                "Build the pipeline again, or save new data under another name."
            )


def open_array(path: Path, key: str | None, field: str) -> np.ndarray:
    """The array in a file: memory-mapped, unless it is compressed.

    In an archive it is the member `key`, else the one named like the `field`, else the only one.
    """
    try:
        with open(path, "rb") as file:
            start = file.read(6)
            file.seek(0)
            if start.startswith(b"PK"):
                return _member(path, file, key, field)
            if start != np.lib.format.MAGIC_PREFIX:
                raise DataError(f"{path}: not a .npy or .npz file. Write it with numpy.save. Pickles are never loaded.")
            if key is not None:
                raise ConfigError(f"{path} is one array, not an archive. Remove `key`.", key=("fields", field, "key"))
            header = _header(file, str(path), os.fstat(file.fileno()).st_size)
            return _map(path, header, file.tell())
    except GpufeedError:
        raise
    except PermissionError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from None
    except Exception as error:  # NumPy's header parser and zipfile raise nearly every type on damaged input
        reason = str(error)[:200].partition("\n")[0]
        raise DataError(f"{path}: the file is damaged or cut short ({reason}). Save it again.") from None


def _header(file: IO[bytes], name: str, size: int) -> _Header:
    major, _ = np.lib.format.read_magic(file)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read(file)
    if dtype.hasobject:
        raise DataError(
            f"{name}: it holds Python objects, which are a pickle, and pickles are never loaded. "
            "Save a numeric array whose samples have equal sizes."
        )
    header = _Header(shape, dtype, "F" if fortran else "C")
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


def _member(path: Path, file: IO[bytes], key: str | None, field: str) -> np.ndarray:
    with zipfile.ZipFile(file) as archive:
        members = {info.filename[:-4]: info for info in archive.infolist() if info.filename.endswith(".npy")}
        if not members:
            raise DataError(f"{path}: the archive holds no arrays. Use numpy.savez. Pickles are never loaded.")
        if key is None:
            key = next(iter(members)) if len(members) == 1 else field
        if key not in members:
            raise ConfigError(
                f"{path} has no array {key!r}. Give the field {field!r} a `key`. {suggest(key, members)}",
                key=("fields", field),
            )
        info, name = members[key], f"{path}[{key!r}]"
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
