"""Read an image file's header far enough to know its size, and whether it is a plain JPEG or PNG.

Only plain files go to the fast decoders. All others are left to Pillow, so that odd files give the same pixels on every
engine. The functions here run as they are on a `memoryview`, and `io/kernels.py` also compiles them for raw memory.
They read only through `number`, which checks its bounds, so no header can lead them outside their file.
"""

from __future__ import annotations

from typing import Any

#: The columns of a table of files. Reading fills in the first two, and `parse` the others. The size is as stored,
#: `ORIENTATION` is EXIF's, and `SCAN` is where the pixels of a JPEG start.
ADDRESS, LENGTH, FORMAT, HEIGHT, WIDTH, CHANNELS, ORIENTATION, SCAN = range(8)
COLUMNS = 8
#: The values of `FORMAT`.
ODD, JPEG, PNG = range(3)

_START_OF_SCAN, _EXIF_OR_XMP = 0xFFDA, 0xFFE1
_ORIENTATION_TAG, _SHORT = 0x0112, 3


def _spelled(text: bytes) -> int:
    return int.from_bytes(text, "big")


_EXIF, _INTEL, _MOTOROLA = map(_spelled, (b"Exif\0\0", b"II*\0", b"MM\0*"))
_XMP_START, _XMP_END, _UPRIGHT, _ALSO_UPRIGHT = map(_spelled, (b"tiff:Ori", b"entation", b'="1"', b">1<"))
_PNG_START, _PNG_HEADER, _PNG_END = map(_spelled, (b"\x89PNG\r\n\x1a", b"\n\0\0\0\rIHD", b"IEND\xaeB`\x82"))
_IHDR, _EXIF_CHUNK, _TRNS, _ACTL, _ITXT, _ZTXT = map(_spelled, (b"IHDR", b"eXIf", b"tRNS", b"acTL", b"iTXt", b"zTXt"))
_TEXT, _RAW_PROFILE = map(_spelled, (b"tEXt", b"Raw prof"))


def header_of(data: bytes | bytearray, turns: bool) -> list[int]:
    """The row of one file whose colour is wanted."""
    row = [0] * COLUMNS
    row[LENGTH] = len(data)
    parse(data, row, turns, 3)
    return row


def parse(data: Any, row: Any, turns: int, channels: int) -> None:
    """Fill in a file's `row`. `turns` says whether EXIF counts, and `channels` are those that are wanted."""
    row[ORIENTATION] = 1
    row[FORMAT] = JPEG if is_plain_jpeg(data, row, turns) else PNG if is_plain_png(data, row, channels) else ODD


def number(data: Any, at: int, size: int, end: int) -> int:
    """The big-endian number in `size` bytes, or -1 if they do not lie before `end`."""
    if at < 0 or at + size > end:
        return -1
    value = 0
    while size:
        value, at, size = value * 256 + data[at], at + 1, size - 1
    return value


def is_plain_jpeg(data: Any, row: Any, turns: int) -> bool:
    """GPU decoders fill in a truncated file without a word, so one without an end marker is not plain."""
    length, at, frames, exifs, xmp_turns = row[LENGTH], 2, 0, 0, False
    if number(data, 0, 2, length) != 0xFFD8 or number(data, length - 2, 2, length) != 0xFFD9:
        return False
    while number(data, at, 2, length) != _START_OF_SCAN:
        marker, start, end = number(data, at, 2, length), at + 4, at + 2 + number(data, at + 2, 2, length)
        if not start <= end <= length:
            return False
        if 0xFFC0 <= marker <= 0xFFC2:
            frames += 1 if number(data, start, 1, end) == 8 else 2
            row[HEIGHT], row[WIDTH] = number(data, start + 1, 2, end), number(data, start + 3, 2, end)
            row[CHANNELS] = number(data, start + 5, 1, end)
        elif marker == _EXIF_OR_XMP and turns:
            if number(data, start, 6, end) == _EXIF:
                row[ORIENTATION], exifs = exif_orientation(data, start + 6, end), exifs + 1
            xmp_turns = xmp_turns or has_xmp_turn(data, start, end)
        elif not (0xFFE0 <= marker <= 0xFFEF or marker in (0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE)):
            return False
        at = end
    row[SCAN] = at + 2
    clear = exifs < 2 and row[ORIENTATION] > (1 if xmp_turns else 0)
    return clear and frames == 1 and row[HEIGHT] > 0 and row[WIDTH] > 0 and row[CHANNELS] in (1, 3)


