"""Run a script in a process of its own, and get back what was seen, however it ends."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from gpufeed.tools.doctor.nvml import Nvml
from gpufeed.tools.doctor.processes import Tree
from gpufeed.tools.doctor.record import Ending, Job, Recording
from gpufeed.tools.doctor.wording import exit_text
from gpufeed.tools.scripts import read_script

# `-c` puts the working directory on the path, where `python script.py` has the script's folder.
_START = (
    "import sys; sys.path[:] = [sys.argv[2], *filter(None, sys.path)]; import gpufeed; del sys.path[0]; "
    "from gpufeed.tools.doctor.watch.run import main; main()"
)
_POLL_SECONDS = 0.2
# How long a script may take to unwind once it has been stopped, and the doctor's own work in its process.
_GRACE_SECONDS, _FINISHING_SECONDS = 5.0, 60.0
# Only a script that never lets go of the interpreter gets this far past its limit. Imports and compiling may take two
# minutes of it.
_START_SLACK_SECONDS, _LOOP_SLACK_SECONDS = 150.0, 30.0

#: When they were read, and each GPU's utilisation.
Readings = list[tuple[float, dict[str, float]]]


@dataclass(frozen=True)
class Run:
    script: str
    recording: Recording
    ending: Ending
    readings: Readings = field(default_factory=list)
    #: The GPUs that the driver has, which torch may be unable to use.
    driver_gpus: int = 0
    #: The script has a `__main__` guard.
    guarded: bool = True


def watch(script: str, arguments: list[str], steps: int, seconds: float, *, keep_stdout: bool, debug: bool) -> Run:
    """With `keep_stdout`, whatever the script prints goes to standard error."""
    source = read_script(script, "doctor")
    readings: Readings = []
    with tempfile.TemporaryDirectory(prefix="gpufeed-doctor-", ignore_cleanup_errors=True) as folder, Nvml() as nvml:
        job = Job(os.path.abspath(script), (script, *arguments), steps, seconds, debug, Path(folder), os.getpid())
        job.put("job", job)
        command = [sys.executable, "-c", _START, os.path.join(folder, "job"), str(Path(__file__).parents[3])]
        # In a group of its own, Ctrl-C reaches only the doctor, which then stops the script in good order.
        process = subprocess.Popen(
            command,
            stdout=2 if keep_stdout else None,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        tree = Tree(process.pid)
        try:
            _wait(process, job, tree, nvml, readings)
        except KeyboardInterrupt:
            job.put("interrupt", True)
            with contextlib.suppress(KeyboardInterrupt):
                _wait(process, job, tree, nvml, readings)
        finally:
            status = process.poll()
            tree.end(job)
            process.wait()
        driver = nvml.driver()
        ending = job.get("ending") or _sudden_ending(status, job)
        gpus = len(driver.gpus) if driver else 0
        return Run(job.script, job.get("recording") or Recording(), ending, readings, gpus, b"__main__" in source)


def _wait(process: subprocess.Popen[bytes], job: Job, tree: Tree, nvml: Nvml, readings: Readings) -> None:
    """Until the script ends or is overdue. Each stage that it reaches sets the next deadline."""
    stages = {
        "looping": job.seconds + _LOOP_SLACK_SECONDS,
        "compiling": job.seconds + _START_SLACK_SECONDS,
        "interrupt": _GRACE_SECONDS,
        "finishing": _FINISHING_SECONDS,
        "ending": _GRACE_SECONDS,
        "unwound": 0.0,
    }
    deadline = time.monotonic() + job.seconds + _START_SLACK_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
            return
        tree.look()
        if reading := nvml.utilisation():
            readings.append((time.time(), reading))
        for stage in [stage for stage in stages if job.has(stage)]:
            deadline = time.monotonic() + stages.pop(stage)


def _sudden_ending(status: int | None, job: Job) -> Ending:
    if status is None:
        return Ending("interrupted" if job.has("interrupt") else "seconds", "not answering")
    if status == 0:
        return Ending("finished")
    hint = "The system does that when memory runs out." if status < 0 and -status == signal.SIGKILL else ""
    return Ending("failed", exit_text(status), hint=hint)
