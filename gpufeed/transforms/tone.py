"""Tone curves and sharpening."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field

from gpufeed.base.rng import Draws
from gpufeed.base.spec import no_flag
from gpufeed.errors import ConfigError
from gpufeed.primitives import Blend, Branch, Geometry, Primitive, Tone
from gpufeed.transforms.arguments import NonNegative, Probability
from gpufeed.transforms.base import Transform


class _ByChance(Transform):
    """A fixed change that a sample gets with the chance `p`. If that is 0 or 1, the cache can keep the result."""

    p: float

    @property
    def random(self) -> bool:  # type: ignore[override]
        return 0 < self.p < 1

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        chosen = draws.uniform() < self.p
        return [Branch(chosen, (self._for_all(batch).take(chosen),))]

    def _for_all(self, batch: Geometry) -> Primitive:
        raise NotImplementedError


@dataclass(frozen=True)
class RandomInvert(_ByChance):
    """Give the negative of an image.

    Args:
        p: The chance for each sample.
    """

    p: Probability = 0.5

    def _for_all(self, batch: Geometry) -> Primitive:
        return Tone("solarize", np.full(len(batch), -math.inf))


@dataclass(frozen=True)
class RandomSolarize(_ByChance):
    """Invert the values from `threshold` upwards.

    On 8-bit pixels, a `threshold` between 0 and 1 is an error. torchvision would invert all but black.

    Args:
        threshold: On the image's own scale: up to 255 for 8-bit pixels, and up to 1 for floats.
        p: The chance for each sample.
    """

    threshold: NonNegative
    p: Probability = 0.5

    def _for_all(self, batch: Geometry) -> Primitive:
        if 0 < self.threshold < 1 if batch.eight_bit else self.threshold > 1:
            kind, meant = ("8-bit", self.threshold * 255) if batch.eight_bit else ("floats", self.threshold / 255)
            raise ConfigError(
                f"{self.tag}: `threshold` is {self.threshold:g}, but the images are {kind} here. Give {meant:.3g}.",
                key="threshold",
            )
        share = self.threshold / (255 if batch.eight_bit else 1)
        return Tone("solarize", np.full(len(batch), share))


@dataclass(frozen=True)
class RandomPosterize(_ByChance):
    """Keep only the highest bits of each value.

    Args:
        bits: How many to keep, from 0 to 8.
        p: The chance for each sample.
    """

    bits: Annotated[int, Field(ge=0, le=8), BeforeValidator(no_flag)]
    p: Probability = 0.5

    def _for_all(self, batch: Geometry) -> Primitive:
        return Tone("posterize", np.full(len(batch), float(self.bits)))


@dataclass(frozen=True)
class RandomAutocontrast(_ByChance):
    """Stretch each channel, so that its darkest value becomes black and its brightest white.

    Args:
        p: The chance for each sample.
    """

    p: Probability = 0.5

    def _for_all(self, batch: Geometry) -> Primitive:
        return Tone("autocontrast", np.zeros(len(batch)))


@dataclass(frozen=True)
class RandomEqualize(_ByChance):
    """Flatten each channel's histogram.

    Args:
        p: The chance for each sample.
    """

    p: Probability = 0.5

    def _for_all(self, batch: Geometry) -> Primitive:
        return Tone("equalize", np.zeros(len(batch)))


@dataclass(frozen=True)
class RandomAdjustSharpness(_ByChance):
    """Sharpen or soften.

    Args:
        sharpness_factor: 0 gives a smoothed image, 1 the same, and 2 a sharper one.
        p: The chance for each sample.
    """

    sharpness_factor: NonNegative
    p: Probability = 0.5

    def _for_all(self, batch: Geometry) -> Primitive:
        return Blend(np.full(len(batch), self.sharpness_factor), "smooth")
