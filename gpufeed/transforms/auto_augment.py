"""Policies that pick among fourteen operations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from gpufeed.base.rng import Draws
from gpufeed.errors import ConfigError
from gpufeed.primitives import Blend, Branch, Geometry, Primitive, Tone, Warp
from gpufeed.transforms.affine import affine, centre_of
from gpufeed.transforms.arguments import Count, Numbers, WarpInterpolation
from gpufeed.transforms.base import Transform

OPERATIONS = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Color", "Contrast"),
    *("Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize"),
)
_BLENDS = ("Brightness", "Contrast", "Color")  # in the order of DULL
Bins = Annotated[int, Field(ge=2)]


@dataclass(frozen=True)
class Limits:
    """What each kind of operation does at full strength."""

    shear: float
    pixels: np.ndarray | float
    degrees: float
    blend: float
    lost_bits: int


def operate(
    batch: Geometry,
    choice: np.ndarray,
    strength: np.ndarray,
    limits: Limits,
    interpolation: str,
    fill: tuple[float, ...] | None,
) -> list[Primitive]:
    """Apply to each sample the operation that `choice` numbers, at a signed `strength` from -1 to 1."""
    picked = {name: choice == number for number, name in enumerate(OPERATIONS)}
    sheared = np.stack([picked["ShearX"], picked["ShearY"]], axis=1)
    shifted = np.stack([picked["TranslateX"], picked["TranslateY"]], axis=1)
    shear = np.degrees(np.arctan(sheared * strength[:, None] * limits.shear))
    matrix = affine(
        centre_of(batch) * ~sheared.any(axis=1, keepdims=True),  # shears keep the top left corner still
        picked["Rotate"] * -strength * limits.degrees,
        np.trunc((shifted * strength[:, None] * limits.pixels).astype(np.float32)),
        shear_x=shear[:, 0],
        shear_y=shear[:, 1],
    )
    warped = sheared.any(axis=1) | shifted.any(axis=1) | picked["Rotate"]
    steps: list[tuple[np.ndarray, Primitive]] = [(warped, Warp(matrix, batch.sizes, interpolation, fill))]
    blended, factor = np.stack([picked[name] for name in _BLENDS]), 1 + strength * limits.blend
    steps += [
        (blended.sum(axis=0) > 0, Blend(factor, blended.argmax(axis=0))),
        (picked["Sharpness"], Blend(factor, "smooth")),
        (picked["Posterize"], Tone("posterize", np.rint(8 - np.abs(strength) * limits.lost_bits))),
        (picked["Solarize"], Tone("solarize", 1 - np.abs(strength))),
        (picked["AutoContrast"], Tone("autocontrast", strength)),
        (picked["Equalize"], Tone("equalize", strength)),
    ]
    return [Branch(chosen, (step.take(chosen),)) for chosen, step in steps]


def _signs(draws: Draws) -> np.ndarray:
    return 1 - 2 * draws.integers(2)


@dataclass(frozen=True)
class RandAugment(Transform):
    """Apply `num_ops` random operations at one `magnitude`."""

    num_ops: Annotated[int, Field(ge=0, le=100)] = 2
    magnitude: Count = 9
    num_magnitude_bins: Bins = 31
    interpolation: WarpInterpolation = "nearest"
    fill: Numbers | None = None
    random = True

    def _check(self) -> None:
        if self.magnitude >= self.num_magnitude_bins:
            raise ConfigError(f"rand_augment: `magnitude` must be below {self.num_magnitude_bins}.", key="magnitude")

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._need_colour(batch)
        limits = Limits(0.3, 150 / 331 * batch.sizes[:, ::-1], 30, 0.9, 4)
        strength, fill = self.magnitude / (self.num_magnitude_bins - 1), self.fill and self._fill(self.fill, batch)
        steps = []
        for _ in range(self.num_ops):
            choice = draws.integers(len(OPERATIONS))
            steps += operate(batch, choice, strength * _signs(draws), limits, self.interpolation, fill)
        return steps


@dataclass(frozen=True)
class TrivialAugmentWide(Transform):
    """Apply one random operation at a random magnitude."""

    num_magnitude_bins: Bins = 31
    interpolation: WarpInterpolation = "nearest"
    fill: Numbers | None = None
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._need_colour(batch)
        choice = draws.integers(len(OPERATIONS))
        strength = draws.integers(self.num_magnitude_bins) / (self.num_magnitude_bins - 1) * _signs(draws)
        fill = self.fill and self._fill(self.fill, batch)
        return operate(batch, choice, strength, Limits(0.99, 32, 135, 0.99, 6), self.interpolation, fill)
