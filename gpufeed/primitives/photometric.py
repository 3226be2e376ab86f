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
    """Scale 8-bit pixels to [0, 1], normalise, and cast.

    Args:
        dtype: That of the result. A cast to an integer type only casts. All but float32 come last.
        mean: What to subtract after scaling, if anything.
        std: What to divide by after that.
        scaling: torchvision's ToTensor divides by 255 and its ToDtype multiplies by 1/255, which round differently.
            "none" keeps the scale.
        channels_last: In a last step: whether the batch gets that memory format.
        exact: Round as torchvision does, to the bit, at the price of two more passes. It holds on the CPU only.
    """

    dtype: torch.dtype = torch.float32
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    scaling: Literal["divide", "multiply", "none"] = "divide"
    channels_last: bool = False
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

    def on(self, kind: str, fill: float) -> Primitive | None:
        """A target becomes floats when its image does, so that one fill suits both."""
        return replace(self, mean=None, std=None) if kind == "target" else super().on(kind, fill)


@dataclass(frozen=True, eq=False)
class Blend(Primitive):
    """factor * image + (1 - factor) * a dull copy of it. The result is clipped, and truncated to 8 bits.

    Args:
        factor: (N,) factors.
        towards: "black" for brightness, "mean" for contrast, "gray" for saturation or "smooth" for sharpness. Or (N,)
            numbers from 0 to 2, which give each sample one of the first three.
        offset: (N,) shares of white to add before clipping. "smooth" takes none.
        as_pillow: Round the grey and its mean as Pillow does. torchvision's tensors truncate the grey.
    """

    factor: np.ndarray
    towards: Dull | np.ndarray
    offset: np.ndarray | None = None
    as_pillow: bool = False

    @property
    def kinds(self) -> np.ndarray:
        """Each sample's number in DULL."""
        return np.full(len(self.factor), DULL.index(self.towards)) if isinstance(self.towards, str) else self.towards

    @property
    def sharpens(self) -> bool:
        return isinstance(self.towards, str) and self.towards == "smooth"


@dataclass(frozen=True, eq=False)
class Hue(Primitive):
    """Rotate the HSV hue.

    Args:
        shift: (N,) turns.
        as_pillow: For 8-bit pixels: go through Pillow's HSV, which truncates the shift, the hue and the saturation to
            255ths.
    """

    shift: np.ndarray
    as_pillow: bool = False


@dataclass(frozen=True, eq=False)
class ShiftHsv(Primitive):
    """Take RGB pixels through OpenCV's 8-bit HSV, and add to each part there. Floats are rounded to 8 bits for it.

    Args:
        shifts: (N, 3) whole numbers for the hue, of which a turn has 180, the saturation and the value. A grey pixel
            gains no saturation.
    """

    shifts: np.ndarray


@dataclass(frozen=True, eq=False)
class Gray(Primitive):
    """The luma.

    Args:
        channels: How often it is repeated.
        as_pillow: Pillow rounds. torchvision's tensors truncate, which darkens even a pixel that was grey already.
    """

    channels: int
    as_pillow: bool = False

    def move(self, batch: Geometry) -> Geometry:
        return batch if self.channels == batch.channels else replace(batch, channels=self.channels)


@dataclass(frozen=True, eq=False)
class Reorder(Primitive):
    """Pick channels by number, as from RGB to OpenCV's BGR.

    Args:
        order: For each channel of the result, its number in the image.
    """

    order: tuple[int, ...]

    def move(self, batch: Geometry) -> Geometry:
        return replace(batch, channels=len(self.order))


@dataclass(frozen=True, eq=False)
class Tone(Primitive):
    """A tone curve.

    Args:
        curve: Its name.
        amount: (N,) posterize's bits, or solarize's threshold as a share of white. The others ignore the values.
    """

    curve: Literal["posterize", "solarize", "autocontrast", "equalize"]
    amount: np.ndarray


@dataclass(frozen=True, eq=False)
class Lookup(Primitive):
    """Replace each value by its entry in a table. Floats from 0 to 1 are taken at 256 levels.

    Args:
        table: (N, 256) whole numbers from 0 to 255, which hold for all channels.
    """

    table: np.ndarray


@dataclass(frozen=True, eq=False)
class Convolve(Primitive):
    """A separable filter. 8-bit pixels are rounded once, after both axes.

    Args:
        vertical: (N, odd size) weights down the columns, or None to leave that axis alone.
        horizontal: (N, odd size) weights along the rows, or None.
        border: What lies beyond the image, as NumPy's padding names it.
        exact: For one axis, whose weights are shares of one in whole 2**24ths: whether 8-bit sums lose no bit.
    """

    vertical: np.ndarray | None
    horizontal: np.ndarray | None
    border: Literal["reflect", "edge"] = "reflect"
    exact: bool = False


@dataclass(frozen=True, eq=False)
class Average(Primitive):
    """The mean over some neighbours, with reflected borders.

    Args:
        support: (N, odd size, odd size) flags for the neighbours that count.
    """

    support: np.ndarray


@dataclass(frozen=True, eq=False)
class Noise(Primitive):
    """Add normal noise, which the device makes.

    Args:
        keys: (N,) uint64 seeds, as `draws.bits()` gives them.
        mean: In units of white: one for all, or (N,).
        sigma: The deviation, in the same form.
        clip: Whether floats are kept between 0 and 1. 8-bit pixels are always clipped, and rounded.
        per_channel: Whether each channel gets noise of its own.
    """

    keys: np.ndarray
    mean: float | np.ndarray
    sigma: float | np.ndarray
    clip: bool
    per_channel: bool = True


@dataclass(frozen=True, eq=False)
class Erase(Primitive):
    """Paint a rectangle.

    Args:
        area: (N, 4) rectangles. An empty one paints nothing.
        value: One paint for all, an (N, channels) array, or None for noise.
        keys: For the noise: (N,) uint64 seeds, as `draws.bits()` gives them.
        uniform: Whether the noise is uniform from black to white. Otherwise it is standard normal, for floats.
        on_masks: Whether masks are painted too, with their fill.
    """

    area: np.ndarray
    value: tuple[float, ...] | np.ndarray | None
    keys: np.ndarray
    uniform: bool = False
    on_masks: bool = False

    def on(self, kind: str, fill: float) -> Primitive | None:
        return replace(self, value=(fill,)) if kind == "mask" and self.on_masks else super().on(kind, fill)


@dataclass(frozen=True, eq=False)
class Mix(Primitive):
    """Mix each float image with the one before it, and its label likewise.

    Args:
        share: How much of its own it keeps.
        classes: The width of the labels.
        area: The rectangle to paste. With None, the whole images are blended.
        distance: How many images before it the other one is. For the frames of clips, that is a clip's length.
    """

    share: float
    classes: int
    area: tuple[int, int, int, int] | None = None
    distance: int = 1


@dataclass(frozen=True, eq=False)
class HostCall(Primitive):
    """Call a function on the host for each image.

    Args:
        function: It gets (H, W, C) pixels and a key, and returns pixels of the same shape and dtype.
        keys: (N,) uint64 seeds, as `draws.bits()` gives them.
    """

    function: Callable[[np.ndarray, int], np.ndarray]
    keys: np.ndarray
