"""The rows for those of albumentations' transforms whose results have changed between its releases."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.translate import forms, opencv_colour
from gpufeed.swap.translate.opencv_warps import Affine
from gpufeed.swap.values import TracedImage

#: Its last release. albumentationsx goes on under the same import name, with other results.
RELEASE = "2.0.8"

FILTERS = {0: "nearest", 1: "bilinear", 2: "bicubic"}
BORDERS = {0: "constant", 1: "edge", 2: "symmetric", 3: "wrap", 4: "reflect"}


def filter_of(flag: int) -> Any:
    """Our name for one of OpenCV's interpolations."""
    if flag not in FILTERS:
        raise NotRecognised(
            "Of OpenCV's interpolations, only INTER_NEAREST, INTER_LINEAR and INTER_CUBIC are translated."
        )
    return FILTERS[flag]


def only(theirs: Any, **usual: Any) -> None:
    """Refuse a transform unless these arguments have their `usual` values."""
    for name, value in usual.items():
        if getattr(theirs, name, value) != value:
            raise NotRecognised(f"{type(theirs).__name__} is translated only with {name}={value!r}.")


def require_release(name: str) -> None:
    """Refuse the transform of this name under any release but the one that it was translated from."""
    if (found := sys.modules["albumentations"].__version__) != RELEASE:
        raise NotRecognised(
            f"{name} is translated as albumentations {RELEASE} has it, and this is {found}. Install that."
        )


def _fill(theirs: Any, pixels: TracedImage) -> Any:
    if np.ndim(theirs.fill) and (len(theirs.fill) != pixels.channels or pixels.channels > 4):
        raise NotRecognised(
            f"{type(theirs).__name__} has a `fill` that is no number, and none for each channel. Give either."
        )
    return theirs.fill


def _brightness_contrast(theirs: Any, pixels: TracedImage) -> TracedImage:
    only(theirs, brightness_by_max=True)
    limits = sorted(theirs.brightness_limit), sorted(theirs.contrast_limit)
    return pixels.then(opencv_colour.BrightnessContrast(*limits, theirs.ensure_safe_range))


def _gamma(theirs: Any, pixels: TracedImage) -> TracedImage:
    if pixels.dtype != torch.uint8:
        raise NotRecognised(
            "RandomGamma is translated for 8-bit pixels only. Put it before the step that makes floats."
        )
    return pixels.then(opencv_colour.Gamma(sorted(theirs.gamma_limit)))


def _hsv(theirs: Any, pixels: TracedImage) -> TracedImage:
    limits = [sorted(getattr(theirs, f"{part}_shift_limit")) for part in ("hue", "sat", "val")]
    return pixels.then(opencv_colour.HueSaturationValue(*limits)) if np.any(limits) else pixels


def _jitter(theirs: Any, pixels: TracedImage) -> TracedImage:
    ranges = theirs.brightness, theirs.contrast, theirs.saturation, theirs.hue
    return pixels.then(opencv_colour.ColorJitter(*map(sorted, ranges)))


def _noise(theirs: Any, pixels: TracedImage) -> TracedImage:
    only(theirs, noise_scale_factor=1)
    return pixels.then(opencv_colour.GaussNoise(theirs.std_range, theirs.mean_range, theirs.per_channel))


def _blur(theirs: Any, pixels: TracedImage) -> TracedImage:
    if not 0 < max(theirs.sigma_limit) <= 36:
        raise NotRecognised("GaussianBlur is translated only with a highest sigma above 0, and up to 36.")
    return pixels.then(opencv_colour.GaussianBlur(theirs.blur_limit, theirs.sigma_limit))


def _dropout(theirs: Any, pixels: TracedImage) -> TracedImage:
    """Translate `CoarseDropout`."""
    heights, widths, fill = theirs.hole_height_range, theirs.hole_width_range, _fill(theirs, pixels)
    if heights[1] < 1 < widths[1]:
        raise NotRecognised(
            "CoarseDropout has heights as shares, and widths above 1. Give both as shares, or in pixels."
        )
    step = opencv_colour.CoarseDropout(theirs.num_holes_range, heights, widths, fill, theirs.fill_mask is not None)
    return forms.filled(pixels.then(step), None if isinstance(fill, str) or pixels.dtype == torch.uint8 else fill)


def _warped(theirs: Any, pixels: TracedImage, **arguments: Any) -> TracedImage:
    """Add an affine step with the transform's border, fill and interpolation."""
    border, interpolation = BORDERS.get(theirs.border_mode), filter_of(theirs.interpolation)
    if interpolation == "nearest" and len(set(arguments["degrees"])) == 1 and arguments["degrees"][0] % 90 == 0:
        raise NotRecognised("At a fixed right angle, OpenCV's rounding errors decide which pixel is the nearest.")
    fill = _fill(theirs, pixels) if border == "constant" else 0
    lowest, highest = arguments["degrees"]
    if "nearest" in interpolation and lowest == highest and lowest % 180 == 90:
        raise NotRecognised("In a quarter turn the nearest pixel may be a tie, which only OpenCV breaks in its way.")
    step = Affine(**arguments, interpolation=interpolation, border=border, fill=fill)  # type: ignore[arg-type]
    if pixels.dtype == torch.uint8:
        return pixels.then(step)
    return pixels.then(step, bounded=False) if interpolation == "bicubic" else forms.filled(pixels.then(step), fill)


def _affine(theirs: Any, pixels: TracedImage) -> TracedImage:
    """Translate `Affine` and `ShiftScaleRotate`."""
    in_pixels = theirs.translate_px is not None
    shift = theirs.translate_px if in_pixels else theirs.translate_percent
    return _warped(
        theirs,
        pixels,
        degrees=sorted(theirs.rotate),
        scale=[theirs.scale[axis] for axis in "xy"],
        shift=[sorted(shift[axis]) for axis in "xy"],
        shear=[sorted(theirs.shear[axis]) for axis in "xy"],
        in_pixels=in_pixels,
        keep_ratio=theirs.keep_ratio,
        balanced=theirs.balanced_scale,
        canvas="around" if theirs.fit_output else "same",
    )


def _rotate(theirs: Any, pixels: TracedImage) -> TracedImage:
    return _warped(theirs, pixels, degrees=sorted(theirs.limit), canvas="inside" if theirs.crop_border else "same")


#: By the name of albumentations' class.
TABLE: dict[str, Callable[[Any, TracedImage], TracedImage]] = {
    "RandomBrightnessContrast": _brightness_contrast,
    "RandomGamma": _gamma,
    "HueSaturationValue": _hsv,
    "ColorJitter": _jitter,
    "GaussNoise": _noise,
    "GaussianBlur": _blur,
    "CoarseDropout": _dropout,
    "Affine": _affine,
    "ShiftScaleRotate": _affine,
    "Rotate": _rotate,
}
