"""Requests through fsspec: each has a timeout, is tried again while that can help, and fails with a DataError."""

from __future__ import annotations

import contextlib
import errno
import functools
import html
import math
import os
import random
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urljoin

from gpufeed.base.process import process
from gpufeed.errors import ConfigError, DataError, GpufeedError, Unreachable, suggest
from gpufeed.io import s3_reads
from gpufeed.io.urls import Url

R = TypeVar("R")

#: Requests that are under way at once. aiohttp opens at most 100 connections.
REQUESTS = 96
#: How long a server may stay silent.
TIMEOUT_S = 20.0
_RETRY_S, _FIRST_CONTACT_S, _FIRST_WAIT_S, _LONGEST_WAIT_S = 20.0, 3.0, 0.05, 4.0

_DRIVERS = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gs")),
    **dict.fromkeys(("http", "https"), ("aiohttp", "http")),
    "hf": ("huggingface_hub", "hf"),
}
#: What the drivers call the values that change when an object does.
_CONTENT_KEYS = ("ETag", "etag", "blob_id", "CRC")
_TIME_KEYS = ("LastModified", "Last-Modified", "last_modified", "mtime", "updated", "created")
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LINK = re.compile(r"""<a\s[^>]*?href\s*=\s*(?:"([^"]*)"|'([^']*)')""", re.I)

#: The servers that have answered, each with the last object that was read from it.
_answered: dict[tuple[str, str], Url | None] = {}
#: The Hugging Face Hub's driver, by process and options.
_hubs: dict[tuple[int, str], Any] = {}


class Missing(DataError):
    """There is no such object."""


class Denied(DataError):
    """The server refuses the credentials, or their absence."""


class Info(NamedTuple):
    """What a server says of a file or a folder."""

    is_folder: bool
    size: int | None = None
    #: Text that changes when the file does, if the server gives any.
    version: str | None = None


def read(url: Url, start: int | None = None, size: int = 0) -> bytes:
    """The whole object, or exactly `size` bytes from `start`."""

    def fetch(driver: Any, target: str) -> bytes:
        cat_file = driver.cat_file
        if url.start in ("s3://", "s3a://") and not url.end:
            cat_file = functools.partial(s3_reads.cat_file, driver)
        elif url.start == "hf://":  # it would look up the file's size, and fetch megabytes beyond a range
            cat_file = functools.partial(cat_file, **{"block_size": 0} if start is None else {"size": start + size})
        if start is None:
            return cat_file(target)
        data = cat_file(target, start=start, end=start + size)
        if len(data) < size:
            raise EOFError(f"it gave {len(data):,} of {size:,} bytes, so it is cut short or has changed")
        return data if len(data) == size else data[start : start + size]  # a server may ignore the range

    if data := b"" if start is not None and not size else request(url, fetch):
        _answered[url.start, url.host] = url
    return data


def info(url: Url) -> Info:
    try:
        found = request(url, lambda driver, target: driver.info(target))
    except Missing:
        if not url.is_web:
            raise
        found = request(url, lambda driver, target: driver.info(_with_slash(url).address))
    return Info(True) if url.is_web and found.get("mimetype") == "text/html" else _info(found)


def listing(folder: Url) -> dict[str, Info]:
    """What lies directly in a folder, by name. The drivers ask for page after page."""
    if folder.is_web:
        return _links(folder)
    found = {}
    anew = {"refresh": True} if folder.start == "hf://" else {}
    for entry in request(folder, lambda driver, target: driver.ls(target, detail=True, **anew)):
        path = entry["name"].rstrip("/")
        # Consoles make an empty object of a folder's own name.
        if not folder.path.endswith(path) and (entry["type"] == "directory" or path == entry["name"]):
            found[path.rpartition("/")[2]] = _info(entry)
    return found


def serves_ranges(url: Url) -> bool:
    """Simple web servers send the whole file whatever is asked for."""

    def probe(driver: Any, target: str) -> bool:
        headers = {**driver.kwargs.get("headers", {}), "Range": "bytes=0-0"}
        with driver.open(target, block_size=0, size=2, headers=headers) as reply:
            reply.r.raise_for_status()
            return reply.r.status == 206

    return not url.is_web or request(url, probe)


