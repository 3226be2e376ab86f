"""Flip, pad and warp."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn import functional

from gpufeed.backends.torch.kernel import Kernel, counting, per_channel, picked, rounded_like
from gpufeed.primitives import Flip, Geometry, Pad, Warp


def _flip_numbers(step: Flip, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    """Each output pixel's row and column in the input, as sums of a part for its row and a part for its column."""
    sizes = step.move(batch).sizes
    rows, columns = (
        numbers if mirrored is None else np.where(mirrored[:, None], side[:, None] - 1 - numbers, numbers)
        for numbers, side, mirrored in zip(counting(sizes), sizes.T, (step.vertical, step.horizontal), strict=True)
    )
    if step.transpose is None:
        return [rows, columns]
    turned = np.stack([~step.transpose, step.transpose])[:, :, None]
    return [(rows * turned)[..., None], (columns * turned[::-1])[:, :, None]]


def _flip(step: Flip, x: torch.Tensor, batch: Geometry, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    return picked(x, rows, columns) if step.transpose is None else _at(x, *(rows + columns))


FLIP = Kernel(_flip_numbers, _flip)


def _at(x: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """The pixels at (N, H, W) `rows` and `columns`."""
    samples = torch.arange(len(x), device=x.device)[:, None, None]
    return x.permute(0, 2, 3, 1)[samples, rows, columns].permute(0, 3, 1, 2)


def extended(places: np.ndarray, sides: np.ndarray, mode: str) -> np.ndarray:
    """The pixels that NumPy's padding `mode` shows at `places`, which may lie beyond `sides`."""
    if mode in ("constant", "edge"):
        return places.clip(0, sides - 1)
    repeats_edge = mode == "symmetric"
    period = np.maximum(2 * sides - 2 + 2 * repeats_edge, 1)
    places = places % period
    return np.where(places < sides, places, period - repeats_edge - places)


def _pad_numbers(step: Pad, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    places = [numbers - step.margins[:, [1 - axis]] for axis, numbers in enumerate(counting(step.move(batch).sizes))]
    rows, columns = (extended(places[axis], batch.sizes[:, [axis]], step.mode) for axis in (0, 1))
    margins = (rows != places[0])[:, None, :, None], (columns != places[1])[:, None, None]
    return [rows, columns, *([*margins, per_channel(step.fill)] if step.mode == "constant" else [])]


def _pad(step: Pad, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    x = picked(x, *numbers[:2])
    return torch.where(numbers[2] | numbers[3], numbers[4].to(x.dtype), x) if step.mode == "constant" else x


PAD = Kernel(_pad_numbers, _pad)


def _warp_numbers(step: Warp, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    """Each is (2, N, ...), for x and for y."""
    across, down, middle = step.backwards(batch.sizes).transpose(2, 1, 0)[..., None]
    ys, xs = (
        np.arange(side.max(), dtype=np.float32) - (side[:, None].astype(np.float32) - 1) / 2 for side in step.sizes.T
    )
    last = (batch.sizes.T[::-1, :, None, None] - 1).astype(np.float32)
    return [(down * ys + middle)[..., None], (across * xs)[:, :, None], last, per_channel(step.fill)]


def _warp(step: Warp, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    by_row, by_column, last, fill = numbers
    places = (by_row + by_column).add_(1).mul_((last + 1) / 2).sub_(0.5)
    if step.interpolation == "nearest":
        places.round_()
    within = places.nan_to_num().clamp_(min=0).minimum(last)
    beyond = places.sub_(within).abs_()[:, :, None]
    if step.interpolation == "nearest":
        columns, rows = within.long()
        return torch.where(beyond.amax(0) == 0, _at(x, rows, columns), fill.to(x.dtype))
    for axis, side in enumerate((x.shape[3], x.shape[2])):
        within[axis].add_(0.5 - side / 2).mul_(2 / side)
    warped = functional.grid_sample(x.float(), within.permute(1, 2, 3, 0), "bilinear", "border", align_corners=False)
    if step.as_pillow and x.dtype == torch.uint8:
        return rounded_like(torch.where(beyond.amax(0) <= 0.5, warped.sub_(0.499), fill.float()), x)
    # torchvision pads with zeros. It warps a plane of ones with the image, and takes the fill where that plane fades.
    share = beyond.neg_().add_(1).clamp_(min=0).prod(0)
    warped = torch.where(share > 0, warped.mul_(share), 0)
    return rounded_like(
        warped if step.fill is None else torch.where(share < 1, fill.float().lerp(warped, share), warped), x
    )


WARP = Kernel(_warp_numbers, _warp)
