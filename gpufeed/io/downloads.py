"""Fetch remote files before they are read: many at a time, in the order of need, and within a bound on memory."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait

from gpufeed.base.threads import Stopped, ThreadPool
from gpufeed.errors import DataError
from gpufeed.io import remote
from gpufeed.io.files import Files, FilesThrough

#: What the files that wait to be read may take, with those that are on their way.
HELD_BYTES = 2**28
#: The requests that are sent before any file's size is known.
_FIRST_REQUESTS = 16
_LOOK_S = 0.1

#: A file, as its list and its row.
Wanted = tuple[Files, int]


class Downloads:
    """A file is held until it is no longer wanted, so that a batch which is made again sends no requests.

    Its threads start with the first request. Any thread may call it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: ThreadPool | None = None
        self._waiting: collections.deque[Wanted] = collections.deque()
        self._begun: dict[Wanted, Future[bytearray | DataError]] = {}
        self._sizes: dict[Wanted, int] = {}
        #: Those that have been read, and were let go early to make room.
        self._spent: set[Wanted] = set()
        self._unanswered: set[Wanted] = set()
        self._running = self._held = 0
        self._usual_size = HELD_BYTES / _FIRST_REQUESTS
        self._arrived = 0
        self._closed = False

    def want(self, files: Sequence[Wanted]) -> None:
        """All that will be read next, the most urgent first. Others are let go."""
        with self._lock:
            for key in self._begun.keys() - files | self._unanswered:  # the server may be back
                self._forget(key)
            self._spent, self._unanswered = self._spent.intersection(files), set()
            self._waiting = collections.deque(key for key in files if key not in self._begun and key not in self._spent)
            self._send()

    def read(self, files: Files, row: int) -> bytearray:
        """The caller's own copy. A file that has not been asked for yet is fetched on the caller's thread."""
        key = files, row
        with self._lock:
            if self._closed:
                raise Stopped
            own = key not in self._begun
            future = self._begin(key) if own else self._begun[key]
        if own:
            self._fetch(key, future)
        while not future.done() and not wait([future], _LOOK_S).done:
            if self._closed:
                raise Stopped
        data = future.result()
        with self._lock:
            if self._waiting and not self._has_room():
                self._spent.add(key)
                self._forget(key)
                self._send()
        if isinstance(data, DataError):
            raise type(data)(str(data))
        return bytearray(data)

    def close(self) -> None:
        """It takes no lock, as a finalizer calls it. Requests that are under way end by themselves."""
        self._closed = True
        if self._threads:
            self._threads.stop()

    def _has_room(self) -> bool:
        return self._held + (self._running + 1) * self._usual_size <= HELD_BYTES or not (self._held or self._running)

    def _send(self) -> None:
        while self._waiting and self._running < remote.REQUESTS and self._has_room() and not self._closed:
            if (key := self._waiting.popleft()) not in self._begun and key not in self._spent:
                self._threads = self._threads or ThreadPool(remote.REQUESTS, "request")
                self._threads.submit(functools.partial(self._fetch, key, self._begin(key)))

    def _begin(self, key: Wanted) -> Future[bytearray | DataError]:
        self._running += 1
        return self._begun.setdefault(key, Future())

    def _fetch(self, key: Wanted, future: Future[bytearray | DataError]) -> None:
        """A DataError is kept as a value, since one that many threads raise would gather all their frames."""
        size, answered = 0, True
        try:
            future.set_result(data := key[0].read(key[1]))
            size = len(data)
        except DataError as error:
            future.set_result(type(error)(str(error)))
            answered = not isinstance(error, remote.Unreachable)
        except BaseException as error:
            future.set_exception(error)
        with self._lock:
            self._running -= 1
            if size:
                self._arrived += 1
                self._usual_size += (size - self._usual_size) / min(self._arrived, remote.REQUESTS)
            if self._begun.get(key) is future:
                self._sizes[key], self._held = size, self._held + size
                self._unanswered.update(() if answered else [key])
            self._send()

    def _forget(self, key: Wanted) -> None:
        self._begun.pop(key, None)
        self._held -= self._sizes.pop(key, 0)


class DownloadedFiles(FilesThrough):
    """Remote files that are read from `downloads`."""

    def __init__(self, files: Files, downloads: Downloads) -> None:
        super().__init__(files)
        self._downloads = downloads

    def read(self, row: int) -> bytearray:
        return self._downloads.read(self.inner, row)