def exif_orientation(data: Any, start: int, end: int) -> int:
    """From 1 to 8, or 0 if the block is so odd that only Pillow can tell what Pillow would make of it."""
    order = number(data, start, 4, end)
    if order not in (_INTEL, _MOTOROLA):
        return 0
    entry = start + exif_number(data, start + 4, 4, end, order) + 2
    last = entry + 12 * exif_number(data, entry - 2, 2, end, order)
    if not start + 10 <= entry <= last <= end:
        return 0
    orientation, sound = 0, True
    while entry < last:
        kind, count = exif_number(data, entry + 2, 2, end, order), exif_number(data, entry + 4, 4, end, order)
        if exif_number(data, entry, 2, end, order) == _ORIENTATION_TAG:
            if orientation or not sound or kind != _SHORT or count != 1:
                return 0
            value = exif_number(data, entry + 8, 2, end, order)
            orientation = value if 1 <= value <= 8 else 1
        size = count * (1 if kind < _SHORT else 2 if kind == _SHORT else 4 if kind == 4 else 8)
        # Pillow gives up at an entry whose values lie beyond the block.
        sound = sound and (size <= 4 or start + exif_number(data, entry + 8, 4, end, order) + size <= end)
        entry += 12
    return orientation if orientation else 1


def exif_number(data: Any, at: int, size: int, end: int, order: int) -> int:
    """As `number`, in the byte order of an EXIF block."""
    value = number(data, at, size, end)
    if order == _MOTOROLA or value < 0:
        return value
    swapped = 0
    while size:
        swapped, value, size = swapped * 256 + (value & 255), value >> 8, size - 1
    return swapped


def has_xmp_turn(data: Any, at: int, end: int) -> bool:
    """Whether the text names an orientation other than upright, which Pillow follows if EXIF has none."""
    while at < end:
        if number(data, at, 1, end) == _XMP_START >> 56:  # noqa: SIM102
            if number(data, at, 8, end) == _XMP_START and number(data, at + 8, 8, end) == _XMP_END:
                return number(data, at + 16, 4, end) != _UPRIGHT and number(data, at + 16, 3, end) != _ALSO_UPRIGHT
        at += 1
    return False


def is_plain_png(data: Any, row: Any, channels: int) -> bool:
    """Colour is only plain where colour is wanted, as libpng has weights of its own for turning it to grey."""
    length, at = row[LENGTH], 33
    if number(data, 0, 7, length) != _PNG_START or number(data, 7, 8, length) != _PNG_HEADER:
        return False
    if number(data, 12, 4, length) != _IHDR or number(data, length - 8, 8, length) != _PNG_END:
        return False
    row[WIDTH], row[HEIGHT], kind = (
        number(data, 16, 4, length),
        number(data, 20, 4, length),
        number(data, 24, 2, length),
    )
    row[CHANNELS] = 1 if kind == 0x0800 else 3 if kind == 0x0802 else 0
    while at + 8 <= length:
        if number(data, at + 4, 4, length) in (_IHDR, _EXIF_CHUNK, _TRNS, _ACTL, _ITXT, _ZTXT):
            return False
        if number(data, at + 4, 4, length) == _TEXT and number(data, at + 8, 8, length) == _RAW_PROFILE:
            return False
        at += 12 + number(data, at, 4, length)
    interlaced = number(data, 28, 1, length) != 0
    return 0 < row[CHANNELS] <= channels and 0 < row[HEIGHT] < 2**31 and 0 < row[WIDTH] < 2**31 and not interlaced


FUNCTIONS = (number, is_plain_jpeg, exif_orientation, exif_number, has_xmp_turn, is_plain_png)
