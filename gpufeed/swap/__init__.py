"""Turn a torch Dataset into a recipe, where that provably gives the stock loader's batches."""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
import types
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate

from gpufeed.base import generators, private
from gpufeed.errors import warn
from gpufeed.recipes.recipe import Recipe, RecipeDataset
from gpufeed.sources.datasets.source import DatasetReader
from gpufeed.sources.fetching import StockBatches
from gpufeed.swap.inspecting import NotRecognised, attribute, on_class, origin, place_of, require_unpatched
from gpufeed.swap.memo import memo
from gpufeed.swap.pure import containers, huggingface
from gpufeed.swap.pure.assemble import assemble
from gpufeed.swap.pure.fallback import OwnException, StockFallback
from gpufeed.swap.pure.known import KNOWN
from gpufeed.swap.pure.libraries import require_as_known
from gpufeed.swap.pure.lists import Stacker, listed
from gpufeed.swap.pure.unbinding import comes_apart, for_collate
from gpufeed.swap.syntax import own_class
from gpufeed.swap.translate import library_of
from gpufeed.swap.values import Rows

__all__ = ["NotRecognised", "recognise"]

_TORCH = "torch.utils.data.dataset."
_COSTLY_ITEMS = 10_000
_PIPELINE = "gpufeed.pipeline.Pipeline."


def recognise(
    dataset: Any, collate_fn: Callable[..., Any], previous: Recipe | None = None, constant: bool = False
) -> Recipe:
    """The recipe for `dataset` as it is now, which may be `previous` itself if nothing has changed.

    `constant` says that the user has declared the data constant, so that a copy of it may be used again.
    """
    _warn_if_skipped(dataset)
    walk = _Walk(constant)
    pipelines_own = origin(getattr(collate_fn, "__func__", None)) == f"{_PIPELINE}collate"
    collates = collate_fn is not default_collate and not pipelines_own
    # A plain list has no memo to keep its copy in.
    same_list = type(dataset) in (list, tuple) and previous and previous.owner is dataset
    if constant and same_list and previous and len(previous.samples) == len(dataset):
        return previous
    recipe = walk.recipe(dataset)
    if pipelines_own and not any(collate_fn.__self__ is pipeline for pipeline in walk.pipelines):  # type: ignore[attr-defined]
        raise NotRecognised("The loader's `collate_fn` belongs to another Pipeline. Remove it.")
    if collates and walk.pipelines and not walk.swapped and comes_apart(recipe):
        groups = tuple(replace(group, ragged=True) for group in recipe.groups)
        return for_collate(replace(recipe, groups=groups, after=()), dataset, collate_fn)
    if collates and (walk.pipelines or recipe.files or not recipe.same_all_pass):
        raise NotRecognised(
            f"The loader has a `collate_fn` of its own{place_of(collate_fn)}. Remove it, or use OnBatch."
        )
    if not walk.swapped:
        if isinstance(fetcher := recipe.samples.reader, DatasetReader):
            return replace(recipe, fallback=OwnException(fetcher.prepared.dataset, recipe.samples))
        return recipe
    if walk.pipelines:
        raise NotRecognised("The ConcatDataset mixes Pipelines with other datasets. Use one kind.")
    if recipe.groups:
        used = {library for thing in generators.reachable(dataset) if (library := library_of(thing))}
        require_as_known(sorted({"PIL", "torchvision"} & sys.modules.keys() | used), recipe.random)
    for kind, function in private.collate_functions().items():
        basic = isinstance(kind, tuple) or kind.__module__ in ("builtins", "torch", "numpy")
        if basic and not origin(function).startswith("torch."):
            raise NotRecognised(f"torch's `default_collate_fn_map` has a new entry{place_of(function)}. Remove it.")
    last = previous and previous.fallback
    if previous and isinstance(last, StockFallback) and last.recipe is recipe and last.batches.dataset is dataset:
        return previous
    backed = replace(recipe, fallback=StockFallback(StockBatches(dataset, collate_fn), recipe))
    return for_collate(backed, dataset, collate_fn) if collates else backed


