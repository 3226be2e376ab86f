"""Tell a video file that has been cut short, which FFmpeg would give as a shorter video."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import IO

from gpufeed.io.sound.containers import ogg_tail
from gpufeed.io.video.container import damaged

_MATROSKA_SEGMENT, _MATROSKA_CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
#: The kinds of MPEG-TS: the bytes from one packet's first, which is a G, to the next one's and to its own end.
_TS_PACKETS = ((188, 188), (192, 188), (204, 204))


def require_whole(file: IO[bytes], name: str, format_name: str) -> None:
    """Refuse a file that ends before its headers say, or inside one of its parts. `format_name` is FFmpeg's."""
    size, end_of = file.seek(0, os.SEEK_END), _ENDS.get(format_name.partition(",")[0])
    if end_of is not None and (end := end_of(file, size)) > size:
        raise damaged(name, f"it has {size:,} bytes of at least {end:,}")


def _read(file: IO[bytes], start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)


def _end_of_mp4(file: IO[bytes], size: int) -> int:
    """Where the last of its boxes with frames or their tables ends. Phones append other things after them."""
    start = end = 0
    while start + 8 <= size:
        header = _read(file, start, 16)
        length = int.from_bytes(header[:4], "big")
        length = int.from_bytes(header[8:], "big") if length == 1 else length
        if length < 8:  # it goes on to the end of the file
            break
        start += length
        if header[4:8] in (b"mdat", b"moov", b"moof"):
            end = start
    return end


def _end_of_matroska(file: IO[bytes], size: int) -> int:
    """Where its segment ends. In a file that was written live, that has no size, and its last element counts.

    An element starts with its kind and its size. The first set bit of each tells how many bytes it has.
    """
    start = 0
    while start < size:
        header = _read(file, start, 12).ljust(12, b"\x80")
        if (kind_bytes := 9 - header[0].bit_length()) > 4 or not header[kind_bytes]:
            return 0
        kind, size_bytes = header[:kind_bytes], 9 - header[kind_bytes].bit_length()
        unknown = (1 << 7 * size_bytes) - 1
        length = int.from_bytes(header[kind_bytes : kind_bytes + size_bytes], "big") & unknown
        start += kind_bytes + size_bytes
        if length == unknown and kind in (_MATROSKA_SEGMENT, _MATROSKA_CLUSTER):  # its own elements follow
            continue
        start += length
        if kind == _MATROSKA_SEGMENT:
            break
    return start


def _end_of_avi(file: IO[bytes], size: int) -> int:
    length = _read(file, 4, 4)
    return 0 if length == b"\xff" * 4 else 8 + int.from_bytes(length, "little")


def _end_of_asf(file: IO[bytes], size: int) -> int:
    properties = _read(file, 0, 4096).partition(_ASF_FILE_PROPERTIES)[2]
    is_broadcast = int.from_bytes(properties[72:73], "little") & 1
    return 0 if is_broadcast else int.from_bytes(properties[24:32], "little")


def _end_of_flv(file: IO[bytes], size: int) -> int:
    """Where the last of its tags ends. Each holds sound, video or a script, and follows the size of the one before."""
    end = int.from_bytes(_read(file, 5, 4), "big")
    while (header := _read(file, end + 4, 4))[:1] in (b"\x08", b"\x09", b"\x12"):
        end += 4 + 11 + int.from_bytes(header[1:], "big")
    return end


def _end_of_ts(file: IO[bytes], size: int) -> int:
    """Where the last of its packets ends, or 0 if something else follows them."""
    tail = _read(file, max(size - 1024, 0), 1024)
    ends = (
        size - back + length
        for distance, length in _TS_PACKETS
        for back in range(1, distance + 1)
        if not tail[-back::-distance].strip(b"G")
    )
    return min(ends, default=0)


def _end_of_gif(file: IO[bytes], size: int) -> int:
    """Where its last byte, which marks the end, would have to be. Each block holds a chain of counted pieces."""

    def palette_bytes(at: int) -> int:
        flags = int.from_bytes(_read(file, at, 1), "little")
        return 6 << (flags & 7) if flags & 0x80 else 0

    start = 13 + palette_bytes(10)
    while (kind := _read(file, start, 1)) in (b"!", b","):  # an extension, or a picture
        start += 2 if kind == b"!" else 11 + palette_bytes(start + 9)
        while count := int.from_bytes(_read(file, start, 1), "little"):
            start += 1 + count
        start += 1
    return start + 1


def _end_of_ogg(file: IO[bytes], size: int) -> int:
    return size + 1 if ogg_tail(file) is None else size


#: By FFmpeg's name of a format, what finds the least size of the whole file.
_ENDS: dict[str, Callable[[IO[bytes], int], int]] = {
    "mov": _end_of_mp4,
    "matroska": _end_of_matroska,
    "avi": _end_of_avi,
    "asf": _end_of_asf,
    "flv": _end_of_flv,
    "mpegts": _end_of_ts,
    "gif": _end_of_gif,
    "ogg": _end_of_ogg,
}
