"""Blurs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpufeed.primitives import Average, Branch, Convolve, Geometry, Primitive
from gpufeed.rng import Draws
from gpufeed.transforms.arguments import BlurLimit, Degrees, KernelSize, Probability, Sigma
from gpufeed.transforms.base import Transform


@dataclass(frozen=True)
class GaussianBlur(Transform):
    """Blur with a Gaussian of random `sigma`."""

    kernel_size: KernelSize
    sigma: Sigma = (0.1, 2.0)
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        sigma = draws.uniform(*self.sigma)[:, None]
        bells = (np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2) for size in self.kernel_size)
        horizontal, vertical = (bell / bell.sum(axis=1, keepdims=True) for bell in bells)
        return [Convolve(vertical, horizontal)]


@dataclass(frozen=True)
class Blur(Transform):
    """With probability `p`, average over a square of random odd size, as albumentations does."""

    blur_limit: BlurLimit = (3, 7)
    p: Probability = 0.5
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        chosen = draws.uniform() < self.p
        smallest, largest = (size // 2 for size in self.blur_limit)
        radius = smallest + draws.integers(largest - smallest + 1)
        return [Branch(chosen, (Average(self._support(radius, largest, draws)[chosen]),))]

    def _support(self, radius: np.ndarray, largest: int, draws: Draws) -> np.ndarray:
        near = np.abs(np.arange(-largest, largest + 1)) <= radius[:, None]
        return near[:, :, None] & near[:, None, :]


@dataclass(frozen=True)
class MotionBlur(Blur):
    """With probability `p`, average along a centred line of random odd length and random angle."""

    angle_range: Degrees = (0.0, 360.0)

    def _support(self, radius: np.ndarray, largest: int, draws: Draws) -> np.ndarray:
        angle = np.radians(draws.uniform(*self.angle_range))[:, None]
        # albumentations' points: twice as many as the line is long, rounded to pixels.
        last = 4 * radius[:, None] + 1
        along = radius[:, None] * (2 * np.minimum(np.arange(4 * largest + 2), last) / last - 1)
        down, across = (largest + np.rint(along * part).astype(np.int64) for part in (np.sin(angle), np.cos(angle)))
        support = np.zeros((len(radius), 2 * largest + 1, 2 * largest + 1), bool)
        support[np.arange(len(radius))[:, None], down, across] = True
        return support
