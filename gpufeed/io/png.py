"""The chunks of a PNG file."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from typing import IO

from PIL import PngImagePlugin

START, END = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"
HEADER = START + b"\0\0\0\rIHDR"
_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
#: The texts in which Pillow looks for an orientation.
_ORIENTING = (b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")


def size(file: IO[bytes]) -> tuple[int, int] | None:
    """The width and height, if the file is a PNG."""
    head = file.read(len(HEADER) + 8)
    return struct.unpack_from(">II", head, len(HEADER)) if head.startswith(HEADER) else None


def chunks(data: bytearray) -> Iterator[tuple[bytes, int, int]]:
    """Each chunk's kind, and where it starts and ends. Its content starts 8 bytes in."""
    at = len(START)
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        yield kind, at, at + 12 + length
        at += 12 + length


def without_metadata(data: bytearray) -> bytearray:
    """Pillow refuses a whole image for a colour profile or a text that unpacks to more than a megabyte."""
    view = memoryview(data)
    kept = (
        view[start:end]
        for kind, start, end in chunks(data)
        if kind not in _METADATA or (data.startswith(_ORIENTING, start + 8) and _is_small(kind, data[start + 8 : end]))
    )
    return bytearray().join([START, *kept])


def _is_small(kind: bytes, content: bytearray) -> bool:
    rest = content.partition(b"\0")[2]
    packed = rest[1:] if kind == b"zTXt" else rest[2:].split(b"\0", 2)[-1]
    try:
        text = zlib.decompressobj().decompress(packed, PngImagePlugin.MAX_TEXT_CHUNK)
    except zlib.error:  # it is not compressed
        return len(content) < PngImagePlugin.MAX_TEXT_MEMORY
    return len(text) < PngImagePlugin.MAX_TEXT_CHUNK
