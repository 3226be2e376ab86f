"""Tell a video file that has been cut short, which FFmpeg would give as a shorter video."""

from __future__ import annotations

import os
from typing import IO

from gpufeed.io.video.container import damaged

_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


def require_whole(file: IO[bytes], name: str, format_name: str) -> None:
    """Refuse a file that ends before its headers say. `format_name` is FFmpeg's."""
    size, declared = file.seek(0, os.SEEK_END), 0
    file.seek(0)
    head = file.read(128)
    if format_name.startswith("mov"):
        declared = _end_of_boxes(file, size)
    elif format_name.startswith("matroska"):
        declared = _end_of_segment(head)
    elif format_name == "avi" and head[4:8] != b"\xff" * 4:
        declared = 8 + int.from_bytes(head[4:8], "little")
    if declared > size:
        raise damaged(name, f"it has {size:,} bytes of at least {declared:,}")


def _end_of_boxes(file: IO[bytes], size: int) -> int:
    """Where the last of an MP4's boxes with frames or their tables ends. Phones append other things after them."""
    start = end = 0
    while start + 8 <= size:
        file.seek(start)
        header = file.read(16)
        length = int.from_bytes(header[:4], "big")
        length = int.from_bytes(header[8:], "big") if length == 1 else length
        if length < 8:  # it goes on to the end of the file
            break
        start += length
        if header[4:8] in (b"mdat", b"moov", b"moof"):
            end = start
    return end


def _end_of_segment(head: bytes) -> int:
    """Where a Matroska file's content ends, or 0 if it was written live and does not say.

    The size's first set bit tells how many bytes it has, and a size of all ones is unknown.
    """
    field = head.partition(_MATROSKA_SEGMENT)[2]
    if not field or not field[0]:
        return 0
    count = 9 - field[0].bit_length()
    unknown = (1 << 7 * count) - 1
    size = int.from_bytes(field[:count], "big") & unknown
    return 0 if size == unknown else len(head) - len(field) + count + size
