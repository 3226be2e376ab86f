"""Move keypoints through the steps that have been drawn for their images."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from gpufeed.errors import ConfigError
from gpufeed.primitives.base import Branch, Primitive, flattened, for_field, leaf
from gpufeed.primitives.geometry import Geometry
from gpufeed.primitives.spatial import Flip, Geometric, Warp

#: What rounding may take a point beyond the left or the top edge, in pixels.
_SLACK = 1e-6


def moved_keypoints(
    points: np.ndarray, sizes: np.ndarray, steps: Iterable[Primitive], mirrored: np.ndarray | None
) -> np.ndarray:
    """(M, K, 3) float32 points after `steps`, which have a row for each of the M sets, as have the images' `sizes`.

    A point that is invisible, or leaves its image at any step, becomes (0, 0, 0). A mirror puts the points in the order
    `mirrored`, and is refused without one.
    """
    points, sizes = points.astype(np.float64), sizes.copy()
    sides = sizes[:, None, ::-1]
    points[~((points[..., :2] >= 0) & (points[..., :2] <= sides)).all(axis=2)] = 0
    # Annotators' tools let a point lie on the far edge. It belongs to the last pixel.
    points[..., :2] = np.minimum(points[..., :2], np.nextafter(sides.astype(np.float32), np.float32(0)))
    for step, rows in _geometric(steps, len(points)):
        before, own = Geometry(sizes[rows], 0, False), points[rows]
        sizes[rows] = after = step.sizes_after(before)
        if isinstance(step, Flip):  # torchvision mirrors a keypoint as the number of a pixel: x becomes width - 1 - x
            own[..., :2] = step.map_points(own[..., :2], np.arange(len(own)), replace(before, sizes=before.sizes - 1))
        else:
            own[..., :2] = step.map_points(own[..., :2], np.arange(len(own)), before)
            own[~((own[..., :2] > -_SLACK) & (own[..., :2] < after[:, None, ::-1])).all(axis=2)] = 0
        if (swapped := _mirrors(step, len(own))).any():
            if mirrored is None:
                raise unknown_pairs("A step")
            own[swapped] = own[swapped][:, mirrored]
        points[rows] = np.maximum(own, 0)
    points[~(points[..., 2] > 0)] = 0
    return points.astype(np.float32)


def any_mirrors(steps: Iterable[Primitive], count: int) -> bool:
    """Whether one of these steps for `count` samples turns left into right for some."""
    return any(_mirrors(step, len(rows)).any() for step, rows in _geometric(steps, count))


def unknown_pairs(step: str) -> ConfigError:
    return ConfigError(
        f"{step} mirrors the image, but it is not known which keypoints trade places, as a left eye and a right eye "
        "do. Give them as `flip_pairs`, such as [[1, 2], [3, 4]], or [] if none do. Otherwise remove the step."
    )


def _geometric(steps: Iterable[Primitive], count: int) -> Iterator[tuple[Geometric, np.ndarray]]:
    """The steps that move pixels, each with the rows that it applies to."""
    for step in flattened(for_field(steps, "mask")):
        if isinstance(inner := leaf(step), Geometric):
            yield inner, step.chosen.nonzero()[0] if isinstance(step, Branch) else np.arange(count)


def _mirrors(step: Geometric, count: int) -> np.ndarray:
    """For which samples the step is a mirror. Two mirrors make a turn."""
    if isinstance(step, Warp):
        return np.linalg.det(step.matrix if step.matrix.shape[1] == 3 else step.matrix[:, :, :2]) < 0
    flags = (step.horizontal, step.vertical, step.transpose) if isinstance(step, Flip) else ()
    return sum((one for one in flags if one is not None), np.zeros(count, np.int64)) % 2 == 1
