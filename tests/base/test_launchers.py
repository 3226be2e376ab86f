"""A rank's place, GPU and cores. The Slurm settings are those that Slurm 22.05 gave on two nodes."""

import json
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.utils import data

import gpufeed
from gpufeed.base import devices, launchers, machine
from gpufeed.base.launchers import place

PREFIXES = ("SLURM_", "OMPI_", "PMI_", "MPI_", "MV2_", "MVP_", "RANK", "WORLD_SIZE", "LOCAL_", "MASTER_")
SBATCH = "SLURM_NTASKS=4 SLURM_NTASKS_PER_NODE=2 SLURM_TASKS_PER_NODE=2(x2) SLURM_PROCID=0 SLURM_LOCALID=0"


def srun(rank, world, local_rank, node, counts):
    step = f"SLURM_STEP_NUM_TASKS={world} SLURM_STEP_TASKS_PER_NODE={counts}"
    return f"{SBATCH} {step} SLURM_PROCID={rank} SLURM_LOCALID={local_rank} SLURM_NODEID={node}"


def torchrun(rank, world, local_rank, local_ranks):
    return f"RANK={rank} WORLD_SIZE={world} LOCAL_RANK={local_rank} LOCAL_WORLD_SIZE={local_ranks}"


def mpi(prefix, *numbers):
    names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    return " ".join(f"{prefix}_COMM_WORLD_{name}={number}" for name, number in zip(names, numbers, strict=True))


