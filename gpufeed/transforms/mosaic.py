"""Four images on one canvas."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.primitives import Geometry, Primitive
from gpufeed.primitives.spatial import whole_of
from gpufeed.primitives.tiles import Tiles
from gpufeed.transforms.arguments import Numbers, Probability, Size
from gpufeed.transforms.base import Transform

#: For each quarter of a canvas, whether it lies below the centre, and whether to the right of it.
_QUARTERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)


@dataclass(frozen=True)
class Mosaic(Transform):
    """Set each sample and three others of its batch round a random centre, with their boxes, masks and keypoints.

    The images keep their size, and each touches the centre with a corner. The centre lies in the middle half of each
    side, and what reaches beyond the canvas is cut off.

    `image_id`, `index` and `path` stay the sample's own. A label or a caption would describe only a quarter of the
    canvas, and so is refused. `pipeline[i]` has no batch, and takes the three others from the whole source.

    A pipeline has at most one mosaic, which cannot stand inside another step. If RandomAffine follows directly, only
    the part of the canvas that it reads is made.

    Args:
        size: The canvas: (height, width), or one number for a square.
        p: The chance for each sample. The others stay as they are, at their own size.
        fill: The image's value where the canvas is uncovered: one number, or one for each channel. By default the
            grey 114, or 114/255 for floats.
    """

    size: Size
    p: Probability = 1.0
    fill: Numbers | None = None
    needs = "pixels"
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        count, size = len(batch), np.array(self.size)
        chosen = draws.uniform() < self.p
        centre = (draws.uniform(0.25, 0.75, 2) * size).astype(np.int64)[:, None]
        source = np.take_along_axis(_with_partners(count, draws), draws.bits(4).argsort(axis=1), axis=1)
        source[~chosen, 0] = np.flatnonzero(~chosen)
        shown = batch.sizes[source]
        area = np.concatenate([centre * _QUARTERS, np.where(_QUARTERS, size - centre, centre)], axis=2)
        placed = np.concatenate([centre - shown * ~_QUARTERS, shown], axis=2)
        # A sample that is left alone is one tile, on a canvas of its own size.
        area[~chosen, 0] = placed[~chosen, 0] = whole_of(batch.sizes[~chosen])
        used = chosen[:, None] | (np.arange(4) == 0)
        sizes = np.where(chosen[:, None], size, batch.sizes)
        fill = self._fill(self.fill or grey(batch.eight_bit), batch)
        return [Tiles(sizes, used.nonzero()[0], area[used], source[used], placed[used], fill)]


def grey(eight_bit: bool) -> tuple[float]:
    return (114 if eight_bit else 114 / 255,)


def _with_partners(count: int, draws: Draws) -> np.ndarray:
    """(N, 4): each sample and three different others. A batch of fewer than four repeats its samples."""
    ahead = np.zeros((count, 4), np.int64)
    for number in range(1, 4):
        free = draws.integers(count - number)
        for taken in np.sort(ahead[:, :number], axis=1).T:
            free += free >= taken
        ahead[:, number] = free if count >= 4 else number
    return (np.arange(count)[:, None] + ahead) % max(count, 1)
