"""Primitives that move pixels, and with them maps, masks, boxes and keypoints."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpufeed.primitives.base import Primitive
from gpufeed.primitives.geometry import Geometry

_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
#: The kinds of field that are padded with a step's own fill.
PHOTOS = ("image", "target")


def whole_of(sizes: np.ndarray) -> np.ndarray:
    """The rectangles (top, left, height, width) that cover images of these sizes."""
    rectangles = np.zeros((len(sizes), 4), sizes.dtype)
    rectangles[:, 2:] = sizes
    return rectangles


@dataclass(frozen=True, eq=False)
class Geometric(Primitive):
    """Base of the primitives that move pixels. One says what becomes of sizes and points, and boxes follow."""

    def sizes_after(self, batch: Geometry) -> np.ndarray:
        """The (N, 2) heights and widths of its results."""
        raise NotImplementedError

    def map_points(self, points: np.ndarray, owner: np.ndarray, batch: Geometry) -> np.ndarray:
        """Where (M, K, 2) points (x, y) go. Row i lies on the sample `owner[i]`, and pixel j spans j to j + 1."""
        raise NotImplementedError

    def move(self, batch: Geometry) -> Geometry:
        return batch.moved(self.sizes_after(batch), self.map_points)

    def on(self, kind: str, fill: float) -> Geometric:
        return self


@dataclass(frozen=True, eq=False)
class Window(Geometric):
    """Crop, resize and crop again. `cropping` and `resizing` make the usual ones.

    Args:
        source: (N, 4) rectangles to cut out. They lie inside their images.
        scaled: (N, 2) sizes to give them.
        crop: (N, 4) rectangles to keep of that.
        interpolation: One of torch's modes, "pillow-nearest" or "opencv-nearest". None for a plain crop, which `source`
            describes.
        antialias: Whether a reduction averages over all the pixels that it covers. "lanczos" needs it.
        span: (N, 4) floats: the rectangle that is resized, counted from the corner of `source`, if it is not `source`
            itself. A decoder sets it when it has decoded at a reduced scale, or only the part that `crop` shows.
    """

    source: np.ndarray
    scaled: np.ndarray
    crop: np.ndarray
    interpolation: str | None = None
    antialias: bool = True
    span: np.ndarray | None = None

    @classmethod
    def cropping(cls, source: np.ndarray) -> Window:
        return cls(source, source[:, 2:], whole_of(source[:, 2:]))

    @classmethod
    def resizing(cls, batch: Geometry, scaled: np.ndarray, interpolation: str, antialias: bool | None) -> Window:
        if batch.from_files and interpolation.startswith("nearest"):
            interpolation = "pillow-nearest"
        crop = np.zeros((len(batch), 4), np.int64)
        crop[:, 2:] = np.maximum(scaled, 1)
        return cls(
            whole_of(batch.sizes), crop[:, 2:], crop, interpolation, bool(antialias) or interpolation == "lanczos"
        )

    @property
    def interpolates(self) -> bool:
        return self.interpolation in _RADII

    @property
    def radius(self) -> int:
        """How far its filter reaches, in pixels, before antialiasing stretches it."""
        return _RADII[str(self.interpolation)]

    def grid(self) -> tuple[np.ndarray, np.ndarray]:
        """(N, 2) each: where the output's first pixel starts within `source`, and how much of it each pixel covers."""
        scale = (self.source if self.span is None else self.span)[:, 2:] / self.scaled
        start = self.crop[:, :2] * scale
        return start if self.span is None else start + self.span[:, :2], scale

    def picks(self, axis: int) -> np.ndarray:
        """(N, longest side): the nearest pixel of `source` for each of the output's, along the height (0) or width.

        Each library's rounding errors decide the ties between pixels, which are common, so its arithmetic is kept.
        """
        sides = self.crop[:, 2 + axis, None]
        kept = self.crop[:, axis, None] + np.minimum(np.arange(sides.max()), sides - 1)
        extent, scaled = self.source[:, 2 + axis, None], self.scaled[:, axis, None]
        if self.interpolation == "opencv-nearest":
            places = kept * (1 / (scaled / extent))
        elif self.interpolation == "pillow-nearest":  # it adds up steps
            strides = (extent / scaled).repeat(kept.max() + 1, axis=1)
            strides[:, 0] /= 2
            places = np.take_along_axis(strides.cumsum(axis=1), kept, 1)
        else:
            centres = kept.astype(np.float32) + np.float32(0 if self.interpolation == "nearest" else 0.5)
            places = centres * (extent.astype(np.float32) / scaled.astype(np.float32))
        return np.minimum(places.astype(np.int64), extent - 1)

    def sizes_after(self, batch: Geometry) -> np.ndarray:
        return self.crop[:, 2:]

    def map_points(self, points: np.ndarray, owner: np.ndarray, batch: Geometry) -> np.ndarray:
        source, crop = self.source[owner, None], self.crop[owner, None]
        scale = self.scaled[owner, None] / source[..., 2:]
        return (points - source[..., 1::-1]) * scale[..., ::-1] - crop[..., 1::-1]

    def on(self, kind: str, fill: float) -> Window:
        return replace(self, interpolation="nearest") if kind == "mask" and self.interpolates else self


