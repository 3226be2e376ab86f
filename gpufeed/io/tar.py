"""List a plain tar file, and read its members in place. Nothing is ever extracted.

The standard library's reader is several times slower, and takes a damaged or missing header for the archive's end.
"""

from __future__ import annotations

import io
import os
import zlib
from array import array
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from PIL.ContainerIO import ContainerIO

from gpufeed.base.workspace import Workspace
from gpufeed.errors import DataError
from gpufeed.io import remote
from gpufeed.io.cache_folder import digest
from gpufeed.io.file_batch import FileBatch, stamps_of
from gpufeed.io.files import Files, Strings
from gpufeed.io.one_file import SMALL_BYTES, Judge
from gpufeed.io.urls import Url

_BLOCK = 512
_EMPTY_BLOCK = bytes(_BLOCK)
_LONGEST_EXTENSION = 1 << 20
_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"BZh9": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\3\4": "zip",
}
_FILE, _FOLDER, _LONG_NAME, _PAX, _OTHER_EXTENSIONS = b"0\x007", b"5", b"L", b"xX", b"gKV"


class Member(NamedTuple):
    name: str
    #: Where its data starts.
    offset: int
    size: int
    #: The CRC of its header, by which a read knows that the archive has not been rewritten.
    signature: int
    #: False for a link, a device or a sparse file, whose data is not stored as it is.
    plain: bool