def request(url: Url, send: Callable[[Any, str], R]) -> R:
    """What `send` gives when it is called with the driver, and with the driver's name for `url`."""
    server, deadline, wait, serves_others = (url.start, url.host), math.inf, _FIRST_WAIT_S, False
    while True:
        try:
            result = send(*_connect(url))
        except Exception as error:  # every driver has its own types
            if isinstance(error, GpufeedError) or getattr(error, "errno", None) in _DISK_FULL:
                raise
            status = _status(error)
            reason = f"HTTP status {status}" if status else url.hide(_gist(error))
            if lasting := _lasting(url, error, status, reason):
                raise lasting from None
        else:
            _answered.setdefault(server, None)
            return result
        # A mistyped address should not take as long to report as an outage may last.
        patience = _patience() if status or server in _answered else min(_patience(), _FIRST_CONTACT_S)
        deadline = min(deadline, time.monotonic() + patience)
        if time.monotonic() >= deadline or process.exiting:
            if serves_others or not _answers(_answered.get(server)):
                raise _given_up(url, reason, patience, serves_others)
            serves_others = True  # but it may have come back only now
        # Threads that failed together must not come back together. The global generator is the user's.
        time.sleep(min(wait * random.SystemRandom().uniform(0.5, 1.5), max(deadline - time.monotonic(), 0)))
        wait = min(2 * wait, _LONGEST_WAIT_S)


def _connect(url: Url) -> tuple[Any, str]:
    """The driver, of which fsspec keeps one for each set of options and each process, and its name for `url`."""
    import fsspec

    package, extra = _DRIVERS.get(url.protocol, ("", ""))
    try:
        if "::" in url.start or url.end.startswith("::"):
            return fsspec.core.url_to_fs(url.address, **url.options)
        options = _merged(_merged(_defaults(extra), fsspec.config.conf.get(url.protocol, {})), url.options)
        driver, _ = fsspec.core.url_to_fs(f"{url.start}{url.login}{url.host}", **options)  # a key may hold `::`
    except ImportError as error:
        fix = f'Run `pip install {package}`, or in gpufeed\'s folder `pip install ".[{extra}]"`.'
        raise ConfigError(f"{url}: the driver for {url.start} is not installed. {fix if package else error}") from None
    except (TypeError, ValueError) as error:
        known = fsspec.available_protocols()
        if url.protocol not in known:
            raise ConfigError(
                f"{url}: fsspec has no protocol {url.protocol!r}. {suggest(url.protocol, known)}"
            ) from None
        raise _wrong_options(url, url.hide(_gist(error))) from None
    if extra == "s3":
        driver.retries = 1  # its own attempts, each with botocore's, would multiply ours
    if extra == "hf":  # it has an instance for each thread, of which each would list every folder that it reads from
        driver = _hubs.setdefault((os.getpid(), fsspec.utils.tokenize(options)), driver)
    return driver, url.address if url.is_web else url.start + url.path


def _defaults(extra: str) -> dict[str, Any]:
    """Drivers keep listings for ever, and wait for minutes. s3fs also asks for each object's size before reading it."""
    if extra == "http":
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=TIMEOUT_S, sock_read=TIMEOUT_S)
        return {"encoded": True, "client_kwargs": {"timeout": timeout, "trust_env": _has_web_settings()}}
    if extra == "s3":
        config = {"max_pool_connections": REQUESTS, "read_timeout": TIMEOUT_S, "retries": {"total_max_attempts": 1}}
        return {"use_listings_cache": False, "max_concurrency": 1, "config_kwargs": config}
    return {"use_listings_cache": False, "requests_timeout": 15 * TIMEOUT_S} if extra == "gs" else {}


@functools.cache
def _has_web_settings() -> bool:
    """Looking for a proxy and a login before each request costs aiohttp nearly as much as the request."""
    from urllib.request import getproxies

    logins = os.environ.get("NETRC"), *(os.path.expanduser(name) for name in ("~/.netrc", "~/_netrc"))
    return bool(getproxies().keys() - {"no"}) or any(path and os.path.exists(path) for path in logins)


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    nested = {key: {**base[key], **over[key]} for key in over if type(base.get(key)) is type(over[key]) is dict}
    return {**base, **over, **nested}


