"""The table of timm's transforms. What else `create_transform` builds is torchvision's."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from gpufeed import transforms
from gpufeed.swap.inspecting import NotRecognised, origin, require_unpatched
from gpufeed.swap.translate import forms
from gpufeed.swap.translate.steps import Group
from gpufeed.swap.translate.timm_policies import AMOUNTS, TimmAutoAugment, TimmOperation, TimmRandAugment
from gpufeed.swap.translate.timm_steps import CropOrPad, ResizeKeepRatio, TimmErasing, TrimBorder
from gpufeed.swap.values import TracedImage
from gpufeed.transforms.base import Transform

Row = Callable[[Any, TracedImage], TracedImage]


def _resizing(make: Callable[[Any, Any], Transform]) -> Row:
    """The row for a resize. `make` gives the step for one interpolation, and with "random" each sample picks one."""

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


def _erasing(theirs: Any, pixels: TracedImage) -> TracedImage:
    """Translate timm's `RandomErasing`."""
    forms.require(pixels, "tensor")
    mode: Any = "pixel" if theirs.per_pixel else "rand" if theirs.rand_color else "const"
    if mode != "const" and pixels.dtype == torch.uint8:
        raise NotRecognised("RandomErasing paints noise on 8-bit pixels. Put it after Normalize.")
    scale, ratio = sorted([theirs.min_area, theirs.max_area]), sorted(map(math.exp, theirs.log_aspect_ratio))
    step = TimmErasing(theirs.probability, scale, ratio, (theirs.min_count, theirs.max_count), mode)
    bounded = pixels.bounded if mode == "const" else False
    return pixels.then(step, bounded=bounded, overwrites=pixels.overwrites or pixels.borrowed)


def _operation(theirs: Any) -> TimmOperation:
    """Translate an AugmentOp, if it still does what its name says."""
    module, name = sys.modules["timm.data.auto_augment"], getattr(theirs, "name", type(theirs).__name__)
    if type(theirs) is not module.AugmentOp or name not in AMOUNTS:
        raise NotRecognised(f"The policy's operation {name} has no translation. Remove it from the policy.")
    require_unpatched(theirs)
    functions = [one.func if isinstance(one, functools.partial) else one for one in (theirs.aug_fn, theirs.level_fn)]
    own = all(origin(one).startswith("timm.") for one in (module.AugmentOp.__call__, *functions) if one is not None)
    if not own or (theirs.aug_fn, theirs.level_fn) != (module.NAME_TO_OP[name], module.LEVEL_TO_ARG[name]):
        raise NotRecognised(f"A function of the policy's operation {name} was replaced. Remove the patch.")
    reach = theirs.hparams.get("translate_pct", 0.45)
    if name in ("TranslateX", "TranslateY"):
        reach = theirs.hparams.get("translate_const")
    return TimmOperation(name, theirs.prob, theirs.magnitude, theirs.magnitude_std, theirs.magnitude_max or 10, reach)


def _policy(ours: Callable[..., Transform], members: Sequence[Any], pixels: TracedImage, *more: Any) -> TracedImage:
    """Add one of our policies over the `members`, which have to agree in their fill and interpolation."""
    forms.require(pixels, "pillow")
    operations = [_operation(member) for member in members]
    warps = [member.kwargs for member in members if member.name.startswith(("Rotate", "Shear", "Translate"))]
    usual: dict[str, Any] = warps[0] if warps else {"fillcolor": (0,) * pixels.channels, "resample": 0}
    if any(one != usual for one in warps) or usual.keys() != {"fillcolor", "resample"}:
        raise NotRecognised(
            "The policy's operations differ in their fill or interpolation. Give them the same `hparams`."
        )
    fill, filters = ([part] if isinstance(part, int) else part for part in (usual["fillcolor"], usual["resample"]))
    if len(fill) != pixels.channels:
        raise NotRecognised(
            f"The policy's fill is {fill}, for {pixels.channels} channels. Give `mean` a value for each."
        )
    return pixels.then(Group([ours(operations, filters, fill, *more)], pillow=True))


def _rand_augment(theirs: Any, pixels: TracedImage) -> TracedImage:
    weights = theirs.choice_weights
    if weights is not None and (len(weights) != len(theirs.ops) or sum(map(bool, weights)) < theirs.num_layers):
        raise NotRecognised("RandAugment has too few weights above 0. Give one for each operation.")
    return _policy(TimmRandAugment, theirs.ops, pixels, theirs.num_layers, weights)


def _auto_augment(theirs: Any, pixels: TracedImage) -> TracedImage:
    """Translate timm's `AutoAugment`."""
    lengths = set(map(len, theirs.policy))
    if len(lengths) != 1 or 0 in lengths:
        raise NotRecognised(
            "AutoAugment's sub-policies differ in length. Fill up the shorter ones with operations of prob 0."
        )
    return _policy(TimmAutoAugment, [member for row in theirs.policy for member in row], pixels, lengths.pop())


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
    "RandAugment": _rand_augment,
    "AutoAugment": _auto_augment,
    "AugmentOp": lambda theirs, pixels: _policy(TimmRandAugment, [theirs], pixels, 1),
    "RandomErasing": _erasing,
    "MaybeToTensor": _unless_tensor(lambda theirs, pixels: forms.to_tensor(pixels)),
    "MaybePILToTensor": _unless_tensor(_unscaled),
    "ToTensor": lambda theirs, pixels: forms.to_dtype(_unscaled(theirs, pixels), theirs.dtype, "none"),
    "ToNumpy": lambda theirs, pixels: replace(_unscaled(theirs, pixels), form="array"),
}


def apply(theirs: Any, pixels: TracedImage) -> TracedImage:
    """The image after one of timm's transforms."""
    name = type(theirs).__name__
    after = TABLE[name](theirs, pixels)
    return after if after is pixels else replace(after, tv_type="")
