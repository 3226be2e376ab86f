"""Flip and pad."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gpufeed.backends.torch.kernel import Kernel, counting, fitted, per_channel, per_sample, picked
from gpufeed.primitives import Flip, Geometry, Pad


def _flip_numbers(step: Flip, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    """The rows and the columns to take after any swap of the axes, and which samples have one."""
    sizes = step.sizes_after(batch)
    rows, columns = (
        numbers if mirrored is None else np.where(mirrored[:, None], side[:, None] - 1 - numbers, numbers)
        for numbers, side, mirrored in zip(counting(sizes), sizes.T, (step.vertical, step.horizontal), strict=True)
    )
    return [rows, columns, *([] if step.transpose is None else [per_sample(step.transpose, bool)])]


def _flip(step: Flip, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    if step.transpose is not None:
        sizes = step.sizes_after(batch)
        x = torch.where(numbers[2], fitted(x.mT, sizes), fitted(x, sizes))
    return picked(x, *numbers[:2])


FLIP = Kernel(_flip_numbers, _flip)


def pixels_at(x: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """The pixels at (N, H, W) `rows` and `columns`."""
    places = torch.add(columns, rows, alpha=x.shape[3]).flatten(1)[:, None].expand(-1, x.shape[1], -1)
    return x.flatten(2).gather(2, places).view(*x.shape[:2], *rows.shape[1:])


def extended(places: Any, sides: Any, mode: str) -> Any:
    """The pixels that NumPy's padding `mode` shows at `places`, which may lie beyond `sides`. Arrays, or tensors."""
    if mode in ("constant", "edge"):
        return places.clip(0).clip(max=sides - 1)
    if mode == "wrap":
        return places % sides
    repeats_edge = int(mode == "symmetric")
    period = (2 * sides - 2 + 2 * repeats_edge).clip(1)
    places = places % period
    return places.clip(max=period - repeats_edge - places)


def _pad_numbers(step: Pad, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    places = [numbers - step.margins[:, [1 - axis]] for axis, numbers in enumerate(counting(step.move(batch).sizes))]
    rows, columns = (extended(places[axis], batch.sizes[:, [axis]], step.mode) for axis in (0, 1))
    margins = (rows != places[0])[:, None, :, None], (columns != places[1])[:, None, None]
    return [rows, columns, *([*margins, per_channel(step.fill)] if step.mode == "constant" else [])]


def _pad(step: Pad, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    x = picked(x, *numbers[:2])
    return torch.where(numbers[2] | numbers[3], numbers[4].to(x.dtype), x) if step.mode == "constant" else x


PAD = Kernel(_pad_numbers, _pad)
