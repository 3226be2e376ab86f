"""Choose a plan's parts. The engines are presets of that choice, and no other module tells them apart."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils import data

from gpufeed.backends import choice
from gpufeed.backends.base import Backend, Decoder
from gpufeed.base import devices
from gpufeed.base.devices import CPU
from gpufeed.base.machine import cores_per_rank
from gpufeed.base.process import process
from gpufeed.base.units import size_text
from gpufeed.columns import PIXEL_KINDS
from gpufeed.columns.uploads import needs_upload, upload_key
from gpufeed.decoders.dali.decoder import DaliDecoder
from gpufeed.decoders.host import HostDecoder
from gpufeed.errors import ConfigError, GpufeedError, warn
from gpufeed.memory.holdings import Holdings
from gpufeed.planning.options import LoaderOptions
from gpufeed.planning.plan import Plan, Refusal
from gpufeed.planning.store import Store
from gpufeed.primitives import Window
from gpufeed.recipes.disk_entries import disk_entries
from gpufeed.recipes.outline import outline
from gpufeed.recipes.recipe import FieldGroup, Recipe
from gpufeed.transforms import Albumentations
from gpufeed.transforms.base import flatten

_BLOCK_BYTES = 8_000_000
# Batches and their tensors. 700 new objects start Python's garbage collector, which costs a table a tenth of its speed.
_BLOCK_OBJECTS = 600
# Images of this many values are worth threads. Smaller ones are made faster than a thread could hand them over.
_LARGE_SAMPLE = 2**15
# Beyond this, threads that take turns with the interpreter only get in each other's way.
_MOST_THREADS = 32


@dataclass(frozen=True)
class Planner:
    """Makes one loader's plans."""

    options: LoaderOptions
    holdings: Holdings
    forced_backend: str | None
    #: By name, why a part cannot serve this loader. The next plan does without it.
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def caches_samples(self) -> bool:
        """Whether a dataset whose own code has to run is read once, and served from the copies."""
        return bool(self.options.cache) and self.options.engine != "workers"

    def plan(self, recipe: Recipe | Refusal, loader: data.DataLoader[Any], device: torch.device | None) -> Plan:
        """It reads no data and starts nothing."""
        wanted = self.options.engine
        if isinstance(recipe, Recipe):
            recipe = _misplaced(recipe, device) or recipe
        if isinstance(recipe, Refusal):
            if wanted not in ("auto", "workers"):
                message = f"The {wanted} engine cannot run this dataset. {recipe.text} Or use engine='auto'."
                raise ConfigError(message, key="engine")
            return Plan("workers", device, in_workers=True, processes=loader.num_workers, refusals=(recipe,))
        if wanted == "workers" and not recipe.samples.in_workers:
            named = Refusal("The workers engine was asked for by name.")
            return Plan("workers", device, in_workers=True, processes=loader.num_workers, refusals=(named,))
        device = device if recipe.lazy else device or _homes(recipe).pop()
        working, refusals = devices.working_on(device or CPU), []
        # On the loop's thread a `collate_fn` would hold up each step, so only pixels for a GPU are worth that.
        whole = bool(recipe.collate and loader.num_workers) and (working == CPU or not (recipe.groups or recipe.lazy))
        whole &= wanted != "dali" and not (recipe.files and self.options.cache)  # these live in this process
        working = CPU if whole else working
        in_workers = whole or recipe.samples.in_workers
        for engine in _preference(recipe, working) if wanted == "auto" else [wanted]:
            if not (obstacle := self._obstacle(engine, recipe, working)):
                break
            if wanted != "auto":
                raise ConfigError(f"The {wanted} engine cannot run this: {obstacle}. Use engine='auto'.", key="engine")
            refusals.append(Refusal.of(engine, "engine", obstacle))
        backends = self._backends(working, refusals) if recipe.groups or recipe.files or recipe.lazy else ()
        store = self._store(recipe, working, resident=engine == "resident" and not recipe.files)
        decoder = self._decoder(engine, recipe, working)
        if self.options.cache == "disk" and working.type != "meta":
            makers = working.type, *(part.name for part in (decoder, *backends) if part)
            entries, left_out = disk_entries(recipe, store.caches, makers, loader.dataset)
            store, refusals = store.also_in(entries), [*refusals, *(Refusal(text, "disk") for text in left_out)]
        return Plan(
            engine,
            device,
            backends[0].name if backends else None,
            _accelerated(recipe, store),
            recipe,
            in_workers,
            loader.num_workers * in_workers,
            whole,
            decoder,
            store,
            backends,
            0 if whole else _threads(recipe, store, working, loader.num_workers),
            _block(recipe, store, loader),
            tuple(refusals),
        )

    def tried(self, recipe: Recipe | Refusal, loader: data.DataLoader[Any], device: torch.device | None) -> Plan:
        """The best plan whose parts pass their trials, each of which runs once in a process."""
        while True:
            plan = self.plan(recipe, loader, device)
            problems = {part.name: problem for part in plan.parts if (problem := part.problem(plan.working_device))}
            if not problems:
                return plan
            self.failures.update(problems)

    def before_reading(self, device: torch.device | None) -> Plan:
        """The plan for a dataset whose samples will be cached, but have not been read yet."""
        note = Refusal("The first pass reads every sample once, and keeps them if they fit `memory_budget`.")
        engine = "resident" if self.options.engine == "auto" else self.options.engine
        return Plan(engine, device, accelerated=("cache",), refusals=(note,))

    def noting_disk(self, plan: Plan) -> Plan:
        """With a word on it, if `cache="disk"` cannot apply since the samples come from a user's code."""
        recipe = plan.recipe
        from_code = recipe is None or (not recipe.files and (recipe.copied or plan.in_workers))
        if self.options.cache != "disk" or plan.store.keeps_opened or not from_code:
            return plan
        text = (
            "Nothing is kept on disk, as the dataset's own code makes the samples, and a later run could not tell "
            "whether they are still the same. Let gpufeed decode the files, as in a Pipeline, or use cache=True."
        )
        return replace(plan, refusals=(*plan.refusals, Refusal(text, "disk")))

    def give_up_uploads(self, cause: str) -> None:
        if self.options.engine == "resident":
            raise GpufeedError(f"The resident engine failed: {cause}. Use engine='auto' to fall back.")
        self.failures["resident"] = cause
        warn(f"{cause}, so the torch engine streams the data instead.")

    def _obstacle(self, engine: str, recipe: Recipe, device: torch.device) -> str | None:
        if recipe.lazy:
            return "its own code has to run for each sample" if engine == "resident" else self.failures.get(engine)
        if recipe.samples.in_workers and engine != "workers":
            return "a Dataset of your own has to run in workers, unless cache=True"
        if engine == "dali" and not recipe.decodes_images:
            return "it decodes image files, and this data has none"
        if engine == "resident" and recipe.files and not self.options.cache:
            return "files have to be read and decoded, so they are only resident with cache=True"
        over_budget = self._over_budget(recipe, device) if engine == "resident" else None
        return self.failures.get(engine) or over_budget

    def _over_budget(self, recipe: Recipe, device: torch.device) -> str | None:
        arrays, holdings = list(recipe.arrays.values()), self.holdings
        if holdings.limit is None:
            arrays = [one for one in arrays if needs_upload(one, device) and not holdings.find(upload_key(one, device))]
        size = sum(column.stored_bytes for column in arrays)
        room = holdings.limit if holdings.limit is not None else holdings.budget(device).left if size else 0
        return (
            f"the data takes {size_text(size)}, and `memory_budget` leaves {size_text(room)}" if size > room else None
        )

    def _decoder(self, engine: str, recipe: Recipe, device: torch.device) -> Decoder | None:
        if not _has_pictures(recipe):
            return None
        if engine == "resident":  # its files are the cache, which the best decoder fills
            engine = next(name for name in _preference(recipe, device) if name not in self.failures)
        return DaliDecoder(self.options.engine == "dali", self.failures) if engine == "dali" else HostDecoder()

    def _backends(self, device: torch.device, refusals: list[Refusal]) -> tuple[Backend, ...]:
        for backend in choice.candidates(device, self.forced_backend):
            # The torch engine and the torch backend share a name, but neither ever fails.
            if (problem := self.failures.get(backend.name)) is None:
                break
            if self.forced_backend:
                raise choice.cannot_force(backend, problem)
            refusals.append(Refusal.of(backend.name, "backend", problem))
        return choice.led_by(backend)

    def _store(self, recipe: Recipe, device: torch.device, resident: bool) -> Store:
        uploads = tuple(column for column in recipe.arrays.values() if resident and needs_upload(column, device))
        caches = cache_keys(recipe, device, self.holdings) if self.options.cache else {}
        return Store(resident, uploads, caches, bool(self.options.cache))


