"""What a loader holds between passes, and the way from its dataset to a running pass: recognise, plan, prepare."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import threading
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils import data

from gpufeed.backends import choice
from gpufeed.base import devices, private
from gpufeed.base.process import ProcessBound, process
from gpufeed.errors import warn
from gpufeed.memory.holdings import Holdings
from gpufeed.order.epochs import Epoch, OrderOptions, follow_torchs_generator
from gpufeed.order.orders import Order
from gpufeed.order.sampling import NO_LENGTH, Sampling, draw_seed
from gpufeed.planning.options import LoaderOptions
from gpufeed.planning.plan import Plan, Refusal
from gpufeed.planning.planner import Planner
from gpufeed.planning.store import Share, Stored
from gpufeed.recipes.recipe import Recipe, RecipeDataset
from gpufeed.runtime.error_policy import BadSample, ErrorPolicy
from gpufeed.runtime.lazy_plans import lazy_plan, tried_out
from gpufeed.runtime.prefetch import Prefetcher
from gpufeed.runtime.stats import Stats
from gpufeed.runtime.worker_tasks import stateful_part
from gpufeed.runtime.workers import WorkerPool, WorkerPrefetcher
from gpufeed.swap import Opaque, recognise
from gpufeed.swap.caching.snapshot import Caching
from gpufeed.swap.lazy.fetcher import Keeping
from gpufeed.swap.lazy.trial import Trial, may_hold_images, trial

_MOST_LISTED = 2**27


class LoaderResources(ProcessBound):
    """It holds no reference to its loader, so that dropping a loader frees its threads at once."""

    def __init__(self, options: LoaderOptions, forced_backend: str | None) -> None:
        super().__init__()
        #: Held while a pass takes its epoch, and while it plans and prepares.
        self.starting = threading.RLock()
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

    def disown(self) -> None:
        self.starting = threading.RLock()

    def recipe(self, loader: data.DataLoader[Any]) -> Recipe | Refusal:
        """The dataset's recipe as it is now, or why it has none."""
        if isinstance(loader.dataset, data.IterableDataset):
            return Refusal(
                "An IterableDataset decides its own order. A map-style Dataset or a Pipeline can run faster."
            )
        if loader.batch_sampler is None:
            return Refusal("With batch_size=None the dataset makes the batches. Let the loader make them.")
        if self.options.engine == "auto" and (refusal := _needs_workers(loader, bool(self.options.cache))):
            return refusal
        try:
            self._recipe = recognise(loader.dataset, loader.collate_fn, self._recipe, bool(self.options.cache))
        except Opaque as reason:
            return Refusal(str(reason))
        except MemoryError:
            return Refusal("A table with a row for each of its samples does not fit in memory.")
        return self._recipe

    def plan(self, loader: data.DataLoader[Any], sampling: Sampling | None, reads: bool = False) -> Plan:
        """`reads` allows reading a dataset whole, which `cache=True` may need."""
        plan = self.planner.noting_disk(self._plan(loader, reads))
        if sampling is None or not sampling.shard.fixed:
            return plan
        share = Share(sampling.shard.rank, sampling.shard.world, len(sampling.shard.own(sampling.population)))
        return replace(plan, store=plan.store.of(share))

    def _plan(self, loader: data.DataLoader[Any], reads: bool) -> Plan:
        wanted = self.options.device
        if wanted is None and isinstance(loader.dataset, RecipeDataset):
            wanted = "auto"
        device = self._device or (None if wanted is None else devices.resolve(wanted))
        if reads:
            self._device = device
        recipe = self.recipe(loader)
        self._snapshot_keys = set()
        base = recipe if isinstance(recipe, Recipe) else None
        runs_as_it_is = base is None or base.samples.in_workers
        if not (self.planner.caches_samples and runs_as_it_is and 0 < _length(loader.dataset) < sys.maxsize):
            return self._streamed(recipe, loader, device, reads)
        caching = Caching(loader, base, self.holdings, self.options.cache == "disk")
        self._snapshot_keys = {caching.key}
        snapshot = caching.take(device and devices.working_on(device)) if reads else caching.find()
        tried = None if reads or (snapshot and not snapshot.draws) else trial(caching.dataset, loader)
        if snapshot is None and tried and not tried.draws:
            return self.planner.before_reading(device)
        if snapshot is not None and snapshot.refusal is None:
            return self.planner.tried(caching.recipe(snapshot, device), loader, device)
        if snapshot is None or snapshot.draws:
            return self._keeping_images(recipe, loader, device, caching, tried)
        plan = self._streamed(recipe, loader, device, reads)
        return replace(plan, refusals=(*plan.refusals, Refusal(f"It is not cached, as {snapshot.refusal}.")))

    def _streamed(
        self, recipe: Recipe | Refusal, loader: data.DataLoader[Any], device: torch.device | None, reads: bool
    ) -> Plan:
        if isinstance(recipe, Refusal) and self._may_put_off(loader):
            return lazy_plan(self.planner, loader, device, recipe, None, None if reads else tried_out(loader))
        return self.planner.tried(recipe, loader, device)

    def _may_put_off(self, loader: data.DataLoader[Any]) -> bool:
        batched = loader.batch_sampler is not None and not isinstance(loader.dataset, data.IterableDataset)
        return batched and self.options.engine != "workers" and may_hold_images(loader.dataset)

    def _keeping_images(
        self,
        recipe: Recipe | Refusal,
        loader: data.DataLoader[Any],
        device: torch.device | None,
        caching: Caching,
        tried: Trial | None,
    ) -> Plan:
        """For a dataset that draws. `tried` is None for a pass."""
        possible = isinstance(recipe, Recipe) or self._may_put_off(loader)
        if not possible or (tried and not tried.opens):
            if tried is None:
                warn(caching.why_nothing_is_kept)
            plan = self._streamed(recipe, loader, device, tried is None)
            return replace(plan, refusals=(*plan.refusals, Refusal(caching.why_nothing_is_kept)))
        keeper = caching.keeper(begins=tried is None)
        if isinstance(recipe, Recipe):
            samples = replace(recipe.samples, fetcher=Keeping(recipe.samples.fetcher, keeper.images))  # type: ignore[arg-type]
            plan = self.planner.tried(replace(recipe, samples=samples, copied=True), loader, device)
        else:
            tried and tried.findings.taken.add("cache")  # type: ignore[func-returns-value]
            plan = lazy_plan(self.planner, loader, device, recipe, keeper.images, tried)
        assert plan.recipe is not None
        samples = replace(plan.recipe.samples, notes=(*plan.recipe.samples.notes, keeper.description))
        return replace(plan, recipe=replace(plan.recipe, samples=samples), store=replace(plan.store, keeps_opened=True))

    def start(
        self, loader: data.DataLoader[Any], epoch: Epoch, upcoming: Iterator[Order | None], options: OrderOptions
    ) -> Prefetcher | WorkerPrefetcher:
        """Begin a pass. Give what this returns to `finish`."""
        assert epoch.order is not None
        with self.starting:
            plan, stored = self._prepare(loader, options.sampling)
        if (recipe := plan.recipe) is not None and recipe.swapped and follow_torchs_generator(epoch, options):
            if recipe.lazy:
                recipe.samples.fetcher.owes_draw = True  # type: ignore[union-attr]
            elif recipe.random:
                draw_seed(None)
        if loader.pin_memory:
            _let_torch_warn(loader)
        policy = ErrorPolicy(self.options.on_error, _length(loader.dataset), epoch.order.size, self.bad_samples)
        workers = self._start_workers(loader, plan, epoch) if plan.in_workers else None
        if not plan.fetches:
            assert workers is not None
            return WorkerPrefetcher(workers, plan.device, policy)
        with process.accounts:
            prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None and not prefetcher.serves(plan):
            prefetcher.close()
            prefetcher = None
        prefetcher = prefetcher or Prefetcher(plan)
        pin = devices.pinning_device() if loader.pin_memory and plan.device in (None, devices.CPU) else None
        prefetcher.begin(
            plan, stored, epoch.order, upcoming, workers, policy, loader.timeout, pin, bool(loader.num_workers)
        )
        return prefetcher

    def finish(self, prefetcher: Prefetcher | WorkerPrefetcher, keeps: bool) -> None:
        """End a pass and, if it `keeps`, keep what the next one can use."""
        workers, through = prefetcher.workers, prefetcher.end()
        spare = prefetcher if isinstance(prefetcher, Prefetcher) else None
        with process.accounts:
            if keeps and through and spare is not None:
                spare, self._prefetcher = self._prefetcher, spare
            if keeps and workers is not None and workers.persistent and self._workers is None:
                self._workers, workers = workers, None
        _close(spare, workers)

    def close(self) -> None:
        with process.accounts:
            kept, self._prefetcher, self._workers, self._recipe = (self._prefetcher, self._workers), None, None, None
        _close(*kept)
        # A pass that is being prepared on another thread holds on to what it finds, until it is closed as well.
        if self.starting.acquire(blocking=False):
            try:
                self.holdings.keep_only(set())
            finally:
                self.starting.release()
        if self._device is not None:
            devices.release_cached(self._device)

    def _prepare(self, loader: data.DataLoader[Any], sampling: Sampling | None) -> tuple[Plan, Stored]:
        """The best plan whose data fits the device, with that data in place."""
        while True:
            plan = self.plan(loader, sampling, reads=True)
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
            elif refusal.part == "disk":
                warn(refusal.text)
        self._started = True

    def _start_workers(self, loader: data.DataLoader[Any], plan: Plan, epoch: Epoch) -> WorkerPool:
        with process.accounts:
            workers, self._workers = self._workers, None
        useless = workers is None or workers.inherited or workers.fetches != plan.fetches
        if workers is None or useless or epoch.bookmarks or epoch.carried or epoch.unread:
            _close(workers)
            # Without workers the samples may be on the GPU already, and the copy pins the others by itself.
            pin = loader.pin_memory and devices.pinning_device() is not None
            pin |= bool(loader.num_workers and plan.device and plan.device.type == "cuda")
            own = loader if plan.processes == loader.num_workers else data.DataLoader(loader.dataset)
            workers = WorkerPool(own, pin, self.options.on_error, plan, epoch.randomness_key is not None)
        elif plan.findings is not None and workers.findings is not None:
            plan.findings.merge(workers.findings)
            workers.findings = plan.findings
        workers.begin(epoch, plan.device, private.reported_length(loader))
        return workers


