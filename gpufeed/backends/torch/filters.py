"""Blurs, as sums of shifted copies: on a CPU several times faster than conv2d, and on a GPU free of TF32."""

from __future__ import annotations

import numpy as np
import torch

from gpufeed.backends.torch.pixels import per_sample, rounded_like
from gpufeed.backends.torch.spatial import padded
from gpufeed.primitives import Average, Convolve
from gpufeed.primitives.base import all_equal


def convolve(step: Convolve, x: torch.Tensor) -> torch.Tensor:
    down, across = step.vertical.shape[1] // 2, step.horizontal.shape[1] // 2
    values = padded(x, (across, down, across, down), "reflect").float()
    for axis, taps in ((2, step.vertical), (3, step.horizontal)):
        weights = per_sample(taps.T, x).split(len(x))
        total = values.narrow(axis, 0, x.shape[axis]) * weights[0]
        for shift in range(1, len(weights)):
            shifted = values.narrow(axis, shift, x.shape[axis])
            total.add_(shifted, alpha=taps[0, shift]) if len(x) == 1 else total.addcmul_(shifted, weights[shift])
        values = total
    return rounded_like(values, x)


def average(step: Average, x: torch.Tensor) -> torch.Tensor:
    support, (height, width) = step.support, x.shape[2:]
    radius, counts = support.shape[1] // 2, support.sum(axis=(1, 2))
    exact = torch.int16 if counts.max() * 255 < 2**15 else torch.int32
    values = padded(x, (radius,) * 4, "reflect").to(exact if x.dtype == torch.uint8 else x.dtype)
    if x.is_cpu and all_equal(support):
        rows, columns = (np.flatnonzero(support[0].any(axis=axis)).tolist() for axis in (1, 0))
        if len(rows) * len(columns) == counts[0]:  # a rectangle, so it separates
            values = _sum([values.narrow(2, row, height) for row in rows])
            total = _sum([values.narrow(3, column, width) for column in columns])
        else:
            total = _sum([values.narrow(2, row, height).narrow(3, column, width) for row, column in _marked(support)])
        if x.dtype == torch.uint8:  # NumPy divides integers with vector instructions, which spares four float passes
            sums, count = total.numpy(), int(counts[0])
            sums += count // 2
            sums //= count
            return torch.from_numpy(sums.astype(np.uint8))
    else:
        weights = per_sample(support.transpose(1, 2, 0), x).to(values.dtype).view(*support.shape[1:], -1, 1, 1, 1)
        total = torch.zeros_like(x, dtype=values.dtype)
        for row, column in _marked(support) if x.is_cpu else np.ndindex(*support.shape[1:]):
            total.addcmul_(values.narrow(2, row, height).narrow(3, column, width), weights[row, column])
    mean = total.float().mul_(per_sample(1 / counts, x))
    return mean.add_(0.5).to(torch.uint8) if x.dtype == torch.uint8 else mean


def _marked(support: np.ndarray) -> list[list[int]]:
    return np.argwhere(support.any(axis=0)).tolist()


def _sum(parts: list[torch.Tensor]) -> torch.Tensor:
    total = parts[0] + parts[1] if len(parts) > 1 else parts[0].clone()
    for part in parts[2:]:
        total += part
    return total