def cache_keys(recipe: Recipe, device: torch.device, holdings: Holdings) -> dict[str, Hashable]:
    """For each field that can be cached, a key that is equal wherever the cached pixels would be."""
    shared = "cache", device, id(recipe.owner), recipe.samples.length, holdings.limit
    steps = {name: group.transforms[: group.fixed] for group in recipe.groups for name in group.pixels}
    return {name: (*shared, name, recipe.columns[name].decoding, repr(steps.get(name, ()))) for name in recipe.files}


def _homes(recipe: Recipe) -> set[torch.device]:
    """The devices on which the stock loader's batches would be."""
    others = {CPU} if len(recipe.arrays) < len(recipe.columns) else set()
    return {column.device for column in recipe.arrays.values()} | others


def _misplaced(recipe: Recipe, device: torch.device | None) -> Refusal | None:
    homes = _homes(recipe)
    if any(devices.working_on(home) != home for home in homes):
        return Refusal("Its tensors lie on an Apple GPU. Keep them on the CPU, and give the loader device='mps'.")
    several = device is None and len(homes) > 1
    return Refusal("Its tensors lie on several devices. Give the loader a `device`.") if several else None


def _has_pictures(recipe: Recipe) -> bool:
    grouped = (name for group in recipe.groups for name in group.pixels)
    return recipe.lazy or bool(recipe.files) or any(name not in recipe.arrays for name in grouped)


