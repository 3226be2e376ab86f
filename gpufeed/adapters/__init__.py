"""Turn a torch Dataset into a recipe, where that provably gives the stock loader's batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.data import default_collate

from gpufeed.execution.recipe import Recipe
from gpufeed.pipeline import Pipeline


class Opaque(Exception):
    """The dataset has to run as it is. The message says what blocks the fast engines, and how to unblock them."""


def recognise(dataset: Any, collate_fn: Callable[..., Any], previous: Recipe | None = None) -> Recipe:
    """The recipe for `dataset` as it is now, which may be `previous` itself if nothing has changed."""
    if not isinstance(dataset, Pipeline):
        raise Opaque(f"{type(dataset).__name__} is not a Pipeline.")
    if collate_fn not in (default_collate, dataset.collate):
        raise Opaque("The loader has a `collate_fn` of its own.")
    return dataset._recipe
