"""From bytes to text, for tables, annotations, labels and pipeline files alike."""

from __future__ import annotations

import codecs
import io
import os
from typing import IO, Annotated

from pydantic import AfterValidator

from gpufeed.errors import DataError
from gpufeed.io.formats import SIGNATURE_BYTES, refuse_other_format
from gpufeed.io.one_file import read_file
from gpufeed.io.urls import Url

#: For files that describe one image, or list names. A crowded aerial scene's XML has a few megabytes.
SMALL_FILE_BYTES = 32 << 20
_SET_ENCODING = (
    "Set `encoding` to the file's own, or save it as UTF-8. For Western European text, add the line `encoding: cp1252` "
    "to the source. Others are cp1250 (Central European), cp1251 (Cyrillic), shift_jis and gbk."
)
# UTF-32's come first, as one of them starts like UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def _known(encoding: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError):
        raise ValueError("it should be an encoding that Python knows, such as 'utf-8' or 'cp1251'") from None
    return encoding


Encoding = Annotated[str, AfterValidator(_known)]


def read_text(
    path: str | os.PathLike[str] | Url, limit: int | None = SMALL_FILE_BYTES, *, encoding: str | None = None
) -> str:
    """A file's text, as `decode_text` gives it."""
    return decode_text(read_small(path, limit), str(path), encoding)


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


def decode_text(data: bytes | bytearray, name: str, encoding: str | None = None, fix: str = _SET_ENCODING) -> str:
    """The text, in the encoding that its byte-order mark says, or else in `encoding`, or else in UTF-8.

    Code pages are never guessed: the same bytes are good French, Czech and Russian, and only a reader can tell which.
    """
    encoding = next((marked for mark, marked in _MARKS.items() if data.startswith(mark)), encoding or "utf-8")
    if encoding == "utf-8" and 0 in data[:2]:  # valid, but no text starts so
        raise DataError(
            f"{name}, line 1: a NUL byte, as in UTF-16 without a byte-order mark. Save it as UTF-8, or give its source "
            f"the line `encoding: utf-16-{'le' if data[0] else 'be'}`."
        )
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        refuse_other_format(data, name, "text")
        at = getattr(error, "start", 0)
        found = bytes(data[at : at + 12].splitlines()[0])
        raise DataError(f"{name}, line {line_at(data, at)}: {found!r} is not valid {encoding}. {fix}") from None
    return text.lstrip("\ufeff")  # a tool that reads the mark as text, and writes its own, leaves two


def line_at(data: bytes | bytearray, offset: int) -> int:
    """The number, from 1, of the line that holds a byte."""
    return 1 + (data.count(b"\n", 0, offset) or data.count(b"\r", 0, offset))
