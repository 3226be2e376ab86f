"""Threads for torch operations. They use no fork and no signal, and never keep the interpreter from exiting."""

from __future__ import annotations

import collections
import functools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from gpufeed.base.machine import cores_per_rank
from gpufeed.base.process import ProcessBound, process

T = TypeVar("T")
R = TypeVar("R")

_JOIN_S = 0.8  # a thread that is stuck on a dead mount must not hold up Ctrl-C
_LONG_S = 0.005  # how long a thread waits for the GIL before it may ask for it


class Stopped(Exception):
    """The threads were closed under a job, whose result nobody wants."""


class ThreadPool(ProcessBound):
    """`count` threads, each of which runs torch's operations on itself alone.

    Beside a loop that holds the GIL, or on a slow disk, a thread mostly waits. Threads wait side by side, so `map` then
    calls in spare ones, up to `most` in all. They would only crowd the cores otherwise.
    """

    def __init__(self, count: int, name: str, most: int = 0) -> None:
        self._spare = ThreadPool(most - count, "spare") if most > count else None
        self._cores = cores_per_rank() if self._spare else 0
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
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
        if self._closed:
            raise Stopped
        future: Future[R] = Future()
        self._jobs.put((future, job))
        return future

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Share `items` among the threads and wait. Called by one of them, it does the work itself."""
        spare = self._spare
        if any(threading.current_thread() in pool._threads for pool in (self, spare) if pool):
            return [function(item) for item in items]
        results: list[Any] = [None] * len(items)
        remaining = iter(range(len(items)))
        futures: collections.deque[Future[None]] = collections.deque()
        idle = iter(range(min(len(spare or ()), len(items) - len(self))))

        def work(after_waiting: Callable[[], None] | None = None) -> None:
            for number in remaining:
                if self._closed:
                    raise Stopped
                began = after_waiting and _clocks()
                results[number] = function(items[number])
                if after_waiting and began and _only_waited(began, self._cores):
                    after_waiting()
                    after_waiting = None

        def call_spares() -> None:
            futures.extend([spare.submit(work) for _ in idle if spare])

        job = functools.partial(work, call_spares if spare else None)
        try:
            futures.extend([self.submit(job) for _ in self._threads[: len(items)]])
            while futures:
                futures.popleft().result()
        finally:
            futures.clear()  # a failed future that this frame held would be in a cycle with its own traceback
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
            if self._spare:
                self._spare.stop()

    def join(self, deadline: float | None = None) -> None:
        deadline = deadline or time.monotonic() + _JOIN_S
        if self._spare:
            self._spare.join(deadline)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))
        while not any(thread.is_alive() for thread in self._threads) and not self._jobs.empty():
            if late := self._jobs.get():  # submitted while the threads were ending
                late[0].cancel()


def _clocks() -> tuple[float, float, float]:
    return time.perf_counter(), time.thread_time(), time.process_time()


def _only_waited(began: tuple[float, float, float], cores: int) -> bool:
    """Whether an item of little work took long, while cores were free."""
    if (taken := time.perf_counter() - began[0]) < _LONG_S:
        return False
    return time.thread_time() - began[1] < _LONG_S / 2 and time.process_time() - began[2] < 0.75 * cores * taken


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
