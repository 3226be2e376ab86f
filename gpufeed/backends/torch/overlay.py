"""Noise, erasing and mixing."""

from __future__ import annotations

import numpy as np
import torch

from gpufeed.backends.torch.pixels import per_channel, rounded_like, white
from gpufeed.base.devices import send
from gpufeed.errors import DataError
from gpufeed.primitives import Erase, Mix, Noise


def _normal(keys: np.ndarray, x: torch.Tensor) -> torch.Tensor:
    """Standard normal values like `x`. On the CPU each sample's depend on its own key alone."""
    values = torch.empty(x.shape, dtype=torch.float32, device=x.device)
    if x.is_meta:
        return values.normal_()
    generator = torch.Generator(x.device)
    for part, key in zip(values if x.is_cpu else [values], keys.tolist(), strict=False):
        part.normal_(generator=generator.manual_seed(key))
    return values


def noise(step: Noise, x: torch.Tensor) -> torch.Tensor:
    noisy = _normal(step.keys, x).mul_(step.sigma * white(x)).add_(step.mean * white(x)).add_(x)
    return rounded_like(noisy.clamp_(0, white(x)) if step.clip else noisy, x)


def erase(step: Erase, x: torch.Tensor) -> torch.Tensor:
    if len(x) == 1 or (x.is_cpu and step.value is None):
        rows = np.flatnonzero(step.area[:, 2:].all(axis=1)).tolist()
        x = x.clone() if rows else x
        for row in rows:
            top, left, height, width = step.area[row].tolist()
            patch = x[row : row + 1, :, top : top + height, left : left + width]
            patch.copy_(_normal(step.keys[row:], patch) if step.value is None else per_channel(step.value, x))
        return x
    top, left, height, width = send(step.area.T[:, :, None, None, None], x.device)
    down = torch.arange(x.shape[2], device=x.device)[:, None] - top
    across = torch.arange(x.shape[3], device=x.device) - left
    inside = ((down >= 0) & (down < height)) & ((across >= 0) & (across < width))
    return torch.where(inside, _normal(step.keys, x) if step.value is None else per_channel(step.value, x), x)


def mix(step: Mix, x: torch.Tensor) -> torch.Tensor:
    if step.share == 1:
        return x
    if step.area is None:
        return x.roll(1, 0).lerp_(x, step.share)
    top, left, height, width = step.area
    patch = (..., slice(top, top + height), slice(left, left + width))
    mixed = x.clone()
    mixed[patch] = x[patch].roll(1, 0)
    return mixed


def mix_labels(step: Mix, labels: torch.Tensor) -> torch.Tensor:
    """Class numbers, or rows of weights, mixed as the images were."""
    if labels.ndim == 1:
        wrong = labels[(labels < 0) | (labels >= step.classes)].tolist() if labels.is_cpu else []
        if wrong:
            raise DataError(
                f"mixup and cutmix need labels from 0 to {step.classes - 1}, but one is {wrong[0]}. "
                "Correct it, or raise `num_classes`."
            )
        # Elsewhere, looking would wait for the device, so the scatter's own check of its indices has to do.
        rows = torch.zeros(len(labels), step.classes, dtype=torch.float32, device=labels.device)
        labels = rows.scatter_(1, labels.long()[:, None], 1)
    labels = labels.float()
    return labels.roll(1, 0).lerp_(labels, step.share)
