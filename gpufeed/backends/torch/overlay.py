"""Noise, erasing and mixing."""

from __future__ import annotations

import numpy as np
import torch

from gpufeed.backends import noise
from gpufeed.backends.torch.kernel import Kernel, no_numbers, per_channel, per_sample, rounded_like, white
from gpufeed.base.devices import CPU
from gpufeed.primitives import Erase, Geometry, Mix, Noise
from gpufeed.primitives.spatial import whole_of


def _within(areas: np.ndarray, batch: Geometry) -> list[np.ndarray]:
    """(N, H) and (N, W): the numbers of rows and columns, counted from each area's corner."""
    return [np.arange(batch.sizes[:, axis].max()) - areas[:, [axis]] for axis in (0, 1)]


def _normal_numbers(keys: np.ndarray, areas: np.ndarray, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    """Two parts whose sum is each value's place in its area, and where the noise for those places comes from."""
    heights, widths = per_sample(areas[:, 2], np.int64), per_sample(areas[:, 3], np.int64)
    rows, columns = (
        within.clip(0, (areas[:, [2 + axis]] - 1).clip(0)) for axis, within in enumerate(_within(areas, batch))
    )
    by_row = (np.arange(batch.channels)[:, None, None] * heights + rows[:, None, :, None]) * widths
    places = [(by_row * (heights > 0)).astype(np.int32), (columns[:, None, None] * (heights > 0)).astype(np.int32)]
    if device != CPU:
        return [*places, *(per_sample(half, np.int32) for half in noise.halves(keys).T)]
    values, starts = noise.drawn_on_host(keys, areas[:, 2] * areas[:, 3] * batch.channels)
    return [places[0] + per_sample(starts, np.int64), places[1], values.numpy()]


def _normal(by_row: torch.Tensor, by_column: torch.Tensor, *source: torch.Tensor) -> torch.Tensor:
    return source[0][by_row + by_column] if len(source) == 1 else noise.hashed(by_row + by_column, *source)


def _noise_numbers(step: Noise, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    return _normal_numbers(step.keys, whole_of(batch.sizes), batch, device)


def _noise(step: Noise, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    noisy = _normal(*numbers).mul_(step.sigma * white(x)).add_(step.mean * white(x)).add_(x)
    return rounded_like(noisy.clamp_(0, white(x)) if step.clip else noisy, x)


NOISE = Kernel(_noise_numbers, _noise)


def _erase_numbers(step: Erase, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    rows, columns = ((at >= 0) & (at < step.area[:, [2 + axis]]) for axis, at in enumerate(_within(step.area, batch)))
    paint = _normal_numbers(step.keys, step.area, batch, device) if step.value is None else [per_channel(step.value)]
    return [rows[:, None, :, None], columns[:, None, None], *paint]


def _erase(step: Erase, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    rows, columns, *paint = numbers
    return torch.where(rows & columns, (_normal(*paint) if step.value is None else paint[0]).to(x.dtype), x)


ERASE = Kernel(_erase_numbers, _erase)


def _mix(step: Mix, x: torch.Tensor, batch: Geometry) -> torch.Tensor:
    if step.share == 1:
        return x
    if step.area is None:
        return x.roll(1, 0).lerp_(x, step.share)
    top, left, height, width = step.area
    patch = x[:, :, top : top + height, left : left + width]
    patch.copy_(patch.roll(1, 0))
    return x


MIX = Kernel(no_numbers, _mix)
