"""Choose how a loader's dataset is fetched: as a recipe, from copies, by recording its code, or as it is."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils import data

from gpufeed.base import devices
from gpufeed.errors import warn
from gpufeed.order.sampling import Sampling, length_of
from gpufeed.planning.plan import Plan, Refusal
from gpufeed.planning.planner import Planner
from gpufeed.planning.recording import recording_plan, try_samples
from gpufeed.planning.store import Share
from gpufeed.recipes.recipe import Recipe, RecipeDataset, stateful_part
from gpufeed.swap import NotRecognised, recognise
from gpufeed.swap.caching.snapshot import Caching
from gpufeed.swap.recording.fetcher import CachingReader, has_few_samples
from gpufeed.swap.recording.trial import Trial, may_open_files, trial

Loader = data.DataLoader[Any]
_MOST_LISTED = 2**27


@dataclass(eq=False)
class DatasetPlanner:
    """Chooses the fetcher for one loader's dataset, as it is at that moment.

    A `Planner` then chooses the `parts`: the decoders, backends and threads.
    """

    parts: Planner
    #: Fixed by the first pass.
    device: torch.device | None = None
    #: The keys of the dataset's copies that the last plan holds.
    snapshot_keys: set[Hashable] = field(default_factory=set)
    last_recipe: Recipe | None = None
    #: The last plan that only gathered data in place, and the loader's `num_workers` then.
    last_gathering: tuple[Plan, int] | None = None

    def recipe(self, loader: Loader) -> Recipe | Refusal:
        """The dataset's recipe, or why it has none."""
        options = self.parts.options
        if isinstance(loader.dataset, data.IterableDataset):
            return Refusal(
                "An IterableDataset decides its own order. A map-style Dataset or a Pipeline can run faster."
            )
        if loader.batch_sampler is None:
            return Refusal("With batch_size=None the dataset makes the batches. Let the loader make them.")
        if options.engine == "auto" and (refusal := _needs_workers(loader, bool(options.cache))):
            return refusal
        try:
            self.last_recipe = recognise(
                loader.dataset, loader.collate_fn, self.last_recipe, bool(options.cache), bool(loader.num_workers)
            )
        except NotRecognised as reason:
            return Refusal(str(reason))
        except MemoryError:
            return Refusal("A table with a row for each of its samples does not fit in memory.")
        return _refusal_for_own_seeding(self.last_recipe, loader, options.engine) or self.last_recipe

    def plan(self, loader: Loader, sampling: Sampling | None, for_a_pass: bool = False) -> Plan:
        """The plan for the loader.

        Only a plan `for_a_pass` may read the whole dataset, for `cache=True`. One for `explain()` tries a few samples.
        """
        plan = self.parts.with_disk_note(self._plan(loader, for_a_pass))
        if sampling is None or not sampling.shard.fixed:
            return plan
        share = Share(sampling.shard.rank, sampling.shard.world, len(sampling.shard.own(sampling.population)))
        return replace(plan, store=plan.store.of(share))

    def _plan(self, loader: Loader, for_a_pass: bool) -> Plan:
        """Choose the device and the fetcher. A plan that only gathers is used again while its recipe is the same."""
        wanted = self.parts.options.device
        if wanted is None and isinstance(loader.dataset, RecipeDataset):
            wanted = "auto"
        device = self.device or (None if wanted is None else devices.resolve(wanted))
        if for_a_pass:
            self.device = device
        recipe, self.snapshot_keys = self.recipe(loader), set()
        last, self.last_gathering = self.last_gathering, None
        if last and last[0].fetcher is recipe and last[1] == loader.num_workers:
            self.last_gathering = last
            return last[0]
        own_code_runs = isinstance(recipe, Refusal) or recipe.in_workers
        if self.parts.caches_samples and own_code_runs and 0 < length_of(loader.dataset) < sys.maxsize:
            return self._cached(recipe, loader, device, for_a_pass)
        plan = self._uncached(recipe, loader, device, for_a_pass)
        if for_a_pass and plan.gathers and not plan.store.uploads:
            self.last_gathering = plan, loader.num_workers
        return plan

    def _uncached(
        self, recipe: Recipe | Refusal, loader: Loader, device: torch.device | None, for_a_pass: bool
    ) -> Plan:
        """The plan that keeps no copies of the samples: the recipe's, a recording, or the dataset as it is."""
        if isinstance(recipe, Refusal) and self._may_record(loader):
            return recording_plan(self.parts, loader, device, recipe, None, None if for_a_pass else try_samples(loader))
        return self.parts.tested_plan(recipe, loader, device)

    def _cached(self, recipe: Recipe | Refusal, loader: Loader, device: torch.device | None, for_a_pass: bool) -> Plan:
        """The plan with `cache=True`, for a dataset whose own code has to run.

        It is read once and served from copies, unless it draws random numbers or does not fit.
        """
        base = recipe if isinstance(recipe, Recipe) else None
        caching = Caching(loader, base, self.parts.holdings, self.parts.options.cache == "disk")
        self.snapshot_keys = {caching.key}
        if for_a_pass and (draw_flags := caching.draw_flags()):
            if self._may_record(loader):
                plan = self._caching_opened(recipe, loader, device, caching, None)
            else:
                plan = self._uncached(recipe, loader, device, for_a_pass)
            assert plan.fetcher is not None
            return replace(plan, fetcher=draw_flags.watching(plan.fetcher, loader.dataset, bool(plan.processes)))
        snapshot = caching.take(device and devices.working_on(device)) if for_a_pass else caching.find()
        tried = None if for_a_pass or (snapshot and not snapshot.draws) else trial(caching.dataset, loader)
        if snapshot is None and tried and not tried.draws:
            return self.parts.before_reading(device)
        if snapshot is not None and snapshot.refusal is None:
            return self.parts.tested_plan(caching.recipe(snapshot, device), loader, device)
        if snapshot is None or snapshot.draws:
            return self._caching_opened(recipe, loader, device, caching, tried)
        return self._uncached(recipe, loader, device, for_a_pass).with_note(f"It is not cached, as {snapshot.refusal}.")

    def _caching_opened(
        self,
        recipe: Recipe | Refusal,
        loader: Loader,
        device: torch.device | None,
        caching: Caching,
        tried: Trial | None,
    ) -> Plan:
        """The plan with `cache=True`, for a dataset that draws random numbers. Only what it opens is kept.

        `tried` is None for a pass.
        """
        possible = isinstance(recipe, Recipe) or self._may_record(loader)
        if not possible or (tried and not tried.opens):
            if tried is None:
                warn(caching.why_nothing_is_kept)
            return self._uncached(recipe, loader, device, tried is None).with_note(caching.why_nothing_is_kept)
        keeper = caching.keeper(begins=tried is None)
        if isinstance(recipe, Recipe):
            assert recipe.samples.reader is not None
            kept = keeper.files(has_few_samples(loader), decodes_all=True)
            samples = replace(recipe.samples, reader=CachingReader(recipe.samples.reader, kept))
            plan = self.parts.tested_plan(replace(recipe, samples=samples, copied=True), loader, device)
        else:
            if tried is not None:
                tried.findings.taken.add("cache")
            plan = recording_plan(self.parts, loader, device, recipe, keeper, tried)
        return replace(plan, store=replace(plan.store, keeps_opened=keeper.description))

    def _may_record(self, loader: Loader) -> bool:
        """Whether recording the dataset's work on images is allowed, and could gain anything."""
        batched = loader.batch_sampler is not None and not isinstance(loader.dataset, data.IterableDataset)
        options = self.parts.options
        return batched and options.engine != "workers" and may_open_files(loader.dataset, bool(options.cache))


