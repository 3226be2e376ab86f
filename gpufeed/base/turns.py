"""Take turns at compiling and checking kernels: among a process's threads, and among processes."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from gpufeed.base.process import process
from gpufeed.base.progress import compiling

COMPILING = "compiling kernels for this machine. They are kept, so later runs start sooner."
_SAID = "the first pause for kernels"
process.delay_forks_while_compiling()  # filelock and logging, which it imports, have registered theirs


@contextlib.contextmanager
def compiling_alone() -> Iterator[None]:
    """For a compiler's work. No other thread compiles or forks meanwhile, and it counts in `seconds_compiling`.

    A compiler makes so many objects that Python would go through all of torch's several times, so collecting waits.
    """
    with compiling(), process.compiling:
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if not gc.get_freeze_count():  # or it would undo the user's own freezing
                gc.freeze()
                gc.unfreeze()  # they are now among the oldest, which are rarely looked at
            if collects:
                gc.enable()


@contextlib.contextmanager
def turn_among_processes(lock_file: Path, patience: float) -> Iterator[None]:
    """Wait until no other process is inside. Hold `process.compiling` too, so that no child inherits the lock.

    The turn only saves work. So the block runs without one after `patience` seconds, or where no lock can be had.
    """
    lock = FileLock(lock_file)
    with contextlib.suppress(OSError, NotImplementedError):
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            say_once("waiting for another process to prepare the kernels.")
            lock.acquire(timeout=patience)
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def turn_to_make(file: Path | None, activity: str, patience: float) -> Iterator[None]:
    """For slow work that leaves `file` behind, if it has one, and is quick once that exists. Only the slow is said."""
    with contextlib.ExitStack() as stack:
        if file and not os.path.exists(file):
            stack.enter_context(turn_among_processes(file.with_suffix(".lock"), patience))
        if not (file and os.path.exists(file)):
            say_once(activity)
        yield


def say_once(activity: str) -> None:
    """Explain the first such pause of this process, on standard error."""
    if _SAID not in process.said and sys.stderr is not None:
        process.said.add(_SAID)
        with contextlib.suppress(OSError, ValueError):  # a closed stream is no reason to stop
            sys.stderr.write(f"gpufeed: {activity}\n")
            sys.stderr.flush()
