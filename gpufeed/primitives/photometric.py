"""Primitives that change an image's values, and leave maps, masks and boxes alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from gpufeed.primitives.base import Primitive
from gpufeed.primitives.geometry import Geometry

Dull = Literal["black", "mean", "gray", "smooth"]
DULL: tuple[Dull, ...] = ("black", "mean", "gray", "smooth")


@dataclass(frozen=True, eq=False)
class Convert(Primitive):
    """Scale 8-bit pixels to [0, 1], normalise if `mean` is given, and cast. A cast to an integer type only casts."""

    dtype: torch.dtype = torch.float32
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    #: torchvision's ToTensor divides by 255 and its ToDtype multiplies by 1/255, which round differently.
    scaling: Literal["divide", "multiply", "none"] = "divide"
    channels_last: bool = False
    #: Round as torchvision does, to the bit, at the price of two more passes. It holds on the CPU only.
    exact: bool = False

    def terms(self, eight_bit: bool, channels: int) -> tuple[np.ndarray, bool]:
        """(3, channels) float32 numbers a, b and c, and whether the result is (x / a - b) / c, and not x * a + b."""
        scaled = eight_bit and self.dtype.is_floating_point and self.scaling != "none"
        terms = np.empty((3, channels))
        terms[0], terms[1], terms[2] = 255 if scaled else 1, self.mean or 0, self.std or 1
        divides = (self.exact or self.mean is None) and not (scaled and self.scaling == "multiply")
        if not divides:
            terms[:2] = 1 / (terms[0] * terms[2]), -terms[1] / terms[2]
        return terms.astype(np.float32), divides

    def parts(self, eight_bit: bool) -> list[Convert]:
        """Those steps of an equal program that change values, for each of which `terms` holds to the bit."""
        scaled = eight_bit and self.dtype.is_floating_point and self.scaling != "none"
        if scaled and self.exact and self.scaling == "multiply" and self.mean is not None:
            return [Convert(scaling="multiply"), replace(self, scaling="none")]
        return [self] if scaled or self.mean is not None else []

    def move(self, batch: Geometry) -> Geometry:
        return replace(batch, eight_bit=self.dtype == torch.uint8, from_files=False)


@dataclass(frozen=True, eq=False)
class Blend(Primitive):
    """factor * image + (1 - factor) * a dull copy of it: brightness, contrast, saturation and sharpness."""

    factor: np.ndarray
    #: One for all, or for each sample its number in DULL. Only a whole batch can go towards "smooth".
    towards: Dull | np.ndarray

    @property
    def kinds(self) -> np.ndarray:
        """Each sample's number in DULL."""
        return np.full(len(self.factor), DULL.index(self.towards)) if isinstance(self.towards, str) else self.towards

    @property
    def sharpens(self) -> bool:
        return isinstance(self.towards, str) and self.towards == "smooth"


@dataclass(frozen=True, eq=False)
class Hue(Primitive):
    """Rotate the HSV hue by `shift` turns."""

    shift: np.ndarray


@dataclass(frozen=True, eq=False)
class Gray(Primitive):
    """The luma, repeated in `channels` channels."""

    channels: int
    #: Pillow rounds. torchvision's tensors truncate, which darkens even a pixel that was grey already.
    as_pillow: bool = False

    def move(self, batch: Geometry) -> Geometry:
        return batch if self.channels == batch.channels else replace(batch, channels=self.channels)


@dataclass(frozen=True, eq=False)
class Reorder(Primitive):
    """Pick channels by number, as from RGB to OpenCV's BGR."""

    order: tuple[int, ...]

    def move(self, batch: Geometry) -> Geometry:
        return replace(batch, channels=len(self.order))


@dataclass(frozen=True, eq=False)
class Tone(Primitive):
    """A tone curve. `amount` is posterize's bits, or solarize's threshold as a share of white."""

    curve: Literal["posterize", "solarize", "autocontrast", "equalize"]
    amount: np.ndarray


@dataclass(frozen=True, eq=False)
class Convolve(Primitive):
    """A separable filter with reflected borders. The taps are (N, odd size)."""

    vertical: np.ndarray
    horizontal: np.ndarray


@dataclass(frozen=True, eq=False)
class Average(Primitive):
    """The mean over the neighbours that `support` (N, odd size, odd size) marks, with reflected borders."""

    support: np.ndarray


@dataclass(frozen=True, eq=False)
class Noise(Primitive):
    """Add normal noise, in units of white, that the device expands from `keys`."""

    keys: np.ndarray
    mean: float
    sigma: float
    clip: bool


@dataclass(frozen=True, eq=False)
class Erase(Primitive):
    """Paint `area` (top, left, height, width) with `value`, or if that is None with normal noise from `keys`."""

    area: np.ndarray
    value: tuple[float, ...] | None
    keys: np.ndarray


@dataclass(frozen=True, eq=False)
class Mix(Primitive):
    """Mix each image with the one before it, keeping `share` of its own: by blending, or by pasting `area`."""

    share: float
    classes: int
    area: tuple[int, int, int, int] | None = None


@dataclass(frozen=True, eq=False)
class HostCall(Primitive):
    """Call `function(pixels, key)` on the host for each (H, W, C) image. It keeps the shape and the dtype."""

    function: Callable[[np.ndarray, int], np.ndarray]
    keys: np.ndarray
