"""Transforms that add noise or hide pixels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.primitives import Convert, Erase, Geometry, Noise, Primitive
from gpufeed.transforms.arguments import AreaRange, NonNegative, Number, Numbers, Probability, Range
from gpufeed.transforms.base import Transform
from gpufeed.transforms.crop import first_fitting, random_shapes


@dataclass(frozen=True)
class GaussianNoise(Transform):
    """Add normal noise.

    Without `clip`, torchvision lets 8-bit pixels wrap around. Here they become floats first.

    Args:
        mean: On the scale where white, or the loudest sound, is 1.
        sigma: The deviation, on that scale.
        clip: Whether the result is kept between black and white. Without it the image becomes float. Sound is kept
            between -1 and 1, unless it has been normalized or is a spectrogram.
    """

    mean: Number = 0.0
    sigma: NonNegative = 0.1
    clip: bool = True
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        noise = Noise(draws.bits(), self.mean, self.sigma, self.clip)
        return [Convert(), noise] if batch.eight_bit and not self.clip else [noise]


@dataclass(frozen=True)
class RandomErasing(Transform):
    """Paint a random rectangle.

    With `value="random"`, torchvision lets 8-bit pixels wrap around. Here they become floats first.

    Args:
        p: The chance for each sample.
        scale: Its (lowest, highest) share of the area.
        ratio: Its (lowest, highest) height over width.
        value: One number, one for each channel, or "random" for normal noise, with which the image becomes float.
        inplace: Accepted as in torchvision. It has no effect.
    """

    p: Probability = 0.5
    scale: AreaRange = (0.02, 0.33)
    ratio: Range = (0.3, 3.3)
    value: Literal["random"] | Numbers = 0.0
    inplace: bool = False
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        tried = random_shapes(batch, draws, self.scale, self.ratio)
        shape, found = first_fitting(tried, tried < batch.sizes[:, None])
        shape = shape * (found & (draws.uniform() < self.p))[:, None]
        area = np.concatenate([draws.integers(batch.sizes - shape + 1, 2), shape], axis=1)
        if self.value != "random":
            return [Erase(area, self._fill(self.value, batch, "value"), draws.bits())]
        erase = Erase(area, None, draws.bits())
        return [Convert(), erase] if batch.eight_bit else [erase]
