"""What batches are made with: a device, the host's threads, and memory on both."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from gpufeed.base import devices
from gpufeed.base.devices import CPU
from gpufeed.base.threads import ThreadPool
from gpufeed.errors import DataError, Unreachable, UnreadableSamples

T = TypeVar("T")
R = TypeVar("R")

#: What the samples of one piece of a batch may take while they are loaded, unless a plan allows more.
PIECE_BYTES = 2**28
_SMALLEST = 2**20  # below this, malloc reuses memory well by itself
_ALIGNMENT = 64
_NUMPYS_TYPES = {torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool}


class Readings(NamedTuple):
    """What `Workspace.read_within` has read, and why it could not read the others, both by place."""

    values: dict[int, Any]
    failures: dict[int, str]
    #: The first place that was left for later, if any.
    stop: int | None


@dataclass(frozen=True, eq=False)
class Workspace:
    """Any number of threads may use one. The thread that calls does its part of all work that is shared."""

    device: torch.device = CPU
    #: Those that compute, of which there are about as many as cores, and those that wait for files.
    threads: ThreadPool | None = None
    readers: ThreadPool | None = None
    piece_bytes: int = PIECE_BYTES
    buffers: Buffers = field(default_factory=lambda: Buffers())

    @property
    def width(self) -> int:
        """How many threads can compute for one caller."""
        return 1 + len(self.threads or ())

    def share(self, work: Callable[[], object], most: int) -> None:
        """As `ThreadPool.share`, on the threads that compute."""
        if self.threads is None or most < 2:
            work()
        else:
            self.threads.share(work, most)

    def run_kernel(
        self,
        kernel: Callable[..., int],
        job: Sequence[int],
        scratch: int,
        most: int,
        memory: object,
        waits: bool = False,
    ) -> None:
        """Share a kernel among up to `most` threads. It gets two addresses: of the `job`, and of scratch memory.

        That starts with a counter, by which each thread claims `scratch` bytes of the rest. `memory` is what the job
        points into. Work that mostly `waits` for a disk gets more threads than there are cores.
        """
        pool = (waits and self.readers) or self.threads
        most = min(most, 1 + len(pool or ()))
        numbers, spare = np.array(job, np.int64), np.empty(8 + most * scratch // 8, np.int64)
        spare[0] = 0
        work: Any = functools.partial(kernel, numbers.ctypes.data, spare.ctypes.data)
        work.memory = numbers, spare, memory  # it must outlive the kernel, even if nobody waits for that any more
        if pool is None:
            work()
        else:
            pool.share(work, most)

    def map(self, function: Callable[[T], R], items: Sequence[T], waits: bool = False) -> list[R]:
        """`function` of each item, on the host's threads."""
        pool = (waits and self.readers) or self.threads
        return [function(item) for item in items] if pool is None else pool.map(function, items)

    def each_sample(self, function: Callable[[int], object], places: Sequence[int]) -> None:
        """Call `function` for these places in the batch. One sample's DataError does not hide the next one's."""
        if failures := self.read_within(function, places, lambda value: 0, waits=False).failures:
            raise UnreadableSamples(reasons=failures)

    def read_within(
        self, read: Callable[[int], R], places: Sequence[int], size: Callable[[R], int], waits: bool = True
    ) -> Readings:
        """Call `read` for the places in their order, until the `size` of the results has passed `piece_bytes`.

        Where it stops depends on the sizes alone, and not on which thread was first.
        """
        values: dict[int, Any] = {}
        failures: dict[int, str] = {}
        sizes = [0] * len(places)
        held = 0

        def attempt(number: int) -> None:
            nonlocal held
            if held > self.piece_bytes and sum(sizes[:number]) > self.piece_bytes:
                return
            try:
                value = values[places[number]] = read(places[number])
            except Unreachable:
                raise
            except DataError as error:
                failures[places[number]] = str(error)
            else:
                sizes[number] = size(value)
                held += sizes[number]

        self.map(attempt, range(len(places)), waits)
        before = zip(places[1:], itertools.accumulate(sizes), strict=False)
        return Readings(values, failures, next((place for place, total in before if total > self.piece_bytes), None))

    def empty(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """A flat buffer on the device."""
        if self.device == CPU:
            return self.buffers.empty(count, dtype)
        return torch.empty(count, dtype=dtype, device=self.device)

    def staging(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """A flat buffer on the host, which `send` takes to the device in one copy."""
        return self.buffers.empty(count, dtype) if self.device == CPU else devices.staging(count, dtype, self.device)

    def send(self, values: torch.Tensor) -> torch.Tensor:
        """`values` on the device."""
        return values if values.device == self.device else devices.send(values, self.device)

    def split(self, block: torch.Tensor, sizes: Sequence[int]) -> list[torch.Tensor]:
        """Consecutive batches of these sizes, each with a storage of its own.

        Saving a view would write its whole block, and editing one would break the others' backward passes.
        """
        if len(sizes) == 1:
            return [block]
        if block.ndim == 4 and not block.is_contiguous():  # its channels come last
            return [part.permute(0, 3, 1, 2) for part in self.split(block.permute(0, 2, 3, 1).contiguous(), sizes)]
        if block.device != CPU or block.dtype not in _NUMPYS_TYPES:
            return list(torch.ops.aten.split_with_sizes_copy(block, sizes))
        values = block.numpy()
        if sizes.count(sizes[0]) == len(sizes):  # the usual case, and far quicker
            return list(map(torch.from_numpy, values.reshape(len(sizes), sizes[0], *values.shape[1:])))
        ends = list(itertools.accumulate(sizes))
        return [torch.from_numpy(values[end - size : end]) for size, end in zip(sizes, ends, strict=True)]


class Buffers:
    """Reuses the host memory of batches that have died, as page faults on fresh memory would halve the fastest paths.

    Any thread may call it. A buffer comes back only once no tensor or array can reach it.
    """

    def __init__(self, spare: int = 16) -> None:
        self._free: collections.deque[np.ndarray] = collections.deque(maxlen=spare)

    def empty(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """A flat tensor of `count` values."""
        size = count * dtype.itemsize
        if size < _SMALLEST:
            return torch.empty(count, dtype=dtype, device=CPU)
        buffer = self._take(size + _ALIGNMENT)
        start = -buffer.ctypes.data % _ALIGNMENT
        # torch keeps `lease` alive as long as the storage, which every view of the tensor shares.
        lease = buffer[start : start + size]
        weakref.finalize(lease, _give_back, weakref.ref(self._free), buffer).atexit = False
        return torch.empty(0, dtype=dtype, device=CPU).set_(torch.from_numpy(lease).untyped_storage())

    def _take(self, size: int) -> np.ndarray:
        outgrown = None
        for _ in range(len(self._free)):
            try:
                buffer = self._free.pop()
            except IndexError:
                break
            if outgrown is None and size // 2 <= len(buffer) < size:
                outgrown = buffer  # the new one takes its place, unless another fits
            elif size <= len(buffer) <= 2 * size:
                self._free.extend(() if outgrown is None else [outgrown])
                return buffer
            else:
                self._free.appendleft(buffer)
        return np.empty(size + size // 4, np.uint8)  # pages that no batch reaches cost nothing


def _give_back(free: weakref.ref[collections.deque[np.ndarray]], buffer: np.ndarray) -> None:
    if (spare := free()) is not None:
        spare.append(buffer)
