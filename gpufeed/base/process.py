"""All that belongs to the process and not to a loader, with the handlers for forks and for the exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Hashable
from typing import Any

_EXIT_PATIENCE_S, _IDLE_CHECK_S = 30, 0.4


class ProcessBound:
    """Something that a forked child inherits but cannot use, such as threads, workers or a pass."""

    #: True in a child of the process that made it.
    inherited = False

    def __init__(self) -> None:
        process.bound.add(self)

    def disown(self) -> None:
        """Called in the child, right after the fork."""
        self.inherited = True

    def stop(self) -> None:
        """Called when the interpreter exits."""


class Process:
    """Its one instance is `process`."""

    def __init__(self) -> None:
        #: Whether this process is a fork of the one that imported gpufeed.
        self.forked = False
        self.exiting = False
        self.bound: weakref.WeakSet[ProcessBound] = weakref.WeakSet()
        self.threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        #: By device: the budget that loaders share, and CUDA streams that nobody uses.
        self.budgets: dict[Any, Any] = {}
        self.idle_streams: dict[Any, list[Any]] = {}
        #: The side streams that are in use, and the jobs that may queue work on them.
        self.side_streams: weakref.WeakSet[Any] = weakref.WeakSet()
        self.device_jobs: weakref.WeakSet[Any] = weakref.WeakSet()
        #: Uploads and caches by key, and those that live as long as a dataset does, by its id.
        self.holdings: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self.lasting: dict[int, dict[Hashable, Any]] = {}
        #: What was worked out about each dataset, by its id.
        self.memos: dict[int, dict[Any, Any]] = {}
        #: By a part's name and a device: why its trial failed, or None if it passed.
        self.trials: dict[tuple[str, Any], str | None] = {}
        #: The libraries that were started here or in a parent and do not survive a fork, each with its witness.
        self.started: dict[str, ProcessBound] = {}
        #: By a sampler's id, how often its `set_epoch` has been called.
        self.namings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: The warnings that are given once.
        self.said: set[str] = set()
        self._make_locks()

    def _make_locks(self) -> None:
        #: Guards the bookkeeping of budgets, caches and passes. It is re-entrant because a finalizer can run under it.
        self.accounts = threading.RLock()
        #: Held while a user's code runs, which was not written for threads.
        self.users_code = threading.RLock()
        #: Held while the global random generators run on a private state.
        self.drawing = threading.RLock()
        #: Held while something global is changed for a moment, as when threads start.
        self.setting_up = threading.RLock()
        #: Held while kernels compile, so that no child inherits a compiler's locks from another thread.
        self.compiling = threading.RLock()
        #: Held while h5py runs, so that no child inherits its lock from another thread.
        self.hdf5 = threading.RLock()

    def delay_forks_while_compiling(self) -> None:
        """Call it once, after importing the libraries whose own handlers take a lock that a compiler needs.

        The handler that was registered last runs first, so it waits before they take theirs.
        """
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=lambda: self.compiling.acquire(), after_in_parent=lambda: self.compiling.release()
            )

    def _before_fork(self) -> None:
        self.hdf5.acquire()
        self.accounts.acquire()

    def _after_fork_in_parent(self) -> None:
        self.accounts.release()
        self.hdf5.release()

    def _after_fork(self) -> None:
        self.forked, self.idle_streams = True, {}
        self.side_streams, self.device_jobs = weakref.WeakSet(), weakref.WeakSet()
        self._make_locks()
        for thing in list(self.bound):
            thing.disown()

    def begin_exit(self) -> None:
        self.exiting = True

    def shut_down(self) -> None:
        """A thread that comes back from torch while the interpreter ends aborts the process, so wait for busy ones."""
        self.begin_exit()
        for thing in list(self.bound):
            thing.stop()
        self.wait_for(list(self.threads))

    def wait_for(self, threads: list[threading.Thread], patience: float = _EXIT_PATIENCE_S) -> None:
        """At the exit: until they have ended, or nothing in the process computes any more."""
        interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        deadline = time.monotonic() + (0 if interrupted else patience)
        for thread in threads:
            while thread.is_alive() and time.monotonic() < deadline:
                used = time.process_time()
                thread.join(_IDLE_CHECK_S)
                if thread.is_alive() and time.process_time() - used < 0.01:  # all that are left are stuck
                    return


process = Process()
atexit.register(process.shut_down)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=process._before_fork,
        after_in_parent=process._after_fork_in_parent,
        after_in_child=process._after_fork,
    )
