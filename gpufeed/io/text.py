"""From bytes to text, for tables, annotations, labels and pipeline files alike."""

from __future__ import annotations

import codecs
import io
import os
import re
from typing import IO, Annotated

import charset_normalizer
from pydantic import AfterValidator

from gpufeed.errors import DataError, warn
from gpufeed.io.files import read_file
from gpufeed.io.formats import SIGNATURE_BYTES, refuse_other_format
from gpufeed.io.urls import Url

#: For files that describe one image, or list names. A crowded aerial scene's XML has a few megabytes.
SMALL_FILE_BYTES = 32 << 20
_SET_ENCODING = "Set `encoding` to the file's own, such as cp1252, cp1251, shift_jis or gbk, or save it as UTF-8."

# Among all encodings, the guess is wrong for half of all short files.
_CANDIDATES = ["utf_16", "utf_32", "cp1252"]
_UNMARKED_WIDE = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
# The library's default refuses a short list of French words.
_MOST_NOISE = 0.5
_STEP = 1 << 22


def _known(encoding: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError):
        raise ValueError("it should be an encoding that Python knows, such as 'utf-8' or 'cp1251'") from None
    return encoding


Encoding = Annotated[str, AfterValidator(_known)]


def read_text(
    path: str | os.PathLike[str] | Url,
    limit: int | None = SMALL_FILE_BYTES,
    *,
    encoding: str | None = None,
    notes: list[str] | None = None,
) -> str:
    """A file's text, as `decode_text` gives it."""
    return decode_text(read_small(path, limit), str(path), encoding, notes)


def read_small(path: str | os.PathLike[str] | Url, limit: int | None = SMALL_FILE_BYTES) -> bytearray:
    if isinstance(path, Url):  # to ask for its size would double the requests
        data = read_file(path, judge_text)
        _check_size(path, len(data), limit)
        return data
    _check_size(path, os.path.getsize(path) if os.path.isfile(path) else 0, limit)
    return read_file(os.fspath(path), judge_text)


def _check_size(path: object, size: int, limit: int | None) -> None:
    if limit is not None and size > limit:
        raise DataError(f"{path}: it is larger than the limit of {limit:,} bytes for such a file. Is it the right one?")


def judge_text(file: IO[bytes], name: str, size: int) -> None:
    """Refuse what is plainly not text, before it is read whole."""
    head = file.read(SIGNATURE_BYTES)
    refuse_other_format(head, name, "text")
    if (at := head.find(bytes(8))) >= 0:  # no encoding has so many in a row
        raise DataError(
            f"{name}, line {line_at(head, at)}: NUL bytes, so it is damaged or is not text. Export it again."
        )


def decode_text(
    data: bytes | bytearray,
    name: str,
    encoding: str | None = None,
    notes: list[str] | None = None,
    fix: str = _SET_ENCODING,
) -> str:
    """The text without a byte-order mark. Without an `encoding` it is Unicode, or else guessed.

    A guess warns and is added to `notes`, unless they have one already.
    """
    encoding = encoding or ("utf-8" if is_utf8(data) else _guess(data, name, [] if notes is None else notes, fix))
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        at = getattr(error, "start", 0)
        found = bytes(data[at : at + 12].splitlines()[0])
        raise DataError(f"{name}, line {line_at(data, at)}: {found!r} is not valid {encoding}. {fix}") from None
    return text.lstrip("\ufeff")  # a tool that reads the mark as text, and writes its own, leaves two


def is_utf8(data: bytes | bytearray) -> bool:
    """Such text is never put to the guess, which takes one short UTF-8 file in 25 for something else."""
    parts = () if data.isascii() else (bytes(data[start : start + _STEP]) for start in range(0, len(data), _STEP))
    try:
        for _ in codecs.iterdecode(parts, "utf-8"):
            pass
    except UnicodeError:
        return False
    return b"\0" not in data[:2]  # UTF-16 without its mark


def line_at(data: bytes | bytearray, offset: int) -> int:
    """The number, from 1, of the line that holds a byte."""
    return 1 + (data.count(b"\n", 0, offset) or data.count(b"\r", 0, offset))


def _guess(data: bytes | bytearray, name: str, notes: list[str], fix: str) -> str:
    """UTF-8 if nothing fits, so that the error names the first byte that is not."""
    refuse_other_format(data, name, "text")
    candidates = _UNMARKED_WIDE if b"\0" in data[:2] else _CANDIDATES
    match = charset_normalizer.from_bytes(data, threshold=_MOST_NOISE, cp_isolation=candidates).best()
    if match is None:
        return "utf-8"
    # One byte a letter fits Cyrillic or Polish as well as French, and only a reader can tell that it is nonsense.
    if not match.encoding.startswith("utf") and not any(fix in note for note in notes):
        text = str(match)
        at = re.search(r"[^\0-\x7f]|$", text).start()  # type: ignore[union-attr]
        start = max(text.rfind("\n", 0, at) + 1, at - 20)
        notes.append(
            f"{name} is not UTF-8, and is read as windows-1252 (`encoding`), so that line {line_at(data, at)} has "
            f"{text[start : at + 20].splitlines()[0]!r}. {fix}"
        )
        warn(notes[-1])
    return match.encoding
