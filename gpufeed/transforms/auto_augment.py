"""Policies that pick among fourteen operations."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, Field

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
PolicyName = Annotated[
    Literal["imagenet", "cifar10", "svhn"], BeforeValidator(lambda name: getattr(name, "value", name))
]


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
    warp = Warp(matrix, batch.sizes, interpolation, fill, as_pillow=batch.from_files)
    steps: list[tuple[np.ndarray, Primitive]] = [(warped, warp)]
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


def _usual_limits(batch: Geometry) -> Limits:
    return Limits(0.3, 150 / 331 * batch.sizes[:, ::-1], 30, 0.9, 4)


def _signs(draws: Draws) -> np.ndarray:
    return 1 - 2 * draws.integers(2)


@dataclass(frozen=True)
class RandAugment(Transform):
    """Apply some random operations at one magnitude.

    Args:
        num_ops: How many operations each sample gets.
        magnitude: From 0 to `num_magnitude_bins` - 1.
        num_magnitude_bins: How many magnitudes there are, from no change to the strongest.
        interpolation: For the operations that move pixels: "nearest", "bilinear" or "bicubic".
        fill: As for RandomAffine. None is black.
    """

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
        strength, fill = self.magnitude / (self.num_magnitude_bins - 1), self.fill and self._fill(self.fill, batch)
        steps = []
        for _ in range(self.num_ops):
            choice = draws.integers(len(OPERATIONS))
            steps += operate(batch, choice, strength * _signs(draws), _usual_limits(batch), self.interpolation, fill)
        return steps


@dataclass(frozen=True)
class TrivialAugmentWide(Transform):
    """Apply one random operation at a random magnitude.

    Args:
        num_magnitude_bins: How many magnitudes there are, from no change to the strongest.
        interpolation: For the operations that move pixels: "nearest", "bilinear" or "bicubic".
        fill: As for RandomAffine. None is black.
    """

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


@functools.cache
def learned_pairs(policy: str) -> tuple[tuple[tuple[str, float, int | None], ...], ...]:
    """Each pair of operations, with a name, a chance and a magnitude from 0 to 9 for both."""
    from torchvision import transforms

    return tuple(transforms.AutoAugment(transforms.AutoAugmentPolicy(policy)).policies)


@functools.cache
def _table(policy: str) -> np.ndarray:
    """(pairs, 2, 3): each operation's number, chance and strength. To invert is to solarize at full strength."""

    def row(name: str, chance: float, magnitude: int | None) -> tuple[int, float, float]:
        name, magnitude = ("Solarize", 9) if name == "Invert" else (name, magnitude)
        return OPERATIONS.index(name), chance, (magnitude or 0) / 9

    return np.array([[row(*operation) for operation in pair] for pair in learned_pairs(policy)])


@dataclass(frozen=True)
class AutoAugment(Transform):
    """Apply one of the 25 pairs of operations that were learned for a dataset.

    Args:
        policy: "imagenet", "cifar10" or "svhn", or torchvision's AutoAugmentPolicy.
        interpolation: For the operations that move pixels: "nearest", "bilinear" or "bicubic".
        fill: As for RandomAffine. None is black.
    """

    policy: PolicyName = "imagenet"
    interpolation: WarpInterpolation = "nearest"
    fill: Numbers | None = None
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._need_colour(batch)
        table, fill, steps = _table(self.policy), self.fill and self._fill(self.fill, batch), []
        for number, chance, strength in table[draws.integers(len(table))].transpose(1, 2, 0):
            choice = number.astype(np.int64) * (draws.uniform() < chance)  # the first operation does nothing
            steps += operate(batch, choice, strength * _signs(draws), _usual_limits(batch), self.interpolation, fill)
        return steps