def _close(*parts: Prefetcher | WorkerPool | None) -> None:
    for part in parts:
        if part is not None:
            part.close()


def _length(dataset: Any) -> int:
    with contextlib.suppress(*NO_LENGTH):
        return len(dataset)
    return sys.maxsize


def _let_torch_warn(loader: data.DataLoader[Any]) -> None:
    """torch says what is wrong with its pinning arguments when it makes an iterator, which we may never ask for."""
    pinning = {"pin_memory": True, "pin_memory_device": loader.pin_memory_device}
    iter(data.DataLoader((), generator=torch.Generator(torch.get_default_device()), **pinning))  # type: ignore[arg-type]


def _needs_workers(loader: data.DataLoader[Any], constant: bool) -> Refusal | None:
    """Why `auto` leaves a dataset to the workers engine, whatever its `__getitem__` does."""
    if isinstance(loader.dataset, RecipeDataset):
        return None
    if isinstance(loader.dataset, data.Subset | data.ConcatDataset) and _length(loader.dataset) > _MOST_LISTED:
        return Refusal(f"It picks more than {_MOST_LISTED:,} samples from other datasets, which are too many to list.")
    if stateful_part(loader.dataset) is not None and not constant:
        return Refusal("It has a `state_dict` of its own, which is saved with each batch, so its code has to run.")
    function: Any = loader.worker_init_fn if loader.num_workers else None
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    for step in dis.get_instructions(code) if code else ():
        if step.argval == "dataset" or step.opname in ("STORE_ATTR", "STORE_GLOBAL"):
            return Refusal("Its `worker_init_fn` may change the dataset, so that has to run in workers.")
    return None
