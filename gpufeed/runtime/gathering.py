"""A pass over data on the host that needs no steps. Each batch is gathered when the loop asks for it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch

from gpufeed.base import devices, private
from gpufeed.columns import Loading
from gpufeed.columns.rows import host_view, taker
from gpufeed.errors import Declined
from gpufeed.order.requests import BatchRequest
from gpufeed.planning.plan import Plan
from gpufeed.planning.store import Stored
from gpufeed.recipes.recipe import Recipe
from gpufeed.recipes.watch import Watch
from gpufeed.runtime.batch import BatchMaker
from gpufeed.runtime.checking import as_written
from gpufeed.runtime.prefetch import Pass
from gpufeed.runtime.workers import Block

_in_inference_mode = torch.is_inference_mode_enabled
_Deliver = Callable[[Any], Any]


def _plain_table(recipe: Recipe, stored: Stored) -> Callable[[_Deliver, Any], Any] | None:
    """One function that gathers a whole batch of the commonest kind of table, or None for any other recipe.

    Each further call would cost such a batch a twentieth of its time.

    It leaves to `carefully` a batch that is large, or whose dataset has changed.
    """
    watch = recipe.watch or Watch()
    has_more = recipe.picks or recipe.for_own_collate or recipe.collate_fn or recipe.samples.rows is not None
    if has_more or watch.entries or watch.containers or watch.row_checks:
        return None
    columns = [recipe.arrays.get(name) for name in recipe.fields]
    bases = [
        one.for_numpy(stored.loading(Loading(), "", one)) if one is not None and one.dtype is None else None
        for one in columns
    ]
    if any(base is None for base in bases):
        return None
    tensors = cast(list[torch.Tensor], bases)
    takes: list[Any] = [
        (host_view(base).__getitem__ if base.ndim == 1 else taker(host_view(base)), base.ndim == 1) for base in tensors
    ]
    most = min(column.rows_for_one_thread for column in recipe.arrays.values())
    # A column shares its memory with the user's tensor, so that one look serves for both.
    watched = {address for _, address in watch.tensors}
    others = [(base, base.data_ptr()) for base in tensors if base.data_ptr() not in watched]
    addresses = [(tensor.data_ptr, address) for tensor, address in (*watch.tensors, *others)]
    attributes, pack, from_numpy, array = watch.attributes, recipe.pack, torch.from_numpy, np.ndarray

    def gather(carefully: _Deliver, rows: Any) -> Any:
        if type(rows) is not array or len(rows) > most or _in_inference_mode():
            return carefully(rows)
        for owner, name, value in attributes:
            if getattr(owner, name, None) is not value:
                return carefully(rows)
        for address_now, address in addresses:
            if address_now() != address:
                return carefully(rows)
        values = []
        for take, is_flat in takes:
            values.append(from_numpy(take(rows) if is_flat else take(rows, 0)))
        return values if pack is list else pack(values)

    return gather


class Gathering:
    """For each field of a plan, a function from rows to its value. The next pass with that plan uses them again."""

    def __init__(self, plan: Plan, stored: Stored) -> None:
        assert plan.recipe is not None
        self.plan, self.recipe, self.stored = plan, plan.recipe, stored
        self.gatherers = [self._gatherer(name) for name in self.recipe.fields]
        self.plain_table = _plain_table(self.recipe, stored)

    def _gatherer(self, name: str) -> Callable[[np.ndarray], Any]:
        column, picks = self.recipe.columns[name], self.recipe.picks.get(name)
        gather = column.gatherer(self.stored.loading(Loading(), name, column))
        return gather if picks is None else lambda rows: gather(picks[rows])


class Gatherer:
    """Runs a pass that only gathers rows, in a few microseconds a batch. It has the methods of a Prefetcher.

    `next` gives only the indices of the coming batches, and `deliver` turns each into its batch.
    """

    threads = workers = bookmarks = None
    held_back = 0.0
    interrupted = False

    def __init__(self, gathering: Gathering, wanted: Pass) -> None:
        self._recipe = recipe = gathering.recipe
        self._block, self._gatherers, self._wanted = gathering.plan.block, gathering.gatherers, wanted
        self._rows, self._pack, self._watch = recipe.samples.rows, recipe.pack, recipe.watch
        self._needs_finishing = recipe.collate_fn is not None or wanted.pin is not None
        self._collating, self._plain_table = threading.Lock(), None if wanted.pin else gathering.plain_table

    @property
    def deliver(self) -> _Deliver:
        """What gives the batch with some indices, from the dataset as it is then."""
        return self._carefully if self._plain_table is None else functools.partial(self._plain_table, self._carefully)

    def next(self) -> Block | None:
        """The indices of the next batches, or a request for each if some are not plainly the dataset's."""
        if (request := self._wanted.order.take(self._block)) is None:
            return None
        try:
            return self._recipe.checked(request).each_batch(), request.sizes
        except (Declined, IndexError):
            return request.batches(), request.sizes

    def _carefully(self, indices: np.ndarray | BatchRequest) -> Any:
        """Gather any batch, after checking that the dataset is unchanged. Otherwise its own code makes the batch."""
        if type(indices) is not np.ndarray:
            return self._for_request(indices)  # type: ignore[arg-type]
        if _in_inference_mode():  # tensors made under it could never be trained on
            with torch.inference_mode(False):
                return self._carefully(indices)
        if self._watch is not None and not self._watch.holds(indices):
            return self._by_own_code(indices)
        rows, values = indices if self._rows is None else self._rows[indices], []
        try:
            for gather in self._gatherers:
                values.append(gather(rows))
            batch = self._pack(values)
        except Declined:
            return self._by_own_code(indices)
        return self._finished(batch) if self._needs_finishing else batch

    def interrupt(self) -> None:
        self.interrupted = True

    def end(self) -> bool:
        """End the pass. It has no threads to pass on."""
        return False

    def _finished(self, batch: Any) -> Any:
        """The batch after the `collate_fn` and pinning, where the loader has them."""
        if (collate := self._recipe.collate_fn) is not None:
            with self._collating:  # threads may share an iterator
                batch = collate(list(batch))
        if self._wanted.pin is None:
            return batch
        with devices.using(self._wanted.pin):
            return private.pinned(batch)

    def _for_request(self, request: BatchRequest) -> Any:
        """The batch for indices that are not plain integers within the dataset."""
        try:
            indices = self._recipe.checked(request).indices
        except Declined:  # only the dataset's own code knows what such an index means
            return self._by_own_code(request.indices)
        return self._carefully(indices)

    def _by_own_code(self, indices: Any) -> Any:
        """The batch that the dataset's own `__getitem__` gives, under `on_error`."""
        order, policy = self._wanted.order, self._wanted.policy
        maker = as_written(BatchMaker(self._recipe, on_error=policy.action, pin=self._wanted.pin))
        made = maker.make(BatchRequest(indices, [len(indices)], np.arange(len(indices)), order.key, order.peers))
        if made.bad:
            policy.note(made.bad)
        return made.batches[0]
