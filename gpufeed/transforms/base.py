"""What every transform is: a frozen value that turns draws into primitives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from gpufeed.base.rng import Draws
from gpufeed.base.spec import Spec
from gpufeed.errors import ConfigError
from gpufeed.primitives import Geometry, Primitive

#: What a source must hold for a transform to apply. `pixels` is an image, a map or a mask.
Need = Literal["pixels", "image", "boxes", "labels", "features", "nothing"]


@dataclass(frozen=True)
class Transform(Spec):
    """Base of all transforms."""

    needs: ClassVar[Need] = "image"
    #: Whether it draws, and whether it draws once for the whole batch.
    random: ClassVar[bool] = False
    per_batch: ClassVar[bool] = False
    #: Whether it always gives floats, which the cache does not hold.
    leaves_eight_bits: ClassVar[bool] = False

    def lower(self, batch: Geometry, draws: Draws) -> Sequence[Primitive]:
        """The primitives that apply this transform to `batch`, which may be empty."""
        raise NotImplementedError

    def children(self) -> tuple[Transform, ...]:
        return ()

    def _per_channel(self, values: tuple[float, ...], key: str, batch: Geometry) -> tuple[float, ...]:
        if len(values) not in (1, batch.channels):
            raise ConfigError(
                f"{self.tag}: `{key}` has {len(values)} values, but the images have {batch.channels} channels here. "
                "Give one value, or one for each channel.",
                key=key,
            )
        return values

    def _fill(self, fill: tuple[float, ...], batch: Geometry, key: str = "fill") -> tuple[float, ...]:
        if batch.eight_bit and not all(value == int(value) and 0 <= value <= 255 for value in fill):
            raise ConfigError(
                f"{self.tag}: `{key}` is {list(fill)}, but the images are 8-bit here. "
                "Give whole numbers from 0 to 255.",
                key=key,
            )
        return self._per_channel(fill, key, batch)

    def _need_colour(self, batch: Geometry) -> None:
        if batch.channels not in (1, 3):
            raise ConfigError(
                f"{self.tag} needs grey or RGB images, but these have {batch.channels} channels. Remove it."
            )


def flatten(transforms: Sequence[Transform]) -> list[Transform]:
    """The transforms, and all those inside them."""
    return [found for transform in transforms for found in (transform, *flatten(transform.children()))]


def is_random(transform: Transform) -> bool:
    return any(part.random for part in flatten([transform]))


def is_per_batch(transform: Transform) -> bool:
    return any(part.per_batch for part in flatten([transform]))


def lower_all(
    transforms: Sequence[Transform], batch: Geometry, draws: Draws, first: int = 0
) -> tuple[list[Primitive], Geometry]:
    """The primitives of consecutive transforms, of which the first is step number `first`, and where they lead."""
    steps = []
    for number, transform in enumerate(transforms, first):
        for step in transform.lower(batch, draws.step(number)):
            steps.append(step)
            batch = step.move(batch)
    return steps, batch
