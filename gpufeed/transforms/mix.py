"""Transforms that mix the samples of a batch, and their labels."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from gpufeed.base.rng import Draws
from gpufeed.errors import ConfigError
from gpufeed.primitives import Convert, Geometry, Mix, Primitive
from gpufeed.transforms.arguments import Positive
from gpufeed.transforms.base import Transform


@dataclass(frozen=True)
class MixUp(Transform):
    """Blend each image or sound with the one before it. Labels become float32, N×classes.

    Labels that are rows of weights already are mixed as rows. `pipeline[i]` stops before the first step that mixes, and
    `pipeline.collate` does the rest. Both also hold for CutMix.

    Args:
        alpha: The parameter of the beta distribution from which each batch draws its share.
        num_classes: The width of the labels. By default, the source's number of classes.
    """

    _: KW_ONLY
    alpha: Positive = 1.0
    num_classes: Annotated[int, Field(gt=0)] | None = None
    tag = "mixup"
    needs = "labels"
    random = True
    per_batch = True

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        classes = self.num_classes or batch.classes
        if classes < max(batch.classes, 1):
            raise ConfigError(f"{self.tag}: set `num_classes` to at least {batch.classes or 'the number of classes'}.")
        generator = draws.for_batch()
        mix = self._mix(float(generator.beta(self.alpha, self.alpha)), classes, batch, generator)
        return [Convert(), mix] if batch.eight_bit else [mix]

    def _mix(self, share: float, classes: int, batch: Geometry, generator: np.random.Generator) -> Mix:
        return Mix(share, classes)


@dataclass(frozen=True)
class CutMix(MixUp):
    """Paste a rectangle of the image before into each image. Labels become float32, N×classes.

    Args:
        alpha: The parameter of the beta distribution from which each batch draws its share.
        num_classes: The width of the labels. By default, the source's number of classes.
    """

    tag = "cutmix"

    def _mix(self, share: float, classes: int, batch: Geometry, generator: np.random.Generator) -> Mix:
        size = batch.sizes[0]
        centre, reach = generator.integers(size), (size * math.sqrt(1 - share) / 2).astype(np.int64)
        low, high = np.maximum(centre - reach, 0), np.minimum(centre + reach, size)
        (top, left), (height, width) = low.tolist(), (high - low).tolist()
        return Mix(1 - height * width / int(size.prod()), classes, (top, left, height, width))
