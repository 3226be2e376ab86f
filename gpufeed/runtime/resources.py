"""A loader's engines: plan each pass, start its feed, and keep what the next pass can use again."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch.utils import data

from gpufeed.backends.dali.executor import DaliExecutor, dali_problem
from gpufeed.base import devices
from gpufeed.errors import GpufeedError, warn
from gpufeed.memory.holdings import Holdings
from gpufeed.order.epochs import Start
from gpufeed.order.orders import Order
from gpufeed.pipeline import Pipeline
from gpufeed.planning.options import LoaderOptions
from gpufeed.planning.plan import Plan, Request, make_plan, reads_files
from gpufeed.planning.recipe import Recipe
from gpufeed.runtime.engine import EngineExecutor, EngineFailed, Setup
from gpufeed.runtime.error_policy import BadSample, ErrorPolicy
from gpufeed.runtime.prefetch import Block, Crew, FastFeed, Feed
from gpufeed.runtime.resident import ResidentExecutor
from gpufeed.runtime.torch import TorchExecutor
from gpufeed.runtime.workers import FetchedOrder, Workers, WorkersFeed
from gpufeed.swap import Opaque, recognise
from gpufeed.swap.snapshot import Caching


class Runtime:
    """It holds no reference to its loader, so that dropping a loader frees its threads at once."""

    def __init__(self, settings: LoaderOptions) -> None:
        self.settings = settings
        self.holdings = Holdings(settings.memory_budget)
        self.bad_samples: dict[Any, BadSample] = {}
        self._failed = _Failures(settings.engine)
        self._device: torch.device | None = None
        self._recipe: Recipe | None = None
        self._crew: Crew | None = None
        self._workers: Workers | None = None
        self._told = False
        self._snapshot_keys: set[Hashable] = set()

    def recipe(self, loader: data.DataLoader[Any]) -> Recipe | str:
        """The dataset's recipe as it is now, or why it has none."""
        if isinstance(loader.dataset, data.IterableDataset):
            return "An IterableDataset decides its own order. A map-style Dataset or a Pipeline can run faster."
        if loader.batch_sampler is None:
            return "With batch_size=None the dataset makes the batches. Let the loader make them."
        try:
            self._recipe = recognise(loader.dataset, loader.collate_fn, self._recipe, self.settings.cache)
        except Opaque as reason:
            return str(reason)
        return self._recipe

    def plan(self, loader: data.DataLoader[Any], reads: bool = False) -> Plan:
        """`reads` allows reading a dataset whole, which `cache=True` may need."""
        wanted = self.settings.device
        if wanted is None and isinstance(loader.dataset, Pipeline):
            wanted = "auto"
        device = self._device or (None if wanted is None else devices.resolve(wanted))
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        request = Request(
            self.settings,
            device,
            size if isinstance(size, int) else 256,
            loader.num_workers,
            loader.pin_memory and torch.accelerator.is_available(),
            self.holdings,
            self._failed.reasons,
            self._failed.give_up,
        )
        recipe = self.recipe(loader)
        base = None if isinstance(recipe, str) else recipe
        cached = self.settings.cache and self.settings.engine != "workers" and 0 < _length(loader.dataset) < sys.maxsize
        if not cached or (base and not base.samples.in_workers):
            self._snapshot_keys = set()
            return make_plan(recipe, request)
        caching = Caching(loader, base, self.holdings)
        self._snapshot_keys = {caching.key}
        snapshot = caching.take(device) if reads else caching.find()
        if snapshot is None:
            engine = "resident" if self.settings.engine == "auto" else self.settings.engine
            note = "The first pass reads every sample once, and keeps them if they fit `memory_budget`."
            return Plan(engine, device, reasons=(note,))
        if snapshot.refusal is None:
            return make_plan(caching.recipe(snapshot, device), request)
        plan = make_plan(recipe, request)
        return replace(plan, reasons=(*plan.reasons, f"It is not cached, as {snapshot.refusal}."))

    def feed(self, loader: data.DataLoader[Any], start: Start, foresee: Callable[[], Order | None]) -> Feed:
        plan = self.plan(loader, reads=True)
        if self.settings.device is not None or isinstance(loader.dataset, Pipeline):
            self._device = plan.device
        tolerance = ErrorPolicy(self.settings.on_error, _length(loader.dataset), start.order.size, self.bad_samples)
        if plan.recipe is None or plan.setup is None:
            # Without workers the samples may be on the GPU already, and the copy pins the others by itself.
            pin = loader.pin_memory or bool(loader.num_workers and plan.device and plan.device.type == "cuda")
            return WorkersFeed(self._take_workers(loader, pin), start, plan.device, tolerance, self._keep_workers)

        self._say_if_slower(plan)
        crew = self._take_crew(plan.setup, plan.recipe)
        try:
            self.holdings.keep_only(crew.executor.bind(plan.recipe, self.holdings) | self._snapshot_keys)
        except EngineFailed as error:
            crew.close()
            self.holdings.keep_only(self._snapshot_keys)
            self._failed.give_up(plan.engine, str(error))
            return self.feed(loader, start, foresee)
        if not plan.recipe.samples.in_workers:
            return FastFeed(crew, plan.recipe, start.order, tolerance, loader.timeout, foresee, self._keep_crew)
        workers = self._take_workers(loader, False, plan.recipe)
        order = FetchedOrder(workers, start)
        feed = FastFeed(crew, plan.recipe, order, tolerance, 0, lambda: None, self._keep_crew)
        return _Both(feed, lambda: self._keep_workers(workers))

    def close(self) -> None:
        for kept in (self._crew, self._workers):
            if kept is not None:
                kept.close()
        self._crew = self._workers = self._recipe = None
        self.holdings.keep_only(set())
        if self._device is not None:
            devices.release_cached(self._device)

    def _say_if_slower(self, plan: Plan) -> None:
        """Once. A missing DALI is no news on Windows, so that is left to `explain()`."""
        if self._told or self.settings.engine != "auto" or plan.engine != "torch" or self._failed.reasons:
            return
        self._told = True
        if plan.recipe and reads_files(plan.recipe) and sys.platform == "linux":
            warn(f"{plan.reasons[0]} The torch engine runs instead. Ask for engine='torch' to silence this.")

    def _take_crew(self, setup: Setup, recipe: Recipe) -> Crew:
        crew, self._crew = self._crew, None
        if crew is not None:
            idle_or_useful = crew.recipe is recipe or not crew.ahead
            if crew.pid == os.getpid() and crew.executor.setup == setup and idle_or_useful:
                return crew
            crew.close()
        return Crew(_executor(setup, recipe))

    def _keep_crew(self, crew: Crew) -> None:
        if self._crew is not None:
            self._crew.close()
        self._crew = crew

    def _take_workers(self, loader: data.DataLoader[Any], pin: bool, recipe: Recipe | None = None) -> Workers:
        workers, self._workers = self._workers, None
        if workers is not None and workers.pid == os.getpid():
            return workers
        return Workers(loader, pin, self.settings.on_error, None if recipe is None else recipe.samples)

    def _keep_workers(self, workers: Workers) -> None:
        if workers.persistent and self._workers is None:
            self._workers = workers
        else:
            workers.close()


