"""Read a user's own `__getitem__`, and prove from its syntax tree what the engines may take over.

The function is followed once for all samples. `arrays`, `images` and `constants` list the patterns that are understood.
Whatever matches none is left to run as written, which is allowed only where it cannot touch an image.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from gpufeed.base.nested import mapped
from gpufeed.recipes.recipe import Recipe
from gpufeed.swap.inspecting import NotRecognised, on_class, place_of
from gpufeed.swap.memo import memo
from gpufeed.swap.pure.assemble import assemble
from gpufeed.swap.pure.lists import Stacker, listed
from gpufeed.swap.syntax.arrays import as_rows
from gpufeed.swap.syntax.binding import Binding, compiled
from gpufeed.swap.syntax.deferred import deferred_recipe, probe
from gpufeed.swap.syntax.frame import SharedScope
from gpufeed.swap.syntax.images import OpenerCall
from gpufeed.swap.syntax.residue import Residue
from gpufeed.swap.syntax.statements import read_call, unwrap
from gpufeed.swap.syntax.symbols import Const, Index, inside
from gpufeed.swap.values import Listed, Rows, TracedImage

__all__ = ["own_class", "unwrap"]

_PRECOMPUTE = (
    " To have whole batches gathered, leave only indexing and casts in `__getitem__`: do the rest to the whole array "
    "in `__init__`, or to each batch in your loop."
)


def own_class(dataset: Any, length: int, stacker: Stacker, cached: bool) -> Recipe:
    function = on_class(dataset, "__getitem__")
    if not isinstance(function, types.FunctionType):
        raise NotRecognised("Its `__getitem__` is not a Python function that can be read.")

    def read(channels: Callable[[int], int]) -> tuple[Any, Residue, SharedScope]:
        reading = SharedScope(length, stacker, channels)
        sample, residue = read_call(reading, types.MethodType(function, dataset), [Index()], {})
        return _settled(sample, reading), residue, reading

    try:
        sample, residue, reading = read(lambda site: 3)
    except NotRecognised as reason:
        try:  # the code may be written for grey files
            sample, residue, reading = read(lambda site: 1)
        except NotRecognised:
            raise reason from None
    if any(getattr(part, "table", None) is not None for part in inside(sample)):
        reading.doubts.append(NotRecognised(f"Its `__getitem__`{place_of(function)} returns a value that it computes."))
    if not reading.doubts and not reading.openings:
        return _in_memory(sample, reading, dataset)

    images = [part for part in inside(sample) if isinstance(part, TracedImage)]
    openings = [image.source for image in images if isinstance(image.source, OpenerCall)]
    if len({opening.site for opening in openings}) < reading.openings:
        raise NotRecognised(
            f"Its `__getitem__`{place_of(function)} opens an image that it does not return. Remove that."
        )
    if not images:
        raise NotRecognised(" ".join(dict.fromkeys(map(str, reading.doubts))) + _PRECOMPUTE)
    run = compiled(residue, Binding(any(opening.library != "pillow" for opening in openings)))
    try:
        channels = probe(sample, run, length, memo(dataset).setdefault("channels", {}) if cached else {})
        if any(channels[opening.site] != opening.channels for opening in openings if not opening.converts):
            sample = read(lambda site: channels.get(site, 3))[0]
        return deferred_recipe(sample, run, length, dataset, cached)
    except NotRecognised as reason:
        raise (
            reason if reason.placed else NotRecognised(f"See its `__getitem__`{place_of(function)}. {reason}")
        ) from None


def _settled(value: Any, reading: SharedScope) -> Any:
    value = reading.settled(value)
    if type(value) is dict:
        return {key: _settled(part, reading) for key, part in value.items()}
    return tuple(_settled(part, reading) for part in value) if type(value) in (tuple, list) else value


def _in_memory(sample: Any, reading: SharedScope, dataset: Any) -> Recipe:
    """Everything is understood, so the user's code need not run at all."""
    place = place_of(on_class(dataset, "__getitem__"))

    def described(leaf: Any) -> Any:
        if isinstance(leaf, Const) and type(leaf.value) is str:
            return listed([leaf.value] * reading.length)
        return leaf if isinstance(leaf, Listed | TracedImage) else as_rows(leaf, reading.stacker, reading.length)

    if not any(isinstance(part, Rows | Listed | TracedImage) for part in inside(sample)):
        raise NotRecognised(f"Its `__getitem__`{place} returns nothing that is stored.")
    return assemble(mapped(sample, described), reading.length, dataset, reading.stacker)
