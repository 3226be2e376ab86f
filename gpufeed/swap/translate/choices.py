"""Translate steps that are applied at random."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gpufeed import transforms
from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.translate.steps import Group
from gpufeed.swap.values import TracedImage
from gpufeed.transforms.base import Transform

#: Applies any transform of a library to an image.
Translate = Callable[[Any, TracedImage], TracedImage]
Option = Callable[[TracedImage], TracedImage]

_NOTHING = transforms.RandomHorizontalFlip(0.0)


def sometimes(p: float, pixels: TracedImage, option: Option) -> TracedImage:
    """The image after `option` is applied with probability `p`."""
    if p >= 1:
        return option(pixels)
    after = _tried(option, pixels)
    if not after.steps or p <= 0:
        return pixels
    return pixels.then(transforms.RandomApply([_as_one(after.steps)], p), bounded=_bounded(pixels, after))


def one_of(options: Sequence[Option], weights: Sequence[float] | None, pixels: TracedImage) -> TracedImage:
    """The image after one of the `options` is chosen by the `weights`, and applied."""
    each = [_tried(option, pixels) for option in options]
    choice = transforms.RandomChoice([_as_one(after.steps or (_NOTHING,)) for after in each], weights)
    return pixels.then(choice, bounded=_bounded(pixels, *each))


def _as_one(steps: Sequence[Transform]) -> Transform:
    return steps[0] if len(steps) == 1 else Group(steps)


def _bounded(before: TracedImage, *after: TracedImage) -> bool | None:
    return before.bounded if all(one.bounded == before.bounded for one in after) else False


def _tried(option: Option, pixels: TracedImage) -> TracedImage:
    """The image with the steps of `option` alone. They must keep its type, as only some samples will take them."""
    after = option(replace(pixels, steps=(), overwrites=False))
    retyped = any(getattr(after, name) != getattr(pixels, name) for name in ("form", "axes", "channels", "dtype"))
    if retyped:
        raise NotRecognised("A step that is applied at random changes the image's type or channels. Move it out.")
    if after.overwrites:
        raise NotRecognised("A step that is applied at random has inplace=True. Remove `inplace`.")
    return after
