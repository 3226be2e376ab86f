"""albumentations' affine maps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.primitives import Geometry, Primitive, Warp, Window
from gpufeed.swap.translate.steps import later_on_ties, whole_numbers
from gpufeed.transforms.arguments import AreaRange, Bounds, Numbers, WarpInterpolation
from gpufeed.transforms.base import Transform


@dataclass(frozen=True, eq=False)
class _OpenCvWarp(Warp):
    """A warp that breaks ties between two nearest pixels as OpenCV does.

    Only a field that picks the nearest pixel has ties, so that waits until the field's kind is known.
    """

    def on(self, kind: str, fill: float) -> Warp:
        warp = Warp(**vars(super().on(kind, fill)))
        return later_on_ties(warp) if warp.interpolation == "nearest" else warp


@dataclass(frozen=True)
class Affine(Transform):
    """Scale, turn anticlockwise and shear about the middle, and then shift by whole pixels. Pairs are for (x, y)."""

    degrees: Bounds
    scale: tuple[AreaRange, AreaRange] = ((1, 1), (1, 1))
    shift: tuple[Bounds, Bounds] = ((0, 0), (0, 0))
    shear: tuple[Bounds, Bounds] = ((0, 0), (0, 0))
    #: Otherwise `shift` has shares of the sides.
    in_pixels: bool = False
    keep_ratio: bool = False
    #: Whether to shrink as often as to enlarge.
    balanced: bool = False
    #: The image's own, one that holds the whole result, or the largest upright one that a turned image covers.
    canvas: Literal["same", "around", "inside"] = "same"
    interpolation: WarpInterpolation = "bilinear"
    border: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant"
    fill: Numbers = 0
    needs = "pixels"
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        sides, turn = batch.sizes[:, ::-1], np.radians(draws.uniform(*self.degrees) % 360)
        low, high = np.transpose(self.shift)
        if self.in_pixels:
            shift = whole_numbers(draws, low.astype(np.int64), high.astype(np.int64), 2)
        else:
            shift = np.trunc(draws.uniform(low, high, 2) * sides)
        low, high = np.transpose(self.shear)
        slopes = np.tan(np.radians(-draws.uniform(low, high, 2)))
        shear = np.eye(2) + slopes[:, :, None] * (1 - np.eye(2))
        rotation = np.cos(turn)[:, None, None] * np.eye(2) + np.sin(turn)[:, None, None] * [[0, 1], [-1, 0]]
        linear, centre, sizes = shear @ rotation * self._scales(draws)[:, None], sides / 2, batch.sizes
        offset = centre + shift - (linear @ centre[:, :, None])[:, :, 0]
        if self.canvas == "around":
            offset, sizes = _around(linear, offset, batch.sizes)
        matrix, fill = np.concatenate([linear, offset[:, :, None]], axis=2), self._fill(self.fill, batch)
        warp = _OpenCvWarp(matrix, sizes, self.interpolation, fill, border=self.border)
        return [warp, Window.cropping(_inside(batch.sizes, turn))] if self.canvas == "inside" else [warp]

    def _scales(self, draws: Draws) -> np.ndarray:
        """Draw each image's scale for x and for y."""
        low, high = np.transpose(self.scale)
        if self.balanced:
            shrinks = (low < 1) & ((high <= 1) | (draws.integers(2, 2) == 0))
            low, high = np.where(shrinks, low, 1), np.where(shrinks, 1, np.maximum(high, 1))
        scales = draws.uniform(low, high, 2)
        return scales[:, [0, 0]] if self.keep_ratio else scales


def _around(linear: np.ndarray, offset: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The offset and the size of a canvas around the result, as albumentations works them out from pixels' centres."""
    corners = linear @ (sizes[:, ::-1, None] * [[0, 1, 1, 0], [0, 0, 1, 1]] + 0.5) + offset[:, :, None] - 0.5
    low, high = np.floor(corners.min(axis=2).round(9)), np.ceil(corners.max(axis=2).round(9))
    untouched = np.isclose(linear, np.eye(2)).all(axis=(1, 2))[:, None]
    return offset - low, np.where(untouched, sizes, (high - low + 1)[:, ::-1].astype(np.int64))


def _inside(sizes: np.ndarray, turn: np.ndarray) -> np.ndarray:
    """(N, 4): the largest upright rectangle within an image that was turned about its middle."""
    sin, cos, shorter = np.abs(np.sin(turn))[:, None], np.abs(np.cos(turn))[:, None], sizes.min(axis=1, keepdims=True)
    two_touch = (shorter <= 2 * sin * cos * sizes.max(axis=1, keepdims=True)) | (np.abs(sin - cos) < 1e-10)
    along = np.stack([sizes[:, 1] < sizes[:, 0], sizes[:, 1] >= sizes[:, 0]], axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        four = (sizes * cos - sizes[:, ::-1] * sin) / (cos * cos - sin * sin)
        shape = np.where(two_touch, shorter / 2 / np.where(along, sin, cos), four)
    low, high = (np.trunc(sizes / 2 + side * shape / 2).clip(0, sizes).astype(np.int64) for side in (-1, 1))
    return np.concatenate([low, np.maximum(high - low, 1)], axis=1)
