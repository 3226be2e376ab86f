"""Find out what a user's own `__getitem__` does, by running its code among read-only proxies.

It first runs once, with a symbol for the index. If all that it does has a pattern in `lookups`, `arrays`, `frames` or
`images`, it never has to run again. Otherwise it runs for each sample, with the real index, and proxies for the
images. The proxies refuse whatever could draw or change something, and the dataset then runs as it is.
"""

from __future__ import annotations

import types
from typing import Any

from gpufeed.base.nested import leaves, mapped
from gpufeed.recipes.recipe import Recipe
from gpufeed.swap.inspecting import NotRecognised, on_class, place_of
from gpufeed.swap.pure.assemble import assemble
from gpufeed.swap.pure.lists import listed
from gpufeed.swap.pure.stacker import Stacker
from gpufeed.swap.tracing import arrays
from gpufeed.swap.tracing.by_sample import NoImages, recipe_by_sample
from gpufeed.swap.tracing.indices import Index
from gpufeed.swap.tracing.proxies import each_part, handler_of
from gpufeed.swap.tracing.real_objects import RealObject
from gpufeed.swap.tracing.trace import Trace, unwrap
from gpufeed.swap.tracing.varying import Varying
from gpufeed.swap.values import Listed, TracedImage
from gpufeed.swap.watching import watch_settings

__all__ = ["own_class", "unwrap"]

_PRECOMPUTE = (
    "To have whole batches gathered, leave only indexing and casts in `__getitem__`: do the rest to the whole array "
    "in `__init__`, or to each batch in your loop."
)


def own_class(dataset: Any, length: int, stacker: Stacker, cached: bool, copies: bool) -> Recipe:
    """The recipe for a dataset of the user's own. With `copies`, code that has to run sees the dataset as it is now."""
    function = on_class(dataset, "__getitem__")
    if not isinstance(function, types.FunctionType):
        raise NotRecognised("Its `__getitem__` is not a Python function that can be read.")
    method = types.MethodType(function, dataset)
    try:
        return _for_all_samples(method, length, stacker)
    except NotRecognised as reason:
        refusal = str(reason) if reason.placed else f"See its `__getitem__`{place_of(function)}. {reason}"
    stacker.forget()
    try:
        return recipe_by_sample(method, length, stacker, cached, copies)
    except NoImages as reason:
        raise NotRecognised(f"{str(reason) or refusal} {_PRECOMPUTE}") from None
    except NotRecognised as reason:
        raise (
            reason if reason.placed else NotRecognised(f"See its `__getitem__`{place_of(function)}. {reason}")
        ) from None


def _for_all_samples(method: types.MethodType, length: int, stacker: Stacker) -> Recipe:
    """The recipe from running `__getitem__` once, with a symbol for the index."""
    trace = Trace(length, stacker)
    sample = each_part(trace.run(method, trace.varying(Index())), _opened_up)
    if not any(isinstance(leaf, Varying) and not _is_the_index(leaf.value) for _, leaf, _ in leaves(sample)):
        raise NotRecognised("It returns nothing that is stored.")

    def described(leaf: Any) -> Any:
        value = leaf.current() if isinstance(leaf, Varying) else leaf
        if type(value) is str:
            return listed([value] * length)
        return value if isinstance(value, Listed | TracedImage) else arrays.as_rows(value, stacker, length)

    stacker.converts |= trace.converts
    return assemble(mapped(sample, described), length, method.__self__, stacker)


def _is_the_index(value: Any) -> bool:
    return isinstance(value, Index) and value.table is None


def _opened_up(part: Any) -> Any:
    """The handler of a varying part of the sample, and the real object for any other."""
    handler = handler_of(part)
    if type(handler) is not RealObject:
        return part if handler is None else handler
    watch_settings(handler.trace.watch, handler.value)
    return handler.read() if isinstance(handler.value, list | tuple | dict) else handler.value