def _skips_own_getitem(dataset: Any) -> bool:
    """Whether a `__getitems__` from a parent, or from a dataset that it wraps, goes past its `__getitem__`."""
    batched = getattr(dataset, "__getitems__", None)
    if not isinstance(batched, types.MethodType):
        return False
    if batched.__self__ is not dataset:
        return True
    nearest = next(vars(kind) for kind in type(dataset).__mro__ if {"__getitem__", "__getitems__"} & vars(kind).keys())
    with contextlib.suppress(OSError, TypeError):
        return "__getitems__" not in nearest and not re.search(r"self\[|__getitem__", inspect.getsource(batched))
    return False


def _warn_if_skipped(dataset: Any) -> None:
    if _skips_own_getitem(dataset):
        name = type(dataset).__name__
        warn(
            f"torch calls the `__getitems__` that {name} inherits or passes on, so its own `__getitem__`"
            f"{place_of(on_class(dataset, '__getitem__'))} never runs, and gpufeed does the same. To have it run, add "
            f"`__getitems__ = None` to {name}."
        )
    elif isinstance(dataset, Subset):
        _warn_if_skipped(dataset.dataset)


class _Walk:
    """One look at a dataset and at those inside it."""

    def __init__(self, constant: bool) -> None:
        self._constant = constant
        self._seen: dict[int, Recipe] = {}
        self.pipelines: list[RecipeDataset] = []
        self.swapped = False

    def recipe(self, dataset: Any) -> Recipe:
        if id(dataset) not in self._seen:
            self._seen[id(dataset)] = self._describe(dataset)
        return self._seen[id(dataset)]

    def _describe(self, dataset: Any) -> Recipe:
        name, source = type(dataset).__name__, origin(on_class(dataset, "__getitem__"))
        require_unpatched(dataset)
        batched = getattr(dataset, "__getitems__", None)
        if _skips_own_getitem(dataset):
            raise NotRecognised(f"torch fetches the samples of {name} with an inherited `__getitems__`.")
        if (
            batched
            and not huggingface.is_dataset(dataset)
            and origin(getattr(batched, "__func__", None)) != f"{_TORCH}Subset.__getitems__"
        ):
            raise NotRecognised(f"{name} fetches whole batches with its own `__getitems__`{place_of(batched)}.")
        if source == f"{_PIPELINE}__getitem__":
            self.pipelines.append(dataset)
            return dataset._recipe
        try:
            length = len(dataset)
        except (TypeError, NotImplementedError):
            raise NotRecognised(f"{name} has no length. Give it a `__len__`.") from None
        if source == f"{_TORCH}Subset.__getitem__":
            return containers.subset(dataset, self.recipe(attribute(dataset, "dataset")), length)
        if source == f"{_TORCH}ConcatDataset.__getitem__":
            return containers.concatenation(dataset, list(map(self.recipe, attribute(dataset, "datasets"))), length)
        self.swapped = True
        kept = {} if isinstance(dataset, list) else memo(dataset)  # a list's copies refer to the list
        attributes = list(map(id, getattr(dataset, "__dict__", {}).values()))
        if kept.get("refused") == attributes:
            raise NotRecognised(kept["refusal"])
        stacker = Stacker(kept.get("stacked") if self._constant else None)
        try:
            recipe = self._swap(dataset, length, stacker)
        except NotRecognised as reason:
            refusal = f"{name} runs as it is. {reason}"
            if stacker.work >= _COSTLY_ITEMS:  # running as it is never goes stale, and finding out again is slow
                kept.update(refusal=refusal, refused=attributes)
            raise NotRecognised(refusal) from None
        if self._constant:
            kept["stacked"] = stacker.made
        return recipe

    def _swap(self, dataset: Any, length: int, stacker: Stacker) -> Recipe:
        method = on_class(dataset, "__getitem__")
        if origin(method) in KNOWN:
            return KNOWN[origin(method)](dataset, length)
        if huggingface.is_dataset(dataset):
            columns = huggingface.columns_of(dataset).items()
            sample = {
                name: listed(one) if type(one) is list else Rows(one, "tensor", never_changes=True)
                for name, one in columns
            }
            return assemble(sample, length, dataset, stacker)
        if method in (list.__getitem__, tuple.__getitem__):
            return assemble(listed(dataset), length, dataset, stacker)
        if type(dataset) in (torch.Tensor, np.ndarray, np.memmap):
            return assemble(Rows.of(dataset), length, dataset)
        return own_class(dataset, length, stacker, self._constant)
