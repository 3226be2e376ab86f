"""What `normalize` becomes for a named map, and the statistics that it is fitted with."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.primitives import Convert, Geometry, Primitive
from gpufeed.primitives.base import OnField
from gpufeed.transforms.base import Transform
from gpufeed.transforms.standardize import one_if_constant


@dataclass(frozen=True)
class NormalizeMap(Transform):
    """A recipe's step for `Normalize(field=...)`, once its numbers are known."""

    field: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    #: Whether 8-bit values are first scaled to [0, 1], as those of a pair's target are.
    scales: bool = False
    tag = "normalize"
    needs = "nothing"
    leaves_eight_bits = _alike_for_all = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [OnField(self.field, Convert(mean=self.mean, std=self.std, scaling="divide" if self.scales else "none"))]


class Moments:
    """Each channel's count, mean and summed squared deviation, without values that are not finite."""

    def __init__(self, values: np.ndarray) -> None:
        """`values` has a row for each channel."""
        finite = np.isfinite(values)
        values, self.count = values.astype(np.float64), finite.sum(axis=1)
        gaps = None if finite.all() else ~finite
        if gaps is not None:
            values[gaps] = 0
        self.mean = values.sum(axis=1) / np.maximum(self.count, 1)
        values -= self.mean[:, None]
        if gaps is not None:
            values[gaps] = 0
        rest = values.sum(axis=1) / np.maximum(self.count, 1)  # what the long sum has rounded away
        self.mean += rest
        self.squares = np.maximum(np.einsum("ij,ij->i", values, values) - self.count * rest**2, 0)

    @staticmethod
    def statistics(parts: Iterable[Moments]) -> dict[str, list[float]]:
        """The mean and population deviation of all parts together. A constant channel gets the deviation 1."""
        counts, means, squares = map(np.array, zip(*((one.count, one.mean, one.squares) for one in parts), strict=True))
        total = np.maximum(counts.sum(axis=0), 1)
        mean = (counts * means).sum(axis=0) / total
        mean += (counts * (means - mean)).sum(axis=0) / total
        std = np.sqrt((squares + counts * (means - mean) ** 2).sum(axis=0) / total)
        return {"mean": mean.tolist(), "std": one_if_constant(std, mean).tolist()}
