"""Primitives that move pixels, and with them maps, masks and boxes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpufeed.primitives.base import Primitive, all_equal
from gpufeed.primitives.geometry import Geometry

_XYXY = [1, 0, 1, 0]  # from (y, x) to a box's order


def whole_of(sizes: np.ndarray) -> np.ndarray:
    """The rectangles (top, left, height, width) that cover images of these sizes."""
    return np.concatenate([np.zeros_like(sizes), sizes], axis=1)


@dataclass(frozen=True, eq=False)
class Window(Primitive):
    """Cut out `source`, resize it to `scaled`, and keep `crop` of that. Rectangles are (top, left, height, width)."""

    source: np.ndarray
    scaled: np.ndarray
    crop: np.ndarray
    #: One of torch's modes, "pillow-nearest" or "opencv-nearest". None for a plain crop, which `source` describes.
    interpolation: str | None = None
    antialias: bool = True

    @classmethod
    def cropping(cls, source: np.ndarray) -> Window:
        return cls(source, source[:, 2:], whole_of(source[:, 2:]))

    @classmethod
    def resizing(cls, batch: Geometry, scaled: np.ndarray, interpolation: str, antialias: bool | None) -> Window:
        if batch.from_files and interpolation.startswith("nearest"):
            interpolation = "pillow-nearest"
        scaled = np.broadcast_to(np.maximum(scaled, 1), batch.sizes.shape).astype(np.int64)
        return cls(whole_of(batch.sizes), scaled, whole_of(scaled), interpolation, bool(antialias))

    @property
    def interpolates(self) -> bool:
        return self.interpolation in ("bilinear", "bicubic")

    def move(self, batch: Geometry) -> Geometry:
        def boxes(xyxy: np.ndarray, owner: np.ndarray) -> np.ndarray:
            source, crop = self.source[owner], self.crop[owner]
            scale = self.scaled[owner] / source[:, 2:]
            return (xyxy - source[:, _XYXY]) * scale[:, _XYXY] - crop[:, _XYXY]

        return batch.moved(self.crop[:, 2:], boxes)

    def on(self, kind: str, fill: float) -> Window:
        return replace(self, interpolation="nearest") if kind == "mask" and self.interpolates else self

    def keeps_sizes_equal(self, height: int, width: int) -> bool:
        return all_equal(self.crop[:, 2:])


@dataclass(frozen=True, eq=False)
class Flip(Primitive):
    """Swap the axes, then mirror: any of the eight symmetries of a square. None means that no draw can ask for it."""

    horizontal: np.ndarray | None = None
    vertical: np.ndarray | None = None
    transpose: np.ndarray | None = None
    #: The images' sizes, which let a later window be taken before the flip.
    sizes: np.ndarray | None = None

    def move(self, batch: Geometry) -> Geometry:
        sizes = batch.sizes
        if self.transpose is not None:
            sizes = np.where(self.transpose[:, None], sizes[:, ::-1], sizes)

        def boxes(xyxy: np.ndarray, owner: np.ndarray) -> np.ndarray:
            xyxy = xyxy.copy()
            if self.transpose is not None:
                xyxy = np.where(self.transpose[owner, None], xyxy[:, [1, 0, 3, 2]], xyxy)
            for axis, mirrored in enumerate((self.horizontal, self.vertical)):
                if mirrored is not None:
                    rows = mirrored[owner]
                    xyxy[rows, axis::2] = sizes[owner[rows], 1 - axis, None] - xyxy[rows, axis::2][:, ::-1]
            return xyxy

        return batch.moved(sizes, boxes)

    def on(self, kind: str, fill: float) -> Flip:
        return self

    def keeps_sizes_equal(self, height: int, width: int) -> bool:
        return self.transpose is None or height == width or all_equal(self.transpose)


@dataclass(frozen=True, eq=False)
class Pad(Primitive):
    """Add `margins` (left, top, right, bottom). `mode` is one of NumPy's: constant, edge, reflect or symmetric."""

    margins: np.ndarray
    fill: tuple[float, ...] = (0,)
    mode: str = "constant"

    def move(self, batch: Geometry) -> Geometry:
        sizes = batch.sizes + (self.margins[:, :2] + self.margins[:, 2:])[:, ::-1]
        return batch.moved(sizes, lambda xyxy, owner: xyxy + self.margins[owner][:, [0, 1, 0, 1]])

    def on(self, kind: str, fill: float) -> Pad:
        return self if kind == "image" else replace(self, fill=(fill,))

    def keeps_sizes_equal(self, height: int, width: int) -> bool:
        return all_equal(self.margins)


@dataclass(frozen=True, eq=False)
class Warp(Primitive):
    """Move each point (x, y) to `matrix` @ (x, y, 1), on a canvas of `sizes`. Pixel i spans i to i + 1."""

    matrix: np.ndarray
    sizes: np.ndarray
    interpolation: str = "nearest"
    fill: tuple[float, ...] | None = None
    #: Added to the boxes' (x, y). torchvision places boxes and pixels a little differently on an expanded canvas.
    box_shift: np.ndarray | None = None
    #: Pillow's bilinear warp has a hard edge and truncates. torchvision's tensors fade into the fill and round.
    as_pillow: bool = False

    def move(self, batch: Geometry) -> Geometry:
        def boxes(xyxy: np.ndarray, owner: np.ndarray) -> np.ndarray:
            matrix = self.matrix[owner]
            corners = matrix[:, :, :2] @ xyxy[:, [[0, 2, 2, 0], [1, 1, 3, 3]]] + matrix[:, :, 2:]
            if self.box_shift is not None:
                corners += self.box_shift[owner, :, None]
            return np.concatenate([corners.min(axis=2), corners.max(axis=2)], axis=1)

        return batch.moved(self.sizes, boxes)

    def on(self, kind: str, fill: float) -> Warp:
        if kind == "image":
            return self
        return replace(self, fill=(fill,), interpolation="nearest" if kind == "mask" else self.interpolation)

    def keeps_sizes_equal(self, height: int, width: int) -> bool:
        return all_equal(self.sizes)


@dataclass(frozen=True, eq=False)
class DropBoxes(Primitive):
    """Keep only the boxes for which `kept` is true. No engine ever sees it."""

    kept: np.ndarray

    def move(self, batch: Geometry) -> Geometry:
        return batch if batch.boxes is None else replace(batch, boxes=batch.boxes.keep(self.kept))

    def on(self, kind: str, fill: float) -> None:
        return None
