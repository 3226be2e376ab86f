"""Read an annotation file as text."""

from __future__ import annotations

import json
import os
import re

from gpufeed.errors import DataError
from gpufeed.io.files import read_file

#: For files that describe one image, or list names. A crowded aerial scene's XML has a few megabytes.
SMALL_FILE_BYTES = 32 << 20

_XML_ENCODING = re.compile(rb"\s*<\?xml[^>]{0,100}encoding\s*=\s*[\"']([\w.-]+)[\"']")


def read_text(path: str | os.PathLike[str], limit: int | None = SMALL_FILE_BYTES) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32, Windows-1252 or the encoding that its XML declaration names."""
    if limit is not None and os.path.isfile(path) and os.path.getsize(path) > limit:
        raise DataError(f"{path}: it is larger than the limit of {limit:,} bytes for such a file. Is it the right one?")
    data = read_file(os.fspath(path))
    # This tells the Unicode encodings apart, by a byte-order mark or by zero bytes, in any text that starts in ASCII.
    encodings: list[str] = [json.detect_encoding(data[:4])]
    if encodings == ["utf-8"]:
        declared = _XML_ENCODING.match(data)
        named = declared[1].decode() if declared else "utf-8"
        # A tool that saves a file again as UTF-8 often leaves its declaration as it was, so UTF-8 goes first.
        encodings.append("cp1252" if named.lower().startswith("utf") else named)
    for encoding in encodings:
        try:
            return data.decode(encoding)
        except (ValueError, LookupError):
            continue
    raise DataError(f"{path}: not text in {' or '.join(encodings)}. Save it as UTF-8.")
