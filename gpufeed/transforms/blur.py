"""Blurs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.primitives import Average, Branch, Convolve, Geometry, Primitive
from gpufeed.transforms.arguments import BlurLimit, Degrees, Direction, KernelSize, Probability, Sigma
from gpufeed.transforms.base import Transform


@dataclass(frozen=True)
class GaussianBlur(Transform):
    """Blur with a Gaussian of random width.

    Unlike torchvision's, the kernel may be wider than the image.

    Args:
        kernel_size: (width, height), or one number for both. They are odd.
        sigma: The (lowest, highest) deviation in pixels, or one number for a fixed one.
    """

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
    """Average over a square of random size, as albumentations does.

    Args:
        blur_limit: The (smallest, largest) size in pixels, both odd, or the largest alone for a smallest of 3.
        p: The chance for each sample.
    """

    blur_limit: BlurLimit = (3, 7)
    p: Probability = 0.5
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return _averaging(self.blur_limit, self.p, draws, self._square)

    def _square(self, radius: np.ndarray, largest: int, draws: Draws) -> np.ndarray:
        near = np.abs(np.arange(-largest, largest + 1)) <= radius[:, None]
        return near[:, :, None] & near[:, None, :]


@dataclass(frozen=True)
class MotionBlur(Transform):
    """Average along a line of random length and angle, as albumentations does.

    Args:
        blur_limit: The (smallest, largest) size in pixels, both odd, or the largest alone for a smallest of 3.
        allow_shifted: Whether the line may miss the pixel's centre.
        angle_range: The (lowest, highest) angle, or one number d for (-d, d).
        direction_range: The (lowest, highest) bias towards one end of the line, from -1 to 1.
        p: The chance for each sample.
    """

    blur_limit: BlurLimit = (3, 7)
    allow_shifted: bool = True
    angle_range: Degrees = (0.0, 360.0)
    direction_range: Direction = (-1.0, 1.0)
    p: Probability = 0.5
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return _averaging(self.blur_limit, self.p, draws, self._line)

    def _line(self, radius: np.ndarray, largest: int, draws: Draws) -> np.ndarray:
        radius, angle = radius[:, None], np.radians(draws.uniform(*self.angle_range))[:, None]
        direction = draws.uniform(*self.direction_range)[:, None]
        start, end = -radius * (1 - direction.clip(min=0)), radius * (1 + direction.clip(max=0))
        along = start + (end - start) * np.minimum(np.arange(2 * largest + 1) / np.maximum(2 * radius, 1), 1)
        shifts = draws.uniform(-0.5, 0.5, 2).T[:, :, None] * radius * self.allow_shifted
        down, across = (
            largest - radius + np.rint(radius + along * slope + shift).clip(0, 2 * radius).astype(np.int64)
            for slope, shift in zip((np.sin(angle), np.cos(angle)), shifts, strict=True)
        )
        support = np.zeros((len(radius), 2 * largest + 1, 2 * largest + 1), bool)
        support[np.arange(len(radius))[:, None], down, across] = True
        return support


def _averaging(
    sizes: tuple[int, int], p: float, draws: Draws, support: Callable[[np.ndarray, int, Draws], np.ndarray]
) -> list[Primitive]:
    """`support` marks the neighbours to average, from each sample's radius and the largest that could be drawn."""
    chosen = draws.uniform() < p
    smallest, largest = (size // 2 for size in sizes)
    radius = smallest + draws.integers(largest - smallest + 1)
    return [Branch(chosen, (Average(support(radius, largest, draws)[chosen]),))]
