"""Rotated boxes as CVAT writes them: the box before the turn, and the degrees, clockwise round its centre."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


def degrees_of(rotation: Any) -> float:
    """The turn that an attribute gives, or 0 if it gives none. Users make attributes of this name too."""
    try:
        return float(rotation) % 180
    except (TypeError, ValueError, OverflowError):
        return 0.0


def turned_outline(box: Sequence[float], degrees: float) -> list[float]:
    """The corners of an xyxy box after its turn, as x, y, x, y and so on."""
    left, top, right, bottom = box
    x, y = (left + right) / 2, (top + bottom) / 2
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = ((across - x, down - y) for across, down in ((left, top), (right, top), (right, bottom), (left, bottom)))
    return [value for dx, dy in offsets for value in (x + cos * dx - sin * dy, y + sin * dx + cos * dy)]


def upright(box: Sequence[float], degrees: float) -> Sequence[float]:
    """The upright box round a turned one. A box that is faulty stays as it is, to be reported."""
    if not (degrees and _is_sound(box)):
        return box
    return _box_round(np.array(turned_outline(box, degrees)).reshape(-1, 2))


def turned_with_outline(box: Sequence[float], degrees: float, segmentation: Any) -> tuple[Sequence[float], Any]:
    """The upright box and the `segmentation` of a turned COCO annotation.

    An outline or a mask of the object's own already lies on it. One that only repeats the box turns with it.
    """
    if not (segmentation and _is_sound(box)):
        return upright(box, degrees), segmentation
    try:
        points = np.concatenate([np.array(part, float).ravel() for part in segmentation]).reshape(-1, 2)
        own = _box_round(points)
    except (TypeError, ValueError, OverflowError):  # run lengths, from which the box was made
        return box, segmentation
    at_corners = np.minimum(np.abs(points - box[:2]), np.abs(points - box[2:])).max() < 0.51
    if at_corners and np.allclose(own, box, atol=0.51):
        return upright(box, degrees), [turned_outline(box, degrees)]
    return own, segmentation


def note_turned(count: int) -> list[str]:
    return [f"{count:,} rotated boxes are read as the upright box round them."] if count else []


def _is_sound(box: Sequence[float]) -> bool:
    return all(map(math.isfinite, box)) and box[0] < box[2] and box[1] < box[3]


def _box_round(points: np.ndarray) -> list[float]:
    return [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]
