"""What the host knows about a batch at one point of a pipeline."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

_SMALLEST_SIDE = 1e-3  # any thinner, and float32 corners can coincide, which detectors refuse
_CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]]
#: See `Geometric.map_points`.
PointMap = Callable[[np.ndarray, np.ndarray, "Geometry"], np.ndarray]


@dataclass(frozen=True, eq=False)
class Boxes:
    """The boxes of a batch.

    Args:
        xyxy: (boxes, 4) corners, in pixels.
        owner: Each box's sample. The boxes are in this order.
        number: Each box's place before any step dropped or repeated some.
        tile: After a mosaic, the tile that each box lies on.
    """

    xyxy: np.ndarray
    owner: np.ndarray
    number: np.ndarray
    tile: np.ndarray | None = None

    def keep(self, kept: np.ndarray) -> Boxes:
        tile = None if self.tile is None else self.tile[kept]
        return Boxes(self.xyxy[kept], self.owner[kept], self.number[kept], tile)


@dataclass(frozen=True, eq=False)
class Geometry:
    """Sizes, channels and boxes. Transforms read it to draw, and primitives move it.

    Args:
        sizes: (N, 2) heights and widths.
        channels: The number of channels of the images.
        eight_bit: Whether they are still 8-bit, and not floats.
        boxes: The boxes, if the source has some.
        classes: The number of classes for the mixing steps, or 0 if it is not known.
        from_files: Whether torchvision would hold these images in Pillow, which has its own `nearest`, grey and warp.
        name: What a message calls the sample at a place in the batch.
    """

    sizes: np.ndarray
    channels: int
    eight_bit: bool
    boxes: Boxes | None = None
    classes: int = 0
    from_files: bool = False
    name: Callable[[int], str] = "sample {}".format

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def heights(self) -> np.ndarray:
        return self.sizes[:, 0]

    @property
    def widths(self) -> np.ndarray:
        return self.sizes[:, 1]

    def moved(self, sizes: np.ndarray, map_points: PointMap) -> Geometry:
        """With new sizes, and each box round its mapped corners. Boxes are clipped, and those that vanish dropped."""
        if self.boxes is None:
            return replace(self, sizes=sizes)
        owner = self.boxes.owner
        corners = map_points(self.boxes.xyxy[:, _CORNERS], owner, self)
        moved = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
        clipped = moved.clip(0, sizes[owner][:, [1, 0, 1, 0]])
        before, after = moved[:, 2:] - moved[:, :2], clipped[:, 2:] - clipped[:, :2]
        # A sliver at the edge has vanished. An object that is merely small has not.
        kept = ((after >= 1) | ((after > before - 1e-6) & (after > _SMALLEST_SIDE))).all(axis=1)
        return replace(self, sizes=sizes, boxes=replace(self.boxes, xyxy=clipped).keep(kept))

    def part(self, chosen: np.ndarray) -> Geometry:
        """The samples for which `chosen` is true."""
        rows, boxes = np.flatnonzero(chosen), self.boxes
        if boxes is not None:
            boxes = boxes.keep(chosen[boxes.owner])
            boxes = replace(boxes, owner=np.searchsorted(rows, boxes.owner))
        return replace(self, sizes=self.sizes[rows], boxes=boxes, name=lambda place: self.name(int(rows[place])))

    def merged(self, chosen: np.ndarray, part: Geometry) -> Geometry:
        """With `part` put back in place of the `chosen` samples."""
        sizes, boxes = self.sizes.copy(), self.boxes
        sizes[chosen] = part.sizes
        if boxes is not None and part.boxes is not None:
            others = boxes.keep(~chosen[boxes.owner])
            boxes = Boxes(
                np.concatenate([others.xyxy, part.boxes.xyxy]),
                np.concatenate([others.owner, np.flatnonzero(chosen)[part.boxes.owner]]),
                np.concatenate([others.number, part.boxes.number]),
                None if others.tile is None else np.append(others.tile, np.asarray(part.boxes.tile)),
            )
            boxes = boxes.keep(np.argsort(boxes.owner, kind="stable"))
        return replace(self, sizes=sizes, boxes=boxes)
