"""Translate steps that are applied at random."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gpufeed import transforms
from gpufeed.adapters.opaque import Opaque
from gpufeed.adapters.translate.steps import Group
from gpufeed.adapters.values import Pixels
from gpufeed.transforms.base import Transform

#: Applies any transform of a library to an image.
Translate = Callable[[Any, Pixels], Pixels]
Option = Callable[[Pixels], Pixels]

_NOTHING = transforms.RandomHorizontalFlip(0.0)


def sometimes(p: float, pixels: Pixels, option: Option) -> Pixels:
    if p >= 1:
        return option(pixels)
    steps = _steps_of(option, pixels)
    return pixels.then(transforms.RandomApply(steps, p)) if steps and p > 0 else pixels


def one_of(options: Sequence[Option], weights: Sequence[float] | None, pixels: Pixels) -> Pixels:
    each = [_steps_of(option, pixels) or (_NOTHING,) for option in options]
    return pixels.then(
        transforms.RandomChoice([steps[0] if len(steps) == 1 else Group(steps) for steps in each], weights)
    )


def _steps_of(option: Option, pixels: Pixels) -> tuple[Transform, ...]:
    after = option(replace(pixels, steps=(), overwrites=False))
    if any(getattr(after, name) != getattr(pixels, name) for name in ("form", "axes", "channels", "dtype")):
        raise Opaque("A step that is applied at random changes the image's type or channels. Move it out.")
    if after.overwrites:
        raise Opaque("A step that is applied at random has inplace=True. Remove `inplace`.")
    return after.steps
