"""Flip, pad and warp."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from gpufeed.backends.torch.pixels import is_interleaved, per_channel, per_sample, rounded_like
from gpufeed.base.devices import send
from gpufeed.primitives import Flip, Pad, Warp


def flip(step: Flip, x: torch.Tensor) -> torch.Tensor:
    if step.transpose is not None:
        x = _for_some(step.transpose, _transposed, x, same_shape=x.shape[2] == x.shape[3])
    if step.horizontal is not None:
        x = _for_some(step.horizontal, lambda part: part.flip(3), x)
    if step.vertical is not None:
        x = _for_some(step.vertical, lambda part: part.flip(2), x)
    return x


def mirror_in_place(step: Flip, x: torch.Tensor) -> None:
    """For a CPU batch that nothing else holds. It touches only the chosen samples."""
    for axis, chosen in ((3, step.horizontal), (2, step.vertical)):
        if chosen is not None:  # NumPy copies whole rows, where torch goes by element
            x.numpy()[chosen] = torch.from_numpy(x.numpy()[chosen]).flip(axis).numpy()


def _transposed(x: torch.Tensor) -> torch.Tensor:
    """Copied now, while the pixels are small, because later steps are slow on a transposed view."""
    if x.is_cpu and is_interleaved(x) and x.stride(3) == x.shape[1]:
        whole_pixels = x.permute(0, 2, 3, 1).numpy().view(f"V{x.shape[1] * x.element_size()}")
        return torch.from_numpy(whole_pixels.swapaxes(1, 2).copy().view(x.numpy().dtype)).permute(0, 3, 1, 2)
    return x.transpose(2, 3).contiguous()


def _for_some(
    chosen: np.ndarray, change: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor, same_shape: bool = True
) -> torch.Tensor:
    if len(x) == 1 or not same_shape:
        return change(x) if chosen[0] else x
    if not x.is_cpu:
        return torch.where(per_sample(chosen, x, bool), change(x), x)
    changed = change(x)
    changed.numpy()[~chosen] = x.numpy()[~chosen]  # NumPy copies whole rows, where torch goes by element
    return changed


def pad(step: Pad, x: torch.Tensor) -> torch.Tensor:
    left, top, right, bottom = step.margins[0].tolist()
    return padded(x, (left, top, right, bottom), step.mode, step.fill)


def padded(
    x: torch.Tensor, margins: tuple[int, int, int, int], mode: str, fill: tuple[float, ...] = (0,)
) -> torch.Tensor:
    left, top, right, bottom = margins
    count, channels, height, width = x.shape
    if not any(margins):
        return x
    layout = torch.channels_last if is_interleaved(x) else torch.contiguous_format
    shape = (count, channels, top + height + bottom, left + width + right)
    out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
    if mode == "constant":
        out.fill_(fill[0]) if len(set(fill)) == 1 else out.copy_(per_channel(fill, x))
    out[:, :, top : top + height, left : left + width] = x
    if mode != "constant":
        _extend(out[:, :, top : top + height], 3, left, width, mode)
        _extend(out, 2, top, height, mode)
    return out


def _extend(out: torch.Tensor, axis: int, start: int, length: int, mode: str) -> None:
    """Fill the margins of one axis from the pixels between them."""
    end, total = start + length, out.shape[axis]
    source = start + np.pad(np.arange(length), (start, total - end), mode)  # type: ignore[call-overload]
    before: tuple[Any, ...] = (slice(None),) * axis
    for low, high in ((0, start), (end, total)):
        if out.is_cpu:  # torch's indexing goes by element
            out.numpy()[(*before, slice(low, high))] = out.numpy()[(*before, source[low:high])]
        elif high > low:
            out.narrow(axis, low, high - low).copy_(out[(*before, send(source[low:high], out.device))])


def warp(step: Warp, x: torch.Tensor) -> torch.Tensor:
    values = x.to(torch.float64 if x.dtype in (torch.int32, torch.int64, torch.float64) else torch.float32)
    grid = _grid(step, x).to(values.dtype)
    if step.as_pillow and step.interpolation == "bilinear" and x.dtype == torch.uint8:
        warped = functional.grid_sample(values, grid, "bilinear", "border", align_corners=False).sub_(0.499)
        warped = torch.where(grid.abs().amax(3)[:, None] <= 1, warped, per_channel(step.fill or (0,), values))
    elif step.fill is None or (step.interpolation == "nearest" and not any(step.fill)):
        warped = functional.grid_sample(values, grid, step.interpolation, align_corners=False)
    else:
        # torchvision warps a plane of ones with the image, and takes the fill where that plane fades.
        values = torch.cat([values, torch.ones_like(values[:, :1])], dim=1)
        warped = functional.grid_sample(values, grid, step.interpolation, align_corners=False)
        warped, inside, fill = warped[:, :-1], warped[:, -1:], per_channel(step.fill, values)
        warped = (
            torch.where(inside < 0.5, fill, warped) if step.interpolation == "nearest" else fill.lerp(warped, inside)
        )
    return warped.to(x.dtype) if step.interpolation == "nearest" else rounded_like(warped, x)


def _grid(step: Warp, x: torch.Tensor) -> torch.Tensor:
    """Where each output pixel lies in the input, from -1 to 1. Offsets count from the centre, to keep precision."""
    height, width = step.sizes[0].tolist()
    back = np.linalg.inv(step.matrix[:, :, :2])
    centre = back @ (np.array([[width], [height]]) / 2 - step.matrix[:, :, 2:])
    half = np.array([[x.shape[3]], [x.shape[2]]]) / 2
    numbers = np.concatenate([back, centre - half], axis=2) / half
    across, down, middle = send(numbers.astype(np.float32).transpose(2, 0, 1)[..., None, None], x.device)
    xs, ys = (torch.arange(side, device=x.device) - (side - 1) / 2 for side in (width, height))
    return (across * xs + (down * ys[:, None] + middle)).permute(0, 2, 3, 1)
