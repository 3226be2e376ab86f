"""Read an object's size and version off what a server or a driver says.

The version is Google's generation, or else the ETag, or else the modification time. Scripts, and mirrors that share no
ETag, give none that stays the same.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from gpufeed.io.urls import Info

#: What the drivers call the values that change when an object does, the most telling first. Only one is used, since
#: mirrors and copies give the same content other dates.
_VERSION_KEYS = (
    *("generation", "ETag", "etag", "blob_id", "CRC"),
    *("LastModified", "Last-Modified", "last_modified", "mtime", "updated", "created"),
)
_CONTENT_RANGE = re.compile(r"bytes[ =]*(\d+)-\d+/(\d+|\*)")


class Reply(NamedTuple):
    """Bytes of an object, and what came with them."""

    data: bytes
    #: The size and the version of the whole object that they are of. Either is None if the reply does not tell.
    info: Info


def described(entry: Mapping[str, Any]) -> Info:
    """From a driver's entry for a file or a folder."""
    # Google lists the size of an object that it stores compressed, and then sends it unpacked.
    size = entry.get("size") if entry.get("contentEncoding") in (None, "", "identity") else None
    return Info(entry.get("type") == "directory", size, version_in(entry))


def version_in(entry: Mapping[str, Any]) -> str | None:
    """As `ETag abc`, from a driver's entry or a reply's headers."""
    for key in _VERSION_KEYS:
        if value := entry.get(key):
            if key == "LastModified" and isinstance(value, datetime):  # a listing has milliseconds, and a header none
                value = int(value.timestamp())
            return key + " " + str(value).removeprefix("W/").strip('"')
    return None


def part_of(content_range: str | None) -> tuple[int, int | None] | None:
    """Where a reply's bytes start, and the whole object's size if it is given. None if the reply is no part."""
    if not (found := _CONTENT_RANGE.match(content_range or "")):
        return None
    return int(found[1]), None if found[2] == "*" else int(found[2])


def range_header(span: range) -> str:
    return f"bytes={span.start}-{span.stop - 1}"


def trimmed(data: bytes, start: int, span: range | None) -> bytes:
    """What `span` asks for of bytes that begin at `start`. A server may ignore a range, or widen it."""
    if start > (span.start if span else 0):
        raise OSError(f"it sent the bytes from {start:,} on, which were not asked for")
    return data[span.start - start : span.stop - start] if span else data
