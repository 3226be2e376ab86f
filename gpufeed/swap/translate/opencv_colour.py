"""albumentations' steps that change values, with the rounding of its tables and of OpenCV."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from gpufeed import transforms
from gpufeed.base.rng import Draws
from gpufeed.errors import DataError
from gpufeed.primitives import Blend, Convolve, Erase, Geometry, Hue, Lookup, Noise, Primitive, ShiftHsv
from gpufeed.primitives.photometric import DULL
from gpufeed.swap.translate.steps import changed, whole_numbers
from gpufeed.transforms.arguments import AreaRange, Bounds, Numbers
from gpufeed.transforms.base import Transform

_Taps = Annotated[int, Field(ge=0, le=255)]
_Holes = Annotated[int, Field(ge=1, le=1000)]


@dataclass(frozen=True)
class BrightnessContrast(Transform):
    """`RandomBrightnessContrast`: x * (1 + contrast) + brightness * white. A `safe` one never clips."""

    brightness: Bounds
    contrast: Bounds
    safe: bool = False
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        factor, offset = 1 + draws.uniform(*self.contrast), draws.uniform(*self.brightness)
        if self.safe:
            offset = np.where(factor > 0, offset.clip(0), offset).clip(max=1)
            factor = np.where(factor > 0, np.minimum(factor, 1 - offset), np.maximum(factor, -offset))
        return [Blend(factor, "black", offset)]


@dataclass(frozen=True)
class Gamma(Transform):
    """`RandomGamma` on 8-bit pixels, with an exponent in `percent`."""

    percent: AreaRange
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [Lookup(np.floor((np.arange(256) * (1 / 255)) ** (draws.uniform(*self.percent)[:, None] / 100) * 255))]


@dataclass(frozen=True)
class HueSaturationValue(Transform):
    """Adds a random amount to each pixel's hue, saturation and value, in OpenCV's 8-bit HSV."""

    hue: Bounds
    saturation: Bounds
    value: Bounds
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._need_colour(batch)
        hue, saturation, value = (draws.uniform(*bounds) for bounds in (self.hue, self.saturation, self.value))
        if batch.channels == 1:
            return [Blend(np.ones(len(batch)), "black", np.trunc(value) / 255)]
        return [ShiftHsv(np.stack([np.floor(hue), np.trunc(saturation), np.trunc(value)], axis=1))]


@dataclass(frozen=True)
class ColorJitter(transforms.ColorJitter):
    """albumentations' `ColorJitter`. On 8-bit pixels, it rounds grey and saturation, and has OpenCV's hue."""

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        steps = super().lower(batch, draws)
        if not batch.eight_bit:
            return steps
        return [changed(step, _on_eight_bits) for step in steps if batch.channels > 1 or not isinstance(step, Hue)]


def _on_eight_bits(step: Primitive) -> Primitive:
    if isinstance(step, Hue):
        return ShiftHsv(np.floor(step.shift * 180)[:, None] * [1, 0, 0])
    assert isinstance(step, Blend)
    return replace(step, offset=(step.kinds == DULL.index("gray")) * (0.5 / 255), as_pillow=True)


@dataclass(frozen=True)
class GaussNoise(Transform):
    """Adds Gaussian noise, whose sigma and mean are drawn for each image."""

    sigma: AreaRange
    mean: Bounds
    per_channel: bool = True
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        truncation = 0.5 / 255 if batch.eight_bit else 0
        mean, sigma = draws.uniform(*self.mean) - truncation, draws.uniform(*self.sigma)
        return [Noise(draws.bits(), mean, sigma, True, self.per_channel)]


@dataclass(frozen=True)
class GaussianBlur(Transform):
    """Blurs with a random sigma and size. A drawn size of 0 follows from the sigma, and an even one grows by 1."""

    sizes: tuple[_Taps, _Taps]
    sigma: AreaRange
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        sigma, size = draws.uniform(*self.sigma)[:, None], whole_numbers(draws, *self.sizes)[:, None]
        radius = np.where(size == 0, (sigma * 3.5).astype(np.int64), size // 2)
        places = np.arange(-radius.max(initial=0), radius.max(initial=0) + 1)
        bell = np.exp(-0.5 * (places / sigma) ** 2) * (np.abs(places) <= radius)
        taps = bell / bell.sum(axis=1, keepdims=True)
        return [Convolve(taps, taps)]


@dataclass(frozen=True)
class CoarseDropout(Transform):
    """Paints a random number of rectangular holes.

    Their sides are in pixels if the highest height is 1 or more, and else shares of the image's.
    """

    holes: tuple[_Holes, _Holes]
    heights: AreaRange
    widths: AreaRange
    fill: Literal["random", "random_uniform"] | Numbers = 0
    on_masks: bool = False
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        count = whole_numbers(draws, *self.holes)
        return [self._hole(count > number, batch, draws) for number in range(self.holes[1])]

    def _hole(self, wanted: np.ndarray, batch: Geometry, draws: Draws) -> Erase:
        """Draw one hole for each image. It is empty where it is not `wanted`."""
        low, high = np.transpose([self.heights, self.widths])
        if self.heights[1] < 1:
            shape = (batch.sizes * draws.uniform(low, high, 2)).astype(np.int64)
        elif (small := (batch.sizes < low.astype(np.int64)).any(axis=1)).any():
            name = batch.name(int(small.argmax()))
            raise DataError(f"{name}: it is smaller than the smallest hole of {self.tag}. Resize it first.")
        else:
            shape = whole_numbers(draws, low.astype(np.int64), np.minimum(high, batch.sizes).astype(np.int64), 2)
        area = np.concatenate([draws.integers(batch.sizes - shape + 1, 2), shape * wanted[:, None]], axis=1)
        paint: tuple[float, ...] | np.ndarray | None = None
        if self.fill == "random_uniform":
            paint = draws.uniform(count=batch.channels)
            paint = np.floor(paint * 256) if batch.eight_bit else paint
        elif self.fill != "random":
            paint = self._fill(self.fill, batch)
        return Erase(area, paint, draws.bits(), uniform=True, on_masks=self.on_masks)
