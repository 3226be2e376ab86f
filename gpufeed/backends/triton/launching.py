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
from gpufeed.base import devices
from gpufeed.base.process import process
from gpufeed.base.workspace import Workspace

_TYPES = [getattr(tl, str(dtype).removeprefix("torch.")) for dtype in DTYPES]
#: The pixels of one program, by kernel.
SIZES = {"run_passes": 256, "measure": 512}
#: With fused multiply-adds, a warp would break its ties unlike torchvision. Without `maxnreg`, ptxas spills.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False, "maxnreg": 96}
# The interpreter's time goes by programs, and hardly by their size.
_INTERPRETED_SIZE = 2**16


def interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def launch(table: PassTable, workspace: Workspace) -> None:
    if table.scratch is not None:
        scratch = workspace.empty(2 * int(table.scratch.sum()), torch.uint8)
        table.use_scratch(scratch.data_ptr() + 2 * (table.scratch.cumsum() - table.scratch))
    passes = table.passes
    groups = (passes["level"] * len(DTYPES) + passes["reads"]) * len(DTYPES) + passes["writes"]
    order = groups.argsort(kind="stable")
    words = passes.view(np.int32).reshape(len(passes), -1).take(order, axis=0)
    passes, ends = words.view(PASS)[:, 0], [*(np.diff(groups[order]).nonzero()[0] + 1).tolist(), len(passes)]
    arrays = words, table.operations.view(np.int32), table.constants, table.fills
    rows, operations, constants, fills = devices.send_together(arrays, workspace.device)
    drawn = workspace.device == devices.CPU
    # Two threads must not compile one kernel at once, and the interpreter keeps its state in globals.
    with process.compiling, np.errstate(all="ignore"):
        for first, end in zip([0, *ends], ends, strict=False):
            group = passes[first:end]
            reads, writes, channels = (
                _TYPES[group["reads"][0]],
                _TYPES[group["writes"][0]],
                int(group["channels"].max()),
            )
            if group["measure"].any():
                size = _size("measure", _most_pixels(group["size"]))
                kernels.measure[len(group), channels](
                    rows, operations, constants, first, reads, size, LAYOUT, **OPTIONS
                )
            pixels = _most_pixels(group["out"])
            blocks = -(-pixels // (size := _size("run_passes", pixels)))
            kernels.run_passes[len(group) * blocks, -(-channels // 3)](
                rows, operations, constants, fills, first, blocks, reads, writes, drawn, size, LAYOUT, **OPTIONS
            )


def _most_pixels(sizes: Any) -> int:
    return int((sizes[:, 0] * sizes[:, 1]).max())


def _size(kernel: str, pixels: int) -> int:
    return min(max(1 << (pixels - 1).bit_length(), 16), _INTERPRETED_SIZE) if interpreted() else SIZES[kernel]
