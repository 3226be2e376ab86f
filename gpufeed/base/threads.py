"""Threads for torch operations. They use no fork and no signal, and never keep the interpreter from exiting."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from gpufeed.base.process import ProcessBound, process

T = TypeVar("T")
R = TypeVar("R")

_JOIN_S = 0.8  # a thread that is stuck on a dead mount must not hold up Ctrl-C


class Stopped(Exception):
    """The threads were closed under a job, whose result nobody wants."""


class ThreadPool(ProcessBound):
    """`count` threads, each of which runs torch's operations on itself alone."""

    def __init__(self, count: int, name: str) -> None:
        #: Each job is called with whether it is still wanted. None ends a thread.
        self._jobs: queue.SimpleQueue[Callable[[bool], None] | None] = queue.SimpleQueue()
        self._closed = False
        ready = threading.Barrier(count + 1)
        self._threads = [
            threading.Thread(target=_serve, args=(self._jobs, ready), name=f"gpufeed-{name}", daemon=True)
            for _ in range(count)
        ]
        super().__init__()
        with process.setting_up:
            own = torch.get_num_threads()
            process.threads.update(self._threads)  # a thread can outlive its pool
            for thread in self._threads:
                thread.start()
            ready.wait()
            torch.set_num_threads(own)  # the threads' setting would otherwise leak to every thread made later

    def __len__(self) -> int:
        return len(self._threads)

    def submit(self, job: Callable[[], R]) -> Future[R]:
        """Let one of the threads call `job`."""
        if self._closed:
            raise Stopped
        future: Future[R] = Future()
        self._jobs.put(functools.partial(_run, future, job))
        return future

    def share(self, work: Callable[[], object], most: int) -> None:
        """Call `work` on this thread and, side by side, on up to `most - 1` of the pool's, and wait for all.

        Each call must go on until no work is left. So a thread that comes late is not needed, and is not waited for.
        """
        if self._closed:
            raise Stopped
        invited = min(most - 1, len(self._threads))
        turns, outcomes = [work] * invited, queue.SimpleQueue[BaseException | None]()
        for _ in range(invited):
            self._jobs.put(functools.partial(_help, turns, outcomes))
        try:
            work()
        finally:
            with contextlib.suppress(IndexError):  # until all turns that nobody has taken are withdrawn
                while True:
                    turns.pop()
                    invited -= 1
        for _ in range(invited):
            if (error := outcomes.get()) is not None:
                try:
                    raise error
                finally:
                    del error  # its traceback holds this frame

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """`function` of each item, shared between this thread and the pool's. Items are begun in their order."""
        results: list[Any] = [None] * len(items)
        remaining = iter(range(len(items)))

        def work() -> None:
            for number in remaining:
                if self._closed:
                    raise Stopped
                results[number] = function(items[number])

        self.share(work, len(items))
        return results

    def disown(self) -> None:
        super().disown()
        self._closed, self._threads, self._jobs = True, [], queue.SimpleQueue()

    def stop(self) -> None:
        """Let each thread end at its next item."""
        if not self._closed:
            self._closed = True
            for _ in self._threads:
                self._jobs.put(None)

    def join(self) -> None:
        """Wait a moment for the threads of a pool that has been stopped."""
        deadline = time.monotonic() + _JOIN_S
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
        while not any(thread.is_alive() for thread in self._threads) and not self._jobs.empty():
            if late := self._jobs.get():  # submitted while the threads were ending
                late(False)


def _serve(jobs: queue.SimpleQueue[Any], ready: threading.Barrier) -> None:
    torch.get_num_threads()  # torch sets a thread up at its first call, which would undo the next line
    torch.set_num_threads(1)
    ready.wait()
    while job := jobs.get():
        job(True)
        del job  # so that an idle thread holds on to no batch


def _run(future: Future[Any], job: Callable[[], Any], wanted: bool) -> None:
    if not wanted:
        future.cancel()
    elif future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
            del future, job  # the traceback holds this frame


def _help(turns: list[Callable[[], object]], outcomes: queue.SimpleQueue[BaseException | None], wanted: bool) -> None:
    try:
        work = turns.pop() if wanted else None
    except IndexError:
        return
    if work is not None:
        try:
            work()
        except BaseException as error:
            outcomes.put(error)
            del outcomes  # the traceback holds this frame
        else:
            outcomes.put(None)
