"""The table of torchvision's transforms, v1 and v2. A new transform adds a row."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from gpufeed import transforms
from gpufeed.base import private
from gpufeed.swap.opaque import Opaque
from gpufeed.swap.translate import forms
from gpufeed.swap.translate.choices import Translate, one_of, sometimes
from gpufeed.swap.translate.steps import Curve, Group, Sharpness
from gpufeed.swap.values import TracedImage
from gpufeed.transforms.base import Transform

Row = Callable[[Any, TracedImage, Translate], TracedImage]


def _is_v2(theirs: Any) -> bool:
    return ".v2." in type(theirs).__module__


def _add(ours: type[Transform], arguments: dict[str, Any], pixels: TracedImage) -> TracedImage:
    forms.require(pixels, "pillow", "tensor")
    step = ours(**arguments)
    if isinstance(step, transforms.Resize | transforms.RandomResizedCrop | transforms.ScaleJitter):
        step = forms.resizing(step, pixels)
    elif isinstance(step, transforms.Grayscale | transforms.RandomGrayscale):
        step = Group([step])
    elif pixels.form == "pillow" and getattr(step, "interpolation", None) == "bilinear":
        step = Group([step], pillow=True)
    if arguments.get("inplace"):
        if pixels.stored and not any(done.leaves_eight_bits for done in pixels.steps):
            raise Opaque("With inplace=True a transform writes into the dataset's own tensor. Remove `inplace`.")
        pixels = replace(pixels, overwrites=True)
    return pixels.then(step)


def _same(ours: type[Transform], theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    """Our transform has the name, the arguments and the result of theirs."""
    arguments = {field.name: getattr(theirs, field.name) for field in dataclasses.fields(ours)}
    if isinstance(arguments.get("fill"), dict):
        raise Opaque("A `fill` that is a dict is not translated. Give a number, or one for each channel.")
    if "fill" in arguments:
        arguments["fill"] = private.image_fill(theirs, arguments["fill"])
    if arguments.get("fill", 0) is None and ours not in (transforms.RandAugment, transforms.TrivialAugmentWide):
        arguments["fill"] = 0
    drawn_from = private.log_ratio(theirs)
    if drawn_from is not None and not torch.equal(drawn_from, torch.tensor(theirs.ratio).log()):
        raise Opaque("Its `ratio` was edited, which torchvision ignores in part. Build the transform again.")
    if arguments.get("expand") and arguments["center"] is not None:
        raise Opaque("With `expand`, a `center` shifts the picture off its canvas, which gpufeed does not. Remove one.")
    return _add(ours, arguments, pixels)


def _on_tensors(ours: type[Transform], theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    forms.require(pixels, "tensor")
    if ours is not transforms.RandomErasing and pixels.dtype == torch.uint8:
        raise Opaque(f"{ours.__name__} gets 8-bit pixels. Put ToTensor or ToDtype before it.")
    if pixels.dtype == torch.uint8 and theirs.value in (None, "random"):
        raise Opaque("RandomErasing paints noise on 8-bit pixels. Put ToTensor or ToDtype before it.")
    if ours is transforms.RandomErasing and theirs.value is None:  # v2's form of "random"
        arguments = {name: getattr(theirs, name) for name in ("p", "scale", "ratio", "inplace")}
        return _add(ours, {**arguments, "value": "random"}, pixels)
    return _same(ours, theirs, pixels, translate)


def _policy(ours: type[Transform], theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    if pixels.dtype != torch.uint8 and not _is_v2(theirs):
        raise Opaque(f"{ours.__name__} gets floats, which it refuses. Put it before ToTensor.")
    return _same(ours, theirs, pixels, translate)


def _grayscale(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    if pixels.form == "pillow" and theirs.num_output_channels in (1, 3):
        return forms.grey(pixels, theirs.num_output_channels)
    return replace(_same(transforms.Grayscale, theirs, pixels, translate), channels=theirs.num_output_channels)


def _random_grayscale(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    if pixels.form == "pillow":
        return sometimes(theirs.p, pixels, lambda start: forms.grey(start, start.channels))
    return _same(transforms.RandomGrayscale, theirs, pixels, translate)


def _tone(step: Callable[[Any], Transform], theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    forms.require(pixels, "pillow", "tensor")
    if pixels.dtype != torch.uint8:
        raise Opaque(f"{type(theirs).__name__} is translated for 8-bit pixels only. Put it before ToTensor.")
    return sometimes(theirs.p, pixels, lambda start: start.then(step(theirs)))


def _compose(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    return functools.reduce(lambda so_far, step: translate(step, so_far), theirs.transforms, pixels)


def _random_choice(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    return one_of([functools.partial(translate, step) for step in theirs.transforms], theirs.p, pixels)


def _pil_to_tensor(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    forms.require(pixels, "pillow")
    return forms.channels_first(pixels)


def _to_image(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    if (pixels.form, pixels.axes) != ("tensor", "HW"):
        forms.require(pixels, "pillow", "array", "tensor")
    return forms.channels_first(pixels)


def _to_pillow(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    if (pixels.form, pixels.axes) != ("tensor", "HW"):
        forms.require(pixels, "array", "tensor")
    if theirs.mode not in (None, "L" if pixels.channels == 1 else "RGB"):
        raise Opaque(f"ToPILImage has the mode {theirs.mode!r}. Only grey and RGB are translated.")
    return forms.to_pillow(pixels)


def _to_dtype(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    forms.require(pixels, "tensor")
    scaled = getattr(theirs, "scale", True)
    return forms.to_dtype(pixels, theirs.dtype, ("multiply" if _is_v2(theirs) else "divide") if scaled else "none")


def _rgb(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    forms.require(pixels, "pillow", "tensor")
    return forms.reordered(pixels, (0, 0, 0)) if pixels.channels == 1 else pixels


def _preset(theirs: Any, pixels: TracedImage, translate: Translate) -> TracedImage:
    """What a pretrained model's `weights.transforms()` gives."""
    forms.require(pixels, "pillow", "tensor")
    if getattr(theirs, "resize_size", None):
        resize = {"size": theirs.resize_size, "interpolation": theirs.interpolation, "antialias": theirs.antialias}
        pixels = _add(transforms.Resize, resize, pixels)
    if hasattr(theirs, "crop_size"):
        pixels = _add(transforms.CenterCrop, {"size": theirs.crop_size}, pixels)
    pixels = forms.to_dtype(forms.channels_first(pixels), torch.float32, "divide")
    return pixels.then(transforms.Normalize(theirs.mean, theirs.std)) if hasattr(theirs, "mean") else pixels


