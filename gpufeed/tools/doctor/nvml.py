"""What the NVIDIA driver says about itself and its GPUs, whether or not torch can use them."""

from __future__ import annotations

from dataclasses import dataclass
from types import TracebackType
from typing import Any


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_bytes: int


@dataclass(frozen=True)
class Driver:
    version: str
    #: The newest CUDA that it runs, such as (12, 4).
    cuda: tuple[int, int]
    gpus: tuple[Gpu, ...]


class Nvml:
    """Without a driver it reads nothing. `problem` is set where there is one that does not work."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self._library: Any = None
        self._handles: list[Any] = []

    def __enter__(self) -> Nvml:
        import pynvml

        try:
            pynvml.nvmlInit()
            self._library = pynvml
            self._handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                self.problem = str(error)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._library is not None:
            self._library.nvmlShutdown()

    def driver(self) -> Driver | None:
        nvml = self._library
        if nvml is None:
            return None
        gpus = []
        for handle in self._handles:
            memory = self._read(nvml.nvmlDeviceGetMemoryInfo, handle)
            gpus.append(Gpu(self._read(nvml.nvmlDeviceGetName, handle) or "GPU", memory.total if memory else 0))
        cuda = self._read(nvml.nvmlSystemGetCudaDriverVersion) or 0
        return Driver(
            self._read(nvml.nvmlSystemGetDriverVersion) or "?", (cuda // 1000, cuda % 1000 // 10), tuple(gpus)
        )

    def utilisation(self) -> dict[str, float]:
        """From 0 to 1, by UUID as torch writes it."""
        readings = {}
        for handle in self._handles:
            uuid = self._read(self._library.nvmlDeviceGetUUID, handle)
            rates = self._read(self._library.nvmlDeviceGetUtilizationRates, handle)
            if uuid and rates:
                readings[uuid.removeprefix("GPU-")] = rates.gpu / 100
        return readings

    def _read(self, function: Any, *args: Any) -> Any:
        """None for what this GPU does not report, as under MIG or WSL."""
        try:
            return function(*args)
        except self._library.NVMLError:
            return None
