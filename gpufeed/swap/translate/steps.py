"""Steps with other libraries' meanings, which only translations use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from gpufeed import primitives
from gpufeed.base.rng import Draws
from gpufeed.errors import DataError
from gpufeed.primitives import Convert, Geometry, Primitive, Window
from gpufeed.transforms.arguments import Interpolation, Numbers, PaddingMode, Side, Size
from gpufeed.transforms.base import Transform, is_random
from gpufeed.transforms.choice import Steps
from gpufeed.transforms.resize import centring

#: A share of a pixel that decides a tie, well above float32's rounding.
_NUDGE = 0.01


@dataclass(frozen=True)
class Cast(Transform):
    """From 8-bit pixels to float32."""

    scaling: Literal["divide", "multiply", "none"] = "divide"
    tag = "to_float"
    leaves_eight_bits = _alike_for_all = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [Convert(scaling=self.scaling)]


@dataclass(frozen=True)
class Channels(Transform):
    """Pick channels by number."""

    order: tuple[int, ...]

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [primitives.Reorder(self.order)]


@dataclass(frozen=True)
class Luma(Transform):
    """Grey as Pillow and OpenCV round it. torchvision's tensors truncate, which darkens grey pixels by a level."""

    channels: Literal[1, 3] = 1
    tag = "grayscale"

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._need_colour(batch)
        return [primitives.Gray(self.channels, as_pillow=True)]


class _Wrapper(Transform):
    """Base of the steps that hold others. Messages and `explain()` name only the steps inside."""

    needs = "nothing"

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["tag"] = ", ".join(step.tag for step in self.children())

    def __str__(self) -> str:
        return ", ".join(map(str, self.children()))


@dataclass(frozen=True)
class Group(_Wrapper):
    """Several steps as one. `pillow` says whose `nearest`, grey and warp they use, wherever the images come from."""

    transforms: Steps
    pillow: bool = False
    #: OpenCV has a third `nearest`.
    opencv: bool = False

    def children(self) -> tuple[Transform, ...]:
        return tuple(self.transforms)

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        """Lower the steps in turn.

        Only random steps get a number for their draws, and the first draws as it would outside a Group.
        """
        batch, drawn = replace(batch, from_files=self.pillow), 0
        steps: list[Primitive] = []
        for transform in self.transforms:
            for step in transform.lower(batch, draws.step(-drawn) if drawn else draws):
                steps.append(step)
                batch = step.move(batch)
            drawn += is_random(transform)
        if self.pillow or self.opencv:
            return [changed(step, _as_pillow if self.pillow else _as_opencv) for step in steps]
        return steps


class MaskRule(NamedTuple):
    """How a library's step treats a mask: what it pads or paints it with, and which pixel a resize picks."""

    fill: Any
    nearest: str


@dataclass(frozen=True)
class BesideMask(_Wrapper):
    """A step that pads or paints masks with `fill`, and resizes them by the interpolation `nearest`."""

    step: Any
    fill: float
    nearest: str

    def children(self) -> tuple[Transform, ...]:
        return (self.step,)

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        steps = self.step.lower(batch, draws)
        return [changed(step, lambda inner: _WithRule(inner, self.fill, self.nearest)) for step in steps]


@dataclass(frozen=True, eq=False)
class _WithRule(Primitive):
    """A primitive with its own fill and `nearest` for masks. No backend sees it, as `on` unwraps it."""

    step: Primitive
    fill: float
    nearest: str

    def move(self, batch: Geometry) -> Geometry:
        return self.step.move(batch)

    def take(self, rows: slice | np.ndarray) -> _WithRule:
        return replace(self, step=self.step.take(rows))

    def on(self, kind: str, fill: float) -> Primitive | None:
        step = self.step.on(kind, self.fill if kind == "mask" else fill)
        resizes = kind == "mask" and isinstance(step, Window) and step.interpolation
        return replace(step, interpolation=self.nearest) if resizes else step  # type: ignore[type-var]


def changed(step: Primitive, change: Callable[[Primitive], Primitive]) -> Primitive:
    """The primitive after `change`, which in a Branch applies to each primitive inside."""
    if isinstance(step, primitives.Branch):
        return replace(step, steps=tuple(changed(inner, change) for inner in step.steps))
    return change(step)


def whole_numbers(draws: Draws, lowest: Any, highest: Any, count: int | None = None) -> np.ndarray:
    """Draw whole numbers from `lowest` to `highest`, both included."""
    return lowest + draws.integers(highest - lowest + 1, count)


def later_on_ties(warp: primitives.Warp) -> primitives.Warp:
    """Shift a warp a little, so that it picks the later of two equally near pixels, as Pillow and OpenCV do.

    Such ties happen after a quarter turn. torch would pick the even one.
    """
    if warp.matrix.shape[1] == 3:
        return warp
    linear, matrix = warp.matrix[:, :, :2], warp.matrix.copy()
    halves = 2 * linear / np.linalg.det(linear)[:, None, None]  # the inverse has these numbers, in other places
    ties = (np.abs(halves - halves.round()) < 1e-6).all(axis=(1, 2))
    matrix[ties, :, 2] -= linear[ties].sum(axis=2) * _NUDGE
    return replace(warp, matrix=matrix)


def _as_pillow(step: Primitive) -> Primitive:
    """The primitive with Pillow's rounding."""
    if isinstance(step, primitives.Hue):  # it truncates the shift and each pixel's hue to 255ths of a turn
        return primitives.Hue((np.trunc(step.shift * 255) - 0.5) / 255)
    if isinstance(step, primitives.Warp) and step.interpolation == "nearest":
        step = later_on_ties(step)
    return replace(step, as_pillow=True) if isinstance(step, primitives.Warp | primitives.Blend) else step


def _as_opencv(step: Primitive) -> Primitive:
    picks = isinstance(step, Window) and step.interpolation == "nearest"
    return replace(step, interpolation="opencv-nearest") if picks else step  # type: ignore[call-arg]


@dataclass(frozen=True)
class Transpose(Transform):
    """Swap each image's rows and columns."""

    needs = "pixels"

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [primitives.Flip(transpose=np.ones(len(batch), bool))]


@dataclass(frozen=True)
class ResizeSide(Transform):
    """Give the shorter or the longer side a length. albumentations rounds the other, where torchvision truncates."""

    side: Literal["shorter", "longer"]
    length: Side
    interpolation: Interpolation
    needs = "pixels"

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        now = (np.min if self.side == "shorter" else np.max)(batch.sizes, axis=1, keepdims=True)
        return [Window.resizing(batch, np.rint(batch.sizes * (self.length / now)), self.interpolation, False)]


@dataclass(frozen=True)
class MiddleCrop(Transform):
    """albumentations' centre crop, which rounds the corner down and refuses a smaller image."""

    size: Size
    tag = "center_crop"
    needs = "pixels"

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        size = np.broadcast_to(self.size, batch.sizes.shape)
        if (small := (batch.sizes < size).any(axis=1)).any():
            name = batch.name(int(small.argmax()))
            raise DataError(f"{name}: it is smaller than the crop of {self.size[1]}×{self.size[0]}. Resize it first.")
        return [Window.cropping(np.concatenate([(batch.sizes - size) // 2, size], axis=1))]


@dataclass(frozen=True)
class PadTo(Transform):
    """Centre a smaller image on a canvas of `size`."""

    size: Size
    fill: Numbers = 0
    mode: PaddingMode = "constant"
    needs = "pixels"

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [replace(centring(batch.sizes, np.array(self.size), self._fill(self.fill, batch)), mode=self.mode)]
