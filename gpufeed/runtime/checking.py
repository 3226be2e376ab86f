"""Check each batch that was made ahead, so that without workers it shows the dataset as it is when the loop asks."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
import xxhash

from gpufeed.base import private
from gpufeed.columns.rows import in_memory_order, row_reader
from gpufeed.order.requests import BatchRequest
from gpufeed.planning.plan import Plan
from gpufeed.planning.store import Stored
from gpufeed.recipes.fetcher import StockFetcher
from gpufeed.recipes.recipe import Recipe
from gpufeed.runtime.batch import BatchMaker, Made
from gpufeed.runtime.prefetch import Pass, Prefetcher
from gpufeed.runtime.threads import BatchThreads
from gpufeed.runtime.workers import Block
from gpufeed.sources.fetching import Fetched
from gpufeed.swap.pure.fallback import StockFallback


def as_written(maker: BatchMaker) -> BatchMaker:
    """A maker that leaves a swapped dataset's batches to its own code."""
    fallback = cast(StockFallback, cast(Recipe, maker.fetcher).fallback)
    return replace(maker, fetcher=StockFetcher(fallback.batches))


@dataclass(eq=False, kw_only=True)
class _Marked(Made):
    """Batches with the request as it was taken, and for each its indices and what its samples were like before."""

    asked: BatchRequest
    indices: list[np.ndarray]
    marks: list[Any]


#: A batch that waits for the loop: with its indices and its mark, and the request of its block and its number there.
_Waiting = tuple[Any, np.ndarray, Any, BatchRequest, int]


class _Marker:
    """Tells what the stored samples of a batch are like: a digest of their rows, and the stamps of their files."""

    def __init__(self, plan: Plan, maker: BatchMaker) -> None:
        assert plan.recipe is not None
        self._recipe, self._maker = plan.recipe, maker
        self._readers = [
            (row_reader(in_memory_order(plan.recipe.arrays[name].readable)), plan.recipe.picks.get(name))
            for name in plan.checks.rows
        ]
        self._files = list(plan.recipe.files.values()) if plan.checks.files else []

    def mark(self, indices: np.ndarray) -> list[Any]:
        """A value that changes if the stored rows or the files of these samples do."""
        rows = self._recipe.samples.rows_of(indices)
        marks: list[Any] = []
        for read, picks in self._readers:
            marks.append(xxhash.xxh3_64_intdigest(read(rows if picks is None else picks[rows])))  # type: ignore[arg-type]
        for files in self._files:
            marks.append(files.stamps(rows, self._maker.loading.workspace))
        return marks

    def make(self, request: BatchRequest, fetched: Fetched | None = None, on_the_loop: bool = True) -> Made:
        """As `BatchMaker.make`. If the loop's thread makes them, it is asking for the first, which needs no mark."""
        try:
            request = self._recipe.checked(request)
        except Exception:  # the maker deals with such indices
            return self._maker.make(request, fetched, on_the_loop)
        indices = request.each_batch()
        marks = [None if on_the_loop else self.mark(indices[0]), *map(self.mark, indices[1:])]
        made = self._maker.make(request, fetched, on_the_loop)
        return _Marked(**vars(made), asked=request, indices=indices, marks=marks)


class CheckedPrefetcher(Prefetcher):
    """A Prefetcher that checks each batch when the loop asks for it.

    It makes the batch again if its samples have been edited, and by the dataset's own code if more has changed.
    """

    def __init__(self, plan: Plan, stored: Stored, threads: BatchThreads, wanted: Pass) -> None:
        super().__init__(plan, stored, threads, wanted)
        assert plan.recipe is not None
        self._watch, self._marker = plan.recipe.watch, _Marker(plan, self._maker)
        self._make = self._marker.make
        self._tensors = [cast(torch.Tensor, plan.recipe.arrays[name].data) for name in plan.checks.versions]
        self._versions = list(map(private.version_of, self._tensors))

    def deliver(self, waiting: _Waiting | tuple[Any]) -> Any:  # type: ignore[override]
        """The batch that the loop asks for, which is made again if it has become stale."""
        if len(waiting) == 1:
            return waiting[0]
        batch, indices, mark, block, number = waiting
        if (maker := self._maker_if_stale(indices, mark)) is None:
            return batch
        return self._finished(maker.make(block.batches()[number]))[0]

    def _hand_over(self, made: Made) -> Block:
        """Hand the batches over, each with what `deliver` needs to check it."""
        if isinstance(made, _Marked) and len(made.marks) > 1:
            batches, sizes = super()._hand_over(made)
            return list(zip(batches, made.indices, made.marks, itertools.repeat(made.asked), itertools.count())), sizes
        # A single batch is checked now, before any function of the user's has got it.
        if isinstance(made, _Marked) and (maker := self._maker_if_stale(made.indices[0], made.marks[0])):
            made = maker.make(made.asked)
        batches, sizes = super()._hand_over(made)
        return list(zip(batches)), sizes

    def _maker_if_stale(self, indices: np.ndarray, mark: Any) -> BatchMaker | None:
        """The maker that has to make a batch again, or None if the batch is still right."""
        if self._watch is not None and not self._watch.holds(indices):
            return as_written(self._maker)
        if self._tensors and list(map(private.version_of, self._tensors)) != self._versions:
            # Copying a whole tensor for each edit could cost far more, so its copy is renewed for the next pass.
            return replace(self._maker, stored=replace(self._maker.stored, uploads={}))
        return self._maker if mark and self._marker.mark(indices) != mark else None
