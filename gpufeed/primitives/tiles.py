"""The primitive of a mosaic, which makes each result of several samples."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpufeed.primitives.base import Primitive
from gpufeed.primitives.geometry import Boxes, Geometry
from gpufeed.primitives.spatial import PHOTOS, Pad, Warp, Window, whole_of

#: No filter of a warp reads further than this many pixels from its place.
_REACH = 3


@dataclass(frozen=True, eq=False)
class Tiles(Primitive):
    """Cover a canvas for each sample with tiles, each of which shows one of the batch's images.

    No backend sees it, as `steps` says in crops and margins what each tile is. It has a row for each tile, so it
    cannot be taken for some of the samples.

    Args:
        sizes: (N, 2) sizes of the canvases.
        canvas: (T,) each tile's canvas, in rising order.
        area: (T, 4) the rectangle that it covers there, which may be empty.
        source: (T,) the sample that it shows.
        placed: (T, 4) where that whole image would lie on the canvas.
        fill: The value where a tile reaches beyond its image.
    """

    sizes: np.ndarray
    canvas: np.ndarray
    area: np.ndarray
    source: np.ndarray
    placed: np.ndarray
    fill: tuple[float, ...] = (0,)

    def move(self, batch: Geometry) -> Geometry:
        if batch.boxes is None:
            return replace(batch, sizes=self.sizes)
        starts = batch.boxes.owner.searchsorted(np.arange(len(batch) + 1))
        copied, tile = members(starts, self.source)
        boxes = Boxes(batch.boxes.xyxy[copied], tile, batch.boxes.number[copied], tile)
        shift = (self.placed - self.area)[:, None, 1::-1]
        tiles = replace(batch, boxes=boxes).moved(self.area[:, 2:], lambda points, owner, _: points + shift[owner])
        assert tiles.boxes is not None
        boxes, tile = tiles.boxes, tiles.boxes.owner
        boxes = replace(boxes, xyxy=boxes.xyxy + self.area[tile][:, [1, 0, 1, 0]], owner=self.canvas[tile])
        return replace(batch, sizes=self.sizes, boxes=boxes)

    def on(self, kind: str, fill: float) -> Tiles:
        return self if kind in PHOTOS else replace(self, fill=(fill,))

    def steps(self, tiles: np.ndarray, on_canvas: bool = False) -> list[Primitive]:
        """What makes these `tiles` of their images, or with `on_canvas` a whole canvas that has only that tile."""
        placed, area = self.placed[tiles], self.area[tiles]
        wanted = whole_of(self.sizes[self.canvas[tiles]]) if on_canvas else area
        # A window cannot be empty, so of an image that misses its tile the nearest pixel is kept, and then cut off.
        low = area[:, :2].clip(placed[:, :2], _ends(placed) - 1)
        high = _ends(area).clip(low + 1, _ends(placed))
        before, after = np.maximum(low - wanted[:, :2], 0), np.maximum(_ends(wanted) - high, 0)
        return [
            Window.cropping(np.hstack([low - placed[:, :2], high - low])),
            Pad(np.hstack([before[:, ::-1], after[:, ::-1]]), self.fill),
            Window.cropping(np.hstack([wanted[:, :2] - low + before, wanted[:, 2:]])),
        ]

    def narrowed_to(self, warp: Warp) -> tuple[Tiles, Warp]:
        """An equal pair of steps, in which the canvases hold only what a following `warp` reads of them."""
        if warp.matrix.shape[1] == 3 or warp.border not in (None, "constant"):
            return self, warp
        linear, shift = warp.matrix[:, :, :2], warp.matrix[:, :, 2:]
        corners = warp.sizes[:, ::-1, None] * np.array([[0, 0, 1, 1], [0, 1, 0, 1]])
        read = np.linalg.solve(linear, corners - shift)[:, ::-1]
        low = np.floor(read.min(axis=2) - _REACH).clip(0, self.sizes - 1).astype(np.int64)
        high = np.ceil(read.max(axis=2) + _REACH).clip(low + 1, self.sizes).astype(np.int64)
        corner, size = low[self.canvas], (high - low)[self.canvas]
        start, end = ((edge - corner).clip(0, size) for edge in (self.area[:, :2], _ends(self.area)))
        placed = np.hstack([self.placed[:, :2] - corner, self.placed[:, 2:]])
        return (
            replace(self, sizes=high - low, area=np.hstack([start, end - start]), placed=placed),
            replace(warp, matrix=np.concatenate([linear, shift + linear @ low[:, ::-1, None]], axis=2)),
        )


def members(starts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where row i owns the items `starts[i]` to `starts[i + 1]`: those of `rows`, and each one's place in `rows`."""
    firsts, counts = starts[rows], starts[rows + 1] - starts[rows]
    owner = np.repeat(np.arange(len(rows)), counts)
    return (firsts - (counts.cumsum() - counts))[owner] + np.arange(len(owner)), owner


def _ends(rectangles: np.ndarray) -> np.ndarray:
    return rectangles[:, :2] + rectangles[:, 2:]
