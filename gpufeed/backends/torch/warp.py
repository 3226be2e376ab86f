"""Affine maps and perspectives."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn import functional

from gpufeed.backends.torch.kernel import Kernel, per_channel, rounded_like
from gpufeed.backends.torch.resample import cubic
from gpufeed.backends.torch.spatial import extended, pixels_at
from gpufeed.primitives import Geometry, Warp

#: Beyond this, float32 holds no fraction of a pixel.
_FAR = 2.0**23


def _numbers(step: Warp, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    """Each is (2, N, ...), for x and for y. In a perspective, the first two also have the divisor."""
    across, down, middle = step.backwards(batch.sizes).transpose(2, 1, 0)[..., None]
    ys, xs = (
        np.arange(side.max(), dtype=np.float32) - (side[:, None].astype(np.float32) - 1) / 2 for side in step.sizes.T
    )
    last = (batch.sizes.T[::-1, :, None, None] - 1).astype(np.float32)
    return [(down * ys + middle)[..., None], (across * xs)[:, :, None], last, per_channel(step.fill)]


def _warp(step: Warp, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    by_row, by_column, last, fill = numbers
    places = by_row + by_column
    if len(places) == 3:
        places = places[:2].div_(places[2]).nan_to_num_(-_FAR)  # on the horizon
    places.add_(1).mul_((last + 1) / 2).sub_(0.5)
    if step.interpolation == "nearest":
        return _tap(x, places.round_().nan_to_num_(-_FAR).clamp_(-_FAR, _FAR), last, step.border or "constant", fill)
    within = places.nan_to_num().clamp_(min=0).minimum(last)
    beyond = (places - within).abs_()[:, :, None]
    if step.border or step.cubic:
        warped = _by_taps(step, x.float(), places.nan_to_num_(-_FAR).clamp_(-_FAR, _FAR), last, fill)
    else:
        for axis, side in enumerate((x.shape[3], x.shape[2])):
            within[axis].add_(0.5 - side / 2).mul_(2 / side)
        grid = within.permute(1, 2, 3, 0)
        warped = functional.grid_sample(x.float(), grid, "bilinear", "border", align_corners=False)
    if step.has_hard_edge(x.dtype == torch.uint8):
        warped = torch.where(beyond.amax(0) <= 0.5, warped.sub_(0.499 * (x.dtype == torch.uint8)), fill.float())
    elif not step.border:
        # torchvision pads with zeros. It warps a plane of ones with the image, and takes the fill where that fades.
        share = beyond.neg_().add_(1).clamp_(min=0).prod(0)
        warped = torch.where(share > 0, warped.mul_(share), 0)
        warped = warped if step.fill is None else torch.where(share < 1, fill.float().lerp(warped, share), warped)
    return rounded_like(warped, x)


def _tap(x: torch.Tensor, places: torch.Tensor, last: torch.Tensor, border: str, fill: torch.Tensor) -> torch.Tensor:
    """The pixels at whole `places`, which may lie beyond the images."""
    shown = extended(places, last + 1, border)
    columns, rows = shown.long()
    pixels = pixels_at(x, rows, columns)
    return torch.where((shown == places).all(0)[:, None], pixels, fill.to(x.dtype)) if border == "constant" else pixels


def _by_taps(step: Warp, x: torch.Tensor, places: torch.Tensor, last: torch.Tensor, fill: torch.Tensor) -> torch.Tensor:
    """`grid_sample` lacks Pillow's cubic, and would take the padding of a smaller image for its border."""
    offsets, first = range(-1, 3) if step.cubic else range(2), places.floor()
    distances = [(first + offset).sub_(places).abs_()[:, :, None] for offset in offsets]
    weights = [cubic(distance, step.cubic) if step.cubic else 1 - distance for distance in distances]
    total = x.new_zeros((*x.shape[:2], *places.shape[2:]))
    for down, (_, by_row) in zip(offsets, weights, strict=True):
        for across, (by_column, _) in zip(offsets, weights, strict=True):
            taps = torch.stack([first[0] + across, first[1] + down])
            total.addcmul_(_tap(x, taps, last, step.border or "edge", fill), by_row * by_column)
    return total


WARP = Kernel(_numbers, _warp)
