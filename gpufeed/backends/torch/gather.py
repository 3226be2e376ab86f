"""Copy rows, or a window of each, out of a large tensor in one operation."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from gpufeed.backends.torch.pixels import is_interleaved
from gpufeed.base.devices import send

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]

# index_select lacks the wide unsigned types.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def gather_rows(base: torch.Tensor, rows: np.ndarray, allocate: Allocate | None = None) -> torch.Tensor:
    """`base[rows]`, contiguous, in memory from `allocate` if that is given."""
    if base.dtype in _SIGNED:
        return gather_rows(base.view(_SIGNED[base.dtype]), rows, allocate).view(base.dtype)
    index = send(rows, base.device)
    is_labels = base.ndim == 1 and base.dtype == index.dtype == torch.int64
    select = torch.gather if is_labels else torch.index_select  # on a CPU it takes a third of the time for these
    if allocate is None:
        return select(base, 0, index)
    return select(base, 0, index, out=allocate((len(rows), *base.shape[1:]), base.dtype))


def gather_pixels(
    base: torch.Tensor, rows: np.ndarray, windows: np.ndarray | None = None, allocate: Allocate | None = None
) -> torch.Tensor:
    """Rows of an (N, C, H, W) tensor in its own layout, or equal-sized `windows` (top, left, height, width) of them."""
    if windows is not None:
        step, plane, down, across = base.stride()
        rows = rows * step + windows[:, 0] * down + windows[:, 1] * across
        # In this view, row i is the window that starts at element i.
        shape = (int(rows.max()) + 1, base.shape[1], *windows[0, 2:].tolist())
        base = base.as_strided(shape, (1, plane, down, across))
    if is_interleaved(base):
        return gather_rows(base.permute(0, 2, 3, 1), rows, allocate).permute(0, 3, 1, 2)
    return gather_rows(base, rows, allocate)
