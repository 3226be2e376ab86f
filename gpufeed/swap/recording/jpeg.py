"""Tell from a JPEG's structure that decoding it will not fail, so that the decoding can wait.

libjpeg fills in damaged image data without an error. It fails only at a bad table, or at a marker that is out of place.
"""

from __future__ import annotations

import functools
import io
import re

import numpy as np
import xxhash
from PIL import JpegImagePlugin

from gpufeed.io.headers import FORMAT, JPEG, ORIENTATION, header_of
from gpufeed.swap.recording.hooks import recording_in
from gpufeed.swap.recording.records import Recording
from gpufeed.swap.recording.steps import PixelSource

_START, _END, _SCAN = b"\xff\xd8", b"\xff\xd9", 0xDA
_FRAMES, _TABLES, _COMMENTS = (0xC0, 0xC1, 0xC2), (0xC4, 0xDB, 0xDD), (*range(0xE0, 0xF0), 0xFE)
#: Within image data, 0xFF is followed by a zero or by the number of a restart.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7]")
_ONE_PIXEL, _LONGEST_SIDE = b"\0\1\0\1", 65500


def jpeg_source(recording: Recording, data: bytes, name: str = "", upright: bool = False) -> PixelSource | None:
    """The source for a file that is whole, plain and large enough to record. With `upright`, EXIF may not turn it."""
    if (found := _outline(data)) is None:
        return None
    outline, height, width, channels, length = found
    if height * width < recording.least_pixels or not _decodes(outline):
        return None
    if upright and ((row := header_of(data[:length], turns=True))[FORMAT], row[ORIENTATION]) != (JPEG, 1):
        return None
    key = None if recording.kept is None else xxhash.xxh3_128_digest(data)
    return PixelSource("jpeg", height, width, channels, np.frombuffer(data, np.uint8, length), name, key)


def _outline(data: bytes) -> tuple[bytes, int, int, int, int] | None:
    """Walk a JPEG's markers. Returns None if it is not whole and plain.

    Otherwise returns a copy for a single pixel and without image data, and the file's height, width, channels and
    length.
    """
    parts, frame, at = [_START], b"", 2
    while data.startswith(_START) and data[at : at + 2] != _END:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        if not at + 4 <= end <= len(data) or data[at] != 0xFF:
            return None
        if (marker := data[at + 1]) in _FRAMES and not frame:
            frame = data[at:end]
            parts += [frame[:5], _ONE_PIXEL, frame[9:]]
        elif marker in _TABLES or marker == _SCAN:
            parts.append(data[at:end])
        elif marker not in _COMMENTS:
            return None
        if marker == _SCAN:
            if (following := _MARKER.search(data, end)) is None:
                return None
            end = following.start()
        at = end
    height, width = int.from_bytes(frame[5:7], "big"), int.from_bytes(frame[7:9], "big")
    if len(frame) < 10 or frame[9] not in (1, 3) or not (0 < height <= _LONGEST_SIDE and 0 < width <= _LONGEST_SIDE):
        return None
    return b"".join([*parts, _END]), height, width, frame[9], at + 2


@functools.lru_cache(maxsize=256)
def _decodes(outline: bytes) -> bool:
    """Whether libjpeg accepts an outline's tables and their order. Most files of a dataset share theirs."""
    try:
        with recording_in(None):
            JpegImagePlugin.JpegImageFile(io.BytesIO(outline)).load()
    except Exception:
        return False
    return True