def _rows(row: Callable[..., TracedImage], *names: str) -> dict[str, Row]:
    return {name: functools.partial(row, getattr(transforms, name)) for name in names}


#: By the name of torchvision's class.
TABLE: dict[str, Row] = {
    **_rows(_same, "Resize", "CenterCrop", "Pad", "RandomCrop", "RandomResizedCrop", "ScaleJitter"),
    **_rows(_same, "RandomHorizontalFlip", "RandomVerticalFlip", "RandomRotation", "RandomAffine"),
    **_rows(_same, "ColorJitter", "GaussianBlur"),
    **_rows(_on_tensors, "Normalize", "GaussianNoise", "RandomErasing"),
    **_rows(_policy, "RandAugment", "TrivialAugmentWide"),
    "Grayscale": _grayscale,
    "RandomGrayscale": _random_grayscale,
    "RandomInvert": functools.partial(_tone, lambda theirs: Curve("solarize", 0)),
    "RandomSolarize": functools.partial(_tone, lambda theirs: Curve("solarize", min(theirs.threshold, 255) / 255)),
    "RandomPosterize": functools.partial(_tone, lambda theirs: Curve("posterize", theirs.bits)),
    "RandomAutocontrast": functools.partial(_tone, lambda theirs: Curve("autocontrast")),
    "RandomEqualize": functools.partial(_tone, lambda theirs: Curve("equalize")),
    "RandomAdjustSharpness": functools.partial(_tone, lambda theirs: Sharpness(theirs.sharpness_factor)),
    "Compose": _compose,
    "RandomApply": lambda theirs, pixels, translate: sometimes(
        theirs.p, pixels, lambda start: _compose(theirs, start, translate)
    ),
    "RandomChoice": _random_choice,
    "Identity": lambda theirs, pixels, translate: pixels,
    "ToPureTensor": lambda theirs, pixels, translate: pixels,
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
