"""Transforms of colour and value."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.errors import ConfigError
from gpufeed.primitives import Blend, Branch, Convert, Geometry, Gray, Hue, Primitive
from gpufeed.transforms.arguments import Deviations, Factor, HueShift, Numbers, Probability
from gpufeed.transforms.base import Transform


@dataclass(frozen=True)
class Normalize(Transform):
    """(x - mean) / std for each channel, after 8-bit pixels are scaled to [0, 1].

    Args:
        mean: One number, or one for each channel. With a `field`, leave out both to fit them on the training data.
        std: One number above 0, or one for each channel.
        inplace: Accepted as in torchvision. It has no effect.
        field: The `map` that it applies to, or the `target` of image pairs, in place of the images.
    """

    mean: Numbers | None = None
    std: Deviations | None = None
    inplace: bool = False
    _: KW_ONLY
    field: str | None = None
    leaves_eight_bits = _alike_for_all = True

    def _check(self) -> None:
        lacking = [key for key in ("mean", "std") if getattr(self, key) is None]
        if lacking and (self.field is None or len(lacking) == 1):
            raise ConfigError(
                f"normalize needs `{'` and `'.join(lacking)}`. Give both, or only the `field` of a map to fit them."
            )
        if self.field is not None:
            object.__setattr__(self, "needs", "nothing")

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        if self.field is not None or self.mean is None or self.std is None:
            raise ConfigError("normalize with a `field` only works among the steps of a Pipeline. Move it there.")
        return [
            Convert(mean=self._per_channel(self.mean, "mean", batch), std=self._per_channel(self.std, "std", batch))
        ]


@dataclass(frozen=True)
class ColorJitter(Transform):
    """Change brightness, contrast, saturation and HSV hue at random, in a random order.

    Args:
        brightness: The (lowest, highest) factor, or one number d for (1 - d, 1 + d).
        contrast: As `brightness`.
        saturation: As `brightness`.
        hue: The (lowest, highest) shift in turns, from -0.5 to 0.5, or one number d for (-d, d).
    """

    brightness: Factor | None = None
    contrast: Factor | None = None
    saturation: Factor | None = None
    hue: HueShift | None = None
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._need_colour(batch)
        ranges: list[Any] = [self.brightness, self.contrast, self.saturation]  # in the order of DULL
        kinds = np.array([kind for kind, factors in enumerate(ranges) if factors not in (None, (1, 1))], np.int64)
        factors = np.array([draws.uniform(*ranges[kind]) for kind in kinds]).reshape(len(kinds), len(batch))
        hue = [Hue(draws.uniform(*self.hue))] if self.hue and any(self.hue) else []
        order = draws.uniform(count=len(kinds) + len(hue)).argsort(axis=1)
        # A step for each turn, in which each sample has its own blend. The hue is costly, so all take it together.
        blends = order[order < len(kinds)].reshape(len(batch), len(kinds)).T
        turns = [Blend(factors[blend, np.arange(len(batch))], kinds[blend]) for blend in blends]
        if not hue:
            return [*turns]
        early = np.arange(len(kinds))[:, None] < order.argmax(axis=1)
        before, after = (
            [Branch(chosen, (turn.take(chosen),)) for turn, chosen in zip(turns, side, strict=True)]
            for side in (early, ~early)
        )
        return [*before, *hue, *after]


@dataclass(frozen=True)
class Grayscale(Transform):
    """Convert to grey.

    Args:
        num_output_channels: 1, or 3 for the same grey three times.
    """

    num_output_channels: Literal[1, 3] = 1

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._need_colour(batch)
        return [Gray(self.num_output_channels, batch.from_files)]


@dataclass(frozen=True)
class RandomGrayscale(Transform):
    """Convert to grey, keeping the number of channels.

    Args:
        p: The chance for each sample.
    """

    p: Probability = 0.1
    random = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._need_colour(batch)
        return [Branch(draws.uniform() < self.p, (Gray(batch.channels, batch.from_files),))]
