"""Keep the precision of a map whose mean dwarfs its deviation, as with Unix times or map coordinates.

Steps work in float32, which would round such values together before `normalize` sees them. So the mean is taken off
as they are read. That is the same to every step before `normalize`, except for padding.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.columns import Column
from gpufeed.errors import ConfigError, GpufeedError
from gpufeed.primitives import Geometry, Pad, Warp
from gpufeed.primitives.base import flattened, leaf
from gpufeed.sources.arrays.centred import centred
from gpufeed.transforms.base import Transform, flatten, lower_all
from gpufeed.transforms.map_scaling import NormalizeMap

#: With a mean of up to this many deviations, float32 is off by less than a thousandth of one.
_MOST_DEVIATIONS = 2**12
#: How many samples are drawn to see whether random steps pad.
_TRIES = 256


def needs_centring(step: NormalizeMap, is_fitted: bool) -> bool:
    """A fitted deviation of exactly 1 stands for a constant channel, which has nothing to lose."""
    mean, std = np.broadcast_arrays(step.mean, step.std)
    return bool(((np.abs(mean) > _MOST_DEVIATIONS * np.abs(std)) & ~(is_fitted & (std == 1))).any())


def with_centring(column: Any, steps: Sequence[Transform], number: int, step: NormalizeMap) -> tuple[Column, Transform]:
    """The column and the `step` that together give what `step` should, where it is number `number` of `steps`."""
    centres, fill = step.mean, column.fill
    before, after = _padding(column, steps, number) if math.isfinite(fill) else (False, False)
    if before:  # a column has one fill, for all its channels and all steps
        centres = (float(np.mean(step.mean)),)
        fill -= centres[0]
    rest = replace(step, mean=tuple(np.subtract(step.mean, centres).tolist()))
    if before and (after or needs_centring(rest, is_fitted=False)):
        raise ConfigError(
            f"normalize: the values of {step.field!r} vary so little around their mean that float32 would blur them in "
            "the steps before it, which pad. Move it to the top of the steps."
        )
    return centred(column, step.field, centres, fill), rest


def _padding(column: Column, steps: Sequence[Transform], number: int) -> tuple[bool, bool]:
    """Whether the steps before step `number` may pad, and whether those after it may."""
    assert column.spec is not None
    batch = Geometry(np.array([column.spec.size or (512, 512)] * _TRIES), 3, True)
    pads = [False] * len(steps)
    for at, outer in enumerate(steps):
        for step in flatten([outer]):
            if step.needs in ("pixels", "image") and not step.children():
                with contextlib.suppress(GpufeedError):  # it is for other images than these
                    lowered, batch = lower_all([step], batch, Draws(0, np.arange(_TRIES)), limited=False)
                    pads[at] |= any(isinstance(leaf(one), Pad | Warp) for one in flattened(lowered))
    return any(pads[:number]), any(pads[number:])
