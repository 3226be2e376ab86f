"""Crop and resize."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch.nn import functional

from gpufeed.backends.torch.kernel import Kernel, counting, picked, rounded_like
from gpufeed.primitives import Geometry, Window


def _numbers(step: Window, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    if not step.interpolates:
        picks = counting(step.crop[:, 2:]) if step.interpolation is None else [step.picks(0), step.picks(1)]
        return [step.source[:, [axis]] + picks[axis] for axis in (0, 1)]
    start, scale = step.grid()
    stretch = np.maximum(scale, 1) if step.antialias else np.ones_like(scale)
    floats = np.stack([start + scale / 2, scale, stretch, step.crop[:, 2:] - 1, step.source[:, 2:] - 1])
    lines = np.arange(len(batch))[:, None] * batch.sizes.max(axis=0) + step.source[:, :2]
    return [*floats.astype(np.float32).transpose(0, 2, 1)[..., None, None], lines.T[..., None, None]]


def _window(step: Window, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    if not step.interpolates:
        return picked(x, *numbers)
    (lines, weights), (height, width) = _taps(step, *numbers), step.crop[:, 2:].max(axis=0).tolist()
    values = weighted_lines(x, 3, lines[1, :, :width], weights[1, :, :width])
    values = rounded_like(values, x)  # as Pillow does between its two passes
    return rounded_like(weighted_lines(values, 2, lines[0, :, :height], weights[0, :, :height]), x)


WINDOW = Kernel(_numbers, _window)


def weighted_lines(x: torch.Tensor, axis: int, lines: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Weighted sums of rows (`axis` 2) or columns (3). `lines` are (N, outputs, taps), counted through all samples.

    A product of matrices would spread one NaN over a whole line, and may run in TF32.
    """
    turned = x.movedim(axis, 1)
    table = torch.empty(turned.shape, dtype=weights.dtype, device=x.device).copy_(turned).flatten(2).flatten(0, 1)
    sums = functional.embedding_bag(lines.flatten(0, 1), table, mode="sum", per_sample_weights=weights.flatten(0, 1))
    return sums.view(len(x), -1, *turned.shape[2:]).movedim(1, axis)


def _taps(step: Window, *numbers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """(2, N, longest side, taps): the lines that each output pixel reads along each axis, and torch's weights."""
    first, scale, stretch, last_output, last_input, line = numbers
    radius = step.radius
    count = math.ceil(2 * radius * (max(step.grid()[1].max(), 1) if step.antialias else 1)) + 1
    counter = torch.arange(max(int(step.crop[:, 2:].max()), count), dtype=torch.float32, device=first.device)
    centre = torch.addcmul(first, counter[: step.crop[:, 2:].max(), None].minimum(last_output), scale)
    taps = torch.add(centre, stretch, alpha=-radius).round_() + counter[:count]
    distance = (taps - centre).add_(0.5).div_(stretch).abs_()
    weights = _weights(step, distance)
    within = taps.clamp(min=0).minimum(last_input)
    if step.antialias:  # it drops the taps beyond the edge, where plain interpolation repeats the edge
        weights.mul_(within == taps)
    within = torch.where(weights == 0, centre.minimum(last_input), within)  # zero times a NaN is a NaN
    return within.long().add_(line), weights.div_(weights.sum(3, keepdim=True))


def _weights(step: Window, distance: torch.Tensor) -> torch.Tensor:
    if step.interpolation == "lanczos":  # the sine misses its zeros by a little, which would let a NaN through
        return (
            distance.sinc().mul_((distance / 3).sinc_()).mul_((distance < 3) & (distance.frac() != 0) | (distance == 0))
        )
    if step.interpolation == "bicubic":
        return cubic(distance, -0.5 if step.antialias else -0.75)
    return (1 - distance).clamp_(min=0)


def cubic(distance: torch.Tensor, a: float) -> torch.Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return torch.where(distance < 1, near, far).mul_(distance < 2)
