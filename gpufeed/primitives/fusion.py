"""Merge neighbouring primitives where the result stays the same."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch

from gpufeed.primitives.base import Primitive
from gpufeed.primitives.photometric import Convert
from gpufeed.primitives.spatial import Flip, Window


def fuse(steps: Iterable[Primitive]) -> list[Primitive]:
    """An equal program in which windows come early, so that they can be decoded or gathered as regions."""
    fused: list[Primitive] = []
    for step in steps:
        _append(fused, step)
    return fused


def _append(fused: list[Primitive], step: Primitive) -> None:
    rewritten = _rewrite(fused[-1], step) if fused else None
    if rewritten is None:
        fused.append(step)
    else:
        fused.pop()
        for part in rewritten:
            _append(fused, part)


def _rewrite(first: Primitive, second: Primitive) -> list[Primitive] | None:
    if isinstance(first, Window) and isinstance(second, Window):
        if first.interpolation is None:
            return [replace(second, source=_inside(first.source, second.source))]
        if second.interpolation is None:
            return [replace(first, crop=_inside(first.crop, second.source))]
    if isinstance(first, Flip) and isinstance(second, Flip):
        return [_both_flips(first, second)]
    if isinstance(first, Flip) and first.sizes is not None and isinstance(second, Window) and _symmetric(second):
        source, crop = _mirrored(second.source, first.sizes, first), _mirrored(second.crop, second.scaled, first)
        return [replace(second, source=source, crop=crop), replace(first, sizes=crop[:, 2:])]
    if isinstance(first, Convert) and isinstance(second, Convert) and first.dtype == torch.float32:
        if second.mean is None and second.dtype.is_floating_point:
            return [replace(second, mean=first.mean, std=first.std, scaling=first.scaling)]
        if first.mean is None and second.mean is not None:
            return [replace(second, scaling=first.scaling)]
    # Moving pixels without mixing them gives the same values before a conversion, on a quarter of the bytes.
    moves_only = isinstance(second, Flip) or (isinstance(second, Window) and not second.interpolates)
    return [second, first] if isinstance(first, Convert) and moves_only else None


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


def _both_flips(first: Flip, second: Flip) -> Flip:
    horizontal, vertical = first.horizontal, first.vertical
    if second.transpose is not None:
        never = np.zeros_like(second.transpose)
        across, down = (never if flags is None else flags for flags in (horizontal, vertical))
        horizontal, vertical = np.where(second.transpose, down, across), np.where(second.transpose, across, down)
    return Flip(
        _either(horizontal, second.horizontal),
        _either(vertical, second.vertical),
        _either(first.transpose, second.transpose),
        second.sizes if first.transpose is None else None,
    )


def _either(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    if first is None or second is None:
        return second if first is None else first
    return first ^ second
