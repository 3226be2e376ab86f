"""One attempt to get an object, or a range of it, together with the version that those bytes are of.

fsspec's `cat_file` gives the bytes alone. Where a driver has a call that tells more, that is used.

Objects in S3 are read as they are stored, whatever their `Content-Encoding`.
"""

from __future__ import annotations

import inspect
from typing import Any

from gpufeed.io.remote import drivers, web
from gpufeed.io.remote.failures import changed
from gpufeed.io.remote.replies import Reply, described, part_of, range_header, trimmed, version_in
from gpufeed.io.urls import Info, Url


def transfer(url: Url, driver: Any, target: str, span: range | None) -> Reply:
    """The bytes in `span`, or fewer where the server stops early. Without a span, the whole object."""
    if url.service == "http":
        return web.get(driver, target, span)
    if url.service == "s3":
        return _from_s3(driver, target, span)
    if url.service == "hf" and span:
        return _from_hub(driver, target, span)
    if url.opened is not None and url.opened.version is not None:
        return _from_opened(url, url.opened, driver, target, span)
    # The Hub's driver would look up the file's size first.
    data = _cat(driver, target, span, **({"block_size": 0} if url.service == "hf" else {}))
    return Reply(data, Info(False))


def _from_s3(driver: Any, target: str, span: range | None) -> Reply:
    from fsspec.asyn import sync

    bucket, key, version = driver.split_path(target)
    asked = {"Range": range_header(span)} if span else {}
    asked |= {"VersionId": version} if version else {}
    reply, data = sync(driver.loop, _get_object, driver, {"Bucket": bucket, "Key": key, **asked})
    start, size = part_of(reply.get("ContentRange")) or (0, len(data))
    return Reply(trimmed(data, start, span), Info(False, size, version_in(reply)))


async def _get_object(driver: Any, asked: dict[str, str]) -> tuple[dict[str, Any], bytes]:
    reply = await driver._call_s3("get_object", **asked)  # fsspec's name for the coroutine behind `call_s3`
    try:
        return reply, await reply["Body"].read()
    finally:
        reply["Body"].close()


def _from_hub(driver: Any, target: str, span: range) -> Reply:
    from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

    headers = {**build_hf_headers(token=driver.token), "Range": range_header(span), "Accept-Encoding": "identity"}
    reply = get_session().get(driver.url(target), headers=headers, timeout=drivers.TIMEOUT_S)
    hf_raise_for_status(reply)
    start, size = part_of(reply.headers.get("Content-Range")) or (0, len(reply.content))
    return Reply(trimmed(reply.content, start, span), Info(False, size, version_in(reply.headers)))


def _from_opened(url: Url, opened: Info, driver: Any, target: str, span: range | None) -> Reply:
    """Ask Google for the generation that was opened. Ask any other driver afterwards which version it has now."""
    kind, _, number = str(opened.version).partition(" ")
    if kind == "generation" and url.service == "gs" and "generation" in inspect.signature(driver.url).parameters:
        try:
            return Reply(_cat(driver, target, span, generation=number), opened)
        except FileNotFoundError:
            driver.info(target)  # unless the object is gone, only that generation is
            raise changed(url) from None
    data = _cat(driver, target, span)
    driver.invalidate_cache(target)
    return Reply(data, described(driver.info(target)))


def _cat(driver: Any, target: str, span: range | None, **more: Any) -> bytes:
    if span is None:
        return driver.cat_file(target, **more)
    data = driver.cat_file(target, start=span.start, end=span.stop, **more)
    return data if len(data) <= len(span) else trimmed(data, 0, span)
