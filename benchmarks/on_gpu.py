"""Test and time gpufeed on a GPU, within eight minutes, and write one JSON report.

It runs tests/cuda, times each backend against the stock loader and against torchvision v2 on the GPU, the kernels
against a device copy and the `dali` engine against hand-written graphs, and trains ResNet-50 against a replayed
batch. Each part has a process and a time limit of its own, so a crash costs that part alone, and is reported. It
needs pytest, and neither DALI nor albumentations.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from defusedxml import ElementTree
from gpu_paths import PATHS
from harness import DATA, Run

import gpufeed
from gpufeed.base import devices
from gpufeed.tools.bench.host import hardware

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("tests", *PATHS)
SECONDS = 450
#: A part may use what those before it have left, but not this much for each that is still to come.
RESERVED_S = 35


def supervised(command: list[Any], seconds: float) -> tuple[str, str]:
    """How a command ended, and the end of its output."""
    environment = {**os.environ, "PYTHONFAULTHANDLER": "1"}
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        child = psutil.Popen([sys.executable, *map(str, command)], cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            ending = f"exit status {status}" if (status := child.wait(max(seconds, 0))) else "done"
        except psutil.TimeoutExpired:
            ending = f"stopped after {seconds:.0f} s"
            family = [*child.children(recursive=True), child]
            with contextlib.suppress(psutil.Error, ValueError):  # pytest then reports the tests that it has run
                child.send_signal(signal.SIGINT)
                child.wait(3)
            for process in family:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        log.seek(0)
        return ending, log.read()[-4000:]


def read_tests(path: Path) -> dict[str, Any]:
    counts, failures = {"passed": 0, "skipped": 0}, {}
    for case in ElementTree.parse(path).iter("testcase"):
        if (failure := next((one for one in case if one.tag in ("failure", "error")), None)) is not None:
            failures[f"{case.get('classname')}::{case.get('name')}"] = failure.get("message", "")[:500]
        else:
            counts["passed" if case.find("skipped") is None else "skipped"] += 1
    return {**counts, "failures": failures}


def run_part(name: str, options: argparse.Namespace, seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        result, began = Path(folder, "result"), time.monotonic()
        if name == "tests":
            command = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--junitxml", result, "tests/cuda"]
        else:
            shared = (f"--{key}={getattr(options, key)}" for key in ("device", "seconds", "scale", "data"))
            command = [Path(__file__).resolve(), name, "--alone", "--output", result, *shared]
        ending, output = supervised(command, seconds)
        found = {"ending": ending, "seconds": round(time.monotonic() - began)}
        if result.exists():
            found |= read_tests(result) if name == "tests" else json.loads(result.read_text("utf-8"))
    return found if ending == "done" else {**found, "output": output}


def show(name: str, part: dict[str, Any]) -> None:
    print(f"{name}: {part['ending']} ({part['seconds']} s)")
    if "passed" in part:
        print(f"  {part['passed']} passed, {len(part['failures'])} failed, {part['skipped']} skipped")
    for result in (*part.get("results", ()), *filter(None, [part.get("ceiling")])):
        print(f"  {result['samples_per_s']:>10,.0f}/s  {result['name']}")
    for line in filter(None, (*part.get("notes", ()), part.get("verdict"))):
        print(f"  {line}")
    sys.stdout.flush()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)} (default: all)")
    parser.add_argument("--output", type=Path, default=Path("gpufeed-report.json"), help="default: %(default)s")
    parser.add_argument("--device", default="cuda", help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=1.5, help="measuring time per contender (default: 1.5)")
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), default=DATA, help="for generated data")
    parser.add_argument("--scale", type=float, default=1, help="shrink the data and the batches, to try the script")
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    options, deadline = parser.parse_args(), time.monotonic() + SECONDS
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. Choose from: {', '.join(PARTS)}")
    try:
        run = Run(options.seconds, devices.resolve(options.device), options.data, options.scale)
    except gpufeed.GpufeedError as error:
        parser.error(f"{error} To try this script without a GPU, give --device cpu --scale 0.01.")
    if options.alone:
        options.output.write_text(json.dumps(PATHS[options.parts[0]](run)), "utf-8")
        return 0

    report = {"gpufeed": gpufeed.__version__, "device": str(run.device), "hardware": hardware(run.device)}
    report |= {"seconds": options.seconds, "scale": options.scale, "parts": (parts := {})}
    print(report["hardware"], flush=True)
    names = options.parts or PARTS
    for number, name in enumerate(names, 1):
        parts[name] = run_part(name, options, deadline - time.monotonic() - RESERVED_S * (len(names) - number))
        show(name, parts[name])
        options.output.write_text(json.dumps(report, indent=2), "utf-8")
    print(f"The report is in {options.output}.")
    return int(any(part["ending"] != "done" for part in parts.values()))


if __name__ == "__main__":
    sys.exit(main())
