"""The table of torchvision's transforms, v1 and v2. A new transform adds a row."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from gpufeed import transforms
from gpufeed.base import private
from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.translate import forms
from gpufeed.swap.translate.choices import Translate, one_of, sometimes
from gpufeed.swap.translate.steps import Group, MaskRule
from gpufeed.swap.values import TracedImage
from gpufeed.transforms.auto_augment import learned_pairs
from gpufeed.transforms.base import Transform

Row = Callable[[Any, TracedImage, Translate], TracedImage]

_POLICIES = transforms.AutoAugment, transforms.RandAugment, transforms.TrivialAugmentWide
_TONES = [
    f"Random{name}" for name in ("Invert", "Solarize", "Posterize", "Autocontrast", "Equalize", "AdjustSharpness")
]


def _is_v2(theirs: Any) -> bool:
    return ".v2." in type(theirs).__module__


def _add(ours: type[Transform], arguments: dict[str, Any], pixels: TracedImage) -> TracedImage:
    """Add our transform with these arguments, rounding as torchvision does for the image's form."""
    forms.require(pixels, "pillow", "tensor")
    step = ours(**arguments)
    if isinstance(step, transforms.Resize | transforms.RandomResizedCrop | transforms.ScaleJitter):
        step = forms.resizing(step, pixels)
    elif isinstance(step, transforms.Grayscale | transforms.RandomGrayscale):
        step = Group([step])
    elif pixels.form == "pillow" and (hasattr(step, "interpolation") or ours is transforms.ColorJitter):
        step = Group([step], pillow=True)
    elif getattr(step, "interpolation", None) == "bicubic":
        raise NotRecognised(f"{ours.__name__} is bicubic, which it refuses for tensors. Put it before ToTensor.")
    elif hasattr(step, "interpolation"):  # a tensor's warp, even if the pixels come from a file
        step = Group([step])
    if arguments.get("inplace"):
        pixels = replace(pixels, overwrites=pixels.overwrites or pixels.borrowed)
    elif ours is transforms.Normalize:
        pixels = replace(pixels, borrowed=False)
    if ours is transforms.Normalize or arguments.get("clip") is False:
        return pixels.then(step, bounded=False)
    painted = pixels.dtype != torch.uint8 and arguments.get("fill", arguments.get("value"))
    return forms.filled(pixels.then(step), painted or None)


def _for_type(table: Mapping[Any, Any], pixels: TracedImage) -> Any:
    """The entry that v2 picks from a dict of fills or of dtypes."""
    kind = getattr(sys.modules.get("torchvision.tv_tensors"), pixels.tv_type, torch.Tensor)  # v1 does not import it
    if pixels.form == "tensor" and kind in table:
        return table[kind]
    by_format = pixels.form == "pillow" and any(getattr(key, "__module__", "").startswith("PIL.") for key in table)
    if by_format or "others" not in table:
        raise NotRecognised("A dict of fills or dtypes has no sure entry for the image. Give it one under 'others'.")
    return table["others"]


