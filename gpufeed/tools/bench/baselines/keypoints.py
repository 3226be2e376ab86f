"""Keypoints for libraries that only move points, and know neither their visibility nor left from right."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
import torch

from gpufeed.columns.keypoints import Keypoints
from gpufeed.recipes.recipe import Recipe

#: These go along with a sample's points, and show afterwards whether it has been mirrored.
_TRIANGLE = [[0, 0], [8, 0], [0, 8]]


class SamplePoints:
    """The keypoints of one sample: those of its objects, or its landmarks."""

    def __init__(self, column: Keypoints, sets: np.ndarray, height: int, width: int) -> None:
        self._points, self._mirrored = column.in_pixels(sets, np.array([[height, width]])), column.mirrored

    @classmethod
    def of(cls, recipe: Recipe, row: int, height: int, width: int) -> SamplePoints | None:
        group = recipe.groups[0]
        if group.points:
            return cls(cast(Keypoints, recipe.columns[group.points[0]]), np.array([row]), height, width)
        objects = recipe.objects(group)
        if objects is None or objects.keypoints is None:
            return None
        return cls(objects.keypoints, np.arange(objects.starts[row], objects.starts[row + 1]), height, width)

    @property
    def xy(self) -> np.ndarray:
        """What the library is given."""
        return np.concatenate([_TRIANGLE, self._points[..., :2].reshape(-1, 2)], dtype=np.float32)

    def finished(self, xy: Any, height: int, width: int) -> torch.Tensor:
        """(sets, K, 3), from what the library has made of `xy`."""
        xy, points = np.asarray(xy), self._points.astype(np.float32)
        points[..., :2] = xy[3:].reshape(*points.shape[:2], 2)
        inside = ((points[..., :2] >= 0) & (points[..., :2] < (width, height))).all(axis=2)
        points[~inside | (points[..., 2] == 0)] = 0
        is_mirrored = self._mirrored is not None and np.linalg.det(xy[1:3] - xy[0]) < 0
        return torch.from_numpy(points[:, self._mirrored] if is_mirrored else points)
