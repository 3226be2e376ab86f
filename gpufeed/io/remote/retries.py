"""Send a request again for as long as that can help, and then fail with a DataError that says whose fault it is."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import random
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from gpufeed.base.process import process
from gpufeed.errors import ConfigError, DataError, GpufeedError, Unreachable
from gpufeed.io.remote.drivers import connect, renew_credentials
from gpufeed.io.remote.failures import judge
from gpufeed.io.urls import Url

R = TypeVar("R")

_RETRY_S, _FIRST_CONTACT_S, _FIRST_WAIT_S, _LONGEST_WAIT_S = 20.0, 3.0, 0.05, 4.0
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

#: The servers that have answered, each with the last object that was read from it.
_answered: dict[tuple[str, str], Url | None] = {}


def request(url: Url, send: Callable[[Any, str], R]) -> R:
    """What `send` gives when it is called with the driver, and with the driver's name for `url`."""
    server, deadline, wait = (url.start, url.host), math.inf, _FIRST_WAIT_S
    serves_others = has_renewed = False
    while True:
        driver = None
        try:
            driver, target = connect(url)
            result = send(driver, target)
        except Exception as error:  # every driver has its own types
            if isinstance(error, GpufeedError) or getattr(error, "errno", None) in _DISK_FULL:
                raise
            failure = judge(url, error)
        else:
            _answered.setdefault(server, None)
            return result
        if failure.lasting:
            # The reply to a HEAD has no body, so an expired token shows only as the status 400.
            may_be_credentials = driver is not None and failure.status in (None, 400, 401, 403)
            if has_renewed or not (may_be_credentials and renew_credentials(url, driver)):
                raise failure.lasting
            has_renewed = True
            continue
        # A mistyped address should not take as long to report as an outage may last.
        patience = _patience() if failure.status or server in _answered else min(_patience(), _FIRST_CONTACT_S)
        deadline = min(deadline, time.monotonic() + patience)
        if time.monotonic() >= deadline or process.exiting:
            if serves_others or not _answers(_answered.get(server)):
                raise _given_up(url, failure.reason, patience, serves_others)
            serves_others = True  # but it may have come back only now
        # Threads that failed together must not come back together. The global generator is the user's.
        time.sleep(min(wait * random.SystemRandom().uniform(0.5, 1.5), max(deadline - time.monotonic(), 0)))
        wait = min(2 * wait, _LONGEST_WAIT_S)


def note_readable(url: Url) -> None:
    """Remember an object that was read. If another one fails, asking for this shows whether the server has gone."""
    _answered[url.start, url.host] = url


def _patience() -> float:
    text = os.environ.get("GPUFEED_RETRY_SECONDS") or str(_RETRY_S)
    if not re.fullmatch(r"\d+\.?\d*", text):
        raise ConfigError(f"GPUFEED_RETRY_SECONDS cannot be {text!r}. Give a number of seconds, such as 300.")
    return float(text)


def _answers(earlier: Url | None) -> bool:
    with contextlib.suppress(Exception):
        if earlier is not None:
            driver, target = connect(earlier)
            driver.cat_file(target, start=0, end=1)
            return True
    return False


def _given_up(url: Url, reason: str, patience: float, serves_others: bool) -> DataError:
    """The error at the end of patience. It is one object's fault only if the server answers for another."""
    tried = f"({reason}), though it was tried for {patience:g} s"
    if serves_others:
        return DataError(f"{url}: it cannot be read {tried} while other requests succeed. Upload it again.")
    return Unreachable(
        f"{url}: the server does not answer {tried}. Check the address, the network and the server. "
        "GPUFEED_RETRY_SECONDS sets how long to try."
    )
