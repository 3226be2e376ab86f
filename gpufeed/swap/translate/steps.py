"""Steps with other libraries' meanings, which only translations use."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gpufeed import primitives
from gpufeed.base.rng import Draws
from gpufeed.errors import DataError
from gpufeed.primitives import Convert, Geometry, Primitive, Window
from gpufeed.transforms.arguments import Interpolation, Numbers, PaddingMode, Side, Size
from gpufeed.transforms.base import Transform, lower_all
from gpufeed.transforms.choice import Steps
from gpufeed.transforms.resize import centring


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
        steps = lower_all(self.transforms, replace(batch, from_files=self.pillow), draws)[0]
        return list(map(_as_pillow if self.pillow else _as_opencv, steps)) if self.pillow or self.opencv else steps

    def __str__(self) -> str:
        return ", ".join(map(str, self.transforms))


def _as_pillow(step: Primitive) -> Primitive:
    if isinstance(step, primitives.Branch):
        return replace(step, steps=tuple(map(_as_pillow, step.steps)))
    return replace(step, as_pillow=True) if isinstance(step, primitives.Warp) else step


def _as_opencv(step: Primitive) -> Primitive:
    picks = isinstance(step, Window) and step.interpolation == "nearest"
    return replace(step, interpolation="opencv-nearest") if picks else step  # type: ignore[call-arg]


@dataclass(frozen=True)
class Curve(Transform):
    """One of the tone curves, with posterize's bits or solarize's threshold as a share of white."""

    curve: Literal["posterize", "solarize", "autocontrast", "equalize"]
    amount: float = 0.0

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._need_colour(batch)
        return [primitives.Tone(self.curve, np.full(len(batch), self.amount))]


@dataclass(frozen=True)
class Sharpness(Transform):
    factor: float

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._need_colour(batch)
        return [primitives.Blend(np.full(len(batch), self.factor), "smooth")]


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
