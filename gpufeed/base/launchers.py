"""Find this process's place among the ranks, from the process group and from what its launcher has set.

Nothing here talks to another rank: a loader may be built or used on one rank alone, so a collective could hang.
"""

from __future__ import annotations

import os
from typing import NamedTuple

import torch
import torch.distributed as dist

from gpufeed.errors import ConfigError

#: Each MPI launcher's variables, in the order of `Place`'s fields.
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # the mpiexec of MPICH, Intel MPI and MVAPICH
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("MVP_COMM_WORLD_RANK", "MVP_COMM_WORLD_SIZE", "MVP_COMM_WORLD_LOCAL_RANK", "MVP_COMM_WORLD_LOCAL_SIZE"),
)


class Place(NamedTuple):
    """A process's rank among `world` ranks, and its `local_rank` among the `local_ranks` on its machine."""

    rank: int = 0
    world: int = 1
    local_rank: int = 0
    local_ranks: int = 1


def place() -> Place:
    """This process's place now. It can change when a process group starts.

    Launchers nest, as when `srun` starts a torchrun on each machine. The innermost one that knows is believed.
    """
    task = cluster_task() or Place()
    rank, world = _group_rank() or _torchrun_rank() or (task.rank, task.world)
    local_rank, local_ranks = number("LOCAL_RANK"), number("LOCAL_WORLD_SIZE")
    per_task = max(world // task.world, 1)  # more than 1 where each task has started ranks of its own
    if not local_ranks:
        # Lightning's launcher sets WORLD_SIZE before there is a group, but no RANK.
        started = world if local_rank is None else max(world, number("WORLD_SIZE") or 1)
        local_ranks = task.local_ranks * per_task if task.world > 1 else _likely_local_ranks(started)
    if local_rank is None:
        local_rank = task.local_rank * per_task + rank % per_task if task.world > 1 else rank % local_ranks
    return Place(rank, world, local_rank, max(local_ranks, local_rank + 1))


def cluster_task() -> Place | None:
    """The place that `mpirun` or `srun` gave to this process or an ancestor, or None if neither started it."""
    # MPI comes first, as under Slurm `mpirun` starts its own helpers with `srun`.
    for names in _MPI_VARIABLES:
        found = [value for value in map(number, names) if value is not None]
        if len(found) == len(names):
            return Place(*found)
    return _srun_task()


def number(name: str) -> int | None:
    """The whole number in an environment variable. None if it is unset, or -1, which scripts use for that."""
    text = os.environ.get(name, "").strip()
    if text in ("", "-1"):
        return None
    if not text.isdecimal():
        raise ConfigError(
            f"The environment variable {name} is {text!r}, and launchers set it to a whole number. Correct or unset it."
        )
    return int(text)


def _group_rank() -> tuple[int, int] | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def _torchrun_rank() -> tuple[int, int] | None:
    """The rank and world size from torchrun's variables, which many other launchers and scripts set too.

    Lightning's LOCAL_RANK does not stand in for RANK. Its first process runs the script up to `fit` before it knows of
    the others, so until there is a group the ranks would disagree on the data and on `len(loader)`.
    """
    world = number("WORLD_SIZE")
    rank = None if world is None else number("RANK")
    if rank is None or world is None:
        return None
    if rank >= world:
        raise ConfigError(
            f"The environment variable RANK is {rank} and WORLD_SIZE is {world}, but ranks count from 0 and stay below "
            "WORLD_SIZE. Correct them, or unset them to run as one process."
        )
    return rank, world


def _srun_task() -> Place | None:
    """Only the step's variables show `srun`. An sbatch script has SLURM_PROCID and SLURM_NTASKS too, and runs once."""
    rank, world = number("SLURM_PROCID"), number("SLURM_STEP_NUM_TASKS")
    if rank is None or not world or _is_interactive_shell():
        return None
    # Such as "8(x3),4", for three machines with 8 tasks each and one with 4.
    counts: list[int] = []
    for run in filter(None, os.environ.get("SLURM_STEP_TASKS_PER_NODE", "").split(",")):
        tasks, _, machines = run.rstrip(")").partition("(x")
        counts += [int(tasks)] * int(machines or 1)
    machine = number("SLURM_NODEID") or 0
    local_ranks = counts[machine] if machine < len(counts) else _likely_local_ranks(world)
    return Place(rank, world, number("SLURM_LOCALID") or 0, local_ranks)


def _is_interactive_shell() -> bool:
    """Whether this runs in the shell of `srun --pty`, which only the step's first task gets.

    The steps that are started from that shell inherit its variable, but have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    import psutil

    return psutil.Process().terminal() is not None


def _likely_local_ranks(world: int) -> int:
    """How many of `world` ranks are on this machine, where the launcher does not say."""
    address = os.environ.get("MASTER_ADDR")
    if world == 1 or address in ("localhost", "127.0.0.1", "::1"):
        return world
    if gpus := torch.accelerator.device_count():
        return min(world, gpus)
    return 1 if address else world  # ranks without GPUs that meet over a network mostly have a machine each
