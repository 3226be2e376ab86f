"""Apply steps that were drawn for one picture to another that is a whole multiple of it in size."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from gpufeed.primitives.base import Branch, Primitive
from gpufeed.primitives.photometric import Erase
from gpufeed.primitives.spatial import Flip, Pad, Warp, Window
from gpufeed.primitives.tiles import Tiles

#: The fields of each primitive that count pixels.
_IN_PIXELS: dict[type[Primitive], tuple[str, ...]] = {
    Erase: ("area",),
    Flip: ("sizes",),
    Pad: ("margins",),
    Tiles: ("sizes", "area", "placed"),
    Warp: ("sizes",),
    Window: ("source", "scaled", "crop"),
}


def enlarged(steps: Iterable[Primitive], factor: int) -> list[Primitive]:
    """The steps of one field, for images whose sides are `factor` times as long."""
    return [_enlarged(step, factor) for step in steps]


def _enlarged(step: Primitive, factor: int) -> Primitive:
    if isinstance(step, Branch):
        return Branch(step.chosen, tuple(enlarged(step.steps, factor)))
    numbers = {name: getattr(step, name) for name in _IN_PIXELS.get(type(step), ())}
    changes: dict[str, Any] = {name: values * factor for name, values in numbers.items() if values is not None}
    if isinstance(step, Warp):
        units = np.array([factor, factor, 1])
        changes["matrix"] = step.matrix * units[: step.matrix.shape[1], None] / units
    return replace(step, **changes) if changes else step
