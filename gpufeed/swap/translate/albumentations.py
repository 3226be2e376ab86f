"""The table of albumentations' transforms, with their own meanings. A new transform adds a row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpufeed import transforms
from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.translate import forms, opencv_rows
from gpufeed.swap.translate.choices import Translate, one_of, sometimes
from gpufeed.swap.translate.opencv_rows import BORDERS, filter_of, only
from gpufeed.swap.translate.steps import Group, MaskRule, MiddleCrop, PadTo, ResizeSide, Transpose
from gpufeed.swap.values import TracedImage
from gpufeed.transforms.base import Transform

Row = Callable[[Any, TracedImage, Translate], TracedImage]


def opencv_resize(ours: Callable[..., Transform], flag: int, **arguments: Any) -> Transform:
    """Our resize with one of OpenCV's interpolations, which never antialias."""
    step = ours(**arguments, interpolation=filter_of(flag), antialias=False)
    return step if flag else Group([step], opencv=True)


def _step(make: Callable[[Any], Transform], **usual: Any) -> Row:
    """A row that adds the step which `make` gives, if the other arguments have their `usual` values."""

    def row(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
        only(theirs, **usual)
        return pixels.then(make(theirs))

    return row


def _resize_side(side: Any) -> Row:
    """The row for `SmallestMaxSize` or `LongestMaxSize`."""

    def make(theirs: Any) -> Transform:
        lengths = np.atleast_1d(theirs.max_size).tolist()
        steps = [Group([ResizeSide(side, length, filter_of(theirs.interpolation))], opencv=True) for length in lengths]
        return steps[0] if len(steps) == 1 else transforms.RandomChoice(steps)

    return _step(make, max_size_hw=None, area_for_downscale=None)


def _pad(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    """Translate `PadIfNeeded`."""
    only(theirs, position="center", pad_height_divisor=None, pad_width_divisor=None)
    if BORDERS.get(theirs.border_mode) in (None, "wrap"):
        raise NotRecognised("PadIfNeeded has a `border_mode` that is not translated.")
    if 1 < pixels.channels != np.size(theirs.fill) and np.ndim(theirs.fill):
        raise NotRecognised(
            "PadIfNeeded has a `fill` that is no number, and has none for each channel. Give it either."
        )
    step = PadTo((theirs.min_height, theirs.min_width), theirs.fill, BORDERS[theirs.border_mode])  # type: ignore[arg-type]
    return pixels.then(step) if pixels.dtype == torch.uint8 else forms.filled(pixels.then(step), theirs.fill)


def _scaled(pixels: TracedImage, mean: Any, std: Any, white: float) -> TracedImage:
    """Add a step for (x - mean * white) / (std * white), where x is as stored."""
    share = white / 255 if pixels.dtype == torch.uint8 else white
    step = transforms.Normalize(np.multiply(mean, share), np.multiply(std, share))
    return forms.to_dtype(pixels, torch.float32, "divide").then(step, borrowed=False, bounded=False)


def _normalize(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    only(theirs, normalization="standard")
    return _scaled(pixels, theirs.mean, theirs.std, theirs.max_pixel_value)


def _to_float(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    if theirs.max_value not in (None, 255) or pixels.dtype != torch.uint8:
        raise NotRecognised("ToFloat is translated only from 8-bit pixels, with `max_value` 255.")
    return forms.to_dtype(pixels, torch.float32, "divide")


def _to_gray(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    only(theirs, method="weighted_average", num_output_channels=3)
    return pixels if pixels.channels == 1 else forms.grey(pixels, 3)


def _invert(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    if pixels.dtype != torch.uint8:
        raise NotRecognised("InvertImg is translated for 8-bit pixels only.")
    return pixels.then(transforms.RandomInvert(theirs.p))


def _to_tensor(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    return forms.channels_first(pixels)


def _compose(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    """Translate each step of a `Compose` or a `Sequential` in turn."""
    if getattr(theirs, "processors", None):
        raise NotRecognised("The Compose has `bbox_params` or `keypoint_params`. For boxes, use a detection source.")
    only(theirs, save_applied_params=False)
    for step in theirs.transforms:
        pixels = translate(step, pixels)
    return pixels


def _one_of(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    """Translate `OneOf`. The chosen step is applied whatever its own `p`, which is only its weight."""
    options = [lambda start, step=step: translate(step, start, forced=True) for step in theirs.transforms]  # type: ignore[call-arg]
    return one_of(options, theirs.transforms_ps, pixels) if options else pixels


def _of_one_release(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    opencv_rows.require_release(type(theirs).__name__)
    return opencv_rows.TABLE[type(theirs).__name__](theirs, pixels)


#: By the name of albumentations' class. Each row applies the step always, and `apply` adds its `p`.
TABLE: dict[str, Row] = {
    "Compose": _compose,
    "Sequential": _compose,
    "OneOf": _one_of,
    "NoOp": lambda theirs, pixels, translate: pixels,
    "Resize": _step(
        lambda theirs: opencv_resize(transforms.Resize, theirs.interpolation, size=(theirs.height, theirs.width)),
        area_for_downscale=None,
    ),
    "SmallestMaxSize": _resize_side("shorter"),
    "LongestMaxSize": _resize_side("longer"),
    "RandomResizedCrop": _step(
        lambda theirs: opencv_resize(
            transforms.RandomResizedCrop, theirs.interpolation, size=theirs.size, scale=theirs.scale, ratio=theirs.ratio
        ),
        area_for_downscale=None,
    ),
    "CenterCrop": _step(lambda theirs: MiddleCrop((theirs.height, theirs.width)), pad_if_needed=False),
    "RandomCrop": _step(lambda theirs: transforms.RandomCrop((theirs.height, theirs.width)), pad_if_needed=False),
    "PadIfNeeded": _pad,
    "HorizontalFlip": _step(lambda theirs: transforms.RandomHorizontalFlip(theirs.p)),
    "VerticalFlip": _step(lambda theirs: transforms.RandomVerticalFlip(theirs.p)),
    "RandomRotate90": _step(lambda theirs: transforms.RandomRotate90(theirs.p)),
    "Transpose": _step(lambda theirs: Transpose()),
    "Blur": _step(lambda theirs: transforms.Blur(theirs.blur_limit, theirs.p)),
    "MotionBlur": _step(
        lambda theirs: transforms.MotionBlur(
            theirs.blur_limit, theirs.allow_shifted, theirs.angle_range, theirs.direction_range, theirs.p
        )
    ),
    "ToGray": _to_gray,
    "InvertImg": _invert,
    "Normalize": _normalize,
    "ToFloat": _to_float,
    "ToTensorV2": _to_tensor,
    **dict.fromkeys(opencv_rows.TABLE, _of_one_release),
}

# Our steps for these have a `p` of their own, which is cheaper than a branch.
_OWN_CHANCE = {"HorizontalFlip", "VerticalFlip", "RandomRotate90", "Blur", "MotionBlur", "InvertImg"}
_CONTAINERS = {"Compose", "Sequential", "OneOf"}
#: Steps that move or paint a mask as ours do, if at all. None of them clips floats.
_GEOMETRY = {
    *("Resize", "SmallestMaxSize", "LongestMaxSize", "RandomResizedCrop", "CenterCrop", "RandomCrop", "PadIfNeeded"),
    *("HorizontalFlip", "VerticalFlip", "RandomRotate90", "Transpose", "NoOp", "ToTensorV2"),
    *("Affine", "ShiftScaleRotate", "Rotate", "CoarseDropout"),
}
_ANY_RANGE = {*_GEOMETRY, *_CONTAINERS, "Blur", "ToGray", "Normalize", "RandomBrightnessContrast", "GaussNoise"}


def apply(theirs: Any, pixels: TracedImage, translate: Translate, forced: bool) -> TracedImage:
    """The image after one of albumentations' transforms, which applies with its `p` unless it is `forced`."""
    forms.require(pixels, "array")
    name = type(theirs).__name__
    if name not in _ANY_RANGE:
        forms.require_bounded(pixels, name)

    def always(start: TracedImage) -> TracedImage:
        after = TABLE[name](theirs, start, translate)
        if forced and name in _OWN_CHANCE:
            after = replace(after, steps=(*start.steps, replace(after.steps[-1], p=1.0)))  # type: ignore[call-arg]
        return after

    after = sometimes(1 if forced or name in _OWN_CHANCE else theirs.p, pixels, always)
    if len(after.draws) > len(pixels.draws) and is_seeded(theirs):
        raise NotRecognised(
            f"{name} draws from a seed of its own, which only albumentations can follow. Remove `seed`, and give the "
            "loader a `seed`."
        )
    return after


def is_seeded(theirs: Any) -> bool:
    """Whether somebody chose its seed, with `seed=` or with `set_random_state`. The system gives 128 bits."""
    entropy = getattr(theirs.random_generator.bit_generator.seed_seq, "entropy", None)
    return not isinstance(entropy, int) or entropy < 2**64


def mask_rule(theirs: Any) -> MaskRule | None:
    """How a step treats a mask, if it changes one."""
    name = type(theirs).__name__
    if name in _CONTAINERS or "mask" not in theirs.targets:
        return None
    if name not in _GEOMETRY:
        raise NotRecognised(f"{name} is not translated beside a mask. Remove it.")
    only(theirs, mask_interpolation=0)
    return MaskRule(getattr(theirs, "fill_mask", 0) or 0, "opencv-nearest")
