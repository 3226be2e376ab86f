"""Changes between Pillow's images, NumPy's arrays and tensors, and between their dtypes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch

from gpufeed.columns import Array
from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.translate.steps import Cast, Channels, Group, Luma
from gpufeed.swap.values import Rows, TracedImage
from gpufeed.transforms.base import Transform

_WIDER = {torch.uint8: (torch.int32, torch.int64), torch.int32: (torch.int64,)}


def as_pixels(value: Any, axes: str | None = None) -> TracedImage:
    """Rows taken as images, whose axes are by default those that libraries expect of a tensor or of an array."""
    if isinstance(value, TracedImage):
        return value
    if not isinstance(value, Rows) or value.form == "python" or value.ndim not in (2, 3) or 0 in value.data.shape:
        raise NotRecognised("A transform gets something that is not known to be an image.")
    axes = "HW" if value.ndim == 2 else axes or ("CHW" if value.form == "tensor" else "HWC")
    data = value.data[:, None] if axes == "HW" else value.permuted((2, 0, 1)).data if axes == "HWC" else value.data
    stored = value.data.dtype
    if value.dtype not in (torch.uint8, torch.float32) or stored in (torch.uint16, torch.complex64, torch.complex128):
        raise NotRecognised(f"Its images are {value.dtype}. Store them as uint8 or float32.")
    if value.dtype == torch.uint8 and stored != torch.uint8:
        raise NotRecognised(f"Its images are stored as {stored} and cast for each sample. Store them as uint8.")
    start = torch.uint8 if stored == torch.uint8 else torch.float32
    column = Array(data, "image", never_changes=value.never_changes, map_mode=value.map_mode)
    pixels = TracedImage(column, value.form, axes, data.shape[1], start)  # type: ignore[arg-type]
    return to_dtype(pixels, value.dtype, "none")


def require(pixels: TracedImage, *forms: str) -> None:
    """Refuse an image that has none of the `forms`: "pillow", "array" (HW or HWC) or "tensor" (CHW)."""
    usual = (pixels.axes == "CHW") == (pixels.form == "tensor")
    if pixels.form not in forms or not usual:
        given = "Pillow image" if pixels.form == "pillow" else f"{pixels.axes} {pixels.form}"
        raise NotRecognised(f"A step gets a {given}, which it would refuse or misread. Check the order of the steps.")


def to_dtype(pixels: TracedImage, dtype: Any, scaling: Literal["divide", "multiply", "none"]) -> TracedImage:
    """The image cast to `dtype`. `scaling` says how 8-bit values become floats."""
    if dtype == pixels.dtype:
        return pixels
    widens = scaling == "none" and dtype in _WIDER.get(pixels.dtype, ())
    if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or widens):
        raise NotRecognised(
            f"Its images are converted from {pixels.dtype} to {dtype}, which gpufeed does not translate."
        )
    if pixels.dtype == torch.uint8 and not widens:
        return pixels.then(Cast(scaling), dtype=dtype, borrowed=False, bounded=scaling != "none")
    # No step runs on float64, so it holds float32's values.
    if not widens and pixels.dtype not in (torch.float32, torch.float64):
        raise NotRecognised(f"Its images pass through {pixels.dtype}. Keep them in float32 until the last step.")
    return replace(pixels, dtype=dtype, borrowed=False)


def require_bounded(pixels: TracedImage, name: str) -> None:
    """Refuse floats that may lie outside 0 to 1.

    Each library has its own way with those: some steps clip them, and some do not.
    """
    bounded = pixels.bounded or not pixels.dtype.is_floating_point
    if pixels.bounded is None and pixels.stored and not bounded:
        bounded = bool(pixels.source.data.amin() >= 0 and pixels.source.data.amax() <= 1)
    if not bounded:
        raise NotRecognised(
            f"{name} gets floats that may lie outside 0 to 1. Move it before the step that makes floats of the image."
        )


def filled(pixels: TracedImage, fill: Any) -> TracedImage:
    """The image after a step has painted some pixels with `fill`, which may take it outside 0 to 1."""
    inside = fill is None or (not isinstance(fill, str) and 0 <= np.min(fill) <= np.max(fill) <= 1)
    return pixels if inside else replace(pixels, bounded=False)


def resizing(step: Any, pixels: TracedImage) -> Transform:
    """Adapt a resize to the image's form. Pillow always antialiases, and has a `nearest` of its own."""
    pillow = pixels.form == "pillow"
    if step.interpolation == "lanczos" and not (pillow or step.antialias):
        raise NotRecognised("It is lanczos without `antialias`, which it refuses for tensors. Set antialias=True.")
    step = replace(step, antialias=True) if pillow else step
    return Group([step], pillow) if step.interpolation.startswith("nearest") else step


def channels_first(pixels: TracedImage) -> TracedImage:
    """The image as a CHW tensor of the same values."""
    return replace(pixels, form="tensor", axes="CHW", borrowed=pixels.borrowed and pixels.form != "pillow")


def to_tensor(pixels: TracedImage) -> TracedImage:
    require(pixels, "pillow", "array")
    scaled = to_dtype(pixels, torch.get_default_dtype(), "divide") if pixels.dtype == torch.uint8 else pixels
    return channels_first(scaled)


def to_pillow(pixels: TracedImage) -> TracedImage:
    if pixels.dtype != torch.uint8 or pixels.channels not in (1, 3):
        raise NotRecognised("A Pillow image is made from pixels that are not 8-bit grey or RGB.")
    return pixels.as_form("pillow")


def reordered(pixels: TracedImage, order: tuple[int, ...]) -> TracedImage:
    """The image with the channels that `order` picks. From BGR back to the decoder's RGB is no work at all."""
    if pixels.steps and isinstance(last := pixels.steps[-1], Channels) and sorted(last.order) == [0, 1, 2]:
        pixels, order = replace(pixels, steps=pixels.steps[:-1]), tuple(last.order[at] for at in order)
    if order != tuple(range(pixels.channels)):
        pixels = pixels.then(Channels(order), channels=len(order))
    return replace(pixels, axes="HWC") if pixels.axes == "HW" and len(order) > 1 else pixels


def grey(pixels: TracedImage, channels: int) -> TracedImage:
    """The image in grey, as Pillow and OpenCV make it."""
    if pixels.channels == 1:
        return reordered(pixels, (0,) * channels)
    return pixels.then(Luma(channels), channels=channels, axes="HW" if channels == 1 else "HWC")  # type: ignore[arg-type]
