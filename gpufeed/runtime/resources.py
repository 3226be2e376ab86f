"""What a loader holds between passes, and the way from its dataset to a running pass: recognise, plan, prepare."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils import data

from gpufeed.backends import choice
from gpufeed.base import devices
from gpufeed.errors import warn
from gpufeed.memory.holdings import Holdings
from gpufeed.memory.store import Stored
from gpufeed.order.epochs import Epoch
from gpufeed.order.orders import Order
from gpufeed.planning.options import LoaderOptions
from gpufeed.planning.plan import Plan, Refusal
from gpufeed.planning.planner import Planner
from gpufeed.planning.recipe import Recipe, RecipeDataset
from gpufeed.runtime.error_policy import BadSample, ErrorPolicy
from gpufeed.runtime.prefetch import Prefetcher
from gpufeed.runtime.stats import Stats
from gpufeed.runtime.workers import WorkerPool, WorkerPrefetcher
from gpufeed.swap import Opaque, recognise
from gpufeed.swap.snapshot import Caching


class LoaderResources:
    """It holds no reference to its loader, so that dropping a loader frees its threads at once."""

    def __init__(self, options: LoaderOptions, forced_backend: str | None) -> None:
        self.options, self.holdings = options, Holdings(options.memory_budget)
        self.planner = Planner(options, self.holdings, forced_backend)
        self.bad_samples: dict[Any, BadSample] = {}
        #: Of the passes that have ended.
        self.stats = Stats()
        self._device: torch.device | None = None
        self._recipe: Recipe | None = None
        self._prefetcher: Prefetcher | None = None
        self._workers: WorkerPool | None = None
        self._snapshot_keys: set[Hashable] = set()
        self._started = False

    def recipe(self, loader: data.DataLoader[Any]) -> Recipe | Refusal:
        """The dataset's recipe as it is now, or why it has none."""
        if isinstance(loader.dataset, data.IterableDataset):
            return Refusal(
                "An IterableDataset decides its own order. A map-style Dataset or a Pipeline can run faster."
            )
        if loader.batch_sampler is None:
            return Refusal("With batch_size=None the dataset makes the batches. Let the loader make them.")
        try:
            self._recipe = recognise(loader.dataset, loader.collate_fn, self._recipe, self.options.cache)
        except Opaque as reason:
            return Refusal(str(reason))
        return self._recipe

    def plan(self, loader: data.DataLoader[Any], reads: bool = False) -> Plan:
        """`reads` allows reading a dataset whole, which `cache=True` may need."""
        wanted = self.options.device
        if wanted is None and isinstance(loader.dataset, RecipeDataset):
            wanted = "auto"
        device = self._device or (None if wanted is None else devices.resolve(wanted))
        if reads:
            self._device = device
        recipe = self.recipe(loader)
        base = recipe if isinstance(recipe, Recipe) else None
        runs_as_it_is = base is None or base.samples.in_workers
        if not (self.planner.caches_samples and runs_as_it_is and 0 < _length(loader.dataset) < sys.maxsize):
            self._snapshot_keys = set()
            return self.planner.tried(recipe, loader, device)
        caching = Caching(loader, base, self.holdings)
        self._snapshot_keys = {caching.key}
        snapshot = caching.take(device and devices.working_on(device)) if reads else caching.find()
        if snapshot is None:
            return self.planner.before_reading(device)
        if snapshot.refusal is None:
            return self.planner.tried(caching.recipe(snapshot, device), loader, device)
        plan = self.planner.tried(recipe, loader, device)
        return replace(plan, refusals=(*plan.refusals, Refusal(f"It is not cached, as {snapshot.refusal}.")))

    def start(
        self, loader: data.DataLoader[Any], epoch: Epoch, upcoming: Iterator[Order | None]
    ) -> Prefetcher | WorkerPrefetcher:
        """Begin a pass. Give what this returns to `finish`."""
        assert epoch.order is not None
        plan, stored = self._prepare(loader)
        policy = ErrorPolicy(self.options.on_error, _length(loader.dataset), epoch.order.size, self.bad_samples)
        workers = self._start_workers(loader, plan, epoch) if plan.in_workers else None
        if plan.recipe is None:
            assert workers is not None
            return WorkerPrefetcher(workers, plan.device, policy)
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None and not prefetcher.serves(plan):
            prefetcher.close()
            prefetcher = None
        prefetcher = prefetcher or Prefetcher(plan)
        pin = devices.pinning_device() if loader.pin_memory and plan.device == devices.CPU else None
        prefetcher.begin(plan, stored, epoch.order, upcoming, workers, policy, loader.timeout, pin)
        return prefetcher

    def finish(self, prefetcher: Prefetcher | WorkerPrefetcher) -> None:
        """End a pass, and keep what the next one can use."""
        workers, through = prefetcher.workers, prefetcher.end()
        if isinstance(prefetcher, Prefetcher):
            spare, self._prefetcher = (self._prefetcher, prefetcher) if through else (prefetcher, self._prefetcher)
            if spare is not None:
                spare.close()
        if workers is not None and workers.persistent and self._workers is None:
            self._workers = workers
        elif workers is not None:
            workers.close()

    def close(self) -> None:
        for kept in (self._prefetcher, self._workers):
            if kept is not None:
                kept.close()
        self._prefetcher = self._workers = self._recipe = None
        self.holdings.keep_only(set())
        if self._device is not None:
            devices.release_cached(self._device)

    def _prepare(self, loader: data.DataLoader[Any]) -> tuple[Plan, Stored]:
        """The best plan whose data fits the device, with that data in place."""
        while True:
            plan = self.plan(loader, reads=True)
            self._say_if_slower(plan)
            if plan.recipe is None:
                return plan, Stored()
            device = plan.working_device
            try:
                stored = plan.store.prepare(plan.recipe.samples, plan.recipe.owner, device, self.holdings)
            except (RuntimeError, MemoryError) as error:
                if not (plan.store.uploads and devices.is_out_of_memory(error)):
                    raise
            else:
                self.holdings.keep_only(plan.store.keys(device) | self._snapshot_keys)
                return plan, stored
            self.holdings.keep_only(self._snapshot_keys)
            self.planner.give_up_uploads(f"{device} ran out of memory while the data was uploaded")

    def _say_if_slower(self, plan: Plan) -> None:
        """At the first pass. DALI and Triton are no part of Windows or macOS, so there it is left to `explain()`."""
        for refusal in () if self._started else plan.refusals:
            if refusal.part in choice.BACKENDS and (sys.platform == "linux" or refusal.part != "triton"):
                choice.say_slower(refusal.part, refusal.cause)
            elif refusal.part == "dali" and sys.platform == "linux":
                warn(f"{refusal.text} The torch engine runs instead. Ask for engine='torch' to silence this.")
        self._started = True

    def _start_workers(self, loader: data.DataLoader[Any], plan: Plan, epoch: Epoch) -> WorkerPool:
        workers, self._workers = self._workers, None
        if workers is None or workers.inherited:
            # Without workers the samples may be on the GPU already, and the copy pins the others by itself.
            pin = loader.pin_memory or bool(loader.num_workers and plan.device and plan.device.type == "cuda")
            workers = WorkerPool(loader, pin, self.options.on_error, plan.recipe.samples if plan.recipe else None)
        workers.begin(epoch, plan.device)
        return workers


def _length(dataset: Any) -> int:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(dataset)
    return sys.maxsize
