"""One attempt to read from a web server, through the session of fsspec's driver.

The driver's own calls drop a reply's headers, which say what range, version and encoding its bytes are.
"""

from __future__ import annotations

import io
import math
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from gpufeed.io.remote.replies import Reply, part_of, range_header, trimmed, version_in
from gpufeed.io.urls import Info

#: Arrow's names for the values of Content-Encoding. Unlike aiohttp, it notices a stream that ends early.
_CODECS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "gzip", "br": "brotli", "zstd": "zstd"}
#: The version of bytes that may be fewer than the file has. It equals none that a server gives.
_UNSURE = "unsure"


class _Headers(NamedTuple):
    """What a reply says of its body."""

    #: Where it starts in the file. None if it is the whole file.
    start: int | None
    #: Of the whole file, as it is sent.
    size: int | None
    version: str | None
    codec: str | None
    #: Whether its end is marked. Otherwise a lost connection looks like the end.
    is_delimited: bool


def probe(driver: Any, target: str) -> Info:
    """The file's size and version, and whether its server gives ranges of it."""
    said = _send(driver, target, range(1), io.BytesIO(), 1)
    has_ranges = (said.start is not None or said.size == 0) and not said.codec
    return Info(False, None if said.codec else said.size, said.version, has_ranges)


def get(driver: Any, target: str, span: range | None) -> Reply:
    """The bytes in `span`, or the whole file."""
    body = io.BytesIO()
    if span:
        said = _send(driver, target, span, body, span.stop)
        if not said.codec:
            return Reply(trimmed(body.getvalue(), said.start or 0, span), Info(False, said.size, said.version))
        body = io.BytesIO()  # a part of a compressed file is of no use
    said = _send(driver, target, None, body)
    info = _checked(driver, target, said, body.tell())
    if said.codec:
        packed, body = io.BytesIO(body.getvalue()), io.BytesIO()
        _unpack(packed, said.codec, body)
    return Reply(trimmed(body.getvalue(), 0, span), info)


def download(driver: Any, target: str, path: Path) -> Info:
    """Write the whole file to `path`, and give the version that it is."""
    with open(path, "w+b") as file:
        said = _send(driver, target, None, file)
        info = _checked(driver, target, said, file.tell())
        if said.codec:
            with tempfile.TemporaryFile(dir=os.path.dirname(path)) as packed:
                file.seek(0)
                shutil.copyfileobj(file, packed)
                packed.seek(0)
                file.seek(0)
                _unpack(packed, said.codec, file)
                file.truncate()
    return info


def _checked(driver: Any, target: str, said: _Headers, length: int) -> Info:
    """What a whole file of `length` bytes is, or an EOFError if some are missing."""
    if said.codec:
        return Info(False, None, said.version)
    size = said.size if said.is_delimited or said.size is not None else driver.info(target).get("size")
    if size is not None and length < size:
        raise EOFError(f"it gave {length:,} of {size:,} bytes")
    return Info(False, length, said.version if said.is_delimited or size == length else _UNSURE)


def _unpack(packed: IO[bytes], codec: str, out: IO[bytes]) -> None:
    import pyarrow as pa

    shutil.copyfileobj(pa.CompressedInputStream(packed, codec), out)


def _send(driver: Any, target: str, span: range | None, body: IO[bytes], most: float = math.inf) -> _Headers:
    """Send a GET, and write its body as it comes until there are `most` bytes."""
    from fsspec.asyn import sync

    reply = sync(driver.loop, _receive, driver, target, span, body, most)
    headers = reply.headers
    if reply.status not in (200, 203, 206):
        raise OSError(f"it answered with the status {reply.status}, and not with the file")
    is_chunked = "chunked" in headers.get("Transfer-Encoding", "").lower()
    start, size = None, None if is_chunked else reply.content_length
    if reply.status == 206:
        start, size = part_of(headers.get("Content-Range")) or (span.start if span else 0, None)
    codec = _CODECS.get(headers.get("Content-Encoding", "").strip().lower())
    return _Headers(start, size, version_in(headers), codec, is_chunked or reply.content_length is not None)


async def _receive(driver: Any, target: str, span: range | None, body: IO[bytes], most: float) -> Any:
    # With compression on the way, ranges and sizes would count other bytes than the file's.
    headers = {name: value for name, value in dict(driver.kwargs.get("headers") or {}).items() if not _is_ours(name)}
    headers |= {"Accept-Encoding": "identity"} | ({"Range": range_header(span)} if span else {})
    session, options = await driver.set_session(), {**driver.kwargs, "headers": headers, "auto_decompress": False}
    async with session.get(driver.encode_url(target), **options) as reply:
        reply.raise_for_status()
        while body.tell() < most and (chunk := await reply.content.readany()):
            body.write(chunk)
    return reply


def _is_ours(header: str) -> bool:
    return header.lower() in ("accept-encoding", "range")
