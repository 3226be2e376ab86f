"""Scale, normalise, cast and lay out, straight into the batch's memory."""

from __future__ import annotations

import functools
import math

import numpy as np
import torch

from gpufeed.backends.torch.pixels import is_interleaved
from gpufeed.base.devices import send
from gpufeed.primitives import Convert

_CACHED_VALUES = 200_000  # for each thread


def layout_of(step: Convert) -> torch.memory_format:
    return torch.channels_last if step.channels_last else torch.contiguous_format


def changes_nothing(step: Convert, x: torch.Tensor) -> bool:
    return step.mean is None and x.dtype == step.dtype and x.is_contiguous(memory_format=layout_of(step))


def convert(step: Convert, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    if out is None:
        if changes_nothing(step, x):
            return x
        out = torch.empty(x.shape, dtype=step.dtype, device=x.device, memory_format=layout_of(step))
    scaled = is_scaled(step, x.dtype == torch.uint8)
    if step.mean is None and not scaled:
        return out.copy_(x)
    if not x.is_cpu:
        means, stds = np.broadcast_arrays(step.mean or (0.0,), step.std or (1.0,))
        terms = np.stack([-means / stds, 1 / (stds * (255 if scaled else 1))]).astype(np.float32)
        shift, factor = send(terms[:, :, None, None], x.device)
        return torch.addcmul(shift, x, factor, out=out)  # one kernel reads, converts and writes

    # All passes run on one part that fits the cores' caches, so only the first goes to memory.
    count = max(1, _CACHED_VALUES * torch.get_num_threads() // math.prod(x.shape[1:]))
    for source, target in zip(x.split(count), out.split(count), strict=True) if len(x) > count else [(x, out)]:
        values = target if target.dtype == torch.float32 else torch.empty_like(target, dtype=torch.float32)
        normalise(step, values.copy_(source), scaled)
        if values is not target:
            target.copy_(values)
    return out


def is_scaled(step: Convert, eight_bit: bool) -> bool:
    return eight_bit and step.dtype.is_floating_point and step.scaling != "none"


def normalise(step: Convert, values: torch.Tensor, scaled: bool) -> None:
    """In place, on float32 `values` on the CPU."""
    # Interleaved channels are treated as whole lines, as arithmetic on three values at a time is slow.
    repeats = values.shape[3] if is_interleaved(values) else 0
    lines = values.permute(0, 2, 3, 1).flatten(2) if repeats else values
    if scaled and (step.exact or step.mean is None):
        lines.div_(255) if step.scaling == "divide" else lines.mul_(1 / 255)
        scaled = False
    if step.mean is not None:
        shift, spread, inverse = constants(step.mean, step.std or (1.0,), 255 if scaled else 1, repeats)
        lines.sub_(shift)
        lines.div_(spread) if step.exact else lines.mul_(inverse)


@functools.lru_cache(maxsize=64)
def constants(mean: tuple[float, ...], std: tuple[float, ...], white: int, repeats: int) -> list[torch.Tensor]:
    """The mean, the deviation and its inverse on the scale of `white`, tiled `repeats` times or shaped for planes."""
    terms = np.array(mean) * white, np.array(std) * white, 1 / (np.array(std) * white)
    shaped = (np.tile(term, repeats if len(term) > 1 else 1) if repeats else term[:, None, None] for term in terms)
    return [torch.from_numpy(term.astype(np.float32)) for term in shaped]
