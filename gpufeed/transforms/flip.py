"""Mirrors and quarter turns."""

from __future__ import annotations

from dataclasses import dataclass

from gpufeed.base.rng import Draws
from gpufeed.primitives import Flip, Geometry, Primitive
from gpufeed.transforms.arguments import Probability
from gpufeed.transforms.base import Transform


@dataclass(frozen=True)
class RandomHorizontalFlip(Transform):
    """Mirror left and right with probability `p`."""

    p: Probability = 0.5
    needs = "pixels"
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [Flip(horizontal=draws.uniform() < self.p, sizes=batch.sizes)]


@dataclass(frozen=True)
class RandomVerticalFlip(Transform):
    """Mirror top and bottom with probability `p`."""

    p: Probability = 0.5
    needs = "pixels"
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [Flip(vertical=draws.uniform() < self.p, sizes=batch.sizes)]


@dataclass(frozen=True)
class RandomRotate90(Transform):
    """With probability `p`, turn by 0, 90, 180 or 270 degrees, as albumentations does."""

    p: Probability = 1.0
    needs = "pixels"
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        turns = draws.integers(4) * (draws.uniform() < self.p)  # anticlockwise
        return [Flip(horizontal=turns >= 2, vertical=(turns == 1) | (turns == 2), transpose=turns % 2 == 1)]