def _same(ours: type[Transform], theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    """The row for a transform of which ours has the name, the arguments and the result."""
    # An argument that is ours alone is keyword-only.
    names = [field.name for field in dataclasses.fields(ours) if not field.kw_only]
    arguments = {name: getattr(theirs, name) for name in names}
    if "fill" in arguments:
        arguments["fill"] = _for_type(private.fills(theirs), pixels)
    if arguments.get("fill", 0) is None and ours not in _POLICIES:
        arguments["fill"] = 0
    drawn_from = private.log_ratio(theirs)
    if drawn_from is not None and not torch.equal(drawn_from, torch.tensor(theirs.ratio).log()):
        raise NotRecognised("Its `ratio` was edited, which torchvision ignores in part. Build the transform again.")
    if arguments.get("expand") and arguments["center"] is not None:
        raise NotRecognised(
            "With `expand`, a `center` shifts the picture off its canvas, which gpufeed does not. Remove one."
        )
    quarter = arguments.get("expand") and len(set(theirs.degrees)) == 1 and theirs.degrees[0] % 180 == 90
    if quarter and pixels.form == "tensor" and not _is_v2(theirs):
        raise NotRecognised(
            "On a tensor, a quarter turn with `expand` can gain a row and a column. Use v2's RandomRotation."
        )
    return _add(ours, arguments, pixels)


def _on_tensors(ours: type[Transform], theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    """The row for a transform that takes only tensors."""
    forms.require(pixels, "tensor")
    if ours is not transforms.RandomErasing and pixels.dtype == torch.uint8:
        raise NotRecognised(f"{ours.__name__} gets 8-bit pixels. Put ToTensor or ToDtype before it.")
    if pixels.dtype == torch.uint8 and theirs.value in (None, "random"):
        raise NotRecognised("RandomErasing paints noise on 8-bit pixels. Put ToTensor or ToDtype before it.")
    if ours is transforms.RandomErasing and theirs.value is None:  # v2's form of "random"
        arguments = {name: getattr(theirs, name) for name in ("p", "scale", "ratio", "inplace")}
        return _add(ours, {**arguments, "value": "random"}, pixels)
    return _same(ours, theirs, pixels, translate)


def _policy(ours: type[Transform], theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    """The row for `AutoAugment`, `RandAugment` and `TrivialAugmentWide`."""
    if pixels.dtype != torch.uint8 and not _is_v2(theirs):
        raise NotRecognised(f"{ours.__name__} gets floats, which it refuses. Put it before ToTensor.")
    if ours is transforms.AutoAugment and tuple(private.learned_pairs(theirs)) != learned_pairs(theirs.policy.value):
        raise NotRecognised(
            "AutoAugment's pairs of operations are not those of its `policy`. Build the transform again."
        )
    return _same(ours, theirs, pixels, translate)


def _grayscale(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    if pixels.form == "pillow" and theirs.num_output_channels in (1, 3):
        return forms.grey(pixels, theirs.num_output_channels)
    return replace(_same(transforms.Grayscale, theirs, pixels, translate), channels=theirs.num_output_channels)


def _random_grayscale(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    if pixels.form == "pillow":
        return sometimes(theirs.p, pixels, lambda start: forms.grey(start, start.channels))
    return _same(transforms.RandomGrayscale, theirs, pixels, translate)


def _tone(ours: type[Transform], theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    """The row for a tone step, such as `RandomSolarize`."""
    floats = pixels.dtype != torch.uint8
    if floats and ours in (transforms.RandomPosterize, transforms.RandomEqualize) and not _is_v2(theirs):
        raise NotRecognised(f"{ours.__name__} gets floats, which it refuses. Put it before ToTensor.")
    if pixels.channels not in (1, 3):
        raise NotRecognised(f"{ours.__name__} is translated for grey and RGB images only.")
    if ours is transforms.RandomSolarize and not floats:
        return _add(ours, {"threshold": math.ceil(theirs.threshold), "p": theirs.p}, pixels)
    return _same(ours, theirs, pixels, translate)


def _compose(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    inner = theirs if isinstance(theirs, torch.nn.Sequential) else theirs.transforms
    return functools.reduce(lambda so_far, step: translate(step, so_far), inner, pixels)


def _random_choice(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    return one_of([functools.partial(translate, step) for step in theirs.transforms], theirs.p, pixels)


def _pil_to_tensor(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    forms.require(pixels, "pillow")
    return forms.channels_first(pixels)


def _to_image(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    if (pixels.form, pixels.axes) != ("tensor", "HW"):
        forms.require(pixels, "pillow", "array", "tensor")
    return replace(forms.channels_first(pixels), tv_type="Image")


def _to_pure(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    return replace(pixels, tv_type="")


def _to_pillow(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    if (pixels.form, pixels.axes) != ("tensor", "HW"):
        forms.require(pixels, "array", "tensor")
    if theirs.mode not in (None, "L" if pixels.channels == 1 else "RGB"):
        raise NotRecognised(f"ToPILImage has the mode {theirs.mode!r}. Only grey and RGB are translated.")
    return forms.to_pillow(pixels)


def _to_dtype(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    forms.require(pixels, "tensor")
    scaled, dtype = getattr(theirs, "scale", True), theirs.dtype
    if isinstance(dtype, dict):
        dtype = _for_type(dtype, pixels) or pixels.dtype
    return forms.to_dtype(pixels, dtype, ("multiply" if _is_v2(theirs) else "divide") if scaled else "none")


def _rgb(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    forms.require(pixels, "pillow", "tensor")
    return forms.reordered(pixels, (0, 0, 0)) if pixels.channels == 1 else pixels


def _preset(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    """The row for what a pretrained model's `weights.transforms()` gives."""
    forms.require(pixels, "pillow", "tensor")
    if getattr(theirs, "resize_size", None):
        resize = {"size": theirs.resize_size, "interpolation": theirs.interpolation, "antialias": theirs.antialias}
        pixels = _add(transforms.Resize, resize, pixels)
    if hasattr(theirs, "crop_size"):
        pixels = _add(transforms.CenterCrop, {"size": theirs.crop_size}, pixels)
    pixels = forms.to_dtype(forms.channels_first(pixels), torch.float32, "divide")
    if not hasattr(theirs, "mean"):
        return pixels
    return _add(transforms.Normalize, {"mean": theirs.mean, "std": theirs.std}, pixels)


def _rows(row: Callable[..., TracedImage], *names: str) -> dict[str, Row]:
    return {name: functools.partial(row, getattr(transforms, name)) for name in names}


#: By the name of torchvision's class.
TABLE: dict[str, Row] = {
    **_rows(_same, "Resize", "CenterCrop", "Pad", "RandomCrop", "RandomResizedCrop", "ScaleJitter"),
    **_rows(_same, "RandomHorizontalFlip", "RandomVerticalFlip", "RandomRotation", "RandomAffine"),
    **_rows(_same, "RandomPerspective", "ColorJitter", "GaussianBlur"),
    **_rows(_on_tensors, "Normalize", "GaussianNoise", "RandomErasing"),
    **_rows(_policy, "AutoAugment", "RandAugment", "TrivialAugmentWide"),
    **_rows(_tone, *_TONES),
    "Grayscale": _grayscale,
    "RandomGrayscale": _random_grayscale,
    "Compose": _compose,
    "Sequential": _compose,
    "RandomApply": lambda theirs, pixels, translate: sometimes(
        theirs.p, pixels, lambda start: _compose(theirs, start, translate)
    ),
    "RandomChoice": _random_choice,
    "Identity": lambda theirs, pixels, translate: pixels,
    "ToPureTensor": _to_pure,
    "ToTensor": lambda theirs, pixels, translate: forms.to_tensor(pixels),
    "PILToTensor": _pil_to_tensor,
    "ToImage": _to_image,
    "ToPILImage": _to_pillow,
    "ToDtype": _to_dtype,
    "ConvertImageDtype": _to_dtype,
    "RGB": _rgb,
    "ImageClassification": _preset,
    "SemanticSegmentation": _preset,
    "ObjectDetection": _preset,
}

#: We have these, but on the one image that a dataset's `transform` gets, torchvision's own raise.
NEED_MORE = {
    "MixUp": "a batch and its labels",
    "CutMix": "a batch and its labels",
    "RandomIoUCrop": "boxes",
}

_CONTAINERS = {"Compose", "Sequential", "RandomApply", "RandomChoice"}
#: Steps that do to floats outside 0 to 1 what ours do, and steps beside which a mask goes as with ours.
_PLAIN = {
    *("Resize", "CenterCrop", "Pad", "RandomCrop", "RandomResizedCrop", "ScaleJitter", "RandomRotation"),
    *("RandomHorizontalFlip", "RandomVerticalFlip", "RandomAffine", "GaussianBlur", "GaussianNoise", "RandomErasing"),
    *("Grayscale", "RandomGrayscale", "Normalize", "Identity", "RGB", "ToPureTensor", "ToTensor", "PILToTensor"),
    *("ToImage", "ToDtype", "ConvertImageDtype", "RandomPerspective"),
}
_ANY_RANGE = {*_PLAIN, *_CONTAINERS, "ImageClassification", "SemanticSegmentation", "ObjectDetection"}
_BESIDE_MASKS = {*_PLAIN, *_TONES, "ColorJitter"}


def apply(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    """The image after one of torchvision's transforms."""
    name = type(theirs).__name__
    if name not in _ANY_RANGE and (name != "ColorJitter" or theirs.hue):  # its other parts clip as ours do
        forms.require_bounded(pixels, name)
    after = TABLE[name](theirs, pixels, translate)
    if name in _CONTAINERS:
        return after
    return after if _is_v2(theirs) else replace(after, tv_type="")


def mask_rule(theirs: Any) -> MaskRule | None:
    """How a step treats a mask, if it takes one."""
    if not _is_v2(theirs) or type(theirs).__name__ not in _BESIDE_MASKS:
        return None
    mode = getattr(theirs, "interpolation", None)
    fill = _for_type(private.fills(theirs), TracedImage(None, "tensor", "CHW", 1, tv_type="Mask"))
    return MaskRule(fill or 0, "nearest-exact" if getattr(mode, "value", mode) == "nearest-exact" else "nearest")
