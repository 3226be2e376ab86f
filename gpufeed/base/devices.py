"""Everything that depends on the kind of device. No other module touches torch.cuda."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from gpufeed.errors import ConfigError

CPU = torch.device("cpu")
DeviceLike = str | int | torch.device


def gpu_count() -> int:
    """How many GPUs torch can use. It starts no CUDA context."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def gpus_in_use() -> tuple[str, ...]:
    """The UUIDs of the GPUs on which this process has held tensors. It starts no CUDA context."""
    indices = range(gpu_count()) if torch.cuda.is_initialized() else ()
    used = (index for index in indices if torch.cuda.max_memory_allocated(index))
    return tuple(str(torch.cuda.get_device_properties(index).uuid) for index in used)


def parse(wanted: DeviceLike) -> torch.device:
    """The device that `wanted` names, perhaps still without an index. It starts no CUDA context."""
    if wanted == "auto":
        return torch.device("cuda") if gpu_count() else CPU
    try:
        device = torch.device("cuda", wanted) if isinstance(wanted, int) else torch.device(wanted)
    except (RuntimeError, TypeError):
        raise ConfigError(
            f"`device` cannot be {wanted!r}. Use 'auto', 'cpu', 'cuda' or 'cuda:1'.", key="device"
        ) from None
    if device.type == "cuda" and (device.index or 0) >= gpu_count():
        cause = f"torch sees {gpu_count()} GPUs" if torch.version.cuda else "this build of torch has no CUDA support"
        raise ConfigError(
            f"`device` is {wanted!r}, but {cause}. Use device='auto' to fall back to the CPU, or run `gpufeed doctor`.",
            key="device",
        )
    return CPU if device.type == "cpu" else device


def resolve(wanted: DeviceLike) -> torch.device:
    """`wanted` with an index: the GPU that the process chose, else LOCAL_RANK's, else the first."""
    device = parse(wanted)
    if device.type != "cuda" or device.index is not None:
        return device
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if local_rank >= gpu_count():  # the launcher has given each rank its own view of the GPUs
        local_rank = 0
    if not torch.cuda.is_initialized():
        return torch.device("cuda", local_rank)
    current = torch.cuda.current_device()
    # Choosing GPU 0 looks like choosing none, so there the sign of a choice is which GPU has a context.
    in_use = torch._C._cuda_hasPrimaryContext
    chosen = current != 0 or (in_use(0) and not in_use(local_rank))
    return torch.device("cuda", current if chosen else local_rank)


def name(device: torch.device) -> str:
    """The card's name, or the device's type."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def free_bytes(device: torch.device) -> int:
    """The memory that new tensors could take."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    import psutil

    return int(psutil.virtual_memory().available)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def synchronize(device: torch.device) -> None:
    """Wait for all the device's work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def drain(device: torch.device) -> None:
    """Wait for the work on this thread's stream."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def release_cached(device: torch.device) -> None:
    """Hand the memory of dead tensors back to the driver."""
    if device.type == "cuda" and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def staging(shape: Iterable[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A host buffer from which `send` copies to `device` without blocking.

    torch's pinned allocator keeps a freed buffer out of use until its copy has finished.
    """
    return torch.empty(tuple(shape), dtype=dtype, device=CPU, pin_memory=device.type == "cuda")


def send(values: torch.Tensor | np.ndarray, device: torch.device) -> torch.Tensor:
    """`values` on `device`, queued on this thread's stream. On the CPU it is the same memory."""
    tensor = torch.from_numpy(np.ascontiguousarray(values)) if isinstance(values, np.ndarray) else values
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    if tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_pinned():
        # Pinning keeps the strides, and cannot write to an expanded tensor.
        tensor = (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
    return tensor.to(device, non_blocking=True)


#: torch's allocator caches memory for each stream, so a fresh stream for each pass would multiply what it reserves.
_idle_streams: dict[torch.device, list[Any]] = {}


class SideStream:
    """A stream on which batches are made while the loop computes. On other devices than CUDA it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, None
        if device.type == "cuda":
            idle = _idle_streams.setdefault(device, [])
            try:
                self._stream = idle.pop()
            except IndexError:
                self._stream = torch.cuda.Stream(device)
            weakref.finalize(self, idle.append, self._stream).atexit = False

    @contextlib.contextmanager
    def active(self, after: Any = None) -> Iterator[None]:
        """Queue this thread's work on the stream, behind the work that the mark `after` stands for."""
        if self._stream is None:
            yield
            return
        if after is not None:
            self._stream.wait_event(after)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield


def mark(device: torch.device) -> Any:
    """A token that stands for all the work queued on this thread's stream so far."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def hand_over(made: Any, tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Make tensors from a side stream safe on this thread's stream, without blocking the host."""
    if made is None:
        return
    stream = torch.cuda.current_stream(device)
    stream.wait_event(made)
    for tensor in tensors:
        if tensor.is_cuda and tensor.layout == torch.strided:
            tensor.record_stream(stream)
