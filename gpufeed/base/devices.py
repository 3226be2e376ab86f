"""Everything that depends on the kind of device. Only this module and `streams.py` touch torch.cuda."""

from __future__ import annotations

import contextlib
import math
import platform
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from gpufeed.base import launchers, private
from gpufeed.errors import ConfigError, GpufeedError

R = TypeVar("R")
CPU = torch.device("cpu")
_NO_MEMORY = re.compile(r"can't allocate (memory|\d+ bytes)|out of memory|ALLOCATOR_FAILURE|bad_alloc", re.IGNORECASE)
DeviceLike = str | int | torch.device


class OutOfMemory(GpufeedError, torch.OutOfMemoryError):
    """It is torch's error too, which a script that searches for a batch size catches."""


def is_cuda(device: torch.device) -> bool:
    """Whether it has streams, and takes its uploads from pinned memory."""
    return device.type == "cuda"


def gpu_count() -> int:
    """How many GPUs torch can use. It starts no CUDA context, but a child that is forked later cannot start one."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def gpus_in_use() -> tuple[str, ...]:
    """The UUIDs of the GPUs on which this process has held tensors. It starts no CUDA context."""
    indices = range(gpu_count()) if torch.cuda.is_initialized() else ()
    used = (index for index in indices if torch.cuda.max_memory_allocated(index))
    return tuple(str(torch.cuda.get_device_properties(index).uuid) for index in used)


def check(wanted: DeviceLike) -> None:
    """Refuse a device that this machine lacks. It leaves the driver alone, so that the script may still fork."""
    if wanted != "auto":
        _parse(wanted, torch.cuda.device_count)  # which asks NVML


def _parse(wanted: DeviceLike, count: Callable[[], int]) -> torch.device:
    try:
        device = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    except (RuntimeError, TypeError):
        raise ConfigError(
            f"`device` cannot be {wanted!r}. Use 'auto', 'cpu', 'cuda' or 'cuda:1'.", key="device"
        ) from None
    if device.type == "cuda" and (device.index or 0) >= count():
        cause = f"torch sees {count()} GPUs" if torch.version.cuda else "this build of torch has no CUDA support"
        raise ConfigError(
            f"`device` is {wanted!r}, but {cause}. Use device='auto' to fall back to the CPU, or run `gpufeed doctor`.",
            key="device",
        )
    return CPU if device.type == "cpu" else device


def resolve(wanted: DeviceLike) -> torch.device:
    """`wanted` with an index: the GPU that the process chose, else its local rank's, else the first."""
    if wanted == "auto":
        wanted = "cuda" if gpu_count() else "cpu"
    device = _parse(wanted, gpu_count)
    if device.type != "cuda" or device.index is not None:
        return device
    local_rank = launchers.place().local_rank
    if local_rank >= gpu_count():  # the launcher has given each rank its own view of the GPUs
        local_rank = 0
    if not torch.cuda.is_initialized():
        return torch.device("cuda", local_rank)
    current = torch.cuda.current_device()
    # Choosing GPU 0 looks like choosing none, so there the sign of a choice is which GPU has a context.
    in_use = private.has_cuda_context
    chosen = current != 0 or (in_use(0) and not in_use(local_rank))
    return torch.device("cuda", current if chosen else local_rank)


def working_on(device: torch.device) -> torch.device:
    """Where batches for `device` are made. Apple's MPS has no float64, and a second thread can end the process."""
    return CPU if device.type == "mps" else device


def pinning_device() -> torch.device | None:
    """The accelerator for which host batches are pinned, or None where nothing can be pinned."""
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is None or accelerator.type == "mps":  # torch's loader does not pin there either
        return None
    return resolve("cuda") if accelerator.type == "cuda" else accelerator


def using(device: torch.device | None) -> contextlib.AbstractContextManager[Any]:
    """Make `device` this thread's GPU. Kernels launch on that one, and pinning would give another a context."""
    return torch.cuda.device(device) if device is not None and is_cuda(device) else contextlib.nullcontext()


def name(device: torch.device) -> str:
    """The card's name, or the device's type."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def identity(device: torch.device) -> tuple[str, ...]:
    """What decides whether kernels work there, and is the same for equal cards: the model and the driver."""
    if device.type != "cuda":
        return device.type, platform.machine()
    import pynvml

    card = torch.cuda.get_device_properties(device)
    try:
        pynvml.nvmlInit()
        driver = str(pynvml.nvmlSystemGetDriverVersion())
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        driver = platform.release()  # where NVML is missing, as on a Jetson, the driver comes with the kernel
    return card.name, f"{card.major}.{card.minor}", driver


def total_bytes(device: torch.device) -> int:
    """All of a GPU's memory."""
    return torch.cuda.get_device_properties(device).total_memory


def free_bytes(device: torch.device) -> int:
    """The memory that new tensors could take."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    import psutil

    return int(psutil.virtual_memory().available)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether torch, NumPy, DALI or the driver says so."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_NO_MEMORY.search(str(error)))


def with_memory(allocate: Callable[[], R], device: torch.device) -> R:
    """Call `allocate`, and if the device is out of memory once more, after freeing what torch has cached."""
    try:
        return allocate()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    release_cached(device)  # out here, the traceback no longer holds the first attempt's tensors
    return allocate()


def synchronize(device: torch.device) -> None:
    """Wait for all the device's work."""
    if is_cuda(device):
        torch.cuda.synchronize(device)


def drain(device: torch.device) -> None:
    """Wait for the work on this thread's stream."""
    if is_cuda(device):
        torch.cuda.current_stream(device).synchronize()


def stream_handle(device: torch.device) -> int:
    """This thread's stream, as other libraries name it."""
    return torch.cuda.current_stream(device).cuda_stream


def release_cached(device: torch.device) -> None:
    """Hand the memory of dead tensors back to the driver."""
    if is_cuda(device) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def staging(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A flat host buffer from which `send` copies to `device` without blocking.

    torch's pinned allocator keeps a freed buffer out of use until its copy has finished.
    """
    return torch.empty(count, dtype=dtype, device=CPU, pin_memory=device.type == "cuda")


def send(values: torch.Tensor | np.ndarray, device: torch.device) -> torch.Tensor:
    """`values` on `device`, queued on this thread's stream. On the CPU it is the same memory."""
    tensor = torch.from_numpy(np.ascontiguousarray(values)) if isinstance(values, np.ndarray) else values
    if device.type == "mps" and tensor.dtype == torch.float64:
        raise ConfigError("A batch holds float64 values, which device='mps' lacks. Give float32.", key="device")
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    if tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_pinned():
        # Pinning keeps the strides, and cannot write to an expanded tensor.
        tensor = (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
    return tensor.to(device, non_blocking=True)


def send_together(arrays: Sequence[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """Small arrays of any shapes and dtypes on `device`, in one upload."""
    spans = [-(-array.nbytes // 16) * 16 for array in arrays]
    packed, start, dtypes = np.empty(sum(spans), np.uint8), 0, []
    for array, span in zip(arrays, spans, strict=True):
        packed[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        dtypes.append(getattr(torch, array.dtype.name))
        start += span
    parts = send(packed, device).split(spans) if arrays else ()
    return [
        part.view(dtype).as_strided(array.shape, _dense_strides(array.shape))
        for part, dtype, array in zip(parts, dtypes, arrays, strict=True)
    ]


def _dense_strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
