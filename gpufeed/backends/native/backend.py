"""Share a table of passes among the host's threads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpufeed.backends.fused import FusedBackend
from gpufeed.backends.images import ImageBatch
from gpufeed.backends.passes import DTYPES, PASS, Operation, PassTable
from gpufeed.base.devices import CPU
from gpufeed.base.process import process
from gpufeed.base.turns import compiling_alone
from gpufeed.base.workspace import Workspace
from gpufeed.primitives import Convert, Primitive

#: Values in one plane of a strip. Three planes of floats leave room in a first cache of 32 KB.
_STRIP_VALUES = 1536
#: Less work than this, in pixels, is not worth waking another thread for.
_SMALLEST_SHARE = 2**16
#: Values in a batch, or a block of batches, that a core's own caches would not keep until the loop reads it.
_LARGE = 2**18
_KIND = ("measure", "reader", "mode", "border", "reads", "writes", "interleaved")


@dataclass(frozen=True)
class NativeBackend(FusedBackend):
    name = "native"

    def problem(self, device: torch.device) -> str | None:
        if device != CPU:
            return f"it runs on the CPU, and the device is {device}"
        if (self.name, None) not in process.trials:
            process.trials[self.name, None] = _try_numba()
        return process.trials[self.name, None]

    def run(self, steps: Sequence[Primitive], images: ImageBatch, out: ImageBatch, workspace: Workspace) -> None:
        """Short rows cost more than their pixels, so a small image that is only converted is taken as one row."""
        if all(type(step) is Convert for step in steps) and all(map(_is_small_and_solid, (images, out))):
            images, out = _as_one_row(images), _as_one_row(out)
        super().run(steps, images, out, workspace)

    def launch(self, table: PassTable, workspace: Workspace) -> None:
        from gpufeed.backends.native import driver, kernels, machine

        passes = table.passes
        addresses = np.empty((len(passes), machine.KERNELS.itemsize // 8), np.int64)
        for rows, kind in _kinds(passes):
            addresses[rows] = kernels.for_pass(*kind)
        functions = np.zeros(len(Operation), np.int64)
        for code in _present(table.operations["code"]) if passes["end_operation"].any() else ():
            functions[code] = kernels.for_operation(code, int(passes["reads"][0]))

        shares = _shares(passes, workspace.width)
        if table.scratch is not None:  # the samples of a share take turns on the same memory, which stays in the cache
            firsts = passes["sample"][[start for start, _ in shares]]
            needs = 2 * np.maximum.reduceat(table.scratch, firsts)
            table.memory.append(scratch := workspace.empty(int(needs.sum()), torch.uint8))
            table.use_scratch(
                np.repeat(scratch.data_ptr() + needs.cumsum() - needs, np.diff([*firsts, len(table.scratch)]))
            )
        height, width = (int(passes["out"][:, axis].max()) + driver.SLACK for axis in (0, 1))
        capacity, planes = (
            -(-max(_STRIP_VALUES + driver.SLACK, width) // 16) * 16,
            max(int(passes["channels"].max()), 3),
        )
        each = height + width + planes * capacity + 16  # a share's job, its rows and columns, and its strip
        memory = np.empty((len(shares), machine.JOB.itemsize // 8 + each), np.int64)
        jobs = memory.ctypes.data + memory.strides[0] * np.arange(len(shares))
        rows = jobs + machine.JOB.itemsize
        memory[:, :4] = [array.ctypes.data for array in (table.operations, table.constants, table.fills, functions)]
        memory[:, 4], memory[:, 5], memory[:, 6] = rows, rows + 8 * height, capacity
        memory[:, 7:9] = 0
        starts, ends = np.array(shares).T
        firsts, kernels_at = (
            passes.ctypes.data + starts * PASS.itemsize,
            addresses.ctypes.data + starts * addresses.strides[0],
        )
        strips = (rows + 8 * (height + width) + 63) & -64
        calls = iter(np.array([firsts, kernels_at, ends - starts, jobs, strips]).T.tolist())

        def work(held: object = (table, memory, addresses, functions)) -> None:
            """It holds all memory, even if a closed loader has stopped waiting for the result."""
            if not all(itertools.starmap(kernels.entry(), calls)):
                raise MemoryError("There is no memory left to transform an image.")

        workspace.share(work, len(shares))


def _present(numbers: np.ndarray) -> list[int]:
    return np.bincount(numbers).nonzero()[0].tolist()


def _kinds(passes: np.ndarray) -> list[tuple[np.ndarray | slice, tuple[int, ...]]]:
    """The passes that need the same kernels, with what picks those."""
    columns, kinds = [*(passes[name] for name in _KIND), _large_floats(passes)], np.zeros(len(passes), np.int64)
    for column in columns:
        kinds = kinds * 16 + column
    groups = [slice(None)] if (kinds == kinds[0]).all() else [kinds == kind for kind in set(kinds.tolist())]
    return [(rows, tuple(int(column[rows][0]) for column in columns)) for rows in groups]


def _is_small_and_solid(images: ImageBatch) -> bool:
    (heights, widths), strides = images.sizes.T, images.strides
    return bool((heights * widths).max() <= _STRIP_VALUES and (strides[:, 1] == widths * strides[:, 2]).all())


def _as_one_row(images: ImageBatch) -> ImageBatch:
    sizes = np.ones(images.sizes.shape, np.int64)
    sizes[:, 1] = images.sizes[:, 0] * images.sizes[:, 1]
    return replace(images, sizes=sizes)


def _large_floats(passes: np.ndarray) -> np.ndarray:
    """The passes that write the batch, if that is large and in planes of floats."""
    last, floats = passes[-1], DTYPES.index(torch.float32)
    if last["interleaved"] or last["writes"] != floats or passes["reads"].max() > floats:
        return np.zeros(len(passes), bool)
    final, (heights, widths) = passes["level"] == last["level"], passes["out"].T
    final &= passes["row_gap"] + passes["plane_gap"] == 0
    return final & ((heights * widths)[final].sum(dtype=np.int64) * last["out_channels"] >= _LARGE)


def _shares(passes: np.ndarray, threads: int) -> list[tuple[int, int]]:
    """Runs of passes with about equal work, one for each thread. A sample's passes stay together."""
    if threads == 1:
        return [(0, len(passes))]
    work = (np.multiply(*passes["out"].T) + np.multiply(*passes["size"].T) // 2).cumsum(dtype=np.int64)
    count = min(threads, int(work[-1]) // _SMALLEST_SHARE + 1)
    samples = passes["sample"][work.searchsorted(work[-1] * np.arange(count) // count)]
    starts = sorted(set(passes["sample"].searchsorted(samples).tolist()))
    return list(zip(starts, [*starts[1:], len(passes)], strict=True))


def _try_numba() -> str | None:
    try:
        with compiling_alone():
            from gpufeed.backends.native import kernels

            kernels.entry()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and str(error.name).startswith(("numba", "llvmlite")):
            return "Numba is not installed"
        return f"Numba does not work here ({type(error).__name__}: {' '.join(str(error).split())[:200]})"
    return None
