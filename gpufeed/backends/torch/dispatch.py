"""Run a list of primitives on a batch: all samples at once where their sizes allow, and otherwise one by one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from gpufeed import primitives
from gpufeed.backends.torch import colour, convert, filters, overlay, resample, spatial
from gpufeed.backends.torch.gather import gather_pixels
from gpufeed.backends.torch.pixels import Pixels, apart, together
from gpufeed.base.devices import send
from gpufeed.primitives import Branch, Flip, HostCall, Primitive

#: Like the built-in `map`, but perhaps on several threads.
Map = Callable[[Callable[[Any], Any], Any], Iterable[Any]]

_KERNELS: dict[type[Primitive], Callable[[Any, torch.Tensor], torch.Tensor]] = {
    primitives.Average: filters.average,
    primitives.Blend: colour.blend,
    primitives.Convert: convert.convert,
    primitives.Convolve: filters.convolve,
    primitives.Erase: overlay.erase,
    primitives.Flip: spatial.flip,
    primitives.Gray: colour.gray,
    primitives.Hue: colour.hue,
    primitives.Mix: overlay.mix,
    primitives.Noise: overlay.noise,
    primitives.Pad: spatial.pad,
    primitives.Reorder: colour.reorder,
    primitives.Tone: colour.tone,
    primitives.Warp: spatial.warp,
    primitives.Window: resample.window,
}


def run(steps: Iterable[Primitive], x: Pixels, host_map: Map = map, owned: bool = False) -> Pixels:
    """`owned` says that nothing else holds `x`, so that leading flips may overwrite it."""
    for step in steps:
        owned = owned and isinstance(step, Flip)  # another step may return a view with repeated elements
        if owned and isinstance(step, Flip) and step.transpose is None and isinstance(x, torch.Tensor) and x.is_cpu:
            spatial.mirror_in_place(step, x)
        elif isinstance(step, Branch):
            x = _branch(step, x, host_map)
        elif isinstance(step, HostCall):
            x = _host_call(step, x, host_map)
        elif isinstance(x, torch.Tensor) and step.keeps_sizes_equal(*x.shape[2:]):
            x = _KERNELS[type(step)](step, x)
        else:
            kernel = _KERNELS[type(step)]
            x = together([kernel(step.take(slice(row, row + 1)), sample) for row, sample in enumerate(apart(x))])
    return x


def _host_call(step: HostCall, x: Pixels, host_map: Map) -> Pixels:
    parts = x if isinstance(x, list) else [x]
    images = [image for part in parts for image in part.permute(0, 2, 3, 1).cpu().numpy()]
    keys = step.keys.tolist()
    results = list(host_map(lambda row: step.function(images[row].copy(), keys[row]), range(len(images))))
    groups = [[result] for result in results] if isinstance(x, list) else [results]
    return together([send(np.stack(group), parts[0].device).permute(0, 3, 1, 2) for group in groups])


def _branch(step: Branch, x: Pixels, host_map: Map) -> Pixels:
    if not step.steps or not step.chosen.any():
        return x
    if step.chosen.all():
        return run(step.steps, x, host_map)
    rows = np.flatnonzero(step.chosen)
    changed = run(step.steps, [x[row] for row in rows] if isinstance(x, list) else gather_pixels(x, rows), host_map)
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