@pytest.fixture
def launch(monkeypatch):
    """Stand in a process with just these launcher variables, maybe in a group, on a machine with `gpus`."""

    def start(variables, group=None, gpus=0):
        for name in [name for name in os.environ if name.startswith(PREFIXES)]:
            monkeypatch.delenv(name)
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("=", 1))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: gpus)
        if group:
            monkeypatch.setattr(launchers, "_group_rank", lambda: group)

    return start


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1, 0, 1)),
        ("LOCAL_RANK=-1 RANK=-1 WORLD_SIZE=", (0, 1, 0, 1)),
        ("RANK=low", (0, 1, 0, 1)),
        (SBATCH, (0, 1, 0, 1)),
        (srun(0, 1, 0, 0, "1"), (0, 1, 0, 1)),
        (srun(0, 4, 0, 0, "2(x2)"), (0, 4, 0, 2)),
        (srun(3, 4, 2, 0, "3,1"), (3, 4, 2, 3)),
        (srun(25, 28, 1, 3, "8(x3),4"), (25, 28, 1, 4)),
        (f"{srun(1, 2, 1, 0, '2')} PMI_RANK=1 PMI_SIZE=2", (1, 2, 1, 2)),
        (f"{srun(3, 4, 1, 1, '2(x2)')} RANK=3 WORLD_SIZE=4", (3, 4, 1, 2)),
        (f"{SBATCH} {torchrun(5, 8, 5, 8)}", (5, 8, 5, 8)),
        (f"{srun(1, 2, 0, 1, '1(x2)')} {torchrun(13, 16, 5, 8)}", (13, 16, 5, 8)),
        (f"{srun(0, 2, 0, 0, '1(x2)')} {mpi('OMPI', 1, 3, 1, 2)}", (1, 3, 1, 2)),
        (f"{srun(1, 2, 0, 1, '1(x2)')} PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1", (2, 3, 0, 1)),
        (mpi("MV2", 6, 8, 2, 4), (6, 8, 2, 4)),
        (mpi("MVP", 6, 8, 2, 4), (6, 8, 2, 4)),
    ],
)
def test_the_innermost_launcher_gives_the_place_the_shard_and_the_gpu(launch, monkeypatch, variables, expected):
    launch(variables, gpus=8)
    assert place() == expected
    rank, world, local_rank, _ = expected
    ours = [batch.item() for batch in gpufeed.DataLoader(range(30), shard="even")]
    assert ours == list(data.DistributedSampler(range(30), world, rank, shuffle=False))
    monkeypatch.setattr(devices, "gpu_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert devices.resolve("auto") == torch.device("cuda", local_rank)


@pytest.mark.parametrize(
    ("variables", "group", "gpus", "local"),
    [
        ("", (3, 4), 8, (3, 4)),  # mp.spawn
        ("MASTER_ADDR=localhost", (3, 4), 1, (3, 4)),
        ("MASTER_ADDR=first", (13, 16), 8, (5, 8)),
        ("MASTER_ADDR=first", (13, 16), 0, (0, 1)),
        (SBATCH, (6, 8), 8, (6, 8)),
        (srun(1, 2, 0, 1, "1(x2)"), (6, 8), 8, (2, 4)),  # mp.spawn in one task for each machine
        (srun(2, 4, 2, 0, "4"), (0, 1), 4, (2, 4)),  # tasks that each train alone
        ("MASTER_ADDR=first NODE_RANK=1 LOCAL_RANK=2 WORLD_SIZE=8", (6, 8), 4, (2, 4)),  # Lightning
    ],
)
def test_a_group_gives_the_rank_and_the_rest_follows(launch, variables, group, gpus, local):
    launch(variables, group, gpus)
    assert place() == (*group, *local)


@pytest.mark.parametrize(("terminal", "world"), [("/dev/pts/1", 1), (None, 4)])
def test_an_interactive_shell_is_no_rank_but_the_steps_that_it_starts_are(launch, monkeypatch, terminal, world):
    launch(f"{srun(0, 4, 0, 0, '4')} SLURM_PTY_PORT=35433")
    monkeypatch.setattr("psutil.Process", lambda: SimpleNamespace(terminal=lambda: terminal))
    assert place() == (0, world, 0, world)


@pytest.mark.parametrize(
    ("variables", "message"),
    [("RANK=$SLURM_PROCID WORLD_SIZE=2", r"RANK is '\$SLURM_PROCID'"), ("RANK=2 WORLD_SIZE=2", "count from 0")],
)
def test_a_wrong_variable_is_named(launch, variables, message):
    launch(variables)
    with pytest.raises(gpufeed.ConfigError, match=message):
        list(gpufeed.DataLoader(range(4), shard="even"))


@pytest.mark.parametrize("program", ["mpirun.openmpi", "mpirun.mpich"])
def test_what_a_real_mpirun_sets_is_understood(launch, tmp_path, program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    options = ["--allow-run-as-root", "--oversubscribe"] if "openmpi" in program else []
    subprocess.run([program, *options, "-n", "2", "sh", "-c", "env > $$"], cwd=tmp_path, check=True, timeout=60)
    places = []
    for path in tmp_path.iterdir():
        launch(" ".join(word for word in path.read_text().split() if word.startswith(PREFIXES)))
        places.append(place())
    assert sorted(places) == [(0, 2, 0, 2), (1, 2, 1, 2)]


def spawned(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    if rank == 1:  # alone, so that a collective would fail
        (folder / "seen").write_text(json.dumps([place(), len(gpufeed.DataLoader(range(8), shard="even"))]))
    dist.barrier()


def test_a_rank_of_mp_spawn_finds_its_place_without_the_others(launch, tmp_path):
    launch("")
    torch.multiprocessing.start_processes(spawned, (tmp_path,), 2, start_method="fork")
    assert json.loads((tmp_path / "seen").read_text()) == [[1, 2, 1, 2], 4]


@pytest.mark.parametrize(
    ("variables", "own", "parents", "quota", "expected"),
    [
        ("", 128, 128, None, 128),
        ("", 4, 128, None, 4),
        ("LOCAL_WORLD_SIZE=8", 128, 128, None, 16),
        (torchrun(0, 8, 0, 8), 128, 128, 32, 4),
        (torchrun(0, 4, 0, 4), 32, 32, None, 8),  # under taskset, or in a container with some of the cores
        (torchrun(0, 8, 0, 8), 16, 128, None, 16),  # each rank is bound to cores of its own
        (torchrun(0, 8, 0, 8), 64, 128, None, 16),  # or to a socket
        (mpi("OMPI", 0, 8, 0, 8), 16, 16, None, 16),  # and started through a shell script
        ("LOCAL_RANK=1 WORLD_SIZE=4 MASTER_ADDR=127.0.0.1", 128, 128, None, 32),
        (f"{SBATCH} SLURM_CPUS_ON_NODE=32", 32, 32, None, 32),
        (f"{SBATCH} SLURM_CPUS_ON_NODE=32", 128, 128, None, 32),
        (f"{SBATCH} SLURM_CPUS_ON_NODE=32 {torchrun(0, 4, 0, 4)}", 32, 32, None, 8),
        (f"{srun(0, 4, 0, 0, '4')} SLURM_CPUS_ON_NODE=32", 32, 128, None, 8),
        (f"{srun(0, 4, 0, 0, '4')} SLURM_CPUS_ON_NODE=32", 8, 8, None, 8),
        (torchrun(0, 8, 0, 8), 2, 2, None, 1),
    ],
)
def test_local_ranks_share_the_jobs_cores(launch, monkeypatch, variables, own, parents, quota, expected):
    launch(variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(parents if pid else own)), raising=False)
    monkeypatch.setattr(machine, "_quota", lambda: quota)
    assert machine.cores_per_rank() == expected


@pytest.mark.parametrize(("text", "cores"), [("150000 100000\n", 2), ("max 100000\n", None)])
def test_a_containers_quota_is_read(tmp_path, text, cores):
    (tmp_path / "cpu.max").write_text(text)
    assert machine._quota(tmp_path) == cores
