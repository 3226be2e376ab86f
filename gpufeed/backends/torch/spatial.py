"""Flip and pad."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gpufeed.backends.torch.kernel import Kernel, counting, per_channel, picked
from gpufeed.primitives import Flip, Geometry, Pad


def _flip_numbers(step: Flip, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    """Each output pixel's row and column in the input, as sums of a part for its row and a part for its column."""
    sizes = step.move(batch).sizes
    rows, columns = (
        numbers if mirrored is None else np.where(mirrored[:, None], side[:, None] - 1 - numbers, numbers)
        for numbers, side, mirrored in zip(counting(sizes), sizes.T, (step.vertical, step.horizontal), strict=True)
    )
    if step.transpose is None:
        return [rows, columns]
    turned = np.stack([~step.transpose, step.transpose])[:, :, None]
    return [(rows * turned)[..., None], (columns * turned[::-1])[:, :, None]]


def _flip(step: Flip, x: torch.Tensor, batch: Geometry, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    return picked(x, rows, columns) if step.transpose is None else pixels_at(x, *(rows + columns))


FLIP = Kernel(_flip_numbers, _flip)


def pixels_at(x: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """The pixels at (N, H, W) `rows` and `columns`."""
    samples = torch.arange(len(x), device=x.device)[:, None, None]
    return x.permute(0, 2, 3, 1)[samples, rows, columns].permute(0, 3, 1, 2)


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
