"""The table of timm's transforms. What else `create_transform` builds is torchvision's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from gpufeed import transforms
from gpufeed.swap.opaque import Opaque
from gpufeed.swap.translate import forms
from gpufeed.swap.translate.timm_steps import CropOrPad, ResizeKeepRatio, TrimBorder
from gpufeed.swap.values import TracedImage
from gpufeed.transforms.base import Transform

Row = Callable[[Any, TracedImage], TracedImage]


def _resizing(make: Callable[[Any, Any], Transform]) -> Row:
    """`make` gives the step for one interpolation. With "random", each sample picks among several."""

    def row(theirs: Any, pixels: TracedImage) -> TracedImage:
        forms.require(pixels, "pillow", "tensor")
        filters = theirs.interpolation if isinstance(theirs.interpolation, tuple | list) else [theirs.interpolation]
        steps = [forms.resizing(make(theirs, interpolation), pixels) for interpolation in filters]
        return pixels.then(steps[0] if len(steps) == 1 else transforms.RandomChoice(steps))

    return row


def _keeping_ratio(theirs: Any, interpolation: Any) -> Transform:
    scale = theirs.random_scale_prob, theirs.random_scale_range, theirs.random_scale_area
    aspect = theirs.random_aspect_prob, theirs.random_aspect_range
    return ResizeKeepRatio(theirs.size, theirs.longest, interpolation, *scale, *aspect)


def _crop_or_pad(theirs: Any, pixels: TracedImage) -> TracedImage:
    forms.require(pixels, "pillow", "tensor")
    step = CropOrPad(theirs.size, theirs.fill, theirs.padding_mode, type(theirs).__name__ == "RandomCropOrPad")
    return forms.filled(pixels.then(step), None if pixels.dtype == torch.uint8 else theirs.fill)


def _trim(theirs: Any, pixels: TracedImage) -> TracedImage:
    forms.require(pixels, "pillow", "tensor")
    return pixels.then(TrimBorder(theirs.border_size))


def _unscaled(theirs: Any, pixels: TracedImage) -> TracedImage:
    forms.require(pixels, "pillow")
    return forms.channels_first(pixels)


def _unless_tensor(row: Row) -> Row:
    return lambda theirs, pixels: pixels if pixels.form == "tensor" else row(theirs, pixels)


#: By the name of timm's class.
TABLE: dict[str, Row] = {
    "RandomResizedCropAndInterpolation": _resizing(
        lambda theirs, interpolation: transforms.RandomResizedCrop(
            theirs.size, theirs.scale, theirs.ratio, interpolation
        )
    ),
    "ResizeKeepRatio": _resizing(_keeping_ratio),
    "CenterCropOrPad": _crop_or_pad,
    "RandomCropOrPad": _crop_or_pad,
    "TrimBorder": _trim,
    "MaybeToTensor": _unless_tensor(lambda theirs, pixels: forms.to_tensor(pixels)),
    "MaybePILToTensor": _unless_tensor(_unscaled),
    "ToTensor": lambda theirs, pixels: forms.to_dtype(_unscaled(theirs, pixels), theirs.dtype, "none"),
    "ToNumpy": lambda theirs, pixels: replace(_unscaled(theirs, pixels), form="array"),
}


def apply(theirs: Any, pixels: TracedImage) -> TracedImage:
    name = type(theirs).__name__
    if pixels.mask:
        raise Opaque(f"timm's {name} takes no mask. Apply it to the image alone.")
    after = TABLE[name](theirs, pixels)
    return after if after is pixels else replace(after, tv_type="")
