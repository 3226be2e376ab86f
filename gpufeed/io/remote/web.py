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
_BLOCK_BYTES = 2**24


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
    info = _checked(driver, target, said, body)
    if said.codec:
        packed, body = io.BytesIO(body.getvalue()), io.BytesIO()
        _unpack(packed, said.codec, body)
    return Reply(trimmed(body.getvalue(), 0, span), info)


def download(driver: Any, target: str, path: Path) -> Info:
    """Write the whole file to `path`, and give the version that it is."""
    with open(path, "w+b") as file:
        said = _send(driver, target, None, file)
        info = _checked(driver, target, said, file)
        if said.codec:
            with tempfile.TemporaryFile(dir=os.path.dirname(path)) as packed:
                file.seek(0)
                shutil.copyfileobj(file, packed)
                packed.seek(0)
                file.seek(0)
                _unpack(packed, said.codec, file)
                file.truncate()
    return info


def _checked(driver: Any, target: str, said: _Headers, body: IO[bytes]) -> Info:
    """What the whole file that was just written to `body` is, or an EOFError if some of it is missing."""
    if said.codec:
        return Info(False, None, said.version)
    length = body.tell()
    size = said.size if said.is_delimited or said.size is not None else _stated_size(driver, target)
    if size is not None and length < size:
        raise EOFError(f"it gave {length:,} of {size:,} bytes")
    if said.is_delimited or size == length:
        return Info(False, length, said.version)
    _require_same_end(driver, target, body)
    return Info(False, length, _UNSURE)


def _stated_size(driver: Any, target: str) -> int | None:
    """From the reply to a HEAD, or else to a range."""
    return driver.info(target).get("size") or probe(driver, target).size


def _require_same_end(driver: Any, target: str, body: IO[bytes]) -> None:
    """Where nothing states the size, fetch the file again: lost connections hardly end at the same byte twice.

    A script may give other bytes each time. Then the second reply says nothing about the first.
    """
    length = body.tell()
    with tempfile.SpooledTemporaryFile(_BLOCK_BYTES) as again:
        _send(driver, target, None, again, length + 1)
        shorter = min(length, again.tell())
        if again.tell() != length and _start_alike(body, again, shorter):
            raise EOFError(f"it states no length, and one of two replies ended early, after {shorter:,} bytes")


def _start_alike(one: IO[bytes], other: IO[bytes], length: int) -> bool:
    one.seek(0)
    other.seek(0)
    sizes = (min(_BLOCK_BYTES, length - start) for start in range(0, length, _BLOCK_BYTES))
    return all(one.read(size) == other.read(size) for size in sizes)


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
    # Uploads to S3 leave `gzip,aws-chunked` there.
    encodings = headers.get("Content-Encoding", "").lower().replace(",", " ").split()
    codec = next((_CODECS[name] for name in encodings if name in _CODECS), None)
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
