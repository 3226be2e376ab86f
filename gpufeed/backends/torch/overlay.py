"""Noise, erasing and mixing."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from gpufeed.backends import noise
from gpufeed.backends.torch.kernel import Kernel, no_numbers, per_sample, rounded_like, white
from gpufeed.base.devices import CPU
from gpufeed.primitives import Erase, Geometry, Mix, Noise
from gpufeed.primitives.spatial import whole_of


def _within(areas: np.ndarray, batch: Geometry) -> list[np.ndarray]:
    """(N, H) and (N, W): the numbers of rows and columns, counted from each area's corner."""
    return [np.arange(batch.sizes[:, axis].max()) - areas[:, [axis]] for axis in (0, 1)]


def _noise_sources(
    keys: np.ndarray, areas: np.ndarray, batch: Geometry, device: torch.device, uniform: bool = False
) -> list[np.ndarray]:
    """Two parts whose sum is each value's place in its area, and where the noise for those places comes from."""
    heights, widths = per_sample(areas[:, 2], np.int64), per_sample(areas[:, 3], np.int64)
    rows, columns = (
        within.clip(0, (areas[:, [2 + axis]] - 1).clip(0)) for axis, within in enumerate(_within(areas, batch))
    )
    by_row = (np.arange(batch.channels)[:, None, None] * heights + rows[:, None, :, None]) * widths
    places = [(by_row * (heights > 0)).astype(np.int32), (columns[:, None, None] * (heights > 0)).astype(np.int32)]
    if device != CPU:
        return [*places, *(per_sample(half, np.int32) for half in noise.halves(keys).T)]
    values, starts = noise.drawn_on_host(keys, areas[:, 2] * areas[:, 3] * batch.channels, uniform)
    return [places[0] + per_sample(starts, np.int64), places[1], values.numpy()]


def _drawn(by_row: torch.Tensor, by_column: torch.Tensor, *source: torch.Tensor, uniform: bool = False) -> torch.Tensor:
    places = by_row + by_column
    return source[0][places] if len(source) == 1 else noise.hashed(places, source[0], source[1], uniform)


def _noise_numbers(step: Noise, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    whites, planes = np.full(len(batch), 255 if batch.eight_bit else 1), batch.channels if step.per_channel else 1
    sources = _noise_sources(step.keys, whole_of(batch.sizes), replace(batch, channels=planes), device)
    return [per_sample(step.mean * whites), per_sample(step.sigma * whites), *sources]


def _noise(step: Noise, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    mean, sigma, *sources = numbers
    noisy = _drawn(*sources).mul_(sigma).add_(mean)
    noisy = noisy.add_(x) if step.per_channel else noisy + x
    return rounded_like(noisy.clamp_(0, white(x)) if step.clip else noisy, x)


NOISE = Kernel(_noise_numbers, _noise)


def _erase_numbers(step: Erase, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    rows, columns = ((at >= 0) & (at < step.area[:, [2 + axis]]) for axis, at in enumerate(_within(step.area, batch)))
    if step.value is None:
        paint = _noise_sources(step.keys, step.area, batch, device, step.uniform)
    else:
        paint = [np.atleast_2d(np.asarray(step.value, np.float64))[:, :, None, None]]
    return [rows[:, None, :, None], columns[:, None, None], *paint]


def _erase(step: Erase, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    rows, columns, *sources = numbers
    paint = _drawn(*sources, uniform=step.uniform) if step.value is None else sources[0]
    if step.value is None and step.uniform and x.dtype == torch.uint8:
        paint.mul_(256)
    return torch.where(rows & columns, paint.to(x.dtype), x)


ERASE = Kernel(_erase_numbers, _erase)


def _mix(step: Mix, x: torch.Tensor, batch: Geometry) -> torch.Tensor:
    if step.share == 1:
        return x
    if step.area is None:
        return x.roll(step.distance, 0).lerp_(x, step.share)
    top, left, height, width = step.area
    patch = x[:, :, top : top + height, left : left + width]
    patch.copy_(patch.roll(step.distance, 0))
    return x


MIX = Kernel(no_numbers, _mix)
