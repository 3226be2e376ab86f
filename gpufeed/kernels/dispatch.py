"""Run a list of primitives on a batch: all samples at once where their sizes allow, and otherwise one by one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from gpufeed import primitives
from gpufeed.device import send
from gpufeed.kernels import colour, convert, filters, overlay, resample, spatial
from gpufeed.kernels.gather import gather_pixels
from gpufeed.kernels.pixels import Pixels, apart, together
from gpufeed.primitives import Branch, HostCall, Primitive


def _host_call(step: HostCall, x: torch.Tensor) -> torch.Tensor:
    images = x.permute(0, 2, 3, 1).cpu().numpy()
    results = [step.function(image.copy(), key) for image, key in zip(images, step.keys.tolist(), strict=True)]
    return send(np.stack(results), x.device).permute(0, 3, 1, 2)


_KERNELS: dict[type[Primitive], Callable[[Any, torch.Tensor], torch.Tensor]] = {
    primitives.Average: filters.average,
    primitives.Blend: colour.blend,
    primitives.Convert: convert.convert,
    primitives.Convolve: filters.convolve,
    primitives.Erase: overlay.erase,
    primitives.Flip: spatial.flip,
    primitives.Gray: colour.gray,
    primitives.HostCall: _host_call,
    primitives.Hue: colour.hue,
    primitives.Mix: overlay.mix,
    primitives.Noise: overlay.noise,
    primitives.Pad: spatial.pad,
    primitives.Reorder: colour.reorder,
    primitives.Tone: colour.tone,
    primitives.Warp: spatial.warp,
    primitives.Window: resample.window,
}


def run(steps: Iterable[Primitive], x: Pixels) -> Pixels:
    for step in steps:
        if isinstance(step, Branch):
            x = _branch(step, x)
        elif isinstance(x, torch.Tensor) and step.keeps_sizes_equal(*x.shape[2:]):
            x = _KERNELS[type(step)](step, x)
        else:
            kernel = _KERNELS[type(step)]
            x = together([kernel(step.take(slice(row, row + 1)), sample) for row, sample in enumerate(apart(x))])
    return x


def _branch(step: Branch, x: Pixels) -> Pixels:
    if not step.steps or not step.chosen.any():
        return x
    if step.chosen.all():
        return run(step.steps, x)
    rows = np.flatnonzero(step.chosen)
    changed = run(step.steps, [x[row] for row in rows] if isinstance(x, list) else gather_pixels(x, rows))
    if isinstance(x, torch.Tensor) and isinstance(changed, torch.Tensor) and changed.shape[1:] == x.shape[1:]:
        if not x.is_cpu:
            return x.index_copy(0, send(rows, x.device), changed)
        x = x.clone()
        x.numpy()[rows] = changed.numpy()  # NumPy copies whole rows, where torch goes by element
        return x
    samples = list(apart(x))
    for row, sample in zip(rows, apart(changed), strict=True):
        samples[row] = sample
    return together(samples)
