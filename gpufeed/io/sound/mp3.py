"""How much an MP3 holds by its frames. libsndfile goes by the Xing header, or else guesses from the first frame."""

from __future__ import annotations

import io
import os
import re
from typing import IO, Any, NamedTuple

_XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)
_ID3V1_BYTES = 128
#: The samples that a decoder may drop at the ends, and how close it guesses the length at a constant bitrate.
_MARGINS, _GUESS = 4 * 1152, 0.99
#: Layer III's kilobits a second in MPEG-1 and in the later versions, and the rates of each version, by their codes.
_FIRST_BITRATES = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_LATER_BITRATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_RATES = {3: (44100, 48000, 32000, 0), 2: (22050, 24000, 16000, 0), 0: (11025, 12000, 8000, 0), 1: (0, 0, 0, 0)}


class Content(NamedTuple):
    #: Whether the file has a Xing header, whether it is smaller than that says, and whether it ends inside a frame.
    has_xing: bool
    lacks_bytes: bool
    ends_in_frame: bool
    #: In the frames up to the first thing that is none. 0 if the Xing header fits the file, as they are not counted.
    samples: int

    def exceeds(self, length: int) -> bool:
        """Whether a decoder that stops after `length` samples leaves out more than its margins."""
        return length < (self.samples - _MARGINS) * _GUESS


class Lengthened(io.RawIOBase):
    """A file that goes on with zeros, so that a guess from its size and the highest bitrate is still long enough."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, file.seek(0, os.SEEK_END) * max(_LATER_BITRATES) // _LATER_BITRATES[1]

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(self._size + offset) if whence == os.SEEK_END else self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        buffer[:] = self._file.read(len(buffer)).ljust(len(buffer), b"\0")
        return len(buffer)


def content(file: IO[bytes]) -> Content:
    """What the headers of its frames tell. Nothing is decoded."""
    size, start = file.seek(0, os.SEEK_END), 0
    file.seek(0)
    while skipped := _tag_bytes(file.read(10)):
        file.seek(start := start + skipped)
    file.seek(start)
    xing = _XING.search(file.read(64))
    stated = int.from_bytes(xing[1], "big") if xing else 0
    if xing and size - start - stated in (0, _ID3V1_BYTES):
        return Content(True, False, False, 0)
    samples = 0
    while True:
        file.seek(start)
        header = file.read(10)
        if skipped := _tag_bytes(header):  # files that were joined keep theirs
            start += skipped
        elif frame := _frame(header):
            start, samples = start + frame[0], samples + frame[1]
            if start > size:
                return Content(bool(xing), size < stated, True, samples)
        else:
            return Content(bool(xing), size < stated, len(header) < 3 and header.startswith(b"\xff"), samples)


def _tag_bytes(header: bytes) -> int:
    """The size of the ID3 tag that starts with these ten bytes, or 0."""
    if header.startswith(b"ID3"):
        return 10 + sum(byte << shift for byte, shift in zip(header[6:], (21, 14, 7, 0), strict=False))
    return _ID3V1_BYTES if header.startswith(b"TAG") else 0


def _frame(header: bytes) -> tuple[int, int] | None:
    """The bytes and the samples of the Layer III frame that starts so, if one does."""
    if len(header) < 3 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return None
    version = header[1] >> 3 & 3
    bitrates, samples = (_FIRST_BITRATES, 1152) if version == 3 else (_LATER_BITRATES, 576)
    bitrate, rate, padding = bitrates[header[2] >> 4], _RATES[version][header[2] >> 2 & 3], header[2] >> 1 & 1
    return (samples * 125 * bitrate // rate + padding, samples) if bitrate and rate else None
