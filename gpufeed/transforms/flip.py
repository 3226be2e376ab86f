"""Mirrors and quarter turns."""

from __future__ import annotations

from dataclasses import dataclass

from gpufeed.base.rng import Draws
from gpufeed.primitives import Flip, Geometry, Primitive
from gpufeed.transforms.arguments import Probability
from gpufeed.transforms.base import Transform


@dataclass(frozen=True)
class RandomHorizontalFlip(Transform):
    """Mirror left and right.

    Args:
        p: The chance for each sample.
    """

    p: Probability = 0.5
    needs = "pixels"
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [Flip(horizontal=draws.uniform() < self.p, sizes=batch.sizes)]


@dataclass(frozen=True)
class RandomVerticalFlip(Transform):
    """Mirror top and bottom.

    Args:
        p: The chance for each sample.
    """

    p: Probability = 0.5
    needs = "pixels"
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [Flip(vertical=draws.uniform() < self.p, sizes=batch.sizes)]


@dataclass(frozen=True)
class RandomRotate90(Transform):
    """Turn by 0, 90, 180 or 270 degrees, as albumentations does.

    That swaps the sides of some images. If they are not square, resize or crop after it.

    Args:
        p: The chance that a sample draws one of the four.
    """

    p: Probability = 1.0
    needs = "pixels"
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        turns = draws.integers(4) * (draws.uniform() < self.p)  # anticlockwise
        return [Flip(horizontal=turns >= 2, vertical=(turns == 1) | (turns == 2), transpose=turns % 2 == 1)]
