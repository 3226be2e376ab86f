"""timm's RandAugment and AutoAugment, whose operations are Pillow's."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field

from gpufeed.base.rng import Draws
from gpufeed.primitives import Blend, Branch, Geometry, Lookup, Primitive, Tone, Warp
from gpufeed.primitives.pillow_blurs import gaussian_blur
from gpufeed.swap.translate.timm_steps import normal
from gpufeed.transforms.affine import affine, centre_of
from gpufeed.transforms.arguments import Numbers, Probabilities, WarpInterpolation
from gpufeed.transforms.base import Transform

_BLENDS = ("Brightness", "Contrast", "Color")  # in the order of DULL
_CURVES = ("Invert", "Posterize", "Solarize", "SolarizeAdd")
_WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_EFFECTS = (*_BLENDS, *_CURVES, *_WARPS, "Sharpness", "AutoContrast", "Equalize", "Blur")
_PAST_THE_EDGE = 1e-3


class Level(NamedTuple):
    """For each sample: its magnitude as a share of 10, a random sign, a uniform number, and its Operation's `reach`."""

    share: np.ndarray
    sign: np.ndarray
    uniform: np.ndarray
    reach: np.ndarray
    batch: Geometry


def _signed(level: Level) -> np.ndarray:
    return level.sign * level.share


def _threshold(level: Level) -> np.ndarray:
    return np.minimum(np.floor(level.share * 256), 256)


#: By timm's name: an operation's effect, and the amount of that.
AMOUNTS: dict[str, tuple[str, Callable[[Level], Any]]] = {
    **{name: (name, lambda level: 0) for name in ("AutoContrast", "Equalize", "Invert")},
    **{name: (name, lambda level: level.share * 1.8 + 0.1) for name in (*_BLENDS, "Sharpness")},
    **{
        f"{name}Increasing": (name, lambda level: np.maximum(1 + _signed(level) * 0.9, 0.1))
        for name in (*_BLENDS, "Sharpness")
    },
    "Desaturate": ("Color", lambda level: 1 - np.minimum(0.5 + 0.5 * level.share, 1)),
    "Posterize": ("Posterize", lambda level: np.floor(level.share * 4)),
    "PosterizeIncreasing": ("Posterize", lambda level: 4 - np.floor(level.share * 4)),
    "PosterizeOriginal": ("Posterize", lambda level: 4 + np.floor(level.share * 4)),
    "Solarize": ("Solarize", _threshold),
    "SolarizeIncreasing": ("Solarize", lambda level: 256 - _threshold(level)),
    "SolarizeAdd": ("SolarizeAdd", lambda level: np.minimum(np.floor(level.share * 110), 128)),
    "Rotate": ("Rotate", lambda level: _signed(level) * 30),
    **{name: (name, lambda level: _signed(level) * 0.3) for name in ("ShearX", "ShearY")},
    **{name: (name, lambda level: _signed(level) * level.reach) for name in ("TranslateX", "TranslateY")},
    "TranslateXRel": ("TranslateX", lambda level: _signed(level) * level.reach * level.batch.widths),
    "TranslateYRel": ("TranslateY", lambda level: _signed(level) * level.reach * level.batch.heights),
    "GaussianBlur": ("Blur", lambda level: np.minimum(0.1 + 1.9 * level.share, 2)),
    "GaussianBlurRand": ("Blur", lambda level: 0.1 + (2 * np.minimum(level.share, 1) - 0.1) * level.uniform),
}


class TimmOperation(NamedTuple):
    """One operation of a policy, which applies with a `chance`.

    Its magnitude is drawn around `magnitude`, or with an infinite `deviation` below it, and stops at `highest`.
    """

    name: str
    chance: float
    magnitude: float
    deviation: Annotated[float, Field(allow_inf_nan=True)]
    highest: float
    #: Of a translation: in pixels, or for a relative one as a share of the side.
    reach: float


