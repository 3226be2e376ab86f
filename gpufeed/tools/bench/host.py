"""What the machine is, and how much of it this process and its workers use."""

from __future__ import annotations

import contextlib
import platform
import re
import time
from importlib import metadata
from pathlib import Path

import psutil
import torch

from gpufeed.base import devices
from gpufeed.base.machine import usable_cores
from gpufeed.base.units import counted

# Operating systems count other processes' time in ticks of up to 16 ms, so a shorter look would miss a busy worker.
_LOOK_S = 0.04
_IDLE_SHARE = 0.2


def cpu_seconds() -> float:
    """The CPU time of this process and all its descendants so far."""
    process = psutil.Process()
    ended = process.cpu_times()
    total = time.process_time() + ended.children_user + ended.children_system
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(child.cpu_times()[:4])
    return total


def settle(device: torch.device, patience_s: float = 10.0) -> float:
    """Wait until every loader has filled its queue and gone idle. Return the CPU time so far."""
    deadline, used = time.monotonic() + patience_s, cpu_seconds()
    while True:
        looked_at = time.thread_time()
        time.sleep(_LOOK_S)
        devices.synchronize(device)
        before, used = used, cpu_seconds()
        others = used - before - (time.thread_time() - looked_at)
        if others < _LOOK_S * _IDLE_SHARE or time.monotonic() > deadline:
            return used


def hardware(device: torch.device) -> str:
    """One line that names the device, the processor and the libraries."""
    cores = usable_cores()
    processor = f"{_processor()}, {counted(cores, 'usable core')}"
    where = f"{processor}, no GPU used" if device.type == "cpu" else f"{devices.name(device)} ({device}), {processor}"
    libraries = [f"torch {torch.__version__}"]
    for name, package in (
        ("torchvision", "torchvision"),
        ("DALI", "nvidia-dali-cuda120"),
        ("DALI", "nvidia-dali-cuda130"),
        ("albumentations", "albumentations"),
    ):
        with contextlib.suppress(metadata.PackageNotFoundError):
            libraries.append(f"{name} {metadata.version(package)}")
    return f"{where}; {platform.system()}; {', '.join(libraries)}"


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return " ".join(found[1].split())
    return platform.processor() or platform.machine()
