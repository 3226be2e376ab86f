"""Make the batches that a request asks for: fetch the samples, make each field, and pack."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch

from gpufeed.backends.base import Backend, Decoder
from gpufeed.base.devices import CPU
from gpufeed.base.nested import send_tensors
from gpufeed.base.rng import Draws
from gpufeed.base.workspace import Workspace
from gpufeed.columns import Array
from gpufeed.decoders.host import HostDecoder
from gpufeed.errors import Declined, GpufeedError, UnreadableSamples
from gpufeed.order.requests import BatchRequest
from gpufeed.planning.store import Stored
from gpufeed.recipes.recipe import Recipe
from gpufeed.runtime.pixels import PerView, PixelMaker
from gpufeed.runtime.reading import gather_rows
from gpufeed.sources.fetching import Fetched, Known
from gpufeed.swap.lazy import finishing


class _PerBatch(list[Any]):
    """A field's value for each batch of a request."""


@dataclass(frozen=True, eq=False)
class BatchMaker:
    """Runs a recipe on the calling thread, with a plan's parts. Any number of threads may call it."""

    recipe: Recipe
    backends: Sequence[Backend]
    decoder: Decoder = field(default_factory=HostDecoder)
    workspace: Workspace = field(default_factory=Workspace)
    stored: Stored = field(default_factory=Stored)

    @functools.cached_property
    def pixels(self) -> PixelMaker:
        return PixelMaker(self.recipe, self.backends, self.decoder, self.workspace, self.stored)

    def fetch(self, request: BatchRequest, known: Known) -> Fetched:
        samples = self.recipe.samples
        rows: Any = request.listed() if self.recipe.lazy else samples.rows_of(request.indices)
        return samples.fetch(rows, known)

    def batches(self, request: BatchRequest, fetched: Fetched) -> list[Any]:
        with torch.inference_mode(False):  # tensors made under it could never be trained on
            if self.recipe.lazy:
                return [self._lazy_batch(request, fetched)]
            values = self._fields(request, fetched)
            self.pixels.mix(values, Draws(request.key, request.positions), fetched)
            parts = [_split(values[name], request) for name in self.recipe.fields]
        return list(map(self.recipe.pack, zip(*parts, strict=True)))

    def unmixed(self, request: BatchRequest) -> dict[str, Any]:
        """Each field for the request's samples, before any step that mixes them."""
        fetched = self.fetch(request, {})
        if fetched.failures:
            raise UnreadableSamples(reasons=fetched.failures)
        with torch.inference_mode(False):
            return self._fields(request, fetched)

    def _lazy_batch(self, request: BatchRequest, fetched: Fetched) -> Any:
        """Each part of the batch has a recipe of its own."""
        if not fetched.known:
            return fetched.batch if self.workspace.device == CPU else send_tensors(fetched.batch, self.workspace.device)
        samples = [fetched.known[place] for place in range(len(fetched.known))]

        def made(part: finishing.AlikeSamples) -> list[Any] | None:
            rows = np.arange(len(part.places))
            own = BatchRequest(rows, [len(rows)], request.positions[part.places], request.key)
            with contextlib.suppress(GpufeedError, Declined):
                values = replace(self, recipe=part.recipe)._fields(own, Fetched(part.recipe.columns, rows))
                return [values[name] for name in part.recipe.fields]
            return None

        parts = [(part, made(part)) for part in finishing.parts_of_batch(samples)]
        if failed := [place for part, fields in parts if fields is None for place in part.places]:
            raise finishing.HandedBack(
                [at for at in failed if made(finishing.part_of(samples, [at])) is None] or failed
            )
        return finishing.batch_of(samples, parts, self.recipe.collate is None, self.workspace.device)  # type: ignore[arg-type]

    def _fields(self, request: BatchRequest, fetched: Fetched) -> dict[str, Any]:
        values = self.pixels.fields(request, fetched)
        for name in self.recipe.fields:
            if name in values:
                continue
            column, device = fetched.columns[name], self.workspace.device
            if column.data is None:
                batches = [column.read_batch(fetched.rows[part]) for part in request.slices()]
                values[name] = _PerBatch(batches if device == CPU else send_tensors(batches, device))
            else:
                rows = self.recipe.rows_in(name, fetched.rows)
                batch = gather_rows(self.stored.array(cast(Array, column)), rows, self.workspace)
                values[name] = batch if column.dtype is None else batch.to(column.dtype)
        return values


def _split(values: Any, request: BatchRequest) -> Iterable[Any]:
    if isinstance(values, _PerBatch):
        return values
    if isinstance(values, PerView):
        return map(list, zip(*(_split(view, request) for view in values), strict=True))
    if len(request.sizes) == 1:
        return [values]
    if isinstance(values, torch.Tensor):
        # The views of `split` share a version counter, so that editing one batch would break another's backward pass.
        return values.unsafe_split_with_sizes(request.sizes)
    return [values[part] for part in request.slices()]
