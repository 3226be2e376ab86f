"""What all primitives share, and the one that applies others to some samples only."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from gpufeed.primitives.geometry import Geometry

P = TypeVar("P", bound="Primitive")


@dataclass(frozen=True, eq=False)
class Primitive:
    """One operation on a batch. Each NumPy field has a row per sample, and every other field holds for all."""

    def move(self, batch: Geometry) -> Geometry:
        """The geometry after this step."""
        return batch

    def on(self, kind: str, fill: float) -> Primitive | None:
        """This step as it applies to an `image`, a `map` or a `mask` that pads with `fill`, if it applies.

        A `target` is the picture to be made of an image. It moves and is padded as that is, but keeps its colours.
        """
        return self if kind == "image" else None

    def take(self: P, rows: slice | np.ndarray) -> P:
        """This step for some of the samples, in their order."""
        part = object.__new__(type(self))
        vars(part).update(
            {key: value[rows] if type(value) is np.ndarray else value for key, value in vars(self).items()}
        )
        return part


@dataclass(frozen=True, eq=False)
class Branch(Primitive):
    """Apply some steps to some of the samples.

    Args:
        chosen: (N,) flags.
        steps: Primitives whose rows are the chosen samples alone.
    """

    chosen: np.ndarray
    steps: tuple[Primitive, ...]

    def move(self, batch: Geometry) -> Geometry:
        if all(type(step).move is Primitive.move for step in self.steps):
            return batch
        before = after = batch.part(self.chosen)
        for step in self.steps:
            after = step.move(after)
        return batch if after is before else batch.merged(self.chosen, after)

    def on(self, kind: str, fill: float) -> Branch | None:
        steps = tuple(applied for step in self.steps if (applied := step.on(kind, fill)) is not None)
        return Branch(self.chosen, steps) if steps and self.chosen.any() else None

    def take(self, rows: slice | np.ndarray) -> Branch:
        chosen = self.chosen[rows]
        if not chosen.any():
            return Branch(chosen, ())
        inner = (np.cumsum(self.chosen) - 1)[rows][chosen]
        return Branch(chosen, tuple(step.take(inner) for step in self.steps))


@dataclass(frozen=True, eq=False)
class OnField(Primitive):
    """A step that moves no pixel and is the same for all samples, for the field of this `name` alone."""

    name: str
    step: Primitive

    def on(self, kind: str, fill: float) -> None:
        return None


def flattened(steps: Iterable[Primitive]) -> Iterator[Primitive]:
    """An equal program in which each Branch has some samples and one step, which is no Branch."""
    for step in steps:
        if not isinstance(step, Branch):
            yield step
            continue
        for inner in flattened(step.steps) if step.chosen.any() else ():
            chosen = step.chosen
            if isinstance(inner, Branch):
                chosen = chosen.copy()
                chosen[step.chosen] = inner.chosen
            yield Branch(chosen, (leaf(inner),))


def leaf(step: Primitive) -> Primitive:
    """What a step of a flattened program does."""
    return step.steps[0] if isinstance(step, Branch) else step


def for_field(steps: Iterable[Primitive], kind: str, fill: float = 0, name: str | None = None) -> list[Primitive]:
    """The steps as they apply to an `image`, a `map` or a `mask` that pads with `fill`, and is called `name`."""
    own = (step.step if isinstance(step, OnField) and step.name == name else step.on(kind, fill) for step in steps)
    return [step for step in own if step is not None]


def all_equal(rows: np.ndarray) -> bool:
    """Whether every row is the same."""
    return len(rows) < 2 or not rows.strides[0] or bool((rows == rows[0]).all())
