"""Blurs."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn import functional

from gpufeed.backends.torch.kernel import Kernel, per_sample, picked, planes, rounded_like
from gpufeed.backends.torch.resample import weighted_lines
from gpufeed.backends.torch.spatial import extended
from gpufeed.primitives import Average, Convolve, Geometry


def _margined(sides: np.ndarray, radius: int, border: str = "reflect") -> np.ndarray:
    """The rows or the columns of each image, with a margin on either side."""
    places = np.minimum(np.arange(sides.max() + 2 * radius), sides[:, None] + 2 * radius - 1) - radius
    return extended(places, sides[:, None], border)


def _axes(step: Convolve) -> list[tuple[int, np.ndarray]]:
    return [(axis, weights) for axis, weights in enumerate((step.vertical, step.horizontal)) if weights is not None]


def _convolve_numbers(step: Convolve, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    """For each axis: its lines, counted through all samples, and its weights."""
    numbers = []
    for axis, weights in _axes(step):
        sides = batch.sizes[:, axis]
        lines = _margined(sides, weights.shape[1] // 2, step.border) + np.arange(len(batch))[:, None] * sides.max()
        numbers += [lines, weights.astype(np.float64 if step.exact and batch.eight_bit else np.float32)[:, None]]
    return numbers


def _convolve(step: Convolve, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    values = x
    for (axis, _), margined, taps in zip(_axes(step), numbers[::2], numbers[1::2], strict=True):
        lines = margined.unfold(1, taps.shape[2], 1)
        values = weighted_lines(values, 2 + axis, lines, taps.expand_as(lines))
    return rounded_like(values, x) if numbers else x


CONVOLVE = Kernel(_convolve_numbers, _convolve)


def _average_numbers(step: Average, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    radius, marks = step.support.shape[1] // 2, step.support.astype(np.float32).repeat(batch.channels, axis=0)
    rows, columns = (_margined(sides, radius) for sides in batch.sizes.T)
    return [rows, columns, marks[:, None], per_sample(1 / step.support.sum(axis=(1, 2)))]


def _average(step: Average, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    """Each plane is a group of its own. Sums of 8-bit values are exact, even in TF32."""
    rows, columns, marks, share = numbers
    margined = planes(picked(x, rows, columns)).flatten(0, 1)[None]
    mean = functional.conv2d(margined, marks, groups=len(marks)).view(x.shape).mul_(share)
    return mean.add_(0.5).to(torch.uint8) if x.dtype == torch.uint8 else mean


AVERAGE = Kernel(_average_numbers, _average)
