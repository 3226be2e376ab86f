"""Transforms that resize whole images."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.errors import ConfigError
from gpufeed.primitives import Geometry, Pad, Primitive, Window
from gpufeed.transforms.arguments import Interpolation, Numbers, Range, ResizeSize, Side, Size
from gpufeed.transforms.base import Transform


@dataclass(frozen=True)
class Resize(Transform):
    """Resize the whole image.

    Args:
        size: (height, width), or one number for the shorter side, or None to go by `max_size` alone.
        interpolation: "nearest", "nearest-exact", "bilinear", "bicubic" or "lanczos".
        max_size: A limit for the longer side, where `size` is not a pair.
        antialias: Whether a bilinear or bicubic reduction averages over all the pixels that it covers.
    """

    size: ResizeSize | None
    interpolation: Interpolation = "bilinear"
    max_size: Side | None = None
    antialias: bool | None = True
    needs = "pixels"

    def _check(self) -> None:
        if self.size is None and self.max_size is None:
            raise ConfigError("resize: give `size`, or `max_size` for the longer side.", key="size")
        if self.size and self.max_size and (len(self.size) == 2 or self.max_size <= self.size[0]):
            raise ConfigError("resize: `max_size` needs a `size` that is one smaller number.", key="max_size")

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [Window.resizing(batch, self._sizes(batch.sizes), self.interpolation, self.antialias)]

    def _sizes(self, sizes: np.ndarray) -> np.ndarray:
        if self.size is None:
            assert self.max_size is not None
            return self.max_size * sizes // sizes.max(axis=1, keepdims=True)
        if len(self.size) == 2:
            return np.array(self.size)
        scaled = self.size[0] * sizes // sizes.min(axis=1, keepdims=True)
        if self.max_size is None:
            return scaled
        longer = scaled.max(axis=1, keepdims=True)
        return np.where(longer > self.max_size, self.max_size * scaled // longer, scaled)


@dataclass(frozen=True)
class ScaleJitter(Transform):
    """Resize to fit a size, times a random factor.

    Args:
        target_size: (width, height), as torchvision's code has it.
        scale_range: The (lowest, highest) factor.
        interpolation: "nearest", "nearest-exact", "bilinear", "bicubic" or "lanczos".
        antialias: Whether a bilinear or bicubic reduction averages over all the pixels that it covers.
    """

    target_size: Size
    scale_range: Range = (0.1, 2.0)
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True
    needs = "pixels"
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        fit = (np.array(self.target_size[::-1]) / batch.sizes).min(axis=1)
        # In float32, as torchvision has it, or a side that should come out whole could lose a pixel.
        scale = fit.astype(np.float32) * draws.uniform(*self.scale_range).astype(np.float32)
        sizes = (batch.sizes.astype(np.float32) * scale[:, None]).clip(max=2**30)
        return [Window.resizing(batch, sizes, self.interpolation, self.antialias)]


@dataclass(frozen=True)
class Letterbox(Transform):
    """Resize to fit inside `size` with the same aspect ratio, and pad evenly to that size.

    Args:
        size: (height, width), or one number for a square.
        fill: The image's value in the margin: one number, or one for each channel.
        interpolation: "nearest", "nearest-exact", "bilinear", "bicubic" or "lanczos".
        antialias: Whether a bilinear or bicubic reduction averages over all the pixels that it covers.
    """

    size: Size
    fill: Numbers = 114
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True
    needs = "pixels"

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        size = np.array(self.size)
        fitted = np.rint(batch.sizes * (size / batch.sizes).min(axis=1, keepdims=True))
        window = Window.resizing(batch, fitted, self.interpolation, self.antialias)
        return [window, centring(window.scaled, size, self._fill(self.fill, batch))]


def centring(sizes: np.ndarray, least: np.ndarray, fill: tuple[float, ...] = (0,)) -> Pad:
    """The padding that centres images on a canvas of at least `least` (height, width)."""
    missing = np.maximum(least - sizes, 0)[:, ::-1]
    return Pad(np.concatenate([missing // 2, (missing + 1) // 2], axis=1), fill)
