"""Transforms that apply others at random."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import PlainValidator, WithJsonSchema

from gpufeed.base.rng import Draws
from gpufeed.errors import ConfigError
from gpufeed.primitives import Branch, Convert, Geometry, Mix, Primitive
from gpufeed.transforms.arguments import Probabilities, Probability
from gpufeed.transforms.base import Transform, flatten, is_per_batch, lower_all
from gpufeed.transforms.mix import MixUp


def _steps(value: Any) -> tuple[Transform, ...]:
    if not isinstance(value, list | tuple) or not value or not all(isinstance(step, Transform) for step in value):
        raise ValueError("it should be a list of gpufeed transforms")
    return tuple(value)


Steps = Annotated[Sequence[Transform], PlainValidator(_steps), WithJsonSchema({"$ref": "#/$defs/transforms"})]


@dataclass(frozen=True)
class _Container(Transform):
    transforms: Steps
    needs = "nothing"
    random = True

    def _check(self) -> None:
        for child in self.transforms:
            if child.needs in ("features", "time", "nothing") and not child.children():
                raise ConfigError(f"{self.tag} cannot hold {child.tag}. Move it out.", key="transforms")

    def children(self) -> tuple[Transform, ...]:
        return tuple(self.transforms)

    def drawn(self, draws: Draws) -> tuple[Sequence[Sequence[Transform]], np.ndarray]:
        """The options, which are lists of steps, and the number of each sample's."""
        raise NotImplementedError

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return self._choose(*self.drawn(draws), batch, draws)

    def _choose(
        self, options: Sequence[Sequence[Transform]], choice: np.ndarray, batch: Geometry, draws: Draws
    ) -> list[Primitive]:
        """Apply to each sample the option that `choice` numbers, or to all the first sample's if they must agree."""
        if is_per_batch(self):
            # A batch that is not mixed still needs the float images and soft labels of one that is.
            batch = Convert().move(batch)
            lowered = [self._option(option, batch, draws.step(number)) for number, option in enumerate(options)]
            classes = {part.num_classes or batch.classes for part in flatten([self]) if isinstance(part, MixUp)}
            if len(classes) > 1:
                raise ConfigError(f"{self.tag}: its steps have {sorted(classes)} as `num_classes`. Give them one.")
            return [Convert(), *lowered[choice[0]], Mix(1.0, classes.pop())]
        branches: list[Primitive] = []
        for number, option in enumerate(options):
            chosen = choice == number
            branches.append(Branch(chosen, self._option(option, batch.part(chosen), draws.step(number).take(chosen))))
        return branches

    def _option(self, option: Sequence[Transform], batch: Geometry, draws: Draws) -> tuple[Primitive, ...]:
        steps, after = lower_all(option, batch, draws)
        if (after.channels, after.eight_bit) != (batch.channels, batch.eight_bit):
            raise ConfigError(
                f"{self.tag}: a step inside it changes the channels or the dtype, which the samples of a batch "
                "must share. Move that step out, or put it after `normalize`."
            )
        return tuple(steps)


@dataclass(frozen=True)
class RandomApply(_Container):
    """Apply some steps, or none of them.

    They may not change the number of channels or turn 8-bit pixels into floats, as the samples of a batch share both.
    If one is MixUp or CutMix, the choice is made once for a whole batch, and an unmixed batch gets one-hot labels.

    Args:
        transforms: The steps, in order.
        p: The chance for each sample.
    """

    p: Probability = 0.5

    def drawn(self, draws: Draws) -> tuple[Sequence[Sequence[Transform]], np.ndarray]:
        return [(), self.transforms], (draws.uniform() < self.p).astype(np.int64)


@dataclass(frozen=True)
class RandomChoice(_Container):
    """Apply one of several steps.

    What RandomApply says of its steps holds here too.

    Args:
        transforms: The steps to pick from.
        p: A weight for each step. By default they are equal.
    """

    p: Probabilities | None = None

    def _check(self) -> None:
        super()._check()
        if self.p is not None and (len(self.p) != len(self.transforms) or not sum(self.p)):
            raise ConfigError(f"random_choice: `p` needs {len(self.transforms)} weights, not all zero.", key="p")

    def drawn(self, draws: Draws) -> tuple[Sequence[Sequence[Transform]], np.ndarray]:
        bounds = np.cumsum(self.p or [1] * len(self.transforms))
        choice = np.searchsorted(bounds, draws.uniform(0, bounds[-1]), side="right")
        return [[child] for child in self.transforms], choice
