"""Transforms of colour and value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gpufeed.base.rng import Draws
from gpufeed.primitives import Blend, Branch, Convert, Geometry, Gray, Hue, Primitive
from gpufeed.primitives.photometric import Dull
from gpufeed.transforms.arguments import Deviations, Factor, HueShift, Numbers, Probability
from gpufeed.transforms.base import Transform


@dataclass(frozen=True)
class Normalize(Transform):
    """(x - mean) / std for each channel, after 8-bit pixels are scaled to [0, 1]."""

    mean: Numbers
    std: Deviations
    inplace: bool = False
    leaves_eight_bits = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [
            Convert(mean=self._per_channel(self.mean, "mean", batch), std=self._per_channel(self.std, "std", batch))
        ]


@dataclass(frozen=True)
class ColorJitter(Transform):
    """Change brightness, contrast, saturation and HSV hue at random, in a random order."""

    brightness: Factor | None = None
    contrast: Factor | None = None
    saturation: Factor | None = None
    hue: HueShift | None = None
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._need_colour(batch)
        changes: list[Primitive] = []
        blends: dict[Dull, Factor] = {"black": self.brightness, "mean": self.contrast, "gray": self.saturation}
        for towards, factors in blends.items():
            if factors not in (None, (1, 1)):
                changes.append(Blend(draws.uniform(*factors), towards))
        if self.hue and any(self.hue):
            changes.append(Hue(draws.uniform(*self.hue)))
        order = draws.uniform(count=len(changes)).argsort(axis=1)
        return [
            Branch(chosen := turn == number, (change.take(chosen),))
            for turn in order.T
            for number, change in enumerate(changes)
        ]


@dataclass(frozen=True)
class Grayscale(Transform):
    """Convert to grey, in one channel or three."""

    num_output_channels: Literal[1, 3] = 1

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._need_colour(batch)
        return [Gray(self.num_output_channels, batch.from_files)]


@dataclass(frozen=True)
class RandomGrayscale(Transform):
    """Convert to grey with probability `p`, keeping the number of channels."""

    p: Probability = 0.1
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._need_colour(batch)
        return [Branch(draws.uniform() < self.p, (Gray(batch.channels, batch.from_files),))]
