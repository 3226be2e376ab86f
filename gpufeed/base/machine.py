"""What this process may use of the machine, and its place among the ranks."""

from __future__ import annotations

import math
import os
from pathlib import Path

import torch.distributed as dist


def usable_cores() -> int:
    """The cores that affinity and a container's quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _quota() or cores)


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def cores_per_rank() -> int:
    """This rank's share of the machine."""
    ranks, cores = local_ranks(), usable_cores()
    if cores * ranks <= (os.cpu_count() or 1) and _quota() is None:
        return cores  # the launcher has bound each rank to cores of its own
    return max(1, cores // ranks)


def rank_and_world() -> tuple[int, int]:
    """From the process group if there is one, and otherwise from torchrun's variables."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _quota(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / file).read_text() for file in files).split())
        except (OSError, ValueError):
            continue
        return math.ceil(quota / period) if quota > 0 else None
    return None
