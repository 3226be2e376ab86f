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

from gpufeed.base import generators
from gpufeed.base.nested import leaves
from gpufeed.errors import warn
from gpufeed.recipes.recipe import Recipe, RecipeDataset
from gpufeed.recipes.watch import Watch
from gpufeed.sources.datasets.source import DatasetReader
from gpufeed.sources.fetching import StockBatches
from gpufeed.swap.inspecting import NotRecognised, on_class, origin, place_of, require_unpatched
from gpufeed.swap.memo import memo
from gpufeed.swap.pure import containers, huggingface
from gpufeed.swap.pure.assemble import assemble
from gpufeed.swap.pure.fallback import OwnException, StockFallback
from gpufeed.swap.pure.known import KNOWN
from gpufeed.swap.pure.libraries import require_as_known, require_default_collate
from gpufeed.swap.pure.lists import listed
from gpufeed.swap.pure.stacker import Stacker
from gpufeed.swap.pure.unbinding import comes_apart, first_sample, for_collate
from gpufeed.swap.tracing import own_class
from gpufeed.swap.tracing.collating import stacked_by
from gpufeed.swap.translate import library_of
from gpufeed.swap.values import Rows
from gpufeed.swap.watching import watch_memory, watched

__all__ = ["NotRecognised", "recognise"]

_TORCH = "torch.utils.data.dataset."
_COSTLY_ITEMS = 10_000
_PIPELINE = "gpufeed.pipeline.Pipeline."


def recognise(
    dataset: Any,
    collate_fn: Callable[..., Any],
    previous: Recipe | None = None,
    declared_constant: bool = False,
    workers: bool = False,
) -> Recipe:
    """The recipe for `dataset` as it is now. Raises NotRecognised if the dataset's own code has to run.

    Args:
        previous: The last recipe, which may be given back if nothing has changed.
        declared_constant: The user has declared the data constant, so that a copy of it may be used again.
        workers: torch would use workers, so a pass has the dataset as it is now. Otherwise the recipe has a `watch`.
    """
    if previous and not (workers or declared_constant) and _is_only_gathered_as_before(previous, dataset, collate_fn):
        return previous
    _warn_if_skipped(dataset)
    pipelines_own = origin(getattr(collate_fn, "__func__", None)) == f"{_PIPELINE}collate"
    collates = collate_fn is not default_collate and not pipelines_own
    # A plain list has no memo to keep its copy in.
    same_list = type(dataset) in (list, tuple) and previous and previous.owner is dataset
    if declared_constant and same_list and previous and len(previous.samples) == len(dataset):
        return previous
    walk, watch = (
        _Recogniser(declared_constant, workers, collates),
        Watch(checks_rows=not (workers or declared_constant)),
    )
    watch.was_edited = bool(previous and previous.watch and previous.watch.was_edited)
    recipe = walk.recipe(dataset, watch)
    if pipelines_own and not any(collate_fn.__self__ is pipeline for pipeline in walk.pipelines):  # type: ignore[attr-defined]
        raise NotRecognised("The loader's `collate_fn` belongs to another Pipeline. Remove it.")
    if collates and walk.pipelines and not walk.swapped and comes_apart(recipe):
        groups = tuple(replace(group, ragged=True) for group in recipe.groups)
        return for_collate(replace(recipe, groups=groups, after=()), first_sample(dataset), collate_fn)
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
    _require_libraries_as_known(dataset, recipe)
    watch.facts += [(require_default_collate, None), (torch.get_default_dtype, torch.get_default_dtype())]
    if previous and (previous.watch is None) == workers and _is_still_right(previous, recipe, dataset):
        return previous
    fallback = StockFallback(StockBatches(dataset, collate_fn), recipe)
    if collates:
        recipe = _collated(recipe, dataset, collate_fn, watch, walk.converts)
    return replace(recipe, fallback=fallback, for_own_collate=collates, watch=None if workers else watch)


def _is_only_gathered_as_before(previous: Recipe, dataset: Any, collate_fn: Any) -> bool:
    """Whether the last recipe only gathers rows, and still fits the dataset.

    It is then used again, as looking at a small table or copying lists again would take as long as the pass.
    """
    if previous.watch is None or previous.groups or not isinstance(previous.fallback, StockFallback):
        return False
    batches = previous.fallback.batches
    same_arguments = batches.dataset is dataset and batches.collate is collate_fn
    return same_arguments and previous.watch.holds_for_another_pass(len(previous.samples))


def _is_still_right(previous: Recipe, recipe: Recipe, dataset: Any) -> bool:
    """Whether the last recipe was made from this very `recipe`, and nothing that it watches has changed."""
    last = previous.fallback
    same = isinstance(last, StockFallback) and last.recipe is recipe and last.batches.dataset is dataset
    return same and (previous.watch is None or previous.watch.holds(None))


def _require_libraries_as_known(dataset: Any, recipe: Recipe) -> None:
    """Refuse if a library whose code would be skipped is patched, or has an untested version."""
    if recipe.groups:
        used = {library for thing in generators.reachable(dataset) if (library := library_of(thing))}
        require_as_known(sorted({"PIL", "torchvision"} & sys.modules.keys() | used), recipe.random)
    require_default_collate()


