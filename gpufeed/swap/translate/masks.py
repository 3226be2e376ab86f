"""A mask that moves with its image.

The transform is followed once more for each mask, with the image's `mask` set. Each library then turns the steps of
every transform that holds no others into steps on the mask, so both lists of steps have one structure and draw alike.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.translate.steps import Group, OnMask
from gpufeed.swap.values import TracedImage

_DTYPES = (torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64)


class Rule(NamedTuple):
    """How a library's step treats a mask: what it pads or paints it with, and which pixel a resize picks."""

    fill: Any
    nearest: str


def moved(
    mask: TracedImage, image: TracedImage, transform: Callable[[TracedImage], TracedImage], draws: tuple[object, ...]
) -> TracedImage:
    """`mask` after the `transform` of the `image` beside it, which has made these `draws`."""
    if mask.dtype not in _DTYPES:
        raise NotRecognised(f"The mask is {mask.dtype}. Give it as uint8, and cast it after the transform.")
    after = transform(replace(image, steps=(), draws=(), mask=mask))
    assert after.mask is not None
    return replace(after.mask, steps=(*mask.steps, *after.steps), draws=(*mask.draws, *draws))


def following(before: TracedImage, after: TracedImage, rule: Rule) -> TracedImage:
    """`after`, with the steps that it has gained as they apply to a mask."""
    assert before.mask is not None
    fill, dtype = rule.fill, before.mask.dtype
    whole = np.ndim(fill) == 0 and fill == int(fill) and (dtype != torch.uint8 or 0 <= fill <= 255)
    if not whole and (np.ndim(fill) or not dtype.is_floating_point):
        raise NotRecognised(f"A mask of {dtype} is padded with {fill!r}. Give it one number that its dtype holds.")
    # A mask is never a Pillow image.
    gained = (
        replace(step, pillow=False) if isinstance(step, Group) else step for step in after.steps[len(before.steps) :]
    )
    steps = (OnMask(step, *rule, before.channels, before.dtype == torch.uint8) for step in gained)
    return replace(after, steps=(*before.steps, *steps))


def cast(mask: TracedImage, dtype: torch.dtype) -> TracedImage:
    """Steps on a mask only pick among its values, so a cast that keeps them can wait until the end."""
    if dtype not in _DTYPES or torch.promote_types(mask.dtype, dtype) != dtype:
        raise NotRecognised(
            f"The mask is cast from {mask.dtype} to {dtype}, which may change its values. Cast it afterwards."
        )
    return replace(mask, dtype=dtype)