def _preference(recipe: Recipe, device: torch.device) -> list[str]:
    """On a GPU, DALI decodes there. On a CPU, libjpeg-turbo and the native backend are faster than DALI."""
    if recipe.samples.in_workers and not recipe.lazy:
        return ["workers"]
    if recipe.files or recipe.lazy:
        return ["dali", "torch"] if devices.is_cuda(device) and (recipe.decodes_images or recipe.lazy) else ["torch"]
    return ["resident", "torch"]


def _accelerated(recipe: Recipe, store: Store) -> tuple[str, ...]:
    fetcher = recipe.samples.fetcher
    taken = {
        "gather": not _has_pictures(recipe) and bool(recipe.arrays) and not (fetcher and fetcher.runs_users_code),
        "decode": bool(recipe.files),
        # A swapped dataset's last transform is the conversion that ends every group.
        "transforms": any(
            group.transforms or group.views or (recipe.fallback and not recipe.samples.in_workers)
            for group in recipe.groups
        ),
        "cache": bool(store.caches or (store.constant and store.uploads) or recipe.copied),
    }
    return tuple(name for name, holds in taken.items() if holds)


def _threads(recipe: Recipe, store: Store, device: torch.device, asked: int) -> int:
    if not (recipe.groups or recipe.steady or recipe.lazy):
        return 0  # all the work is the user's code, which keeps to the loop's thread
    steps = [step for group in recipe.groups for view in group.each_view for step in view.transforms]
    on_host = any(isinstance(one, Albumentations) for one in flatten(steps))
    # After a fork, torch's own threads hang if the parent had used them. Our threads do without them.
    threaded = not store.resident or _has_pictures(recipe) or on_host or (device == CPU and process.forked)
    if device == CPU and not threaded:
        threaded = sum(_most_values(recipe, group) for group in recipe.groups) >= _LARGE_SAMPLE
    return (asked or min(cores_per_rank(), _MOST_THREADS)) if threaded else 0


def _block(recipe: Recipe, store: Store, loader: data.DataLoader[Any]) -> int:
    if (
        _has_pictures(recipe)
        or recipe.after
        or recipe.collate
        or not recipe.steady
        or any(group.mixes for group in recipe.groups)
    ):
        return 1
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    row = 4 * sum(_most_values(recipe, group) for group in recipe.groups)
    row += sum(column.row_bytes for column in recipe.arrays.values() if column.kind not in PIXEL_KINDS)
    most = _BLOCK_BYTES if store.resident else _BLOCK_BYTES // 2  # streaming has five blocks in flight
    fitting = most // max(row * (size if isinstance(size, int) else 256), 1)
    return max(min(fitting, _BLOCK_OBJECTS // (len(recipe.fields) + 1)), 1)


def _most_values(recipe: Recipe, group: FieldGroup) -> int:
    """The most values that one sample's pixels have at any step."""
    if group.views:
        return sum(_most_values(recipe, view) for view in group.each_view)
    measured = outline(recipe, group)
    first = measured.steps[0] if measured.steps else []
    cropped_as_gathered = len(first) == 1 and isinstance(first[0], Window) and first[0].interpolation is None
    planes = sum(math.prod(recipe.arrays[name].data.shape[1:-2]) for name in group.pixels)
    return max(max(stage.channels, planes) * int(stage.sizes.prod()) for stage in measured.stages[cropped_as_gathered:])
