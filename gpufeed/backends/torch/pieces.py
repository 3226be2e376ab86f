"""Cut a batch into pieces whose temporaries stay within a budget. A piece has at least one image."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpufeed import primitives
from gpufeed.backends.images import ImageBatch
from gpufeed.backends.torch.transfer import planes_apart
from gpufeed.primitives import Branch, Flip, Primitive, Warp, Window
from gpufeed.primitives.base import leaf
from gpufeed.primitives.spatial import whole_of

#: The steps whose result is the same if the axes are swapped before and after.
_ANY_WAY_UP = (primitives.Blend, primitives.Gray, primitives.Hue, primitives.ShiftHsv, primitives.Tone)
#: A step's temporaries for one pixel: copies of it, further bytes for each channel, and bytes besides.
_TEMPORARIES = {
    primitives.Average: (1, 10, 0),
    primitives.Blend: (1, 4, 6),
    primitives.Convert: (1, 4, 0),
    primitives.Convolve: (1, 17, 0),
    primitives.Erase: (1, 0, 1),
    primitives.Flip: (3, 0, 0),
    primitives.Gray: (1, 4, 8),
    primitives.Hue: (1, 4, 9),
    primitives.Lookup: (1, 16, 0),
    primitives.Noise: (0, 16, 1),
    primitives.Pad: (3, 0, 1),
    primitives.Reorder: (1, 0, 0),
    primitives.ShiftHsv: (1, 8, 24),
    primitives.Tone: (1, 12, 9),
    primitives.Window: (2, 0, 0),
}
_SHARPENING, _RESIZING = (1, 20, 1), (1, 4, 0)
_NEAREST_WARP, _WARP_BY_GRID, _WARP_BY_TAPS = (3, 0, 44), (0, 12, 36), (0, 16, 136)


def lying_down(images: ImageBatch, steps: Sequence[Primitive]) -> tuple[ImageBatch, list[Primitive]]:
    """An equal program that changes the colours of upright images on their side, before a window is cut from them.

    Padded to one size, upright and wide photos together would take twice the memory.
    """
    count = len(list(itertools.takewhile(lambda step: isinstance(leaf(step), _ANY_WAY_UP), steps)))
    upright = images.sizes[:, 0] > images.sizes[:, 1]
    if not 0 < count < len(steps) or not isinstance(window := steps[count], Window) or upright.all() == upright.any():
        return images, list(steps)
    turn = Flip(transpose=upright)
    cut = Window.cropping(np.where(upright[:, None], window.source[:, [1, 0, 3, 2]], window.source))
    rest = replace(window, source=whole_of(window.source[:, 2:]))
    return images.flipped(turn), [*steps[:count], cut, turn, rest, *steps[count + 1 :]]


def pieces(steps: Sequence[Primitive], images: ImageBatch, out: ImageBatch, budget: int) -> Iterator[slice]:
    """Runs of samples whose temporaries stay within `budget` bytes, or single ones."""
    sides, weights = zip(*_stages(steps, images, out), strict=True)
    sizes, costs, start = np.array(sides), np.array([np.full(len(images), weight) for weight in weights]), 0
    while start < len(images):
        reach = slice(start, start + budget // int((sizes[:, start].prod(axis=1) * costs.min(axis=1)).max()) + 1)
        needs = np.maximum.accumulate(sizes[:, reach], axis=1).prod(axis=2) * costs[:, reach].cumsum(axis=1)
        end = start + max(int((needs.max(axis=0) <= budget).sum()), 1)
        yield slice(start, end)
        start = end


def _stages(steps: Sequence[Primitive], images: ImageBatch, out: ImageBatch) -> Iterator[tuple[np.ndarray, Any]]:
    """For the gathering, each step and the scattering: the sizes that it works at, and each sample's bytes a pixel."""
    yield images.sizes, _index_bytes(images) + 2 * images.dtype.itemsize * images.channels
    before, itemsize = images.geometry, images.dtype.itemsize
    for step in steps:
        after = step.move(before)
        sizes = np.maximum(before.sizes, after.sizes)
        if isinstance(inner := leaf(step), Window) and inner.interpolates:  # a copy with the new width lies beside it
            sizes[:, 1] += after.widths
        yield sizes, _cost(step, max(before.channels, after.channels), itemsize)
        before, itemsize = after, itemsize if after.eight_bit else max(itemsize, 4)
    held, cast = itemsize * out.channels, out.dtype.itemsize * out.channels * (out.dtype.itemsize != itemsize)
    yield out.sizes, held if out.is_uniform else 2 * held + max(held, _index_bytes(out) + cast)


def _index_bytes(images: ImageBatch) -> int:
    """Ragged images move by an int64 for each pixel, or for each value if their planes lie unequally far apart."""
    return 0 if images.is_uniform else 8 * (images.channels if planes_apart(images) is None else 1)


def _cost(step: Primitive, channels: int, itemsize: int) -> Any:
    """With the image itself, and the copy that a Branch takes of its samples."""
    copies, by_channel, besides = _temporaries(leaf(step))
    held, own = itemsize * channels, (copies * itemsize + by_channel) * channels + besides
    return held + step.chosen * (held + own) if isinstance(step, Branch) else held + own


def _temporaries(step: Primitive) -> tuple[int, int, int]:
    if isinstance(step, Warp):
        if step.interpolation == "nearest":
            return _NEAREST_WARP
        return _WARP_BY_TAPS if step.border or step.cubic else _WARP_BY_GRID
    if isinstance(step, Window) and step.interpolates:
        return _RESIZING
    if isinstance(step, primitives.Erase) and step.value is None:
        return _TEMPORARIES[primitives.Noise]
    return _SHARPENING if isinstance(step, primitives.Blend) and step.sharpens else _TEMPORARIES[type(step)]
