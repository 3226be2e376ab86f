"""Crop and resize."""

from __future__ import annotations

import contextlib
import math

import numpy as np
import torch
from torch.nn import functional

from gpufeed.backends.torch.gather import gather_pixels
from gpufeed.backends.torch.pixels import rounded_like
from gpufeed.base.devices import send
from gpufeed.primitives import Window
from gpufeed.primitives.base import all_equal

# From this many pixels, a CPU resizes images faster one by one than with products of matrices.
_LARGE = 72 * 72
_STEEPEST = 30


def window(step: Window, x: torch.Tensor) -> torch.Tensor:
    if step.interpolation is None:
        return _cut(x, step.source[0]) if len(x) == 1 else gather_pixels(x, np.arange(len(x)), step.source)
    if step.interpolation in ("pillow-nearest", "opencv-nearest"):
        return _pick(step, x)
    native = x.dtype in (torch.uint8, torch.float32) and torch_resizes(step, x.is_cpu)
    if native and all(map(all_equal, (step.source, step.scaled, step.crop))):
        return _resize_alike(step, 0, x)
    if native and x.is_cpu and max(x.shape[2] * x.shape[3], step.crop[0, 2:].prod()) >= _LARGE:
        return torch.cat([_resize_alike(step, row, sample) for row, sample in enumerate(x.split(1))])
    resized = x.float() if step.interpolates else x
    for axis in (1, 0):
        resized = _resize_axis(step, axis, resized, x.dtype == torch.uint8)
    return rounded_like(resized, x) if step.interpolates else resized


def torch_resizes(step: Window, on_cpu: bool) -> bool:
    """Whether torch's own antialiased resize can be trusted with every sample."""
    # It gives wrong values, or fails, where the input or the output is one pixel wide.
    thin = step.interpolates and 1 in step.source[:, 3].tolist() + step.scaled[:, 1].tolist()
    # On CUDA it keeps its weights in shared memory, which a very large reduction would exceed.
    return not thin and (on_cpu or not (step.source[:, 2:] > _STEEPEST * step.scaled).any())


def _cut(x: torch.Tensor, rectangle: np.ndarray) -> torch.Tensor:
    top, left, height, width = rectangle.tolist()
    return x if x.shape[2:] == (height, width) else x[:, :, top : top + height, left : left + width]


def _pick(step: Window, x: torch.Tensor) -> torch.Tensor:
    """Each library's rounding errors decide the ties between pixels, which are common, so its arithmetic is kept."""
    for axis in (0, 1):
        kept = step.crop[:, axis, None] + np.arange(step.crop[0, 2 + axis])
        extent, scaled = step.source[:, 2 + axis, None], step.scaled[:, axis, None]
        if step.interpolation == "opencv-nearest":
            places = kept * (1 / (scaled / extent))
        else:  # Pillow adds up steps
            strides = (extent / scaled).repeat(kept.max() + 1, axis=1)
            strides[:, 0] /= 2
            places = np.take_along_axis(strides.cumsum(axis=1), kept, 1)
        picked = step.source[:, axis, None] + places.astype(np.int64)
        index = send(picked[:, None, None, :] if axis else picked[:, None, :, None], x.device)
        x = x.gather(2 + axis, index.expand(*x.shape[: 2 + axis], -1, *x.shape[3 + axis :]))
    return x


def _resize_alike(step: Window, row: int, x: torch.Tensor) -> torch.Tensor:
    """Resize all of `x` with the numbers of one row."""
    x, size = _cut(x, step.source[row]), tuple(step.scaled[row].tolist())
    if x.shape[2:] == size:
        return _cut(x, step.crop[row])
    in_float = step.interpolates and not x.is_cpu  # only the CPU interpolates uint8
    resized = functional.interpolate(
        x.float() if in_float else x, size, mode=str(step.interpolation), antialias=step.antialias and step.interpolates
    )
    resized = _cut(resized, step.crop[row])
    return rounded_like(resized, x) if in_float else resized


def _resize_axis(step: Window, axis: int, x: torch.Tensor, eight_bit: bool) -> torch.Tensor:
    """Resize one axis (0 is the height) with each sample's own numbers."""
    index, weights = _taps(step, axis, x.device)
    lines = x.transpose(2, 3) if axis else x
    count, channels, length, breadth = lines.shape
    if weights is not None and eight_bit:
        matrix = weights.new_zeros(count, index.shape[1], length).scatter_add_(2, index, weights)
        with _full_precision(x.device):
            lines = (matrix[:, None] @ lines).clamp_(0, 255)
    else:
        # A product of matrices would spread one NaN over a whole line, and may run in TF32.
        lines = lines.gather(2, index.view(count, 1, -1, 1).expand(-1, channels, -1, breadth))
        if weights is not None:
            lines = (lines.unflatten(2, index.shape[1:]) * weights[:, None, :, :, None]).sum(3)
    return lines.transpose(2, 3) if axis else lines


def _taps(step: Window, axis: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor | None]:
    """For each sample and output pixel, the input pixels that it reads and their weights, as torch has them."""
    extents = step.source[:, 2 + axis]
    scales = extents.astype(np.float32) / step.scaled[:, axis].astype(np.float32)
    numbers = np.stack([step.source[:, axis], extents, scales, step.crop[:, axis]]).astype(np.float32)
    start, extent, scale, skipped = send(numbers[:, :, None, None], device)
    output = skipped + torch.arange(int(step.crop[0, 2 + axis]), device=device).view(1, -1, 1)
    centre = (output if step.interpolation == "nearest" else output + 0.5) * scale
    if not step.interpolates:
        return (start + centre.floor().minimum(extent - 1)).long(), None

    radius = 1 if step.interpolation == "bilinear" else 2
    stretch = scale.clamp(min=1) if step.antialias else torch.ones_like(scale)
    count = math.ceil(2 * radius * (max(float(scales.max()), 1) if step.antialias else 1)) + 1
    taps = (centre - radius * stretch + 0.5).floor() + torch.arange(count, device=device)
    distance = ((taps + 0.5 - centre) / stretch).abs()
    weights = (1 - distance).clamp(min=0) if radius == 1 else _cubic(distance, -0.5 if step.antialias else -0.75)
    if step.antialias:  # it drops the taps beyond the edge, where plain interpolation repeats the edge
        weights = weights * ((taps >= 0) & (taps < extent))
    taps = torch.where(weights == 0, centre.floor(), taps).clamp(min=0).minimum(extent - 1)
    return (start + taps).long(), weights / weights.sum(2, keepdim=True)


def _cubic(distance: torch.Tensor, a: float) -> torch.Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return torch.where(distance < 1, near, far) * (distance < 2)


def _full_precision(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """The loop may ask for a batch inside its own autocast block."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
