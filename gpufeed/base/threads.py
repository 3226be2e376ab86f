"""Threads for torch operations. They use no fork and no signal, and never keep the interpreter from exiting."""

from __future__ import annotations

import atexit
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")

_JOIN_S = 0.8  # a thread that is stuck on a dead mount must not hold up Ctrl-C
_EXIT_S = 30
_starting = threading.Lock()
_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()
_serving: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # a thread can outlive its pool


class Stopped(Exception):
    """The threads were closed under a job, whose result nobody wants."""


class ThreadPool:
    """`count` threads, each of which runs torch's operations on itself alone."""

    def __init__(self, count: int, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._pid, self._closed = os.getpid(), False
        with _starting:
            _pools.add(self)
            own = torch.get_num_threads()
            ready = threading.Barrier(count + 1)
            self._threads = [
                threading.Thread(target=_serve, args=(self._jobs, ready), name=f"gpufeed-{name}", daemon=True)
                for _ in range(count)
            ]
            _serving.update(self._threads)
            for thread in self._threads:
                thread.start()
            ready.wait()
            torch.set_num_threads(own)  # the threads' setting would otherwise leak to every thread made later

    def submit(self, job: Callable[[], R]) -> Future[R]:
        if self._closed:
            raise Stopped
        future: Future[R] = Future()
        self._jobs.put((future, job))
        return future

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Share `items` among the threads and wait. Called by one of them, it does the work itself."""
        if threading.current_thread() in self._threads:
            return [function(item) for item in items]
        results: list[Any] = [None] * len(items)
        remaining = iter(range(len(items)))

        def work() -> None:
            for number in remaining:
                if self._closed:
                    raise Stopped
                results[number] = function(items[number])

        futures = [self.submit(work) for _ in self._threads[: len(items)]]
        try:
            while futures:
                futures.pop().result()
        finally:
            futures.clear()  # a failed future that this frame held would be in a cycle with its own traceback
        return results

    def stop(self) -> None:
        """Let each thread end at its next item."""
        if not self._closed and os.getpid() == self._pid:
            self._closed = True
            for _ in self._threads:
                self._jobs.put(None)

    def join(self, patience: float = _JOIN_S) -> None:
        deadline = time.monotonic() + patience
        for thread in self._threads if os.getpid() == self._pid else ():
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
        while not any(thread.is_alive() for thread in self._threads) and not self._jobs.empty():
            if late := self._jobs.get():  # submitted while the threads were ending
                late[0].cancel()


@atexit.register
def _finish_items() -> None:
    """A thread that comes back from torch while the interpreter is ending aborts the process, so wait for busy ones."""
    for pool in list(_pools):
        pool.stop()
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    deadline = time.monotonic() + (0 if interrupted else _EXIT_S)
    for thread in list(_serving):
        while thread.is_alive() and time.monotonic() < deadline:
            used = time.process_time()
            thread.join(_JOIN_S / 2)
            if thread.is_alive() and time.process_time() - used < 0.01:  # all that are left are stuck
                return


def _serve(jobs: queue.SimpleQueue[Any], ready: threading.Barrier) -> None:
    torch.get_num_threads()  # torch sets a thread up at its first call, which would undo the next line
    torch.set_num_threads(1)
    ready.wait()
    while _run(jobs.get()):
        pass


def _run(item: tuple[Future[Any], Callable[[], Any]] | None) -> bool:
    """In a function of its own, so that an idle thread holds on to no batch."""
    if item is None:
        return False
    future, job = item
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
            del item, future, job  # the traceback holds this frame
    return True
