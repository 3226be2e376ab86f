"""Check this machine's set-up, and give each problem its fix."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gpufeed.base import devices
from gpufeed.base.machine import usable_cores
from gpufeed.base.units import counted, size_text
from gpufeed.decoders.dali.graph import decodes_regions
from gpufeed.tools.doctor.engines import Trial
from gpufeed.tools.doctor.isolation import isolated_trials
from gpufeed.tools.doctor.nvml import Driver, Nvml
from gpufeed.tools.doctor.report import TASK_MANAGER
from gpufeed.tools.doctor.wording import wrap

_SHARED_MEMORY, _ENOUGH_SHARED_MEMORY = "/dev/shm", 512 * 2**20
_CUDA_WHEEL = "Reinstall torch and torchvision with the command that pytorch.org/get-started gives for CUDA"


@dataclass(frozen=True)
class Problem:
    kind: str
    evidence: str
    fix: str
    #: False where everything works, only more slowly or within a limit.
    serious: bool = True


@dataclass(frozen=True)
class Installation:
    system: str
    torch: str
    #: The CUDA that torch was built for.
    torch_cuda: str | None
    usable_gpus: int
    visible_devices: str | None
    driver: Driver | None
    driver_error: str | None
    #: Why a first operation on the GPU failed.
    gpu_error: str | None
    device: str
    dali: str | None
    cores: int
    shared_memory_bytes: int | None
    engines: tuple[Trial, ...]
    #: DALI decodes only the part of an image that a crop needs.
    region_decoding: bool = False

    @property
    def failed(self) -> bool:
        return any(problem.serious for problem in self.problems())

    def problems(self) -> list[Problem]:
        return [*self._gpu_problems(), *self._other_problems()]

    def as_json(self) -> dict[str, Any]:
        problems = [{"file": None, "line": None, **vars(problem)} for problem in self.problems()]
        return {**dataclasses.asdict(self), "findings": problems}

    def __str__(self) -> str:
        driver, shared = self.driver, self.shared_memory_bytes
        build = f"built for CUDA {self.torch_cuda}" if self.torch_cuda else "built without CUDA"
        gpus = [f"{gpu.name}, {size_text(gpu.memory_bytes)}" for gpu in driver.gpus] if driver else []
        rows = [
            ("system", self.system),
            *(("GPU", gpu) for gpu in gpus or ["no NVIDIA GPU found"]),
            ("driver", f"{driver.version}, up to CUDA {driver.cuda[0]}.{driver.cuda[1]}" if driver else "none"),
            ("torch", f"{self.torch}, {build}, sees {counted(self.usable_gpus, 'GPU')}"),
            ("DALI", self._dali_state()),
            ("cores", f"{self.cores} usable"),
            ("shared memory", "not limited apart from other memory" if shared is None else f"{size_text(shared)} free"),
            *((f"{trial.engine} engine", self._verdict(trial)) for trial in self.engines),
            ("image files", self._default_decoder()),
        ]
        parts = ["\n".join(f"{heading:<17}{text}" for heading, text in rows)]
        for problem in (problems := self.problems()):
            label = "Problem" if problem.serious else "Warning"
            parts.append(f"{wrap(f'{label}: {problem.evidence}')}\n{wrap(f'Fix: {problem.fix}')}")
        if not problems:
            ending = TASK_MANAGER if self.usable_gpus else "Without a GPU, everything runs on the CPU."
            parts.append(wrap(f"Nothing is wrong with the set-up. {ending}"))
        return "\n\n".join([*parts, "To find what slows a script, run: gpufeed doctor train.py"])

    @property
    def _dali_trial(self) -> Trial:
        return next(trial for trial in self.engines if trial.engine == "dali")

    def _dali_state(self) -> str:
        if not self._dali_trial.available:
            return str(self._dali_trial.reason)
        regions = "on" if self.region_decoding else "off (GPUFEED_DALI_ROI_DECODING=1 turns it on)"
        return f"{self.dali or 'installed'}, with region decoding {regions}"

    def _default_decoder(self) -> str:
        if self.device != "cpu" and self._dali_trial.available:
            return "engine='auto' takes dali, which decodes on the GPU"
        return "engine='auto' takes torch, which decodes with libjpeg-turbo on host threads"

    def _verdict(self, trial: Trial) -> str:
        if not trial.available:
            return "not available"
        place = f"on {self.device}" + (f", with the {trial.backend} backend" if trial.backend else "")
        if trial.reason:
            return f"{'CRASHES' if trial.crashed else 'FAILS'} {place}"
        return f"ok {place}: within {trial.difference:.2f} levels of 255 of the CPU's reference"

    def _way_round(self, trial: Trial) -> str:
        passed = [other.engine for other in self.engines if other.available and not other.reason]
        if trial.engine == "dali" and "torch" in passed:
            if self.device == "cpu":
                return "Do not ask for engine='dali' here. On a CPU, engine='auto' takes the torch engine."
            torch_engine = "Pass engine='torch' for image files, which decodes them on host threads."
            if self.region_decoding:
                return f"Unset GPUFEED_DALI_ROI_DECODING, and run the doctor again. If it still fails: {torch_engine}"
            return torch_engine
        other = f"Name an engine that passes, with `engine=`: {', '.join(passed)}." if passed else "Reinstall torch."
        if trial.engine == "workers" or trial.backend == "torch" or os.environ.get("GPUFEED_BACKEND") == "torch":
            return other
        return f"Set GPUFEED_BACKEND=torch, and run the doctor again. If it still fails: {other}"

    def _gpu_problems(self) -> Iterator[Problem]:
        driver = self.driver
        if self.gpu_error:
            evidence = f"torch sees a GPU, but cannot compute on it: {self.gpu_error}"
            yield Problem(
                "gpu_fails", evidence, f"If its memory is full, free it. If not: {_CUDA_WHEEL} and this card."
            )
        if self.usable_gpus:
            return
        if self.driver_error:
            evidence = f"The NVIDIA driver is installed, but does not answer ({self.driver_error})."
            fix = "Reboot after a driver update. In a container, start it with `--gpus all`. Then try nvidia-smi."
            yield Problem("driver_fails", evidence, fix)
        if driver is None or not driver.gpus:
            return
        have = f"The machine has {counted(len(driver.gpus), 'GPU')}"
        if self.torch_cuda is None:
            evidence = f"{have}, but torch {self.torch} is a CPU-only wheel, which is what pip installs on Windows."
            yield Problem("cpu_only_torch", evidence, f"{_CUDA_WHEEL} {driver.cuda[0]}.")
        elif int(self.torch_cuda.partition(".")[0]) > driver.cuda[0]:
            evidence = f"{have}, but torch needs CUDA {self.torch_cuda}, which driver {driver.version} is too old for."
            yield Problem("old_driver", evidence, f"Update the driver. Or: {_CUDA_WHEEL} {driver.cuda[0]}.")
        elif self.visible_devices is not None:
            evidence = f"{have}, but CUDA_VISIBLE_DEVICES is {self.visible_devices!r}, and torch sees none."
            yield Problem("hidden_gpus", evidence, "Unset it, or list GPUs that exist, counting from 0.")
        else:
            fix = 'Run `python -c "import torch; torch.cuda.init()"` for the cause. After a suspend, reboot.'
            yield Problem("gpu_fails", f"{have}, but torch sees none.", fix)

    def _other_problems(self) -> Iterator[Problem]:
        for trial in self.engines:
            if trial.available and trial.reason:
                evidence = f"The {trial.engine} engine fails on {self.device}: {trial.reason}."
                fix = f"{self._way_round(trial)} Please report this output."
                yield Problem("engine_fails", evidence, fix)
            elif not trial.available and self.usable_gpus and self.system.startswith("Linux"):
                evidence = f"{trial.reason}, so the torch engine decodes image files on host threads, not on the GPU."
                fix = "Run `pip install --force-reinstall nvidia-dali-cuda120`, and remove any other nvidia-dali wheel."
                yield Problem("no_dali", evidence, fix, serious=False)
        if self.shared_memory_bytes is not None and self.shared_memory_bytes < _ENOUGH_SHARED_MEMORY:
            evidence = (
                f"{_SHARED_MEMORY} has {size_text(self.shared_memory_bytes)} free. Worker processes hand over their "
                "batches there, and die of a bus error when it is full. The other engines do not need it."
            )
            fix = "Start the container with `--shm-size=8g` or `--ipc=host`."
            yield Problem("little_shared_memory", evidence, fix, serious=False)
        if self.cores < 2 * self.usable_gpus:
            evidence = f"Only {counted(self.cores, 'core')} may be used, for {counted(self.usable_gpus, 'GPU')}."
            fix = "Ask for more, as with `--cpus` in Docker or `--cpus-per-task` in Slurm. Or use cache=True."
            yield Problem("few_cores", evidence, fix, serious=False)


def check_setup() -> Installation:
    with Nvml() as nvml:
        driver = nvml.driver()
    gpu_error = _gpu_error() if devices.gpu_count() else None
    device = devices.CPU if gpu_error else devices.resolve("auto")
    return Installation(
        system=f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        torch=str(torch.__version__),
        torch_cuda=torch.version.cuda,
        usable_gpus=devices.gpu_count(),
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        driver=driver,
        driver_error=nvml.problem,
        gpu_error=gpu_error,
        device=str(device),
        dali=_dali_version(),
        cores=usable_cores(),
        shared_memory_bytes=_shared_memory(),
        engines=tuple(isolated_trials(device)),
        region_decoding=decodes_regions(devices.is_cuda(device)),
    )


def _gpu_error() -> str | None:
    """A wheel without kernels for the card still lists it, and fails only when it computes."""
    try:
        torch.ones(2, device=devices.resolve("auto")).sum().item()
    except RuntimeError as error:
        return str(error).strip().partition("\n")[0]
    return None


def _dali_version() -> str | None:
    for wheel in ("nvidia-dali-cuda120", "nvidia-dali-cuda130"):
        try:
            return importlib.metadata.version(wheel)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def _shared_memory() -> int | None:
    if sys.platform != "linux":
        return None
    return shutil.disk_usage(_SHARED_MEMORY).free if os.path.isdir(_SHARED_MEMORY) else 0