@dataclass(frozen=True, eq=False)
class Flip(Geometric):
    """Swap the axes, then mirror: any of the eight symmetries of a square. None means that no draw can ask for it.

    Args:
        horizontal: (N,) flags for a mirror of left and right.
        vertical: (N,) flags for a mirror of top and bottom.
        transpose: (N,) flags for a swap of the axes.
        sizes: The images' sizes, which let a later window be taken before the flip.
    """

    horizontal: np.ndarray | None = None
    vertical: np.ndarray | None = None
    transpose: np.ndarray | None = None
    sizes: np.ndarray | None = None

    def sizes_after(self, batch: Geometry) -> np.ndarray:
        if self.transpose is None:
            return batch.sizes
        return np.where(self.transpose[:, None], batch.sizes[:, ::-1], batch.sizes)

    def map_points(self, points: np.ndarray, owner: np.ndarray, batch: Geometry) -> np.ndarray:
        points, sizes = points.copy(), self.sizes_after(batch)
        if self.transpose is not None:
            points = np.where(self.transpose[owner, None, None], points[..., ::-1], points)
        for axis, mirrored in enumerate((self.horizontal, self.vertical)):
            if mirrored is not None:
                rows = mirrored[owner]
                points[rows, :, axis] = sizes[owner[rows], 1 - axis, None] - points[rows, :, axis]
        return points


@dataclass(frozen=True, eq=False)
class Pad(Geometric):
    """Add a margin.

    Args:
        margins: (N, 4) widths: left, top, right and bottom.
        fill: The value of a constant margin.
        mode: One of NumPy's: constant, edge, reflect or symmetric.
    """

    margins: np.ndarray
    fill: tuple[float, ...] = (0,)
    mode: str = "constant"

    def sizes_after(self, batch: Geometry) -> np.ndarray:
        return batch.sizes + (self.margins[:, :2] + self.margins[:, 2:])[:, ::-1]

    def map_points(self, points: np.ndarray, owner: np.ndarray, batch: Geometry) -> np.ndarray:
        return points + self.margins[owner, None, :2]

    def on(self, kind: str, fill: float) -> Pad:
        return self if kind in PHOTOS else replace(self, fill=(fill,))


@dataclass(frozen=True, eq=False)
class Warp(Geometric):
    """Move each point (x, y) to `matrix` @ (x, y, 1). Pixel i spans i to i + 1.

    Args:
        matrix: (N, 2, 3) for affine maps, or (N, 3, 3) for perspectives.
        sizes: (N, 2) sizes of the canvas.
        interpolation: "nearest", "bilinear" or "bicubic".
        fill: The value where the canvas is uncovered. None fades to zero.
        box_shift: (N, 2), added to the boxes' (x, y). torchvision places boxes and pixels a little differently on an
            expanded canvas.
        as_pillow: Pillow's bilinear warp has a hard edge and truncates. torchvision's tensors fade into the fill and
            round. Bicubic is Pillow's anyway, as tensors have none.
        border: Warp as OpenCV does instead, with its cubic, and with one of NumPy's modes beyond the image: constant,
            edge, reflect, symmetric or wrap.
    """

    matrix: np.ndarray
    sizes: np.ndarray
    interpolation: str = "nearest"
    fill: tuple[float, ...] | None = None
    box_shift: np.ndarray | None = None
    as_pillow: bool = False
    border: str | None = None

    @property
    def cubic(self) -> float:
        """The parameter of its cubic filter, or 0 if it has none."""
        return 0.0 if self.interpolation != "bicubic" else -1.0 if self.border is None else -0.75

    def has_hard_edge(self, eight_bit: bool) -> bool:
        """Whether it interpolates as Pillow does."""
        return self.border is None and (self.interpolation == "bicubic" or (self.as_pillow and eight_bit))

    def backwards(self, inputs: np.ndarray) -> np.ndarray:
        """(N, 2, 3) float32: from an output pixel's (x, y, 1) to its place in an input of the size in `inputs`.

        x and y count from the canvas's centre, and the place g goes from -1 to 1, so it is pixel (g + 1) * side / 2
        - 0.5. This is torchvision's arithmetic, whose rounding decides the ties of a quarter turn. A perspective has a
        third row, which gives the divisor of the other two.
        """
        if self.matrix.shape[1] == 3:
            whole = np.linalg.inv(self.matrix)
            whole[:, :, 2] += (whole[:, :, :2] * self.sizes[:, None, ::-1] / 2).sum(axis=2)
            whole[:, :2] = whole[:, :2] / (inputs[:, ::-1, None] / 2) - whole[:, 2:]
            return whole.astype(np.float32)
        (a, b), (c, d) = self.matrix[:, :, :2].transpose(1, 2, 0)
        back = np.stack([d, -b, -c, a], axis=1).reshape(-1, 2, 2) / (a * d - b * c)[:, None, None]
        half = inputs[:, ::-1, None] / 2
        centre = (back * (self.sizes[:, ::-1] / 2 - self.matrix[:, :, 2])[:, None]).sum(axis=2, keepdims=True)
        return (np.concatenate([back, centre - half], axis=2) / half).astype(np.float32)

    def sizes_after(self, batch: Geometry) -> np.ndarray:
        return self.sizes

    def map_points(self, points: np.ndarray, owner: np.ndarray, batch: Geometry) -> np.ndarray:
        matrix = self.matrix[owner].transpose(0, 2, 1)
        moved = points @ matrix[:, :2] + matrix[:, 2:]
        if moved.shape[2] == 3:
            moved = moved[..., :2] / moved[..., 2:]
        return moved if self.box_shift is None else moved + self.box_shift[owner, None]

    def on(self, kind: str, fill: float) -> Warp:
        if kind in PHOTOS:
            return self
        return replace(self, fill=(fill,), interpolation="nearest" if kind == "mask" else self.interpolation)


@dataclass(frozen=True, eq=False)
class DropBoxes(Primitive):
    """Drop some boxes. No backend ever sees it.

    Args:
        kept: A flag for each box of the batch.
    """

    kept: np.ndarray

    def move(self, batch: Geometry) -> Geometry:
        return batch if batch.boxes is None else replace(batch, boxes=batch.boxes.keep(self.kept))

    def on(self, kind: str, fill: float) -> None:
        return None
