"""Scale, normalise, cast and lay out, straight into the batch's memory."""

from __future__ import annotations

import functools

import numpy as np
import torch

from gpufeed.device import send
from gpufeed.kernels.pixels import is_interleaved
from gpufeed.primitives import Convert


def layout_of(step: Convert) -> torch.memory_format:
    return torch.channels_last if step.channels_last else torch.contiguous_format


def changes_nothing(step: Convert, x: torch.Tensor) -> bool:
    return step.mean is None and x.dtype == step.dtype and x.is_contiguous(memory_format=layout_of(step))


def convert(step: Convert, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    if out is None:
        if changes_nothing(step, x):
            return x
        out = torch.empty(x.shape, dtype=step.dtype, device=x.device, memory_format=layout_of(step))
    scaled = x.dtype == torch.uint8 and step.dtype.is_floating_point and step.scaling != "none"
    if step.mean is None and not scaled:
        return out.copy_(x)
    mean, std, white = step.mean or (0.0,), step.std or (1.0,), 255 if scaled else 1
    if not x.is_cpu:
        means, stds = np.broadcast_arrays(mean, std)
        terms = np.stack([-means / stds, 1 / (white * stds)]).astype(np.float32)
        shift, factor = send(terms[:, :, None, None], x.device)
        return torch.addcmul(shift, x, factor, out=out)  # one kernel reads, converts and writes

    # The passes below run on a piece that fits the core's cache, so they do not go to memory again.
    values = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32, device=x.device)
    values.copy_(x)
    # Interleaved channels are treated as whole lines, as arithmetic on three values at a time is slow.
    repeats = x.shape[3] if is_interleaved(values) else 0
    lines = values.permute(0, 2, 3, 1).flatten(2) if repeats else values
    if scaled and (step.exact or step.mean is None):
        lines.div_(255) if step.scaling == "divide" else lines.mul_(1 / 255)
        white = 1
    if step.mean is not None:
        shift, spread, inverse = _constants(mean, std, white, repeats)
        lines.sub_(shift)
        lines.div_(spread) if step.exact else lines.mul_(inverse)
    return out if values is out else out.copy_(values)


@functools.lru_cache(maxsize=64)
def _constants(mean: tuple[float, ...], std: tuple[float, ...], white: int, repeats: int) -> list[torch.Tensor]:
    terms = np.array(mean) * white, np.array(std) * white, 1 / (np.array(std) * white)
    shaped = (np.tile(term, repeats if len(term) > 1 else 1) if repeats else term[:, None, None] for term in terms)
    return [torch.from_numpy(term.astype(np.float32)) for term in shaped]
