"""Keypoints from a user's code."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gpufeed.columns.keypoints import Keypoints, with_visibility
from gpufeed.sources.fetching import WrongSample


def as_points(value: Any, name: str, like: tuple[int, ...] | None = None) -> np.ndarray:
    """(K, 3), or (M, K, 3) for several objects. `like` is the shape that another sample has given."""
    try:
        points = np.array(value.numpy(force=True) if isinstance(value, torch.Tensor) else value, np.float64)
    except (TypeError, ValueError):
        points = np.zeros(1)
    if like is not None and len(like) == 3 and not points.size:
        return np.zeros((0, *like[1:]), np.float32)
    if points.ndim not in (2, 3) or points.shape[-1] not in (2, 3) or not points.shape[-2]:
        raise WrongSample(
            f"its `{name}` is no array of K×2 or K×3 numbers. Return x, y and perhaps the visibility of each keypoint, "
            "or M such arrays as one."
        )
    if like is not None and (points.ndim, points.shape[-2]) != (len(like), like[-2]):
        raise WrongSample(
            f"its `{name}` has the shape {points.shape}, but other samples have {'M×' * (len(like) - 2)}{like[-2]} "
            "keypoints. Give all as many, with the visibility 0 or NaN for one that is not labelled."
        )
    return with_visibility(points)


def points_column(values: list[np.ndarray], mirrored: tuple[int, ...] | None) -> Keypoints:
    """The column of some samples' points, as `as_points` gives them."""
    order = None if mirrored is None else np.array(mirrored)
    if values[0].ndim == 2:
        return Keypoints(np.stack(values), order)
    return Keypoints(np.concatenate(values), order, np.cumsum([0, *map(len, values)]))