def _patience() -> float:
    text = os.environ.get("GPUFEED_RETRY_SECONDS") or str(_RETRY_S)
    if not re.fullmatch(r"\d+\.?\d*", text):
        raise ConfigError(f"GPUFEED_RETRY_SECONDS cannot be {text!r}. Give a number of seconds, such as 300.")
    return float(text)


def _root_cause(error: BaseException) -> BaseException:
    """The web's driver calls every failure to learn a file's size a missing file."""
    return error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error


def _status(error: BaseException | None) -> int | None:
    """aiohttp gives a reply that is cut short a cause with the status 400."""
    while error is not None and "Payload" not in type(error).__name__:
        reply = getattr(error, "response", None)
        of_boto = reply.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(reply, dict) else None
        for status in (
            getattr(error, "status", None) or getattr(error, "code", None),
            of_boto,
            getattr(reply, "status_code", None),
        ):
            if isinstance(status, int) and 400 <= status < 600:
                return status
        error = error.__cause__
    return None


def _gist(error: BaseException) -> str:
    error = _root_cause(error)
    return " ".join(str(error).split())[:300] or type(error).__name__


def _lasting(url: Url, error: BaseException, status: int | None, reason: str) -> GpufeedError | None:
    """The error to raise, unless trying again may help."""
    error = _root_cause(error)
    if status in (404, 410) or (not status and isinstance(error, FileNotFoundError | KeyError)):
        return Missing(f"{url}: it is not there. Restore it, or correct the path that names it.")
    if status in (401, 403) or isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        public = " For a public bucket, set `storage_options: {anon: true}`." * (url.protocol == "s3")
        return Denied(f"{url}: access is denied ({reason}). Check the credentials, and what they may read.{public}")
    if status == 416:
        return DataError(f"{url}: it has become shorter since it was opened. Build the pipeline again.")
    if status and status < 500 and status not in (408, 429) and "timeout" not in str(error).lower():
        return DataError(f"{url}: the server refuses the request ({reason}). Check the URL and `storage_options`.")
    wrong = isinstance(error, TypeError | ValueError | AttributeError) or "Validation" in type(error).__name__
    return _wrong_options(url, reason) if wrong and not isinstance(error, OSError) else None


def _wrong_options(url: Url, reason: str) -> ConfigError:
    return ConfigError(f"{url}: its driver refuses the URL or the `storage_options` ({reason}). Correct them.")


def _answers(earlier: Url | None) -> bool:
    with contextlib.suppress(Exception):
        if earlier is not None:
            driver, target = _connect(earlier)
            driver.cat_file(target, start=0, end=1)
            return True
    return False


def _given_up(url: Url, reason: str, patience: float, serves_others: bool) -> DataError:
    """It is one object's fault only if the server answers for another."""
    tried = f"({reason}), though it was tried for {patience:g} s"
    if serves_others:
        return DataError(f"{url}: it cannot be read {tried} while other requests succeed. Upload it again.")
    return Unreachable(
        f"{url}: the server does not answer {tried}. Check the address, the network and the server. "
        "GPUFEED_RETRY_SECONDS sets how long to try."
    )


def _info(entry: Mapping[str, Any]) -> Info:
    # A listing has milliseconds where a header has none.
    marks = [
        str(int(value.timestamp()) if key == "LastModified" and isinstance(value, datetime) else value)
        for key in _CONTENT_KEYS + _TIME_KEYS
        if (value := entry.get(key))
    ]
    size = entry.get("size")
    return Info(entry.get("type") == "directory", size, " ".join([str(size), *marks]) if marks else None)


def _with_slash(folder: Url) -> Url:
    return replace(folder, path=f"{folder.path}/")


def _links(folder: Url) -> dict[str, Info]:
    """The driver's own listing takes sorting links for files, and ends a name at an apostrophe."""
    try:
        page = read(_with_slash(folder)).decode("utf-8", "replace")
    except (Missing, Denied) as error:
        raise type(error)(
            f"{error} A folder on the web can be listed only if its server gives an index page."
        ) from None
    base, found = f"{folder.protocol}://{folder.path}/", {}
    for link in _LINK.findall(page):
        address = urljoin(base, html.unescape("".join(link)))
        name = unquote(address).removeprefix(unquote(base))
        if name.strip("/") and "/" not in name[:-1] and not re.search("[?#]", address) and name != unquote(address):
            found[name.rstrip("/")] = Info(name.endswith("/"))
    return found
