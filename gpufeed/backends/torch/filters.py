"""Blurs, with reflected borders."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn import functional

from gpufeed.backends.torch.kernel import Kernel, counting, per_sample, picked, planes, rounded_like
from gpufeed.backends.torch.resample import weighted_lines
from gpufeed.backends.torch.spatial import extended
from gpufeed.primitives import Average, Convolve, Geometry


def _reflected(sizes: np.ndarray, radii: tuple[int, int]) -> list[np.ndarray]:
    """The rows and the columns of each image with a reflected margin."""
    counted = counting(sizes + 2 * np.array(radii))
    return [extended(counted[axis] - radii[axis], sizes[:, [axis]], "reflect") for axis in (0, 1)]


def _convolve_numbers(step: Convolve, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    rows, columns = _reflected(batch.sizes, (step.vertical.shape[1] // 2, step.horizontal.shape[1] // 2))
    firsts = np.arange(len(batch))[:, None] * batch.sizes.max(axis=0)
    taps = (weights.astype(np.float32)[:, None] for weights in (step.vertical, step.horizontal))
    return [rows + firsts[:, :1], columns + firsts[:, 1:], *taps]


def _convolve(step: Convolve, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    values = x
    for axis, margined, taps in zip((2, 3), numbers[:2], numbers[2:], strict=True):
        lines = margined.unfold(1, taps.shape[2], 1)
        values = weighted_lines(values, axis, lines, taps.expand_as(lines))
    return rounded_like(values, x)


CONVOLVE = Kernel(_convolve_numbers, _convolve)


def _average_numbers(step: Average, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    radius, marks = step.support.shape[1] // 2, step.support.astype(np.float32).repeat(batch.channels, axis=0)
    return [*_reflected(batch.sizes, (radius, radius)), marks[:, None], per_sample(1 / step.support.sum(axis=(1, 2)))]


def _average(step: Average, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    """Each plane is a group of its own. Sums of 8-bit values are exact, even in TF32."""
    rows, columns, marks, share = numbers
    margined = planes(picked(x, rows, columns)).flatten(0, 1)[None]
    mean = functional.conv2d(margined, marks, groups=len(marks)).view(x.shape).mul_(share)
    return mean.add_(0.5).to(torch.uint8) if x.dtype == torch.uint8 else mean


AVERAGE = Kernel(_average_numbers, _average)
