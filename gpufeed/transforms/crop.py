"""Transforms that crop and pad."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpufeed import primitives
from gpufeed.base.rng import Draws
from gpufeed.errors import DataError
from gpufeed.primitives import Geometry, Primitive, Window
from gpufeed.transforms.arguments import AreaRange, Interpolation, Numbers, Padding, PaddingMode, Range, Size
from gpufeed.transforms.base import Transform
from gpufeed.transforms.resize import centring

_ATTEMPTS = 10


@dataclass(frozen=True)
class CenterCrop(Transform):
    """Keep the middle. A smaller image is padded with zeros.

    Boxes move with the pixels. torchvision's can be a pixel off if the padding is an odd number.

    Args:
        size: (height, width), or one number for a square.
    """

    size: Size
    needs = "pixels"

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        size = np.broadcast_to(self.size, batch.sizes.shape)
        inside = np.minimum(size, batch.sizes)
        corner = np.rint((batch.sizes - inside) / 2).astype(np.int64)
        window = Window.cropping(np.concatenate([corner, inside], axis=1))
        return [window] if (inside == size).all() else [window, centring(inside, size)]


@dataclass(frozen=True)
class Pad(Transform):
    """Add a margin.

    Unlike torchvision's, a reflected margin may be wider than the image. It is then reflected again.

    Args:
        padding: One width, (left and right, top and bottom), or (left, top, right, bottom).
        fill: The image's value in a constant margin: one number, or one for each channel.
        padding_mode: "constant", "edge", "reflect" (without repeating the edge) or "symmetric".
    """

    padding: Padding
    fill: Numbers = 0
    padding_mode: PaddingMode = "constant"
    needs = "pixels"

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        margins = np.broadcast_to(self.padding, (len(batch), 4))
        return [primitives.Pad(margins, self._fill(self.fill, batch), self.padding_mode)]


@dataclass(frozen=True)
class RandomCrop(Transform):
    """Keep a window at a random place.

    Args:
        size: (height, width), or one number for a square.
        padding: A margin to add first, as for Pad.
        pad_if_needed: Whether to pad an image that is too small. Otherwise that is an error.
        fill: The image's value in a constant margin: one number, or one for each channel.
        padding_mode: "constant", "edge", "reflect" (without repeating the edge) or "symmetric".
    """

    size: Size
    padding: Padding | None = None
    pad_if_needed: bool = False
    fill: Numbers = 0
    padding_mode: PaddingMode = "constant"
    needs = "pixels"
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        size = np.broadcast_to(self.size, batch.sizes.shape)
        margins = np.broadcast_to(self.padding or 0, (len(batch), 4))
        room = batch.sizes + (margins[:, :2] + margins[:, 2:])[:, ::-1] - size
        if (room < 0).any():
            if not self.pad_if_needed:
                place = int((room < 0).any(axis=1).argmax())
                raise DataError(
                    f"{batch.name(place)}: it has {batch.widths[place]}×{batch.heights[place]} pixels here, too few "
                    f"for random_crop's {self.size[1]}×{self.size[0]}. Resize first, or set `pad_if_needed`."
                )
            margins, room = margins + np.maximum(-room, 0)[:, [1, 0, 1, 0]], np.abs(room)
        window = Window.cropping(np.concatenate([draws.integers(room + 1, 2), size], axis=1))
        pad = primitives.Pad(margins, self._fill(self.fill, batch), self.padding_mode)
        return [pad, window] if margins.any() else [window]


@dataclass(frozen=True)
class RandomResizedCrop(Transform):
    """Keep a window of random area and aspect ratio, resized to `size`.

    Args:
        size: (height, width), or one number for a square.
        scale: The window's (lowest, highest) share of the area.
        ratio: The window's (lowest, highest) width over height.
        interpolation: "nearest", "nearest-exact", "bilinear", "bicubic" or "lanczos".
        antialias: Whether a bilinear or bicubic reduction averages over all the pixels that it covers.
    """

    size: Size
    scale: AreaRange = (0.08, 1.0)
    ratio: Range = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True
    needs = "pixels"
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        tried = random_shapes(batch, draws, self.scale, self.ratio)[:, :, ::-1]
        shape, found = first_fitting(tried, (tried > 0) & (tried <= batch.sizes[:, None]))
        corner = draws.integers(batch.sizes - shape + 1, 2)
        if not found.all():
            widest = np.stack([batch.widths / self.ratio[0], batch.heights * self.ratio[1]], axis=1)
            central = np.rint(widest).clip(1, batch.sizes).astype(np.int64)
            shape = np.where(found[:, None], shape, central)
            corner = np.where(found[:, None], corner, (batch.sizes - central) // 2)
        window = Window.resizing(batch, self.size, self.interpolation, self.antialias)
        return [replace(window, source=np.concatenate([corner, shape], axis=1))]


def random_shapes(
    batch: Geometry, draws: Draws, scale: tuple[float, ...], ratio: tuple[float, ...], parts: np.ndarray | int = 1
) -> np.ndarray:
    """(N, attempts, 2) pairs of sides with a random share of the area, or of one of its `parts`.

    The first over the second is within `ratio`.
    """
    area = (batch.heights * batch.widths / parts)[:, None] * draws.uniform(scale[0], scale[1], _ATTEMPTS)
    aspect = np.exp(draws.uniform(np.log(ratio[0]), np.log(ratio[1]), _ATTEMPTS))
    return np.rint(np.sqrt(np.stack([area * aspect, area / aspect], axis=2))).astype(np.int64)


def first_fitting(tried: np.ndarray, fits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's first attempt of which both sides fit, and whether it has one."""
    both, rows = fits[:, :, 0] & fits[:, :, 1], np.arange(len(tried))
    first = both.argmax(axis=1)
    return tried[rows, first], both[rows, first]