def _refusal_for_own_seeding(recipe: Recipe, loader: Loader, engine: str) -> Refusal | None:
    """Why gpufeed may not draw for another library's random steps: the loader's arguments steer that library's draws.

    An engine that was asked for by name, and that could not run the dataset's own code, still draws by itself.
    """
    can_run_own_code = engine == "auto" or (engine != "resident" and bool(recipe.files))
    if not (recipe.follows_torch and recipe.random and can_run_own_code):
        return None
    for name in ("generator", "worker_init_fn"):
        if getattr(loader, name) is not None:
            return Refusal(
                f"The loader has a `{name}`, so the transforms draw for themselves, as under torch. Without it, "
                "gpufeed could skip `__getitem__`. For repeatable runs, use `seed` or `torch.manual_seed`."
            )
    return None


def _needs_workers(loader: Loader, declared_constant: bool) -> Refusal | None:
    """Why `auto` leaves a dataset to the workers engine, whatever its `__getitem__` does."""
    if isinstance(loader.dataset, RecipeDataset):
        return None
    if isinstance(loader.dataset, data.Subset | data.ConcatDataset) and length_of(loader.dataset) > _MOST_LISTED:
        return Refusal(f"It picks more than {_MOST_LISTED:,} samples from other datasets, which are too many to list.")
    if stateful_part(loader.dataset) is not None and not declared_constant:
        return Refusal("It has a `state_dict` of its own, which is saved with each batch, so its code has to run.")
    function: Any = loader.worker_init_fn if loader.num_workers else None
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    for step in dis.get_instructions(code) if code else ():
        if step.argval == "dataset" or step.opname in ("STORE_ATTR", "STORE_GLOBAL"):
            return Refusal("Its `worker_init_fn` may change the dataset, so that has to run in workers.")
    return None
