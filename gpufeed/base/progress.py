"""Tell the user of slow work, and count the time that goes into compiling."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from gpufeed.base.process import ProcessBound
from gpufeed.errors import plain

_PATIENCE_S = 2.0


@contextlib.contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work done. A bar appears on a terminal once it has proved slow."""
    deadline = time.monotonic() + _PATIENCE_S
    on_terminal = _on_terminal()
    done = 0
    bar: Any = None

    def advance(amount: int) -> None:
        nonlocal done, bar
        done += amount
        if on_terminal and bar is None and time.monotonic() > deadline:
            bar = _show(description, total)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.stop()


def _show(description: str, total: int | None) -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task(plain(description), total=total)
    bar.start()
    return bar


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


class _Stopwatch(ProcessBound):
    """Adds up the wall time in which at least one thread is inside `running`."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()
        self._inside: set[object] = set()
        #: As of the last time that a thread left.
        self.total = self._since = 0.0

    def seconds(self) -> float:
        with self._lock:
            return self.total + (time.perf_counter() - self._since if self._inside else 0.0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        entry = object()
        with self._lock:
            if not self._inside:
                self._since = time.perf_counter()
            self._inside.add(entry)
        try:
            yield
        finally:
            with self._lock:
                self.total, self._since = self.seconds(), time.perf_counter()
                self._inside.discard(entry)

    def disown(self) -> None:
        """The threads that were inside do not exist in a child."""
        self._lock = threading.RLock()
        self.total, self._inside = self.seconds(), set()


compile_time = _Stopwatch()


def compiling() -> contextlib.AbstractContextManager[None]:
    """Count the block's time in `seconds_compiling`."""
    return compile_time.running()


def seconds_compiling() -> float:
    """The wall time so far in which this process compiled, loaded or checked kernels, or waited for another process.

    It includes what is under way, so the difference between two readings is the time that is no wait for data.
    """
    return compile_time.seconds()
