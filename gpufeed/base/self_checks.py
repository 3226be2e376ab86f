"""Run a self-check in another process, where a crash cannot end the training, and keep its verdict on disk."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import xxhash

import gpufeed
from gpufeed.base import devices
from gpufeed.base.process import process
from gpufeed.base.progress import compiling
from gpufeed.base.turns import turn_to_make

#: A function at the top of its module, which says why something does not work on a device, or gives None.
Check = Callable[[torch.device], str | None]

#: For the other process to start, and again for its check.
_PATIENCE_S = 180.0
_PASSING = re.compile(
    r"out of memory|can(no|')t allocate|ALLOC_FAILED|No space left|busy or unavailable|DEVICES?_?UNAVAILABLE"
    r"|capturing|during (CUDA graph )?capture|STREAM_?CAPTURE",
    re.IGNORECASE,
)
#: A process that one of these ends was stopped from outside, as for a lack of memory.
_STOPPED = {-getattr(signal, name) for name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)}
_PROGRAM = "import sys; sys.path[:] = sys.argv[5:]; import gpufeed.base.self_checks as s; s._serve(*sys.argv[1:5])"


class _NoVerdict(Exception):
    """The other process could not do the check, for a reason that says nothing of what is checked."""


def is_passing(error: BaseException) -> bool:
    """Whether it comes of the moment: a lack of memory, a busy card, or a CUDA graph that is being captured."""
    if devices.is_out_of_memory(error) or _PASSING.search(str(error)):
        return True
    return error.__cause__ is not None and is_passing(error.__cause__)


def verdict(check: Check, device: torch.device, facts: Sequence[object], folder: Path | None) -> str | None:
    """What `check` says of `device`, or the cause if it raises, crashes or hangs. Of several ranks, one runs it.

    The verdict is kept in `folder`, for this kind of card, its driver, the versions of Python, torch and gpufeed, and
    the `facts` on which else it depends. Where the other process cannot have the card, as when that is full or serves
    one process only, the check runs in this one. An error that `is_passing` is then raised, and nothing is kept.
    """
    versions = sys.version, torch.__version__, gpufeed.__version__
    key = repr((check.__module__, check.__name__, devices.identity(device), versions, facts))
    file = folder and folder / f"{xxhash.xxh3_64_hexdigest(key.encode())}.json"
    with compiling(), process.compiling, turn_to_make(file, "checking what runs on this device.", 2 * _PATIENCE_S):
        if file and (kept := _read(file)) is not None:
            problem = kept["problem"]
        else:
            try:
                problem = _in_another_process(check, device)
            except _NoVerdict:
                problem = _attempt(check, device)
            if not (file and _write(file, {"problem": problem, "about": key})):
                return problem
    return problem and f"{problem} (delete {file} to check again)"


def _read(file: Path) -> dict[str, Any] | None:
    try:
        return json.loads(file.read_text("utf-8"))
    except (OSError, ValueError):
        return None


def _write(file: Path, report: dict[str, Any]) -> bool:
    """Whether it could be written. Another process finds it whole or not at all."""
    unfinished = file.with_suffix(f".{os.getpid()}")
    try:
        unfinished.write_text(json.dumps(report), "utf-8")
        unfinished.replace(file)
    except OSError:
        return False
    return True


def _attempt(check: Check, device: torch.device) -> str | None:
    try:
        with devices.using(device), torch.inference_mode(False):
            return check(device)
    except Exception as error:
        if is_passing(error):
            raise
        return f"its check failed ({type(error).__name__}: {_last_words(str(error))})"


def _last_words(text: str) -> str:
    return " ".join(text.split())[-200:]


def _in_another_process(check: Check, device: torch.device) -> str | None:
    """The process makes an empty report once it has the device, and fills or removes it when the check has ended."""
    try:
        with tempfile.TemporaryDirectory(prefix="gpufeed-check-", ignore_cleanup_errors=True) as folder:
            report, log = Path(folder, "report"), Path(folder, "log")
            arguments = [check.__module__, check.__name__, str(device), str(report), *map(str, sys.path)]
            with log.open("wb") as output:
                command = [sys.executable or "", "-c", _PROGRAM, *arguments]
                status = _wait(
                    subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output), report
                )
            written, said = report.read_text("utf-8"), _last_words(log.read_text("utf-8", "replace"))
    except OSError as error:
        raise _NoVerdict from error
    if written:
        return json.loads(written)["problem"]
    if status in _STOPPED or _PASSING.search(said):
        raise _NoVerdict
    if status is None:
        return f"its check hung, and was stopped after {_PATIENCE_S:g} s"
    cause = signal.strsignal(-status) if status < 0 else f"status {status}"
    return f"its check crashed ({cause}{': ' if said else ''}{said})"


def _wait(child: subprocess.Popen[bytes], report: Path) -> int | None:
    """The exit status, or None if it hangs. A slow start takes nothing from the check's own time."""
    deadline, started = time.monotonic() + _PATIENCE_S, False
    try:
        while time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return child.wait(0.1)
            if not started and report.exists():
                deadline, started = time.monotonic() + _PATIENCE_S, True
        return None
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver cannot be ended
            child.wait(1)


def _serve(module: str, name: str, device_name: str, report_name: str) -> None:
    """What the other process runs."""
    faulthandler.dump_traceback_later(3 * _PATIENCE_S, exit=True)  # it must not outlast a parent that was killed
    check, device = getattr(importlib.import_module(module), name), torch.device(device_name)
    torch.zeros(1, device=device)
    (report := Path(report_name)).touch()
    try:
        report.write_text(json.dumps({"problem": _attempt(check, device)}), "utf-8")
    except Exception:
        report.unlink()
    os._exit(0)  # a library that hangs or crashes as it shuts down has still passed
