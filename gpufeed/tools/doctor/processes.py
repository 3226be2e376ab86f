"""See to it that a script, and every process that it started, ends with the doctor."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import time

import psutil

from gpufeed.tools.doctor.record import Job

_POLITE_SECONDS = 2.0


class Tree:
    """A process and all that were ever seen below it, since an orphan no longer shows whose it was."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._seen: set[psutil.Process] = set()
        with contextlib.suppress(psutil.Error):
            self._seen.add(psutil.Process(pid))
        self._root = next(iter(self._seen), None)

    def look(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._seen.update(self._root.children(recursive=True) if self._root else ())

    def end(self, job: Job) -> None:
        """Ask first, so that multiprocessing's tracker can remove its semaphores and shared memory."""
        self.look()
        for pid, born in job.get("descendants") or ():
            with contextlib.suppress(psutil.Error):
                if (process := psutil.Process(pid)).create_time() == born:
                    self._seen.add(process)
        for process in self._alive():
            with contextlib.suppress(psutil.Error):
                self._seen.update(process.children(recursive=True))
        for stop in (psutil.Process.terminate, psutil.Process.kill):
            for process in self._alive():
                with contextlib.suppress(psutil.Error):
                    stop(process)
            deadline = time.monotonic() + _POLITE_SECONDS
            while self._alive() and time.monotonic() < deadline:
                time.sleep(0.02)
        if hasattr(os, "killpg"):
            with contextlib.suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)

    def _alive(self) -> list[psutil.Process]:
        """Parents first, as a loader complains when its workers die before it."""
        alive = []
        for process in self._seen:
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return sorted(alive, key=psutil.Process.create_time)


def note_descendants(job: Job) -> None:
    """Called by the script's process before it ends, for those that the doctor has not yet seen."""
    with contextlib.suppress(psutil.Error):
        job.put("descendants", [(child.pid, child.create_time()) for child in psutil.Process().children(True)])


def abandoned(job: Job) -> bool:
    try:
        return psutil.Process(job.doctor_pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def end_own_tree(job: Job) -> None:
    """The doctor was killed, so the script's process has to do this."""
    shutil.rmtree(job.folder, ignore_errors=True)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)
