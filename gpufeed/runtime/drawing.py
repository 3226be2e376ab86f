"""Draw a field group's steps for some samples. No pixel is touched."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gpufeed.base.rng import Draws
from gpufeed.primitives import Geometry, Primitive
from gpufeed.primitives.base import all_equal
from gpufeed.recipes.recipe import FieldGroup
from gpufeed.runtime.sizes import require_equal_sizes, require_sane_size
from gpufeed.transforms.base import lower_all


class Ending(NamedTuple):
    """One view's own steps, and the geometry after them."""

    steps: list[Primitive]
    geometry: Geometry


@dataclass(frozen=True, eq=False)
class Drawn:
    """The steps that need no other sample: the `fixed` ones, whose result a cache may keep, and then the `rest`."""

    start: Geometry
    fixed: list[Primitive]
    rest: list[Primitive]
    #: One for each view. A group without views has one with no steps.
    endings: list[Ending]
    #: Whether the samples arrive as a list, and so may differ in size.
    apart: bool


def draw(group: FieldGroup, start: Geometry, draws: Draws) -> Drawn:
    fixed, cacheable = _lowered(group, range(group.fixed), start, draws)
    rest, end = _lowered(group, range(group.fixed, group.per_sample), cacheable, draws)
    numbered = enumerate(group.views, len(group.transforms))
    endings = [Ending(*lower_all(view, end, draws.step(number))) for number, view in numbered] or [Ending([], end)]
    apart = start.boxes is not None or (group.ragged and not all_equal(end.sizes))
    for ending in endings:
        require_sane_size(ending.geometry)
        if not apart:
            require_equal_sizes(ending.geometry)
    return Drawn(start, fixed, rest, endings, apart)


def _lowered(group: FieldGroup, places: range, batch: Geometry, draws: Draws) -> tuple[list[Primitive], Geometry]:
    steps = []
    for place in places:
        more, batch = lower_all([group.transforms[place]], batch, draws, group.numbers[place])
        steps += more
    return steps, batch
