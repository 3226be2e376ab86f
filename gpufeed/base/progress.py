"""A progress bar that appears only on a terminal, and only once the work has proved slow."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from gpufeed.errors import plain

_PATIENCE_S = 2.0


@contextlib.contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work done."""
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


@contextlib.contextmanager
def activity(description: str) -> Iterator[None]:
    """For work that cannot say how far it has come. Once it has proved slow, a line says what it is."""

    def say() -> None:
        said.set()
        print(f"{description} ...", end="", file=sys.stderr, flush=True)

    said, timer = threading.Event(), threading.Timer(_PATIENCE_S / 4, say)
    if _on_terminal():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if said.is_set():
            print(" done", file=sys.stderr)


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
