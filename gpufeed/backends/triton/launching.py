"""Send a table of passes to the device in one upload, and launch it level by level."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch
import triton.language as tl

from gpufeed.backends.passes import DTYPES, PASS, PassTable
from gpufeed.backends.triton import kernels
from gpufeed.backends.triton.fields import LAYOUT
from gpufeed.backends.triton.variants import Variants
from gpufeed.base import devices
from gpufeed.base.workspace import Workspace

_TYPES = [getattr(tl, str(dtype).removeprefix("torch.")) for dtype in DTYPES]
#: The pixels of one program, by kernel.
SIZES = {"run_passes": 256, "measure": 512}
#: With fused multiply-adds, a warp would break its ties unlike torchvision. Without `maxnreg`, ptxas spills.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False, "maxnreg": 96}
# The interpreter's time goes by programs, and hardly by their size.
_INTERPRETED_SIZE = 2**16
_run_passes, _measure = Variants(kernels.run_passes, OPTIONS), Variants(kernels.measure, OPTIONS)


def launch(table: PassTable, workspace: Workspace) -> None:
    """One launch runs the passes of one level and one pair of dtypes. Each gets just the programs that it needs."""
    if table.scratch is not None:
        scratch = workspace.empty(2 * int(table.scratch.sum()), torch.uint8)
        table.use_scratch(scratch.data_ptr() + 2 * (table.scratch.cumsum() - table.scratch))
    words, ends = _in_launch_order(table.passes)
    passes, device = words.view(PASS)[:, 0], workspace.device
    pixels = passes["out"][:, 0].astype(np.int64) * passes["out"][:, 1]
    size = _size("run_passes", pixels)
    programs = (pixels + (size - 1)) // size
    passes["first_program"] = programs.cumsum() - programs
    arrays = words, table.operations.view(np.int32), table.constants, table.fills
    rows, operations, constants, fills = devices.send_together(arrays, device)
    for first, end in zip([0, *ends], ends, strict=False):
        group, own = passes[first:end], programs[first:end]
        reads, writes = _TYPES[group["reads"][0]], _TYPES[group["writes"][0]]
        if measured := int(np.count_nonzero(group["measure"])):
            grid, sides = (measured, int(group["channels"][:measured].max()), 1), group["size"][:measured]
            fixed = reads, _size("measure", sides[:, 0] * sides[:, 1]), LAYOUT
            _measure.launch(device, grid, (rows, operations, constants, first), fixed)
        total, most = int(own.sum()), int(own.max())
        each = most if total == most * len(own) else 0
        grid, given = (total, -(-int(group["out_channels"].max()) // 3), 1), (rows, operations, constants, fills)
        _run_passes.launch(
            device, grid, (*given, first, end, each), (reads, writes, device == devices.CPU, size, LAYOUT)
        )


def _in_launch_order(passes: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The passes as rows of int32s, and where each launch's end. Within one, those that measure come first."""
    launches = (passes["level"] * len(DTYPES) + passes["reads"]) * len(DTYPES) + passes["writes"]
    order = (2 * launches + (passes["measure"] == 0)).argsort(kind="stable")
    counts = np.bincount(launches)
    return passes.view(np.int32).reshape(len(passes), -1).take(order, axis=0), counts[counts > 0].cumsum().tolist()


def _size(kernel: str, pixels: Any) -> int:
    if os.environ.get("TRITON_INTERPRET") == "1":
        return min(max(1 << (int(pixels.max()) - 1).bit_length(), 16), _INTERPRETED_SIZE)
    return SIZES[kernel]