def members(file: IO[bytes], shard: str) -> Iterator[Member]:
    """Everything in the archive but its folders. The caller may move in the file between members."""
    length, at, ended = file.seek(0, os.SEEK_END), 0, False
    extensions: dict[bytes, bytes] = {}
    while at < length:
        file.seek(at)
        header = file.read(_BLOCK)
        # Reading goes on after the end marker, because archives joined with `cat` hold more.
        ended = header == _EMPTY_BLOCK
        at += _BLOCK
        if ended:
            continue
        try:
            kind, size = header[156:157], _size(header)
            if kind in _LONG_NAME + _PAX + _OTHER_EXTENSIONS:
                extensions.update(_extension(kind, file.read(min(size, _LONGEST_EXTENSION))))
                name = None
            else:
                size = int(extensions.get(b"size", size))
                name = (extensions.get(b"path") or _name(header)).decode("utf-8", "surrogateescape")
            if size < 0:
                raise ValueError
        except ValueError:
            raise _unreadable(shard, header, at - _BLOCK) from None
        if at + size > length:
            raise DataError(f"{shard}: the shard is cut short, in the middle of {name or 'a header'}. Copy it again.")
        if name is not None:
            if kind != _FOLDER and not name.endswith("/"):
                sparse = any(key.startswith(b"GNU.sparse") for key in extensions)
                yield Member(name, at, size, zlib.crc32(header), kind in _FILE and not sparse)
            extensions = {}
        at += -(-size // _BLOCK) * _BLOCK
    if not ended:
        raise DataError(f"{shard}: the shard is cut short: after {length:,} bytes it has no end marker. Copy it again.")


def _size(header: bytes) -> int:
    """The size of what follows a header, or a ValueError if it is not one."""
    # The checksum counts its own eight bytes as spaces.
    if len(header) < _BLOCK or _octal(header[148:156]) != sum(header) - sum(header[148:156]) + 8 * ord(" "):
        raise ValueError
    size = int.from_bytes(header[125:136], "big") if header[124] == 0x80 else _octal(header[124:136])
    if size < 0:
        raise ValueError
    return size


def _octal(field: bytes) -> int:
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    prefix = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
    return prefix + b"/" + name if prefix else name


def _extension(kind: bytes, data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """What a special member says about the next one."""
    if kind == _LONG_NAME:
        yield b"path", data.partition(b"\0")[0]
    at = 0
    while kind in _PAX and at < len(data):
        space = data.index(b" ", at)
        end = at + int(data[at:space])
        if end <= space:
            raise ValueError
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        yield key, value
        at = end


def _unreadable(shard: str, header: bytes, at: int) -> DataError:
    if at:
        state = "cut short" if len(header) < _BLOCK else "damaged"
        return DataError(f"{shard}: the shard is {state} at byte {at:,}. Copy it again.")
    for start, name in _COMPRESSIONS.items():
        if header.startswith(start):
            return DataError(
                f"{shard}: it is compressed with {name}, so it cannot be read in place. Make it a plain tar."
            )
    return DataError(f"{shard}: not a tar file, or one that is damaged or cut short at its start. Copy it again.")


class TarShard(NamedTuple):
    #: As the user knows it, and where it is read: on disk, which may be a download, or at a pinned URL.
    name: str
    place: str | Url
    identity: bytes | None


def _status(shard: str | Url) -> list[int]:
    """A local file's size, and the second and nanosecond of its last change. A pinned URL is checked as it is read."""
    if isinstance(shard, Url) or not os.path.isfile(shard):
        return [0, 0, 0]
    status = os.stat(shard)
    return [status.st_size, *divmod(status.st_mtime_ns, 10**9)]


class TarFiles(Files):
    """Members of tar files, with no Python object for any."""

    def __init__(self, shards: list[TarShard]) -> None:
        self._shards = shards
        self._names, self._paths = Strings(), Strings(str(shard.place) for shard in shards)
        self._shard, self._offset, self._size, self._signature = array("I"), array("q"), array("q"), array("I")
        #: A shard that is built again may keep all its headers, so the file itself is compared too.
        self._statuses = np.array([_status(shard.place) for shard in shards], np.int64)
        self.remote = any(isinstance(shard.place, Url) for shard in shards)

    def append(self, shard: int, member: Member) -> None:
        self._names.append(member.name)
        self._shard.append(shard)
        self._offset.append(member.offset)
        self._size.append(member.size)
        self._signature.append(member.signature)

    def __len__(self) -> int:
        return len(self._shard)

    def name(self, row: int) -> str:
        return f"{self.holder(row)}/{self._names[row].removeprefix('./')}"

    def holder(self, row: int) -> str:
        return self._shards[self._shard[row]].name

    def identity(self, row: int) -> bytes | None:
        shard = self._shards[self._shard[row]].identity
        return shard and digest(shard, self._offset[row])

    def read(self, row: int) -> bytearray:
        return self.read_judged(row, None)

    def read_judged(self, row: int, judge: Judge | None) -> bytearray:
        offset, size, place = self._offset[row], self._size[row], self._shards[self._shard[row]].place
        try:
            # A handle for each read, as handles that are kept would be shared by threads and by forked workers.
            with self._fetched(row, place) if isinstance(place, Url) else open(place, "rb") as file:
                offset = _BLOCK if isinstance(place, Url) else offset
                file.seek(offset - _BLOCK)
                unchanged = zlib.crc32(file.read(_BLOCK)) == self._signature[row]
                if unchanged and judge is not None and size > SMALL_BYTES:
                    judge(ContainerIO(file, offset, size), self.name(row), size)
                    file.seek(offset)
                data = bytearray(size if unchanged else 0)
                complete = file.readinto(data) == size
            unchanged = unchanged and _status(place) == self._statuses[self._shard[row]].tolist()
        except remote.Changed:
            unchanged = complete = False
        except OSError as error:
            raise DataError(f"{self.name(row)}: its shard cannot be read ({error.strerror}). Restore it.") from None
        if not (unchanged and complete):
            raise DataError(f"{self.name(row)}: its shard has changed since it was indexed. Build the pipeline again.")
        return data

    def read_together(self, rows: np.ndarray, places: np.ndarray, batch: FileBatch, workspace: Workspace) -> None:
        """Each member is read with its header, which shows that the shard is still the one that was indexed."""
        if self.remote:
            return
        shards, offsets, sizes, signatures = (
            np.asarray(numbers)[rows].astype(np.int64)
            for numbers in (self._shard, self._offset, self._size, self._signature)
        )
        ranges = self._paths.as_ranges(shards, "")._replace(offsets=offsets - _BLOCK, lengths=sizes + _BLOCK)
        batch.read_ranges(places, ranges, workspace)
        found = list(map(zlib.crc32, batch.heads(places, _BLOCK)))  # type: ignore[arg-type]
        batch.skip(places, _BLOCK, (signatures == found) & self._are_unchanged(shards, workspace))

    def _are_unchanged(self, shards: np.ndarray, workspace: Workspace) -> np.ndarray:
        distinct, numbers = np.unique(shards, return_inverse=True)
        if stamps := stamps_of(self._paths.as_ranges(distinct, ""), workspace):
            now = np.frombuffer(stamps, np.int64).reshape(len(distinct), -1)[:, 1:4]
        else:
            now = np.array([_status(self._shards[shard].place) for shard in distinct], np.int64).reshape(-1, 3)
        return (now == self._statuses[distinct]).all(axis=1)[numbers]

    def stamps(self, rows: np.ndarray, workspace: Workspace) -> object:
        shards = np.asarray(self._shard)[rows].astype(np.int64)
        return stamps_of(self._paths.as_ranges(shards, ""), workspace) or super().stamps(rows, workspace)

    def _fetched(self, row: int, shard: Url) -> io.BytesIO:
        """The member and its header, in one request."""
        return io.BytesIO(remote.read(shard, self._offset[row] - _BLOCK, _BLOCK + self._size[row]))
