"""timm's resizes, crops and erasing, where they differ from torchvision's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from gpufeed.base.rng import Draws
from gpufeed.errors import DataError
from gpufeed.primitives import Erase, Geometry, Pad, Primitive, Window
from gpufeed.swap.translate.steps import whole_numbers
from gpufeed.transforms.arguments import AreaRange, Count, Interpolation, Number, Numbers, PaddingMode, Range, Size
from gpufeed.transforms.base import Transform
from gpufeed.transforms.crop import first_fitting, random_shapes
from gpufeed.transforms.resize import centring

_Blocks = Annotated[int, Field(ge=0, le=1000)]


def normal(draws: Draws, count: int | None = None) -> np.ndarray:
    """Standard normal numbers, by Box and Muller's method."""
    return np.sqrt(-2 * np.log1p(-draws.uniform(count=count))) * np.cos(draws.uniform(0, 2 * np.pi, count))


@dataclass(frozen=True)
class ResizeKeepRatio(Transform):
    """Resize to cover `size`, or with `longest` at 1 to fit inside it, and perhaps scale and stretch at random."""

    size: Size
    longest: Number
    interpolation: Interpolation
    scale_chance: Number = 0.0
    scale: Range = (1.0, 1.0)
    by_area: bool = False
    aspect_chance: Number = 0.0
    aspect: Range = (1.0, 1.0)
    antialias: bool = True
    needs = "pixels"

    @property
    def random(self) -> bool:  # type: ignore[override]
        return self.scale_chance > 0 or self.aspect_chance > 0

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        ratios = batch.sizes / self.size
        ratio = ratios.max(axis=1) * self.longest + ratios.min(axis=1) * (1 - self.longest)
        scale = np.where(draws.uniform() < self.scale_chance, draws.uniform(*self.scale), 1)
        stretch = np.exp(np.where(draws.uniform() < self.aspect_chance, draws.uniform(*np.log(self.aspect)), 0) / 2)
        factors = (scale**-0.5 if self.by_area else scale)[:, None] * np.stack([1 / stretch, stretch], axis=1)
        sizes = np.rint(batch.sizes * factors / ratio[:, None])
        return [Window.resizing(batch, sizes, self.interpolation, self.antialias)]


@dataclass(frozen=True)
class CropOrPad(Transform):
    """Crop or pad each side to `size`, evenly or `anywhere`."""

    size: Size
    fill: Numbers = 0
    padding_mode: PaddingMode = "constant"
    anywhere: bool = False
    needs = "pixels"

    @property
    def random(self) -> bool:  # type: ignore[override]
        return self.anywhere

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        size, fill = np.broadcast_to(self.size, batch.sizes.shape), self._fill(self.fill, batch)
        room = batch.sizes - size
        if self.anywhere:
            corner = draws.integers(np.abs(room) + 1, 2)
            before = corner * (room < 0)
            pad = Pad(np.concatenate([before[:, ::-1], (-room - before).clip(0)[:, ::-1]], axis=1), fill)
        else:
            corner, pad = np.rint(room / 2).astype(np.int64), centring(batch.sizes, size, fill)
        window = Window.cropping(np.concatenate([corner * (room > 0), size], axis=1))
        return [replace(pad, mode=self.padding_mode), window] if pad.margins.any() else [window]


@dataclass(frozen=True)
class TrimBorder(Transform):
    """Remove `width` pixels from each edge."""

    width: Count
    needs = "pixels"

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        inner = batch.sizes - 2 * self.width
        if (empty := (inner < 1).any(axis=1)).any():
            name = batch.name(int(empty.argmax()))
            raise DataError(f"{name}: nothing is left of it without a border of {self.width} pixels. Trim less.")
        return [Window.cropping(np.concatenate([np.full_like(inner, self.width), inner], axis=1))]


@dataclass(frozen=True)
class TimmErasing(Transform):
    """Erases some rectangles, which share the area, with zeros, a normal number for each channel, or normal noise."""

    p: Number
    scale: AreaRange
    ratio: Range
    blocks: tuple[_Blocks, _Blocks]
    mode: Literal["const", "rand", "pixel"]
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        count = whole_numbers(draws, *self.blocks) * (draws.uniform() < self.p)
        return [self._block(number, count, batch, draws) for number in range(self.blocks[1])]

    def _block(self, number: int, count: np.ndarray, batch: Geometry, draws: Draws) -> Erase:
        """Draw one rectangle for each image. It is empty for an image whose `count` is used up."""
        tried = random_shapes(batch, draws, self.scale, self.ratio, np.maximum(count, 1))
        shape, found = first_fitting(tried, tried < batch.sizes[:, None])
        shape = shape * (found & (number < count))[:, None]
        area = np.concatenate([draws.integers(batch.sizes - shape + 1, 2), shape], axis=1)
        paint = normal(draws, batch.channels) if self.mode == "rand" else (0,) if self.mode == "const" else None
        return Erase(area, paint, draws.bits())