@dataclass(frozen=True)
class _Policy(Transform):
    """Base of the policies, which apply a few of their `operations` to each sample, in turns."""

    operations: tuple[TimmOperation, ...]
    #: Each warp picks one.
    filters: tuple[WarpInterpolation, ...]
    fill: Numbers
    random = True

    def _picks(self, draws: Draws) -> np.ndarray:
        """(N, turns): the numbers of each sample's operations, in order."""
        raise NotImplementedError

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._need_colour(batch)
        return [step for picked in self._picks(draws).T for step in self._turn(picked, batch, draws)]

    def _drawn(self, picked: np.ndarray, batch: Geometry, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's number in _EFFECTS, or -1 for none, and its amount."""
        chance, magnitude, deviation, highest, reach = np.array([one[1:] for one in self.operations])[picked].T
        near = magnitude + normal(draws) * np.where(deviation == math.inf, 0, deviation.clip(0))
        share = np.where(deviation == math.inf, draws.uniform() * magnitude, near).clip(0, highest) / 10
        level = Level(share, 1 - 2 * draws.integers(2), draws.uniform(), reach, batch)
        effect, amount = np.full(len(batch), -1), np.zeros(len(batch))
        names = np.array([one.name for one in self.operations])[picked]
        for name in set(names.tolist()):
            own, (kind, amounts) = names == name, AMOUNTS[name]
            effect[own], amount = _EFFECTS.index(kind), np.where(own, amounts(level), amount)
        return np.where(draws.uniform() < chance, effect, -1), amount

    def _turn(self, picked: np.ndarray, batch: Geometry, draws: Draws) -> list[Primitive]:
        """The primitives for one turn, each in a Branch for the samples that have `picked` its operation."""
        effect, amount = self._drawn(picked, batch, draws)
        has = {name: effect == number for number, name in enumerate(_EFFECTS)}
        blends, curves, warps = (np.stack([has[name] for name in kind]) for kind in (_BLENDS, _CURVES, _WARPS))
        blended, curved, warped = (flags.max(axis=0) for flags in (blends, curves, warps))
        steps: list[tuple[np.ndarray, Primitive]] = [
            (blended, Blend(amount, blends.argmax(axis=0), as_pillow=True)),
            (has["Sharpness"], Blend(amount, "smooth")),
            (has["AutoContrast"], Tone("autocontrast", amount)),
            (has["Equalize"], Tone("equalize", amount)),
        ]
        filters, fill = draws.integers(len(self.filters)), self._fill(self.fill, batch)
        for number, interpolation in enumerate(self.filters):
            matrix = _matrix(batch, *(warps * amount), whole=interpolation == "nearest")
            steps.append((warped & (filters == number), Warp(matrix, batch.sizes, interpolation, fill, as_pillow=True)))
        return [
            *(Branch(chosen, (step.take(chosen),)) for chosen, step in steps),
            Branch(curved, (Lookup(_curves(curves.argmax(axis=0)[curved], amount[curved])),)),
            Branch(has["Blur"], gaussian_blur(amount[has["Blur"]]) if has["Blur"].any() else ()),
        ]


def _matrix(batch: Geometry, *amounts: np.ndarray, whole: bool) -> np.ndarray:
    """The warp for each sample's shear, shift and turn.

    timm tells Pillow where each pixel comes from, so every amount moves the image the other way.
    """
    shear_x, shear_y, shift_x, shift_y, degrees = amounts
    shift = np.stack([shift_x, shift_y], axis=1)
    # Half a pixel puts a row right on the image's edge, which Pillow counts as inside only at the start.
    shift = np.floor(shift + 0.5) if whole else shift + (shift % 1 == 0.5) * _PAST_THE_EDGE
    matrix = affine(centre_of(batch), -degrees, -shift)
    matrix[:, 0, 1] -= shear_x
    matrix[:, 1, 0] -= shear_y
    return matrix


def _curves(kinds: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """The (N, 256) look-up tables, for `kinds` that number _CURVES."""
    values, amounts = np.arange(256, dtype=np.int16), amounts.astype(np.int16)[:, None]
    lost = 8 - amounts.clip(0, 8)
    solarized = np.where(values < amounts, values, 255 - values)
    return np.choose(
        kinds[:, None], [255 - values, values >> lost << lost, solarized, values + amounts * (values < 128)]
    )


@dataclass(frozen=True)
class TimmRandAugment(_Policy):
    """Applies `turns` random operations to each sample. With `weights`, none is picked twice."""

    turns: Annotated[int, Field(ge=0, le=100)]
    weights: Probabilities | None = None

    def _picks(self, draws: Draws) -> np.ndarray:
        if self.weights is None:
            return draws.integers(len(self.operations), self.turns)
        waits = -np.log1p(-draws.uniform(count=len(self.operations)))
        return (-np.array(self.weights) / np.maximum(waits, 1e-300)).argsort(axis=1)[:, : self.turns]

    def __str__(self) -> str:
        return f"{self.tag}({self.turns} of {len(self.operations)} operations)"


@dataclass(frozen=True)
class TimmAutoAugment(_Policy):
    """Applies one random sub-policy to each sample. The operations come in rows of `turns`, one for each."""

    turns: int

    def _picks(self, draws: Draws) -> np.ndarray:
        return draws.integers(len(self.operations) // self.turns)[:, None] * self.turns + np.arange(self.turns)

    def __str__(self) -> str:
        return f"{self.tag}({len(self.operations) // self.turns} sub-policies)"
