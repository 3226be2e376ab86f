"""Steps with other libraries' meanings, which only translations use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from gpufeed import primitives
from gpufeed.base.rng import Draws
from gpufeed.errors import DataError
from gpufeed.primitives import Convert, Geometry, Primitive, Window
from gpufeed.primitives.base import for_field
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
    leaves_eight_bits = True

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


@dataclass(frozen=True)
class Group(Transform):
    """Several steps as one. `pillow` says whose `nearest`, grey and warp they use, wherever the images come from."""

    transforms: Steps
    pillow: bool = False
    #: OpenCV has a third `nearest`.
    opencv: bool = False
    needs = "nothing"

    def children(self) -> tuple[Transform, ...]:
        return tuple(self.transforms)

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        """Only random steps count in the numbering of streams, and the first draws as it would outside a Group."""
        batch, drawn = replace(batch, from_files=self.pillow), 0
        steps: list[Primitive] = []
        for transform in self.transforms:
            for step in transform.lower(batch, draws.step(-drawn) if drawn else draws):
                steps.append(step)
                batch = step.move(batch)
            drawn += is_random(transform)
        if self.pillow or self.opencv:
            return [_changed(step, _as_pillow if self.pillow else _as_opencv) for step in steps]
        return steps

    def __str__(self) -> str:
        return ", ".join(map(str, self.transforms))


@dataclass(frozen=True)
class OnMask(Transform):
    """What an image's `step` does to the mask beside it. It draws what the step draws, so they move together."""

    step: Any
    #: Of the image that the step gets.
    channels: int
    eight_bit: bool
    fill: float
    #: The interpolation of a Window that resizes.
    nearest: str

    def children(self) -> tuple[Transform, ...]:
        return (self.step,)

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        steps = self.step.lower(replace(batch, channels=self.channels, eight_bit=self.eight_bit), draws)
        return [_changed(step, self._picking) for step in for_field(steps, "mask", self.fill)]

    def _picking(self, step: Primitive) -> Primitive:
        return replace(step, interpolation=self.nearest) if isinstance(step, Window) and step.interpolation else step

    def __str__(self) -> str:
        return f"{self.step}, on the mask"


def _changed(step: Primitive, change: Callable[[Primitive], Primitive]) -> Primitive:
    if isinstance(step, primitives.Branch):
        return replace(step, steps=tuple(_changed(inner, change) for inner in step.steps))
    return change(step)


def _as_pillow(step: Primitive) -> Primitive:
    """After a quarter turn, pixels can land midway between two. Pillow picks the later one, and torch the even one."""
    if not isinstance(step, primitives.Warp):
        return step
    linear, matrix = step.matrix[:, :, :2], step.matrix.copy()
    if step.interpolation == "nearest":
        halves = 2 * np.linalg.inv(linear)
        ties = (np.abs(halves - halves.round()) < 1e-6).all(axis=(1, 2))
        matrix[ties, :, 2] -= linear[ties].sum(axis=2) * _NUDGE
    return replace(step, matrix=matrix, as_pillow=True)


def _as_opencv(step: Primitive) -> Primitive:
    picks = isinstance(step, Window) and step.interpolation == "nearest"
    return replace(step, interpolation="opencv-nearest") if picks else step  # type: ignore[call-arg]


@dataclass(frozen=True)
class Transpose(Transform):
    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [primitives.Flip(transpose=np.ones(len(batch), bool))]


@dataclass(frozen=True)
class ResizeSide(Transform):
    """Give the shorter or the longer side a length. albumentations rounds the other, where torchvision truncates."""

    side: Literal["shorter", "longer"]
    length: Side
    interpolation: Interpolation

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        now = (np.min if self.side == "shorter" else np.max)(batch.sizes, axis=1, keepdims=True)
        return [Window.resizing(batch, np.rint(batch.sizes * (self.length / now)), self.interpolation, False)]


@dataclass(frozen=True)
class MiddleCrop(Transform):
    """albumentations' centre crop, which rounds the corner down and refuses a smaller image."""

    size: Size
    tag = "center_crop"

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

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [replace(centring(batch.sizes, np.array(self.size), self._fill(self.fill, batch)), mode=self.mode)]
