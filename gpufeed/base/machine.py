"""What this process may use of the machine, and its place among the ranks."""

from __future__ import annotations

import math
import os
from pathlib import Path

from gpufeed.base import launchers


def usable_cores() -> int:
    """The cores that affinity and a container's quota leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _quota() or cores)


def local_ranks() -> int:
    """How many ranks share this machine."""
    return launchers.place().local_ranks


def cores_per_rank() -> int:
    """This rank's share of the cores that the job has on this machine."""
    shared = min(_cores_of_job(), _quota() or math.inf)
    return max(1, min(usable_cores(), int(shared // local_ranks())))


def rank_and_world() -> tuple[int, int]:
    """This process's rank, and the number of ranks. A plain process is rank 0 of 1."""
    return launchers.place()[:2]


def _cores_of_job() -> int:
    """The cores of all local ranks together. That is more than one rank sees, if each is bound to cores of its own."""
    if allocated := launchers.number("SLURM_CPUS_ON_NODE"):
        return allocated
    if launchers.cluster_task() is None and _has_parents_cores():
        return usable_cores()
    return os.cpu_count() or 1


def _has_parents_cores() -> bool:
    """Whether this process may run wherever its parent may, as its fellow ranks then do too."""
    try:
        return os.sched_getaffinity(0) == os.sched_getaffinity(os.getppid())
    except (AttributeError, OSError):  # only Linux binds ranks, and a parent may be gone
        return True


def _quota(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """How many cores' worth of time a container may use, or None if it has no limit."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / file).read_text() for file in files).split())
        except (OSError, ValueError):
            continue
        return math.ceil(quota / period) if quota > 0 else None
    return None
