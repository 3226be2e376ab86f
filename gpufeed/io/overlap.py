"""Wait for many requests at once."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from gpufeed.base.threads import ThreadPool
from gpufeed.io import remote
from gpufeed.io.urls import Url

T = TypeVar("T")
R = TypeVar("R")


def overlapped(
    function: Callable[[T], R], items: Sequence[T], where: object, most: int = remote.REQUESTS
) -> Iterator[R]:
    """Like `map`. If `where` is a URL, so that `function` waits for a server, many calls are under way at once."""
    nested = threading.current_thread().name == "gpufeed-request"  # the outer calls keep the server busy already
    if nested or not isinstance(where, Url) or len(items) < 2:
        yield from map(function, items)
        return
    threads = ThreadPool(min(len(items), most), "request")
    running: collections.deque[Future[R]] = collections.deque()
    try:
        for item in items:
            running.append(threads.submit(functools.partial(function, item)))
            if len(running) > 2 * len(threads):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()
        threads.stop()