class _Failures:
    """The engines that turned out not to work for one loader."""

    def __init__(self, wanted: str) -> None:
        self._wanted = wanted
        self.reasons: dict[str, str] = {}

    def give_up(self, engine: str, reason: str) -> None:
        if self._wanted == engine:
            raise GpufeedError(f"The {engine} engine failed: {reason}. Use engine='auto' to fall back.")
        if engine not in self.reasons:
            self.reasons[engine] = reason
            warn(f"{reason}, so the torch engine streams the data instead.")


class _Both:
    """A feed, and something else to close with it."""

    def __init__(self, feed: Feed, also: Callable[[], None]) -> None:
        self._feed, self._also = feed, also

    def next(self) -> Block | None:
        return self._feed.next()

    def close(self) -> None:
        self._feed.close()
        self._also()


def _executor(setup: Setup, recipe: Recipe) -> EngineExecutor:
    if setup.engine == "resident" and not reads_files(recipe):
        return ResidentExecutor(setup)
    # Resident image files are the cache, which the best decoder fills.
    with_dali = setup.engine == "dali" or (setup.engine == "resident" and not dali_problem(setup.device))
    return DaliExecutor(setup) if with_dali else TorchExecutor(setup)


def _length(dataset: Any) -> int:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(dataset)
    return sys.maxsize
