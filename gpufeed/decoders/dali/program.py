"""Split a program into the part that a DALI graph runs, as numbers to feed it, and the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gpufeed.primitives import Convert, Flip, Primitive, Window

# Where a filter overhangs the image, DALI repeats the edge and torchvision drops the taps. In smaller outputs than
# this, the border is a large enough share to move the mean by a level.
_SMALLEST_FILTERED = 64
# A resize can read its region from the whole image, which spares a copy. Its filter then sees the pixels just beyond
# the region's edge, which in a smaller one could move the mean by a level.
_SMALLEST_UNSLICED = 48


@dataclass(frozen=True)
class GraphSpec:
    """All that decides a graph's structure."""

    mode: str
    crops: bool = False
    #: The interpolation and whether it antialiases.
    resizes: tuple[str, bool] | None = None
    flips_vertically: bool = False
    #: With the dtype, mean, std and layout of the fused last step, the graph gives the finished batch.
    finish: tuple[torch.dtype, tuple[float, ...], tuple[float, ...], bool] | None = None


def graph_takes(steps: Sequence[Primitive], may_finish: bool) -> int:
    """How many of the leading `steps` DALI runs with torchvision's results."""
    count = int(bool(steps) and isinstance(steps[0], Window) and _matches(steps[0]))
    tail = list(steps[count:])
    if tail and isinstance(tail[0], Flip) and tail[0].transpose is None:
        tail.pop(0)
    last = tail[0] if len(tail) == 1 else None
    finishes = isinstance(last, Convert) and last.dtype in (torch.float32, torch.float16) and last.scaling != "none"
    return len(steps) if may_finish and finishes else count


def translate(
    steps: Sequence[Primitive], mode: str, count: int, regions: bool
) -> tuple[GraphSpec, dict[str, np.ndarray]]:
    """The graph for `steps`, which it must take whole, and its inputs for `count` samples.

    `regions` says whether its decoder can leave out what lies outside a window.
    """
    feed: dict[str, np.ndarray] = {}
    resizes, finish = None, None
    for step in steps:
        if isinstance(step, Window):
            feed |= _window_inputs(step, regions)
            resizes = (step.interpolation, step.antialias) if step.interpolation else None
        elif isinstance(step, Flip):
            flags = {"mirror": step.horizontal, "upside_down": step.vertical}
            feed |= {name: values.astype(np.int32) for name, values in flags.items() if values is not None}
        elif isinstance(step, Convert):
            mean, std = (tuple(255 * value for value in values) for values in (step.mean or (0,), step.std or (1,)))
            finish = step.dtype, mean, std, step.channels_last
            feed.setdefault("mirror", np.zeros(count, np.int32))
    return GraphSpec(mode, "anchor" in feed, resizes, "upside_down" in feed, finish), feed


def _matches(window: Window) -> bool:
    """DALI breaks ties between nearest pixels in its own way, and lacks the cubic that torch uses unfiltered."""
    small = window.scaled < _SMALLEST_FILTERED
    if window.interpolation == "bilinear":
        return not (window.antialias and (small & (window.scaled < window.source[:, 2:])).any())
    return window.interpolation is None or (window.interpolation == "bicubic" and window.antialias and not small.any())


def _window_inputs(window: Window, regions: bool) -> dict[str, np.ndarray]:
    """The smallest region to decode, and where in it the output's edges lie."""
    corner, extent = window.source[:, :2], window.source[:, 2:]
    if window.interpolation is None:
        return {"anchor": corner.astype(np.int32), "extent": extent.astype(np.int32)}
    scale = extent / window.scaled
    start, end = window.crop[:, :2] * scale, (window.crop[:, :2] + window.crop[:, 2:]) * scale
    size = window.crop[:, 2:].astype(np.float32)
    if not regions and min(extent.min(), window.scaled.min()) >= _SMALLEST_UNSLICED:
        return {"start": (corner + start).astype(np.float32), "end": (corner + end).astype(np.float32), "size": size}
    reach = 2 * np.maximum(scale, 1) + 1  # of the widest filter
    low, high = np.maximum(np.floor(start - reach), 0), np.minimum(np.ceil(end + reach), extent)
    return {
        "anchor": (corner + low).astype(np.int32),
        "extent": (high - low).astype(np.int32),
        "start": (start - low).astype(np.float32),
        "end": (end - low).astype(np.float32),
        "size": size,
    }