def _collated(recipe: Recipe, dataset: Any, collate_fn: Callable[..., Any], watch: Watch, converts: bool) -> Recipe:
    """Gather through a `collate_fn` that only stacks. Any other gets gathered samples, if the dataset's are slower."""
    example = first_sample(dataset)
    try:
        return stacked_by(collate_fn, recipe, example, watch)
    except NotRecognised as reason:
        # Taking rows from a batch is quicker than indexing a tensor for each, and slower than any other lookup.
        indexes_tensors = all(type(part) is torch.Tensor for _, part, _ in leaves(example)) and not any(
            column.never_changes for column in recipe.columns.values()
        )
        if recipe.groups or converts or indexes_tensors:
            return for_collate(recipe, example, collate_fn)
        raise NotRecognised(
            f"Its `collate_fn`{place_of(collate_fn)} does more than stack the samples. {reason}"
        ) from None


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
    """Warn if torch never calls the dataset's own `__getitem__`, which its author can hardly have meant."""
    if _skips_own_getitem(dataset):
        name = type(dataset).__name__
        warn(
            f"torch calls the `__getitems__` that {name} inherits or passes on, so its own `__getitem__`"
            f"{place_of(on_class(dataset, '__getitem__'))} never runs, and gpufeed does the same. To have it run, add "
            f"`__getitems__ = None` to {name}."
        )
    elif isinstance(dataset, Subset):
        _warn_if_skipped(dataset.dataset)


class _Recogniser:
    """Recognises a dataset and those inside it, each of them once."""

    def __init__(self, declared_constant: bool, workers: bool, collates: bool) -> None:
        self._declared_constant, self._workers, self._collates = declared_constant, workers, collates
        self._seen: dict[int, tuple[Recipe, Watch]] = {}
        self.pipelines: list[RecipeDataset] = []
        #: Whether some part is no Pipeline, and whether one does more for a sample than index.
        self.swapped = self.converts = False

    def part(self, dataset: Any, outer: Watch) -> tuple[Recipe, Watch]:
        """The recipe of a dataset inside another, and the checks of its rows."""
        if id(dataset) not in self._seen:
            watch = outer.for_a_part()
            self._seen[id(dataset)] = self.recipe(dataset, watch), watch
        return self._seen[id(dataset)]

    def recipe(self, dataset: Any, watch: Watch) -> Recipe:
        """The recipe of a Pipeline, a Subset, a ConcatDataset or any other dataset. What it reads goes into `watch`."""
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
        watch.add_fact(lambda: (len(dataset), type(dataset).__getitem__, getattr(dataset, "__getitems__", None)))
        if source:
            watch.attributes.append((type(dataset), "__getitem__", type(dataset).__getitem__))
        if source == f"{_TORCH}Subset.__getitem__":
            watched(watch, dataset, "indices")
            parent, parents_watch = self.part(watched(watch, dataset, "dataset"), watch)
            recipe = containers.subset(dataset, parent, length)
            if watch.checks_rows:
                containers.watch_subset(dataset, watch, parents_watch)
            return recipe
        if source == f"{_TORCH}ConcatDataset.__getitem__":
            watch.add_container(datasets := watched(watch, dataset, "datasets"))
            parts = [self.part(one, watch) for one in datasets]
            recipe = containers.concatenation(dataset, [part for part, _ in parts], length)
            if watch.checks_rows and not self.pipelines:
                watch.row_checks.append(containers.concatenation_check(recipe, parts))
            return recipe
        self.swapped = True
        kept = {} if isinstance(dataset, list) else memo(dataset)  # a list's copies refer to the list
        attributes = list(map(id, getattr(dataset, "__dict__", {}).values()))
        if kept.get("refused") == attributes:
            raise NotRecognised(kept["refusal"])
        stacker = Stacker(kept.get("stacked") if self._declared_constant else None, watch, keeps_lists=self._collates)
        try:
            recipe = self._swap(dataset, length, stacker)
        except (NotRecognised, RecursionError) as reason:  # a list may hold itself
            refusal = f"{name} runs as it is. {reason}"
            if stacker.work >= _COSTLY_ITEMS:  # running as it is never goes stale, and finding out again is slow
                kept.update(refusal=refusal, refused=attributes)
            raise NotRecognised(refusal) from None
        self.converts |= stacker.converts
        if self._declared_constant:
            kept["stacked"] = stacker.made
        return recipe

    def _swap(self, dataset: Any, length: int, stacker: Stacker) -> Recipe:
        """The recipe of a dataset that holds no other: by its known class, or else by tracing its `__getitem__`."""
        method = on_class(dataset, "__getitem__")
        if origin(method) in KNOWN:
            return KNOWN[origin(method)](dataset, length, stacker)
        if huggingface.is_dataset(dataset):
            stacker.converts, columns = True, huggingface.columns_of(dataset, stacker.watch).items()
            sample = {
                name: listed(one) if type(one) is list else Rows(one, "tensor", never_changes=True)
                for name, one in columns
            }
            return assemble(sample, length, dataset, stacker)
        if method in (list.__getitem__, tuple.__getitem__):
            return assemble(listed(dataset), length, dataset, stacker)
        if type(dataset) in (torch.Tensor, np.ndarray, np.memmap):
            watch_memory(stacker.watch, dataset)
            return assemble(Rows.of(dataset), length, dataset)
        return own_class(
            dataset, length, stacker, self._declared_constant, copies=self._workers and not self._declared_constant
        )
