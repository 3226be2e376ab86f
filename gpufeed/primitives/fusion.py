"""Merge neighbouring primitives where the result stays the same."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from gpufeed.primitives.base import Primitive
from gpufeed.primitives.photometric import Convert
from gpufeed.primitives.spatial import Flip, Window

Rule = Callable[..., list[Primitive]]


class Rewrite(NamedTuple):
    """The steps in `part` of a program give way to what the `rule` makes of them."""

    part: slice
    rule: Rule


def fuse(steps: Iterable[Primitive]) -> list[Primitive]:
    """An equal program in which windows come early, so that they can be decoded or gathered as regions."""
    return _fuse(list(steps))[0]


def fusions(steps: Iterable[Primitive]) -> list[Rewrite]:
    """What `fuse` does, in order. It is the same for all steps that differ only in their numbers for each sample."""
    return _fuse(list(steps))[1]


def _fuse(steps: list[Primitive]) -> tuple[list[Primitive], list[Rewrite]]:
    rewrites, place = [], 0
    while place + 1 < len(steps):
        pair = slice(place, place + 2)
        if rule := _rule_for(*steps[pair]):
            rewrites.append(Rewrite(pair, rule))
            steps[pair], place = rule(*steps[pair]), max(place - 1, 0)
        else:
            place += 1
    return steps, rewrites


def _rule_for(first: Primitive, second: Primitive) -> Rule | None:
    if isinstance(first, Window) and isinstance(second, Window):
        if first.interpolation is None:
            return _crop_before
        if second.interpolation is None:
            return _crop_after
    if isinstance(first, Flip) and isinstance(second, Flip):
        return _both_flips
    if isinstance(first, Flip) and first.sizes is not None and isinstance(second, Window) and _symmetric(second):
        return _window_before_flip
    if isinstance(first, Convert) and isinstance(second, Convert) and first.dtype == torch.float32:
        only_casts = second.mean is None and second.dtype.is_floating_point
        if only_casts or (first.mean is None and second.mean is not None):
            return _both_conversions
    moves_only = isinstance(second, Flip) or (isinstance(second, Window) and not second.interpolates)
    return _move_before_conversion if isinstance(first, Convert) and moves_only else None


def _crop_before(crop: Window, window: Window) -> list[Primitive]:
    return [replace(window, source=_inside(crop.source, window.source))]


def _crop_after(window: Window, crop: Window) -> list[Primitive]:
    return [replace(window, crop=_inside(window.crop, crop.source))]


def _window_before_flip(flip: Flip, window: Window) -> list[Primitive]:
    assert flip.sizes is not None
    source, crop = _mirrored(window.source, flip.sizes, flip), _mirrored(window.crop, window.scaled, flip)
    return [replace(window, source=source, crop=crop), replace(flip, sizes=crop[:, 2:])]


def _both_conversions(first: Convert, second: Convert) -> list[Primitive]:
    """At most one of them normalises."""
    normalising = first if second.mean is None else second
    return [replace(second, mean=normalising.mean, std=normalising.std, scaling=first.scaling)]


def _move_before_conversion(conversion: Convert, move: Primitive) -> list[Primitive]:
    """Moving pixels without mixing them gives the same values before a conversion, on a quarter of the bytes."""
    return [move, conversion]


def _inside(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    return np.concatenate([outer[:, :2] + inner[:, :2], inner[:, 2:]], axis=1)


def _symmetric(window: Window) -> bool:
    """Whether it commutes with a mirror. Picking the nearest pixel does not, as ties always break the same way."""
    return window.interpolation is None or window.interpolates


def _mirrored(rectangles: np.ndarray, sizes: np.ndarray, flip: Flip) -> np.ndarray:
    rectangles = rectangles.copy()
    for axis, flags in enumerate((flip.vertical, flip.horizontal)):
        if flags is not None:
            rectangles[flags, axis] = (sizes[:, axis] - rectangles[:, axis] - rectangles[:, 2 + axis])[flags]
    return rectangles


def _both_flips(first: Flip, second: Flip) -> list[Primitive]:
    horizontal, vertical = first.horizontal, first.vertical
    if second.transpose is not None:
        never = np.zeros_like(second.transpose)
        across, down = (never if flags is None else flags for flags in (horizontal, vertical))
        horizontal, vertical = np.where(second.transpose, down, across), np.where(second.transpose, across, down)
    both = Flip(
        _either(horizontal, second.horizontal),
        _either(vertical, second.vertical),
        _either(first.transpose, second.transpose),
        second.sizes if first.transpose is None else None,
    )
    return [both]


def _either(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    if first is None or second is None:
        return second if first is None else first
    return first ^ second
