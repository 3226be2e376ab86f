"""From a file's bytes to UTF-8, whatever the compression and the encoding."""

from __future__ import annotations

import gzip
import io
import zlib

from gpufeed.errors import DataError
from gpufeed.io.formats import refuse_other_format
from gpufeed.io.text import decode_text, line_at
from gpufeed.sources.tables import limits

_STEP = 1 << 22
GZIP = b"\x1f\x8b"


def to_utf8(data: bytes, name: str, encoding: str | None, notes: list[str]) -> bytes:
    """The text in `data` as valid UTF-8 without a byte-order mark. Plain ASCII is not copied."""
    if data.startswith(GZIP):
        data = _gunzip(data, name)
        notes.append("It is compressed with gzip.")
    refuse_other_format(data, name, "a CSV or Parquet file")
    if encoding or not data.isascii() or b"\0" in data:
        data = decode_text(data, name, encoding).encode(errors="backslashreplace")
    if (at := data.find(b"\0")) >= 0:
        raise DataError(
            f"{name}, row {line_at(data, at)}: a NUL byte, so the file is damaged or is not text. Export it again."
        )
    return data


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
