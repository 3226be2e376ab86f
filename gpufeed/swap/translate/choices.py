"""Translate steps that are applied at random."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gpufeed import transforms
from gpufeed.swap.opaque import Opaque
from gpufeed.swap.translate.steps import Group
from gpufeed.swap.values import TracedImage
from gpufeed.transforms.base import Transform

#: Applies any transform of a library to an image.
Translate = Callable[[Any, TracedImage], TracedImage]
Option = Callable[[TracedImage], TracedImage]

_NOTHING = transforms.RandomHorizontalFlip(0.0)


def sometimes(p: float, pixels: TracedImage, option: Option) -> TracedImage:
    if p >= 1:
        return option(pixels)
    steps = _steps_of(option, pixels)
    return pixels.then(transforms.RandomApply(steps, p)) if steps and p > 0 else pixels


def one_of(options: Sequence[Option], weights: Sequence[float] | None, pixels: TracedImage) -> TracedImage:
    each = [_steps_of(option, pixels) or (_NOTHING,) for option in options]
    return pixels.then(
        transforms.RandomChoice([steps[0] if len(steps) == 1 else Group(steps) for steps in each], weights)
    )


def _steps_of(option: Option, pixels: TracedImage) -> tuple[Transform, ...]:
    after = option(replace(pixels, steps=(), overwrites=False))
    if any(getattr(after, name) != getattr(pixels, name) for name in ("form", "axes", "channels", "dtype")):
        raise Opaque("A step that is applied at random changes the image's type or channels. Move it out.")
    if after.overwrites:
        raise Opaque("A step that is applied at random has inplace=True. Remove `inplace`.")
    return after.steps
