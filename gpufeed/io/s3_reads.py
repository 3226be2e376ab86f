"""Read S3 objects for half of the interpreter's time, which is what bounds a process's requests a second.

botocore spends most of a request on working out what is the same for a whole bucket. So the driver makes the first
one, and the others copy its address and its headers, and go through its signer and its connections. Whatever is not a
plain success is left to the driver again.
"""

from __future__ import annotations

import base64
import contextvars
import weakref
import zlib
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from gpufeed.base import private


@dataclass
class _Example:
    """A request of the driver's, before it was signed."""

    url: str
    headers: dict[str, str]
    context: dict[str, Any]
    signer: Any
    #: Whether a copy has succeeded. None until one has been answered.
    works: bool | None = None


class _Busy(OSError):
    def __init__(self, status: int) -> None:
        self.status = status


#: By client and bucket. Their `url` lacks the key.
_examples: weakref.WeakKeyDictionary[Any, dict[str, _Example]] = weakref.WeakKeyDictionary()
#: fsspec's event loop runs a call in the context of its caller.
_noted: contextvars.ContextVar[list[_Example] | None] = contextvars.ContextVar("noted", default=None)


def cat_file(driver: Any, target: str, start: int | None = None, end: int | None = None) -> bytes:
    """As the method of s3fs."""
    from fsspec.asyn import sync

    client, (bucket, key, version) = driver.s3, driver.split_path(target)
    if client not in _examples:
        client.meta.events.register("before-sign.s3.GetObject", _note, "gpufeed")
    known, name = _examples.setdefault(client, {}), quote(key, "/~")
    example = None if version else known.get(bucket)
    if example is not None and example.works is not False:
        span = {} if start is None or end is None else {"Range": f"bytes={start}-{end - 1}"}
        reply = sync(driver.loop, _send, client, example, name, span)
        if reply is not None and _is_intact(*reply):
            example.works = True
            return reply[1]
    noted: list[_Example] = []
    token = _noted.set(noted)
    try:
        data = driver.cat_file(target, start=start, end=end)
    finally:
        _noted.reset(token)
    if example is not None and not example.works:
        example.works = False
    elif noted and noted[-1].url.endswith(f"/{name}"):  # the last one follows a redirect to the bucket's region
        noted[-1].url = noted[-1].url.removesuffix(name)
        known[bucket] = noted[-1]
    return data


def _note(request: Any, request_signer: Any, **others: Any) -> None:
    if (noted := _noted.get()) is not None:
        own = ("range", "amz-sdk-invocation-id", "amz-sdk-request")
        headers = {name: value for name, value in request.headers.items() if name.lower() not in own}
        noted.append(_Example(request.url, headers, dict(request.context), request_signer))


async def _send(client: Any, example: _Example, name: str, span: dict[str, str]) -> tuple[str, bytes] | None:
    """The CRC-32 that the server gives, if any, and the bytes."""
    from botocore.awsrequest import AWSRequest

    request = AWSRequest("GET", example.url + name, example.headers | span)
    request.context.update(example.context)
    try:
        await example.signer.sign("GetObject", request)
        reply = await private.connections_of(client).send(request.prepare())
    except (AttributeError, TypeError):  # another version of aiobotocore
        return None
    if reply.status_code >= 500 or reply.status_code == 429:
        raise _Busy(reply.status_code)
    if reply.status_code != (206 if span else 200):
        return None
    return "" if span else reply.headers.get("x-amz-checksum-crc32", ""), await reply.content


def _is_intact(checksum: str, data: bytes) -> bool:
    """One with a dash is made of those of an upload's parts."""
    return not checksum or "-" in checksum or base64.b64encode(zlib.crc32(data).to_bytes(4, "big")).decode() == checksum
