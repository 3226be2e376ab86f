"""Run `gpufeed doctor` as a user does, or more quickly for a test of its findings."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil

from gpufeed.tools.doctor.record import Job
from gpufeed.tools.doctor.supervisor import Run
from tests.support.forked import forked_python
from tests.support.scripts import ENVIRONMENT, REPOSITORY

# On a shared machine, torch's threads wait for each other far longer than a step takes.
ONE_THREAD = {**ENVIRONMENT, "OMP_NUM_THREADS": "1"}
COMMAND = [sys.executable, "-m", "gpufeed", "doctor"]


def doctor(*arguments, cwd=None):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=ONE_THREAD, cwd=cwd)


def diagnose(*arguments, status=0, cwd=None):
    done = doctor("--json", *arguments, cwd=cwd)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


def watched(script, *arguments, steps=10_000, cwd=None):
    """What the doctor records of a script that does not fail, on the CPU's clock, and what the script prints."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job(str(script), (str(script), *map(str, arguments)), steps, 250, True, Path(folder), os.getpid())
        job.put("job", job)
        watcher = REPOSITORY / "tests/tools/doctor/scripts/on_the_cpu_clock.py"
        done = forked_python(watcher, job.folder / "job", cwd=cwd)
        run = Run(job.script, job.get("recording"), job.get("ending"))
    assert run.ending.how != "failed", done.stderr
    return run, done.stdout


def write(folder, text, name="train.py"):
    (folder / name).write_text(textwrap.dedent(text), encoding="utf-8")
    return folder / name


def marked(script, mark):
    """The numbers of the lines that end with the comment `mark`."""
    lines = Path(script).read_text(encoding="utf-8").splitlines()
    return [number for number, line in enumerate(lines, 1) if line.endswith(f"# {mark}")]


def lines_of(report, kind):
    return sorted(finding["line"] for finding in report["findings"] if finding["kind"] == kind)


def still_running(pids):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in map(int, pids) if runs(pid)]
