"""Colour and tone. Like torchvision, these truncate to 8 bits rather than round."""

from __future__ import annotations

import numpy as np
import torch

from gpufeed.backends.torch.pixels import per_sample, white
from gpufeed.primitives import Blend, Gray, Hue, Reorder, Tone


def _luma(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The grey of `x`, from its float copy `values`."""
    if x.shape[1] == 1:
        return values
    red, green, blue = values.split(1, dim=1)
    luma = red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)
    return luma.floor_() if x.dtype == torch.uint8 else luma


def _planes(x: torch.Tensor) -> torch.Tensor:
    """A float copy with each channel in one piece, which arithmetic across channels needs to be fast."""
    return x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def blend(step: Blend, x: torch.Tensor) -> torch.Tensor:
    values, factor = _planes(x), per_sample(step.factor, x)
    if step.towards == "black":
        values.mul_(factor)
    else:
        dull = _smoothed(x, values) if step.towards == "smooth" else _luma(x, values)
        if step.towards == "mean":
            dull = dull.mean((1, 2, 3), keepdim=True)
        values = (values - dull).mul_(factor).add_(dull)
    return values.clamp_(0, white(x)).to(x.dtype)


def _smoothed(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Pillow's SMOOTH filter, which leaves the border as it is."""
    smooth = values.clone()
    if min(x.shape[2:]) > 2:
        rows = values[:, :, :-2] + values[:, :, 1:-1] + values[:, :, 2:]
        inner = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]).add_(values[:, :, 1:-1, 1:-1], alpha=4).div_(13)
        smooth[:, :, 1:-1, 1:-1] = inner.round_() if x.dtype == torch.uint8 else inner
    return smooth


def hue(step: Hue, x: torch.Tensor) -> torch.Tensor:
    if x.shape[1] == 1:
        return x
    red, green, blue = _planes(x).split(1, dim=1)
    highest = red.maximum(green).maximum(blue)
    spread = highest - red.minimum(green).minimum(blue)
    # The hue in sixths of a turn, times the spread. A rotation changes neither the highest value nor the spread.
    sector = torch.where(highest == green, (blue - red).add_(spread, alpha=2), (red - green).add_(spread, alpha=4))
    sector = torch.where(highest == red, green - blue, sector)
    sector.div_(spread.clamp(min=1e-12)).add_(per_sample(6 * step.shift, x))
    # Each channel is highest within one sixth of its own hue, and lowest from two sixths away.
    away = sector - torch.arange(0, 6, 2, device=x.device).view(1, 3, 1, 1)
    away = away.sub_((away / 6).round_(), alpha=6).abs_()
    turned = away.sub_(1).clamp_(0, 1).mul_(spread).neg_().add_(highest)
    return turned.round_().to(x.dtype) if x.dtype == torch.uint8 else turned


def gray(step: Gray, x: torch.Tensor) -> torch.Tensor:
    if step.as_pillow and x.dtype == torch.uint8 and x.shape[1] == 3:
        red, green, blue = _planes(x).split(1, dim=1)
        luma = red.mul(0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114).round_()
    else:
        luma = _luma(x, _planes(x))
    return luma.to(x.dtype).repeat(1, step.channels, 1, 1)


def reorder(step: Reorder, x: torch.Tensor) -> torch.Tensor:
    return torch.stack([x[:, channel] for channel in step.order], dim=1)


def tone(step: Tone, x: torch.Tensor) -> torch.Tensor:
    from torchvision.transforms.v2 import functional

    eight_bit = x.dtype == torch.uint8
    if step.curve == "autocontrast":
        return functional.autocontrast(x.contiguous())
    if step.curve == "equalize":
        return functional.equalize(x.contiguous())
    if step.curve == "solarize":
        if eight_bit:  # flipping every bit is 255 - x, and much cheaper than a selection
            return x ^ (x >= per_sample(np.ceil(step.amount * 255 - 1e-4), x, np.uint8)).view(torch.uint8).neg()
        return torch.where(x >= per_sample(step.amount, x), 1 - x, x)
    if eight_bit:
        return x & per_sample(256 - 2 ** (8 - step.amount), x, np.uint8)
    levels = per_sample(2**step.amount, x)
    return (x * levels).floor_().clamp_(min=0).minimum(levels - 1).div_(levels)
