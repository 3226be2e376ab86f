"""Make one request's batches, and turn to the dataset's own code for what the fast path cannot make."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gpufeed.base import devices, private
from gpufeed.base.nested import send_tensors
from gpufeed.errors import DataError, Declined, UnreadableSamples
from gpufeed.order.requests import BatchRequest
from gpufeed.recipes.recipe import Recipe
from gpufeed.runtime.error_policy import BadSample, mend
from gpufeed.runtime.maker import BatchMaker
from gpufeed.sources.fetching import Fetched, Known
from gpufeed.swap.lazy.finishing import HandedBack


class _NotPlain(Declined):
    """A request's indices are not all positions in the dataset."""


@dataclass(eq=False)
class Made:
    batches: list[Any]
    sizes: Sequence[int]
    bad: list[BadSample]
    mark: Any = None


def make(
    maker: BatchMaker,
    request: BatchRequest,
    fetched: Fetched | None,
    action: str,
    pin: torch.device | None,
    hands_back: bool,
) -> Made:
    """`hands_back` says that this thread may run the user's code."""
    recipe, device = maker.recipe, maker.workspace.device
    if not recipe.lazy:
        request = replace(request, indices=_positions(request.indices, recipe))

    def finish(request: BatchRequest, fetched: Fetched) -> list[Any]:
        while True:  # a closure that called itself would hold the cache until the garbage collector ran
            try:
                return devices.with_memory(functools.partial(maker.batches, request, fetched), device)
            except HandedBack as back:
                if not hands_back:
                    raise
                places = back.places
            fetcher: Any = recipe.samples.fetcher
            fetched = fetcher.again(request, fetched.known, places, action == "raise")
            if fetched.failures:
                raise UnreadableSamples(reasons=fetched.failures)

    try:
        with devices.using(pin or device):
            batches, request, bad = mend(action, request, maker.fetch, finish, fetched)
            return Made(private.pinned(batches) if pin else batches, request.sizes, bad)
    except torch.OutOfMemoryError as error:
        raise devices.OutOfMemory(
            f"{device} has no memory left for a batch of {request.sizes[0]}, even after freeing torch's cache. "
            f"Lower `batch_size`, or `memory_budget` to keep less data there. ({str(error).partition('. GPU')[0]})"
        ) from None


def falls_back(error: Exception, recipe: Recipe, action: str) -> bool:
    """Whether the dataset's own code is to make the batch that raised `error`."""
    if isinstance(error, _NotPlain) and recipe.fallback is None:
        raise IndexError(str(error)) from None
    declined = isinstance(error, Declined) or (isinstance(error, DataError) and action == "raise")
    return declined and recipe.fallback is not None


def fall_back(maker: BatchMaker, request: BatchRequest, why: str, action: str) -> Made:
    def fetch(request: BatchRequest, known: Known) -> Fetched:
        assert maker.recipe.fallback is not None
        return maker.recipe.fallback.fetch(request.listed(), why, None if action == "raise" else known)

    batch, request, bad = mend(action, request, fetch, lambda request, fetched: fetched.batch)
    return Made([send_tensors(batch, maker.workspace.device)], request.sizes, bad)


def _positions(indices: Any, recipe: Recipe) -> np.ndarray:
    """Only a swapped dataset's own code knows what a negative index means to it, so its indices do not wrap."""
    length, wraps = len(recipe.samples), recipe.fallback is None
    try:
        array = np.asarray(indices)
    except (TypeError, ValueError, RuntimeError):
        array = np.empty(0)
    if recipe.shows_index and array is not indices and array.dtype != np.int64:
        raise _NotPlain(f"the sampler gave indices of {array.dtype}, which reach the samples. Let it give Python's")
    if array.ndim == 1 and array.dtype.kind in "iu" and len(array):
        lowest, highest = array.min(), array.max()
        if -length * wraps <= lowest and highest < length:
            return (array % length if lowest < 0 else array).astype(np.int64, copy=False)
    raise _NotPlain(f"the sampler gave {list(indices)[:8]}, which are not all indices below {length}")
