"""Read an object whole and in one version.

A URL that is `opened` names one version. Whatever is read through it is of that version, or else `Changed` is raised.
"""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpufeed.io.remote import web
from gpufeed.io.remote.failures import Changed, changed, judge
from gpufeed.io.remote.replies import Reply, described
from gpufeed.io.remote.retries import note_readable, request
from gpufeed.io.remote.transfers import transfer
from gpufeed.io.urls import Info, Url

#: A download from a bucket is made of ranges of this size, so that a failure loses little.
_PIECE_BYTES = 2**26


def current_version(url: Url, listed: Info | None = None) -> Info:
    """The version to open, and whether ranges of it can be had. `listed` is what a listing has just told of it."""
    if url.service == "http":
        found = _on_the_web(url, listed)
    elif url.service == "hf":
        found = _on_the_hub(url)
    elif url.service in ("s3", "gs"):
        found = listed if listed and listed.version else described(entry_of(url))
    else:
        found = _of_any_driver(url)
    has_ranges = found.has_ranges and found.size is not None and found.version is not None
    return found._replace(has_ranges=has_ranges)


def entry_of(url: Url) -> dict[str, Any]:
    """What the driver says of an object now, in its own words."""

    def ask(driver: Any, target: str) -> dict[str, Any]:
        if url.service == "http":  # aiohttp would refuse an encoding that it cannot unpack
            return driver.info(target, auto_decompress=False)
        if url.service != "hf":  # it would list the whole folder again
            driver.invalidate_cache(target)
        return _entry_in_s3(url, driver, target) if url.service == "s3" else driver.info(target)

    return request(url, ask)


def _entry_in_s3(url: Url, driver: Any, target: str) -> dict[str, Any]:
    """The reply to a HEAD has no body, so a GET has to say if its 400 means a timeout or an expired token."""
    try:
        return driver.info(target)
    except OSError as error:
        if judge(url, error).status != 400:
            raise
    with contextlib.suppress(FileNotFoundError):  # it may be a folder
        driver.cat_file(target, start=0, end=1)
    return driver.info(target)


def _on_the_web(url: Url, listed: Info | None) -> Info:
    """The answer to a HEAD is checked against that to a GET, which alone tells the size and the ranges for sure."""
    first = listed if listed and listed.version else described(entry_of(url))
    try:
        second = request(url, web.probe)
    except Changed:  # there is no first byte
        return first._replace(has_ranges=first.size == 0)
    # Scripts and some mirrors give another version each time.
    same_kind = str(first.version).partition(" ")[0] == str(second.version).partition(" ")[0]
    return second._replace(version=None) if same_kind and first.version != second.version else second


def _on_the_hub(url: Url) -> Info:
    """A byte is fetched, because the Hub's driver remembers a file's first size for ever."""
    try:
        return request(url, functools.partial(transfer, url, span=range(1))).info
    except Changed:  # there is no first byte
        return Info(False, 0)


def _of_any_driver(url: Url) -> Info:
    """A driver that we do not know has to show that it gives ranges, and that the file ends where it says."""
    found = described(entry_of(url))
    if found.size is None:
        return found
    start = max(found.size - 1, 0)
    with contextlib.suppress(Changed):
        end = request(url, lambda driver, target: driver.cat_file(target, start=start, end=start + 2))
        if len(end) == found.size - start:
            return found
    return found._replace(size=None)


def fetch(url: Url) -> Reply:
    """The whole object, with the version that it is if the server says so."""
    return _transferred(url, None)


def read(url: Url, start: int | None = None, size: int = 0) -> bytes:
    """The whole object, or exactly `size` bytes from `start`."""
    if start is None:
        return fetch(url).data
    data = b""
    while len(data) < size:  # a server may send less of a range than was asked for
        data += _transferred(url, range(start + len(data), start + size)).data
    return data


def read_start(url: Url, size: int) -> bytes:
    """Up to `size` bytes, in one request."""
    try:
        return request(url, functools.partial(transfer, url, span=range(size))).data
    except Changed:  # an empty file has no first byte
        return b""


def download(url: Url, path: Path) -> None:
    """Write all of an opened object to `path`."""
    assert url.opened is not None
    size = url.opened.size
    if url.service == "http":
        _require_opened(url, request(url, functools.partial(web.download, path=path)))
    elif size is None or not url.opened.has_ranges:  # the drivers' own downloads stop at the listed size
        path.write_bytes(fetch(replace(url, opened=None) if url.service == "hf" else url).data)
    else:
        with open(path, "wb") as file:
            for start in range(0, size, _PIECE_BYTES):
                file.write(read(url, start, min(_PIECE_BYTES, size - start)))


def _transferred(url: Url, span: range | None) -> Reply:
    def attempt(driver: Any, target: str) -> Reply:
        reply = transfer(url, driver, target, span)
        _require_opened(url, reply.info)
        if span and not reply.data:
            raise EOFError(f"it gave nothing from byte {span.start:,} on, so it is cut short or has changed")
        return reply

    reply = request(url, attempt)
    if reply.data:
        note_readable(url)
    return reply


def _require_opened(url: Url, got: Info) -> None:
    opened = url.opened
    if opened is None or opened.version is None:
        return
    if got.version != opened.version or (got.size != opened.size and None not in (got.size, opened.size)):
        raise changed(url)
