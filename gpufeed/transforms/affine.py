"""Rotations and other affine maps."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.primitives import Geometry, Primitive, Warp
from gpufeed.transforms.arguments import Degrees, Numbers, Point, Range, Shares, Shear, Size, WarpInterpolation
from gpufeed.transforms.base import Transform


def affine(
    centre: np.ndarray,
    clockwise: np.ndarray,
    shift: np.ndarray | float = 0.0,
    scale: np.ndarray | float = 1.0,
    shear_x: np.ndarray | float = 0.0,
    shear_y: np.ndarray | float = 0.0,
) -> np.ndarray:
    """(N, 2, 3) matrices that shear, scale and turn about `centre` (x, y), and then shift. Angles are in degrees."""
    turn, slope_x, slope_y = np.radians(clockwise), np.tan(np.radians(shear_x)), np.tan(np.radians(shear_y))
    cos, sin = np.cos(turn), np.sin(turn)
    first = np.stack([cos + sin * slope_y, sin - cos * slope_y], axis=1)
    second = np.stack([-sin, cos], axis=1) - first * np.reshape(slope_x, (-1, 1))
    linear = np.stack([first, second], axis=2) * np.reshape(scale, (-1, 1, 1))
    offset = centre + shift - (linear @ centre[:, :, None])[:, :, 0]
    return np.concatenate([linear, offset[:, :, None]], axis=2)


def centre_of(batch: Geometry, given: tuple[float, ...] | None = None) -> np.ndarray:
    return batch.sizes[:, ::-1] / 2 if given is None else np.broadcast_to(given, batch.sizes.shape)


@dataclass(frozen=True)
class RandomRotation(Transform):
    """Turn anticlockwise by a random angle.

    With `expand`, `center` is ignored. In torchvision it would shift the picture off its canvas.

    Args:
        degrees: The (lowest, highest) angle, or one number d for (-d, d).
        interpolation: "nearest", "bilinear" or "bicubic".
        expand: Whether the canvas grows to hold the result.
        center: The point (x, y) to turn about. By default, and with `expand`, the middle.
        fill: The image's value where the canvas is uncovered: one number, or one for each channel.
    """

    degrees: Degrees
    interpolation: WarpInterpolation = "nearest"
    expand: bool = False
    center: Point | None = None
    fill: Numbers = 0
    needs = "pixels"
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        centre, fill = centre_of(batch, None if self.expand else self.center), self._fill(self.fill, batch)
        matrix = affine(centre, -draws.uniform(*self.degrees))
        if not self.expand:
            return [Warp(matrix, batch.sizes, self.interpolation, fill, as_pillow=batch.from_files)]
        reach = (np.abs(matrix[:, :, :2]) @ centre[:, :, None])[:, :, 0]
        sides = np.ceil((centre + reach).round(4)) - np.floor((centre - reach).round(4))
        # torchvision makes exact quarter turns without a canvas, which would be a pixel larger for odd sizes.
        sides = np.where(np.abs(matrix[:, :1, 0]) < 1e-9, batch.sizes, sides)
        matrix[:, :, 2] += sides / 2 - centre
        sizes = sides[:, ::-1].astype(np.int64)
        return [Warp(matrix, sizes, self.interpolation, fill, reach - sides / 2, as_pillow=batch.from_files)]


@dataclass(frozen=True)
class RandomAffine(Transform):
    """Turn clockwise, shift, scale and shear at random.

    Args:
        degrees: The (lowest, highest) angle, or one number d for (-d, d).
        translate: The largest shift, as shares of (width, height).
        scale: The (lowest, highest) factor.
        shear: Angles in degrees: as `degrees` for a shear along x, or four numbers for x and then y.
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: The image's value where the canvas is uncovered: one number, or one for each channel.
        center: The point (x, y) that stays in place. By default, the middle.
        size: The result's (height, width), or one number for a square. By default, the image's. The image starts in the
            middle of it, and `translate` counts in shares of it.
    """

    degrees: Degrees
    translate: Shares | None = None
    scale: Range | None = None
    shear: Shear | None = None
    interpolation: WarpInterpolation = "nearest"
    fill: Numbers = 0
    center: Point | None = None
    _: KW_ONLY
    size: Size | None = None
    needs = "pixels"
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        shear = (*(self.shear or ()), 0, 0, 0, 0)
        sizes = batch.sizes if self.size is None else np.tile(self.size, (len(batch), 1))
        matrix = affine(
            centre_of(batch, self.center),
            draws.uniform(*self.degrees),
            np.rint(draws.uniform(-1, 1, 2) * (self.translate or 0) * sizes[:, ::-1])
            + (sizes - batch.sizes)[:, ::-1] // 2,
            draws.uniform(*(self.scale or (1, 1))),
            draws.uniform(*shear[:2]),
            draws.uniform(*shear[2:4]),
        )
        return [Warp(matrix, sizes, self.interpolation, self._fill(self.fill, batch), as_pillow=batch.from_files)]
