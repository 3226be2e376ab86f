"""Points on images, which follow the geometric steps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from gpufeed.columns.base import Column, SampleSpec


@dataclass(frozen=True, eq=False)
class Keypoints(Column):
    """A set of K points for each row, or any number of such sets."""

    #: (sets, K, 3): x, y and visibility, which is 0 for a point that is not to be learned.
    points: np.ndarray
    #: (K,) the order in which a mirror leaves the points, if that is known.
    mirrored: np.ndarray | None
    #: If rows differ in their number of sets: row i owns the sets `starts[i]` to `starts[i + 1]`.
    starts: np.ndarray | None = None
    #: Whether x and y are shares of the image's sides, and not pixels.
    relative: bool = False
    #: Where they come from a table: the column of each x and y.
    names: tuple[str, ...] = ()
    kind = "keypoints"

    @property
    def spec(self) -> SampleSpec:
        several = () if self.starts is None else (None,)
        return SampleSpec(torch.float32, (*several, *self.points.shape[1:]))

    def in_pixels(self, sets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Some sets, whose images have these `sizes`."""
        points = self.points[sets].astype(np.float64)
        if self.relative:
            points[..., :2] *= sizes[:, None, ::-1]
        return points


def with_visibility(points: np.ndarray) -> np.ndarray:
    """float32 x, y and visibility, which is 1 if they have none, and 0 for a point that lacks a number."""
    whole = np.ones((*points.shape[:-1], 3), np.float32)
    whole[..., : points.shape[-1]] = points
    whole[~np.isfinite(whole).all(axis=-1)] = 0
    return whole
