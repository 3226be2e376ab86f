"""What a fetcher is: the first and the last stage of a batch, which are all that depends on the kind of dataset."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from gpufeed.columns import Array, Column, Selection
from gpufeed.errors import ConfigError
from gpufeed.io.files import Files
from gpufeed.memory.cache import SampleCache
from gpufeed.order.requests import BatchRequest
from gpufeed.sources.fetching import Fetched, Known, StockBatches

if TYPE_CHECKING:
    from gpufeed.recipes.recipe import FieldGroup, Recipe

#: For each field of a part, its value for each batch.
Values = dict[str, list[Any]]


class Part(NamedTuple):
    """Samples of a request that are made alike: their columns, their rows in those, and the steps to run on them."""

    recipe: Recipe
    columns: Mapping[str, Column]
    selection: Selection
    #: Their places in the request.
    places: np.ndarray
    #: By field, the caches of a recipe that exists only for this request, and so is unknown to the plan.
    caches: Mapping[str, SampleCache] = MappingProxyType({})


class Uncollated(list[Any]):
    """A batch's finished samples, for the user's `collate_fn`."""


class Fetcher:
    """Turns a request into parts, and what is made of the parts into batches.

    Its attributes tell the planner what it needs. The defaults are those of a dataset whose own code runs.
    """

    #: Whether `fetch` runs a user's code, and so belongs where torch would run that.
    in_workers = True
    #: Whether the same request always gives the same batch, so that it may be made ahead of its epoch.
    same_all_pass = False
    #: Whether its parts may have pictures that are in no array, and whether those may be image files.
    has_pictures = decodes_images = False
    #: What is known of its parts beforehand.
    arrays: Mapping[str, Array] = MappingProxyType({})
    files: Mapping[str, Files] = MappingProxyType({})
    groups: tuple[FieldGroup, ...] = ()
    #: The user's `collate_fn`, for the batches that are Uncollated, and their functions on each finished batch.
    collate_fn: Callable[[Any], Any] | None = None
    after: tuple[Callable[[Any], Any], ...] = ()
    #: Whether a batch may hold objects that move themselves to a device.
    holds_objects = True

    def checked(self, request: BatchRequest) -> BatchRequest:
        """The request with its indices as `fetch` wants them."""
        return request

    def fetch(self, request: BatchRequest, known: Known | None) -> Fetched:
        """`known` is what an earlier attempt has read. With None, a dataset's exceptions are its own to raise."""
        raise NotImplementedError

    def parts(self, request: BatchRequest, fetched: Fetched) -> list[Part]:
        """What is left to make, unless `fetched` is a finished batch."""
        raise NotImplementedError

    def collate(self, fetched: Fetched, made: Sequence[tuple[Part, Values]], device: torch.device) -> list[Any]:
        """The request's batches."""
        raise NotImplementedError

    def falls_back(self, error: Exception, fetched: Fetched | None, raises: bool) -> bool:
        """Whether the dataset's own code is to make what raised `error`. `raises` is whether `on_error` says so."""
        return False

    def fall_back(self, error: Exception, request: BatchRequest, fetched: Fetched | None, raises: bool) -> Fetched:
        """Fetch again with the dataset's own code, which gives its own result or its own exception."""
        raise NotImplementedError

    def finished(self, batch: Any) -> Any:
        """The batch after the user's own functions on it."""
        for function in self.after:
            batch = function(batch)
            if batch is None:
                raise ConfigError(f"OnBatch: {function!r} returned None. Return the batch from it.")
        return batch


@dataclass(frozen=True, eq=False)
class StockFetcher(Fetcher):
    """For a dataset of which nothing is taken over. Its own code makes whole batches."""

    batches: StockBatches

    def fetch(self, request: BatchRequest, known: Known | None) -> Fetched:
        return self.batches.fetch(request.listed(), known)
