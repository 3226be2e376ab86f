"""From a file's bytes to UTF-8, whatever the compression and the encoding."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib

from gpufeed.errors import DataError
from gpufeed.sources.tables import limits

_STEP = 1 << 22
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"BZh91AY": "a bzip2 archive",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"\x93NUMPY": "a NumPy array, which the `arrays` source reads",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"ARROW1\0": "a Feather file",
    b"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces with the data",
}


def to_utf8(data: bytes, name: str, encoding: str | None, notes: list[str]) -> bytes:
    """The text in `data` as valid UTF-8 without a byte-order mark. A clean file is not copied."""
    if data.startswith(b"\x1f\x8b"):
        data = _gunzip(data, name)
        notes.append("It is compressed with gzip.")
    for start, what in _OTHER_FORMATS.items():
        if data.startswith(start):
            raise DataError(f"{name}: this is {what}. Give a CSV file (plain or gzip) or a Parquet file.")
    if encoding is None:
        encoding = _guess(data, name)
        if encoding:
            notes.append(f"Its text is read as {encoding} (`encoding`).")
    if encoding:
        try:
            data = data.decode(encoding).encode()
        except UnicodeError as error:
            line = line_at(data, getattr(error, "start", 0))
            raise DataError(
                f"{name}, row {line}: the text is not valid {encoding}. "
                "Set `encoding` to the one that the file was saved with, or save it again as UTF-8."
            ) from None
    if (at := data.find(b"\0")) >= 0:
        raise DataError(
            f"{name}, row {line_at(data, at)}: a NUL byte, so the file is damaged or is not text. Export it again."
        )
    # A tool that reads the mark as text, and writes one of its own, leaves two.
    return data.removeprefix(codecs.BOM_UTF8).removeprefix(codecs.BOM_UTF8)


def line_at(data: bytes, offset: int) -> int:
    """The number, from 1, of the line that holds a byte."""
    return 1 + (data.count(b"\n", 0, offset) or data.count(b"\r", 0, offset))


def _gunzip(data: bytes, name: str) -> bytes:
    limit = max(limits.FREE_UNPACKED, limits.MAX_EXPANSION * len(data))
    unpacked = io.BytesIO()
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            while part := file.read(_STEP):
                unpacked.write(part)
                limits.check_memory(2 * unpacked.tell(), f"{name}: reading it", "Use a part of it.")
                if unpacked.tell() > limit:
                    raise DataError(
                        f"{name}: it unpacks to more than {limits.MAX_EXPANSION} times its size. "
                        "If it is a real table, unpack it first."
                    )
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{name}: the gzip data is damaged or cut short ({error}). Restore the file.") from None
    return unpacked.getvalue()


def _guess(data: bytes, name: str) -> str | None:
    """The encoding, or None for UTF-8."""
    for mark, encoding in _BOMS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[0:2000:2].count(0), data[1:2000:2].count(0)
    if max(even, odd) > min(len(data), 2000) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    if data.isascii() or _is_utf8(data):
        return None
    text = data.decode(errors="replace")
    broken = text.count("\ufffd")
    mostly_utf8 = len(text) - len(text.encode("ascii", "ignore")) >= 2 * broken
    if mostly_utf8 or data.startswith(codecs.BOM_UTF8):
        return "utf-8"
    # Western words never have four accented letters in a row, and words in other scripts mostly do.
    if b"\0" not in data and (word := re.search(rb"[\x80-\xff]{4,}", data)):
        raise DataError(
            f"{name}, row {line_at(data, word.start())}: {word.group()[:12]!r} is neither UTF-8 nor Western "
            "European text. Set `encoding`, such as cp1251, shift_jis, gbk or euc_kr, or save the file as UTF-8."
        )
    return "windows-1252"


def _is_utf8(data: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for start in range(0, len(data), _STEP):
            decoder.decode(data[start : start + _STEP], final=start + _STEP >= len(data))
    except UnicodeDecodeError:
        return False
    return True
