"""What every transform is: a frozen value that turns draws into primitives."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.base.spec import Spec
from gpufeed.errors import ConfigError, GpufeedError, UnreadableSamples
from gpufeed.primitives import Branch, Geometry, Primitive
from gpufeed.primitives.base import for_field
from gpufeed.transforms.arguments import MAX_OUTPUT_PIXELS

#: What a source must hold for a transform to apply. `pixels` is an image, a map or a mask, and `time` is sound
#: or video.
Need = Literal["pixels", "image", "boxes", "labels", "features", "time", "sound", "nothing"]

_TRIED = 256
SAFE_SIDE = math.isqrt(MAX_OUTPUT_PIXELS)
#: True inside a transform that lowers others. It does so for some of the samples, whose places only its caller knows.
_nested = ContextVar("nested", default=False)


@dataclass(frozen=True)
class Transform(Spec):
    """Base of all transforms. A transform holds its arguments, and touches no pixel.

    To write one, make a frozen dataclass of a subclass. Its fields are its arguments, and are checked against their
    annotations. `lower` draws the numbers for a whole batch, and returns steps from `gpufeed.primitives`:

        @dataclasses.dataclass(frozen=True)
        class RandomDarken(Transform):
            lowest: float = 0.5
            random = True

            def lower(self, batch, draws):
                return [primitives.Blend(draws.uniform(self.lowest, 1), "black")]

    `batch` is a `primitives.Geometry`. Each call of `draws.uniform(low, high)` or `draws.integers(stop)` gives an
    array with a number for each sample. Take all randomness from there, so that seeds and resuming hold.

    Attributes:
        needs: What the source must hold. Set it to "pixels" if the step moves pixels, and so masks and boxes too.
        random: Set it if the step draws. Otherwise `cache=True` keeps the first result for all epochs.
        per_batch: Set it if the step draws once for a whole batch.
        leaves_eight_bits: Set it if the step always gives floats, which the cache does not hold.
    """

    needs: ClassVar[Need] = "image"
    random: ClassVar[bool] = False
    per_batch: ClassVar[bool] = False
    leaves_eight_bits: ClassVar[bool] = False
    #: Whether it only converts, in one way for all samples, so that it is lowered once. No subclass inherits that.
    _alike_for_all: ClassVar[bool] = False

    def lower(self, batch: Geometry, draws: Draws) -> Sequence[Primitive]:
        """The primitives that apply this transform to `batch`, which may be empty."""
        raise NotImplementedError

    def children(self) -> tuple[Transform, ...]:
        """The transforms inside this one."""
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


def is_alike_for_all(transform: Transform) -> bool:
    return bool(vars(type(transform)).get("_alike_for_all"))


def is_per_batch(transform: Transform) -> bool:
    return any(part.per_batch for part in flatten([transform]))


def moves_pixels(transforms: Sequence[Any]) -> bool:
    """Whether some step may be geometric. One that also changes colours, as RandAugment does, is tried on a batch."""
    batch, draws = Geometry(np.full((_TRIED, 2), 256), 3, True), Draws(0, np.arange(_TRIED))
    for transform in flatten([one for one in transforms if isinstance(one, Transform)]):
        if transform.needs in ("pixels", "boxes"):
            return True
        if transform.needs == "image" and not transform.children():
            with contextlib.suppress(GpufeedError):  # it is for other images than these
                if for_field(lower_all([transform], batch, draws)[0], "mask"):
                    return True
    return False


def lower_all(
    transforms: Sequence[Transform], batch: Geometry, draws: Draws, first: int = 0, *, limited: bool = True
) -> tuple[list[Primitive], Geometry]:
    """The primitives of consecutive transforms, of which the first is step number `first`, and where they lead.

    If it is `limited`, a sample is refused as soon as any primitive makes it too large.
    """
    steps, limited, token = [], limited and not _nested.get(), _nested.set(True)
    try:
        for number, transform in enumerate(transforms, first):
            for step in transform.lower(batch, draws.step(number)):
                steps.append(step)
                batch = _move_within_limit(step, batch, transform.tag) if limited else step.move(batch)
    finally:
        _nested.reset(token)
    return steps, batch


def _move_within_limit(step: Primitive, batch: Geometry, tag: str) -> Geometry:
    if isinstance(step, Branch) and _has_sizes_within(step):
        part = replace(batch, boxes=None).part(step.chosen)
        try:
            for inner in step.steps:
                part = _move_within_limit(inner, part, tag)
        except UnreadableSamples as error:
            raise error.among(np.flatnonzero(step.chosen).tolist()) from None
    moved = step.move(batch)
    if moved.sizes is not batch.sizes and moved.sizes.max(initial=0) > SAFE_SIDE:
        before, after = (geometry.sizes.prod(axis=1, dtype=np.float64) for geometry in (batch, moved))
        reasons = {
            place: f"{batch.name(place)}: it would grow to {moved.widths[place]}×{moved.heights[place]} pixels in "
            f"{tag}, above the limit of {MAX_OUTPUT_PIXELS:,}. Make that step add less, as a resize's `max_size` does."
            for place in np.flatnonzero(after > np.maximum(before, MAX_OUTPUT_PIXELS)).tolist()
        }
        if reasons:
            raise UnreadableSamples(reasons=reasons)
    return moved


def _has_sizes_within(branch: Branch) -> bool:
    """Whether its samples may pass through other sizes than those that they end with."""
    moving = [step for step in branch.steps if type(step).move is not Primitive.move]
    return len(moving) > 1 or any(isinstance(step, Branch) for step in moving)
