"""Watch one process: put the hooks in place, keep to the limits, and hand over the recording."""

from __future__ import annotations

import _thread
import contextlib
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any, Literal

from gpufeed.base.process import ProcessBound
from gpufeed.base.progress import seconds_compiling
from gpufeed.tools.doctor.processes import abandoned, end_own_tree, note_descendants
from gpufeed.tools.doctor.record import Ending, Job
from gpufeed.tools.doctor.watch.loaders import Loaders
from gpufeed.tools.doctor.watch.one_thread import OneThread
from gpufeed.tools.doctor.watch.places import Places, is_importing
from gpufeed.tools.doctor.watch.swap import try_swap
from gpufeed.tools.doctor.watch.timeline import Timeline, Visit

_TICK_SECONDS, _TICKS_PER_SNAPSHOT = 0.1, 10
# The limit is best met between two steps. This long after it, the script is stopped wherever it is.
_OVERTIME_SECONDS = 1.0
#: Importing and compiling do not count towards the limit, up to this long in all.
_UNCOUNTED_SECONDS = 120.0
_MOST_REFUSALS = 3
# No loader that is waited for less than this can become a finding.
_SWAP_WORTH = 0.03


class Stop(BaseException):
    """Unwinds the script like Ctrl-C, past its `except Exception`, and through its `finally` and `with`."""


class Session(ProcessBound):
    def __init__(self, job: Job, ranks: int = 1) -> None:
        super().__init__()
        self.job, self.places = job, Places(job.script)
        self.source = Path(job.script).read_bytes()
        self._timeline = Timeline()
        self._timeline.recording.ranks = ranks
        self._loaders = Loaders(self._timeline, self.places, self._before_step)
        self._trains = bool(re.search(rb"\.(backward|fit)\(", self.source))
        self._deadline = time.monotonic() + job.seconds
        self._thread, self._lock = threading.get_ident(), threading.Lock()
        self._hooked = self._looping = self._stopped = False
        self._refusals, self._one_thread = 0, OneThread()
        #: Set when the recording is final, or is another process's to make.
        self._done = False

    def start(self) -> None:
        if hasattr(signal, "SIGUSR2"):
            signal.signal(signal.SIGUSR2, self._on_signal)
        threading.Thread(target=self._keep_watch, name="gpufeed-doctor", daemon=True).start()

    def disown(self) -> None:
        self.stand_down()

    def hook_torch(self) -> None:
        from torch.utils.data import DataLoader

        from gpufeed.tools.doctor.watch.tensors import Tensors

        self._loaders.install(DataLoader)
        Tensors(self._timeline, self.places, self._loaders).install()
        self._hooked = True

    def stand_down(self) -> None:
        """Leave the recording to another process."""
        self._done, self._loaders.active, self._lock = True, False, threading.Lock()

    def finish(self, ending: Ending | None) -> None:
        """Only the first call makes the recording, and only the first ending counts."""
        with self._lock:
            if not self._done:
                self._done, self._loaders.active = True, False
                self.job.put("finishing", True)
                self._record()
            note_descendants(self.job)
            if ending is not None and not self.job.has("ending"):
                self.job.put("ending", ending)

    def _record(self) -> None:
        recording = self._timeline.recording
        self._timeline.close(time.perf_counter())
        recording.compile_seconds = seconds_compiling()
        if self._hooked and recording.loops:
            from gpufeed.base import devices, machine

            recording.gpus, recording.gpus_used = devices.gpu_count(), devices.gpus_in_use()
            recording.cores = machine.cores_per_rank()
            recording.ranks = max(recording.ranks, machine.rank_and_world()[1])
        self.job.put("recording", recording)
        if threading.get_ident() != self._thread:
            return  # the script is stuck, perhaps in the very dataset
        self._one_thread.restore()
        least = _SWAP_WORTH * max((loop.steps.seconds for loop in recording.loops if loop.training), default=0)
        for source, arguments in self._loaders.arguments.items():
            if sum(loop.steps.waits[source].seconds for loop in recording.loops if source in loop.steps.waits) > least:
                source.swap = try_swap(arguments, source.ours)
        self.job.put("recording", recording)

    def _before_step(self, visit: Visit) -> None:
        if not self._looping:
            self._looping, self._deadline = True, time.monotonic() + self.job.seconds
            self.job.put("looping", True)
        # A pass that only works out a mean, or a first validation, must not use up the steps of the training.
        trained = self._timeline.training_steps
        steps = trained if trained or self._trains else visit.loop.batches
        if steps >= self.job.steps:
            self._stop(Ending("steps"))
        if time.monotonic() > self._deadline:
            self._stop(Ending("seconds"))
        self._one_thread.follow(visit)

    def _stop(self, ending: Ending) -> None:
        self.finish(ending)
        self._stopped, self._loaders.instead = True, self._stop_again
        raise Stop

    def _stop_again(self) -> None:
        """The script wants another batch: in a `finally`, or because it has caught Stop and always will."""
        self._refusals += 1
        if self._refusals < _MOST_REFUSALS:
            raise Stop
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(0)

    def _on_signal(self, *_: Any) -> None:
        if self._stopped:
            raise Stop

    def _keep_watch(self) -> None:
        uncounted, ticks, compiled = _UNCOUNTED_SECONDS, 0, seconds_compiling()
        before = time.monotonic()
        while True:
            time.sleep(_TICK_SECONDS)
            now, ticks = time.monotonic(), ticks + 1
            passed, before = now - before, now
            if ticks % _TICKS_PER_SNAPSHOT == 0:
                if abandoned(self.job):
                    end_own_tree(self.job)
                self._snapshot()
            if self._done:
                continue
            compiled_before, compiled = compiled, seconds_compiling()
            compiling = compiled > compiled_before
            if compiling and self._looping and not self.job.has("compiling"):
                self.job.put("compiling", True)
            if uncounted > 0 and (compiling or is_importing(sys._current_frames().get(self._thread))):
                uncounted, self._deadline = uncounted - passed, self._deadline + passed
            if self.job.has("interrupt"):
                self._break_in("interrupted")
            elif now > self._deadline + _OVERTIME_SECONDS:
                self._break_in("seconds")

    def _snapshot(self) -> None:
        """Leave something to report if the process dies. The main thread may change it meanwhile, which loses one."""
        with self._lock, contextlib.suppress(RuntimeError, OSError):
            if not self._done:
                self.job.put("recording", self._timeline.recording)

    def _break_in(self, how: Literal["interrupted", "seconds"]) -> None:
        place = self.places.stack(sys._current_frames().get(self._thread))[0]
        stalled = time.perf_counter() - self._timeline.latest
        self.finish(Ending(how, "waiting for a batch" if self._loaders.inside else "running", place, stalled=stalled))
        self._stopped, self._loaders.instead = True, self._stop_again
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(self._thread, signal.SIGUSR2)
        else:
            _thread.interrupt_main()
