"""Perspectives."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.primitives import Branch, Geometry, Primitive, Warp
from gpufeed.transforms.arguments import Numbers, Probability, WarpInterpolation
from gpufeed.transforms.base import Transform

#: (x, y), clockwise from the top left.
_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


@dataclass(frozen=True)
class RandomPerspective(Transform):
    """Move each corner inwards at random, as if the image were seen at an angle.

    If three corners fall in a line, the image stays as it is.

    Args:
        distortion_scale: How far a corner may move, as a share of half of each side.
        p: The chance for each sample.
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: The image's value where the canvas is uncovered: one number, or one for each channel.
    """

    distortion_scale: Probability = 0.5
    p: Probability = 0.5
    interpolation: WarpInterpolation = "bilinear"
    fill: Numbers = 0
    needs = "pixels"
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        chosen, sides = draws.uniform() < self.p, batch.sizes[:, None, ::-1]
        reach = (self.distortion_scale * (sides // 2)).astype(np.int64)
        moves = draws.integers(np.tile(reach[:, 0], 4) + 1, 8).reshape(-1, 4, 2)
        corners = _CORNERS * (sides - 1) + (1 - 2 * _CORNERS) * moves
        edges = np.roll(corners, -1, axis=1) - corners
        chosen &= _cross(edges, np.roll(edges, -1, axis=1)).all(axis=1)  # no perspective puts three corners in a line
        matrix = _onto(corners[chosen].astype(np.float64))
        matrix[:, :, :2] /= sides[chosen] - 1
        fill = self._fill(self.fill, batch)
        warp = Warp(matrix, batch.sizes[chosen], self.interpolation, fill, as_pillow=batch.from_files)
        return [Branch(chosen, (warp,))]


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


def _onto(corners: np.ndarray) -> np.ndarray:
    """(N, 3, 3) matrices that take the corners of the unit square to `corners`."""
    start, right, far, below = np.concatenate([corners, np.ones((len(corners), 4, 1))], axis=2).transpose(1, 0, 2)
    # As homogeneous points, the far corner is a sum of the three others, whose weights are their scales.
    weights = np.linalg.solve(np.stack([right, below, -start], axis=2), far[:, :, None])
    right, below, start = right * weights[:, 0], below * weights[:, 1], start * weights[:, 2]
    return np.stack([right - start, below - start, start], axis=2)
