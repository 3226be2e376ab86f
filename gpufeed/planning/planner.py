"""Choose a plan's parts. The engines are presets of that choice, and no other module tells them apart."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch.utils import data

from gpufeed.backends import choice
from gpufeed.backends.base import Backend
from gpufeed.base import devices
from gpufeed.base.devices import CPU
from gpufeed.base.units import size_text
from gpufeed.base.workspace import PIECE_BYTES
from gpufeed.columns import Array
from gpufeed.columns.uploads import needs_upload, upload_key
from gpufeed.decoders.base import Decoder
from gpufeed.decoders.dali.decoder import DaliDecoder
from gpufeed.decoders.host import ON_THE_HOST
from gpufeed.errors import ConfigError, GpufeedError, warn
from gpufeed.memory.holdings import Holdings
from gpufeed.planning import edits, sizing
from gpufeed.planning.options import LoaderOptions
from gpufeed.planning.plan import Plan, Refusal
from gpufeed.planning.sizing import Threads
from gpufeed.planning.store import Store
from gpufeed.recipes.disk_entries import disk_entries
from gpufeed.recipes.fetcher import Fetcher, StockFetcher
from gpufeed.recipes.recipe import Recipe
from gpufeed.sources.fetching import StockBatches

_ASKED_FOR = Refusal("The workers engine was asked for by name.")
_NO_ROOM_TO_COPY = Refusal(
    "With workers, a pass shows the data as of `iter()`. A copy of it does not fit, so worker processes make the "
    "batches. If your loop does not edit the data, cache=True or num_workers=0 is faster."
)


@dataclass(frozen=True)
class Planner:
    """Makes one loader's plans: it chooses the engine, decoders, backends, store and threads for a fetcher."""

    options: LoaderOptions
    holdings: Holdings
    forced_backend: str | None
    #: By name, why a part cannot serve this loader. The next plan does without it.
    failures: dict[str, str] = field(default_factory=dict)
    #: For a dataset whose code is recorded: what its last pass has shown, by the objects that it held then.
    last_findings: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def caches_samples(self) -> bool:
        """Whether a dataset whose own code has to run is read once, and served from the copies."""
        return bool(self.options.cache) and self.options.engine != "workers"

    def plan(self, fetcher: Fetcher | Refusal, loader: data.DataLoader[Any], device: torch.device | None) -> Plan:
        """Choose all the parts for a fetcher. It reads no data and starts nothing.

        A refusal in place of the fetcher says why the dataset has to run as it is.
        """
        wanted, given = self.options.engine, device
        if isinstance(fetcher, Recipe):
            if wanted == "workers" and not fetcher.in_workers:
                return _stock_plan(_device_refusal(fetcher, device) or _ASKED_FOR, loader, device)
            refusal = _device_refusal(fetcher, device)
            device = device or _stock_devices(fetcher).pop()
            if refusal is not None:
                fetcher = refusal
        if isinstance(fetcher, Refusal):
            if wanted not in ("auto", "workers"):
                message = f"The {wanted} engine cannot run this dataset. {fetcher.text} Or use engine='auto'."
                raise ConfigError(message, key="engine")
            return _stock_plan(fetcher, loader, given)
        working, refusals = devices.working_on(device or CPU), list[Refusal]()
        has_steps = bool(fetcher.groups) or fetcher.has_pictures
        # On the loop's thread a `collate_fn` would hold up each step, so only pixels for a GPU are worth that.
        whole = bool(fetcher.collate_fn and loader.num_workers) and (working == CPU or not has_steps)
        whole &= wanted != "dali" and not (fetcher.files and self.options.cache)  # these live in this process
        working = CPU if whole else working
        copied = () if whole else edits.copied_for_workers(fetcher, loader.num_workers, bool(self.options.cache))
        engine = self._engine(fetcher, working, copied, refusals)
        if copied and engine != "resident" and wanted == "auto" and cast(Recipe, fetcher).fallback is not None:
            whole, working, copied = True, CPU, ()  # a forked worker has the data as of `iter()` without a copy
            refusals.append(_NO_ROOM_TO_COPY)
        in_workers = whole or fetcher.in_workers
        backends = self._backends(working, refusals) if has_steps else ()
        backend = backends[0].name if backends else None
        decoders = self._decoders(engine, fetcher, working)
        store = self._store(fetcher, working, copied, resident=engine == "resident" and not fetcher.files)
        if self.options.cache == "disk" and working.type != "meta" and isinstance(fetcher, Recipe):
            makers = working.type, *(part.name for part in (*decoders, *backends))
            entries, left_out = disk_entries(fetcher, store.caches, makers, loader.dataset)
            store, refusals = store.also_in(entries), [*refusals, *(Refusal(text, "disk") for text in left_out)]
        gathers = not whole and edits.gathers_on_demand(fetcher, store, device)
        checks = edits.Checks() if gathers else edits.checks_for(fetcher, store, loader.num_workers)
        threads = (
            Threads() if whole or gathers else sizing.threads_for(fetcher, store, working, backend, loader.num_workers)
        )
        # Without workers, reading ahead would run a dataset's own code at another moment than torch does.
        may_read_ahead = (bool(loader.num_workers) or isinstance(fetcher, Recipe)) and not checks.on_demand
        if gathers:
            block = sizing.GATHERED_BLOCK
        else:
            block = 1 if checks.on_demand else sizing.block_for(fetcher, store, working, loader, self.options.on_error)
        return Plan(
            engine,
            device,
            backend,
            _accelerated(fetcher, store) if isinstance(fetcher, Recipe) else (),
            draws=("gpufeed" if fetcher.random else None) if isinstance(fetcher, Recipe) else "library",
            fetcher=fetcher,
            in_workers=in_workers,
            processes=loader.num_workers if in_workers else 0,
            whole=whole,
            decoders=decoders,
            store=store,
            backends=backends,
            threads=threads.working,
            helpers=threads.helpers,
            readers=threads.readers,
            reads_ahead=bool(threads.working) and may_read_ahead,
            checks=checks,
            gathers=gathers,
            block=block,
            piece_bytes=sizing.piece_bytes(working) if fetcher.has_pictures else PIECE_BYTES,
            refusals=tuple(refusals),
        )

    def tested_plan(
        self, fetcher: Fetcher | Refusal, loader: data.DataLoader[Any], device: torch.device | None
    ) -> Plan:
        """The best plan whose decoders and backends work on this machine. Each is tested once in a process."""
        while True:
            plan = self.plan(fetcher, loader, device)
            problems = {part.name: problem for part in plan.parts if (problem := part.problem(plan.working_device))}
            if not problems:
                return plan
            self.failures.update(problems)

    def before_reading(self, device: torch.device | None) -> Plan:
        """The plan for a dataset whose samples will be cached, but have not been read yet."""
        note = Refusal("The first pass reads every sample once, and keeps them if they fit `memory_budget`.")
        engine = "resident" if self.options.engine == "auto" else self.options.engine
        return Plan(engine, device, accelerated=("cache",), refusals=(note,))

    def with_disk_note(self, plan: Plan) -> Plan:
        """The plan with a note, if `cache="disk"` cannot apply because the samples come from a user's code."""
        recipe = plan.recipe
        from_code = recipe is None or (not recipe.files and (recipe.copied or plan.in_workers))
        if self.options.cache != "disk" or plan.store.keeps_opened or not from_code:
            return plan
        text = (
            "Nothing is kept on disk, as the dataset's own code makes the samples, and a later run could not tell "
            "whether they are still the same. Let gpufeed decode the files, as in a Pipeline, or use cache=True."
        )
        return plan.with_note(text, "disk")

    def give_up_uploads(self, cause: str) -> None:
        """Leave the resident engine out of later plans, or raise if it was asked for by name."""
        if self.options.engine == "resident":
            raise GpufeedError(f"The resident engine failed: {cause}. Use engine='auto' to fall back.")
        self.failures["resident"] = cause
        warn(f"{cause}, so the torch engine streams the data instead.")

    def _engine(
        self, fetcher: Fetcher, device: torch.device, copied: tuple[Array, ...], refusals: list[Refusal]
    ) -> str:
        """Choose the first engine that can run, and add to `refusals` why those before it cannot."""
        wanted = self.options.engine
        for engine in _engines_to_try(fetcher, device) if wanted == "auto" else [wanted]:
            if not (obstacle := self._obstacle(engine, fetcher, device, copied)):
                break
            if wanted != "auto":
                raise ConfigError(f"The {wanted} engine cannot run this: {obstacle}. Use engine='auto'.", key="engine")
            refusals.append(Refusal.of(engine, "engine", obstacle))
        return engine

    def _obstacle(self, engine: str, fetcher: Fetcher, device: torch.device, copied: tuple[Array, ...]) -> str | None:
        """Why an engine cannot run this fetcher, or None if it can."""
        if not isinstance(fetcher, Recipe):
            return "its own code has to run for each sample" if engine == "resident" else self.failures.get(engine)
        if fetcher.in_workers and engine != "workers":
            return "a Dataset of your own has to run in workers, unless cache=True"
        if engine == "dali" and not fetcher.decodes_images:
            return "it decodes image files, and this data has none"
        if engine == "resident" and fetcher.files and not self.options.cache:
            return "files have to be read and decoded, so they are only resident with cache=True"
        over_budget = self._over_budget(fetcher, device, copied) if engine == "resident" else None
        return self.failures.get(engine) or over_budget

    def _over_budget(self, recipe: Recipe, device: torch.device, copied: tuple[Array, ...]) -> str | None:
        """Why the recipe's arrays do not fit `memory_budget`, or None if they do."""
        arrays, holdings = list(recipe.arrays.values()), self.holdings
        if holdings.limit is None:
            arrays = [one for one in arrays if one in copied or needs_upload(one, device)]
            arrays = [one for one in arrays if not holdings.find(upload_key(one, device))]
        size = sum(column.stored_bytes for column in arrays)
        if not size:
            return None
        room = holdings.budget(device).left if holdings.limit is None else holdings.limit
        if size <= room:
            return None
        return f"the data takes {size_text(size)}, and `memory_budget` leaves {size_text(room)}"

    def _decoders(self, engine: str, fetcher: Fetcher, device: torch.device) -> tuple[Decoder, ...]:
        """The engine's decoders, in the order in which they get each file."""
        if not fetcher.has_pictures:
            return ()
        if engine == "resident":  # its files are the cache, which the best decoder fills
            engine = next(name for name in _engines_to_try(fetcher, device) if name not in self.failures)
        dali = DaliDecoder(self.options.engine == "dali", self.failures)
        return (dali, *ON_THE_HOST) if engine == "dali" else ON_THE_HOST

    def _backends(self, device: torch.device, refusals: list[Refusal]) -> tuple[Backend, ...]:
        """Choose the best backend that has not failed, and those that run what it cannot."""
        for backend in choice.candidates(device, self.forced_backend):
            # The torch engine and the torch backend share a name, but neither ever fails.
            if (problem := self.failures.get(backend.name)) is None:
                break
            if self.forced_backend:
                raise choice.cannot_force(backend, problem)
            refusals.append(Refusal.of(backend.name, "backend", problem))
        return choice.led_by(backend)

    def _store(self, fetcher: Fetcher, device: torch.device, copied: tuple[Array, ...], resident: bool) -> Store:
        """Choose what is uploaded and cached. `copied` are the arrays that need a copy even on their own device."""
        uploads = tuple(
            one for one in fetcher.arrays.values() if resident and (one in copied or needs_upload(one, device))
        )
        cached = self.options.cache and isinstance(fetcher, Recipe)
        caches = cache_keys(cast(Recipe, fetcher), device, self.holdings) if cached else {}
        return Store(resident, uploads, caches, bool(self.options.cache), as_of_start=bool(copied))


def _stock_plan(refusal: Refusal, loader: data.DataLoader[Any], device: torch.device | None) -> Plan:
    """The plan in which the dataset's own code makes whole batches."""
    fetcher = StockFetcher(StockBatches(loader.dataset, loader.collate_fn, loader.batch_sampler is not None))
    return Plan(
        "workers",
        device,
        draws="library",
        fetcher=fetcher,
        in_workers=True,
        processes=loader.num_workers,
        whole=True,
        refusals=(refusal,),
    )


def cache_keys(recipe: Recipe, device: torch.device, holdings: Holdings) -> dict[str, Hashable]:
    """For each field that can be cached, a key that is equal wherever the cached pixels would be."""
    shared = "cache", device, id(recipe.owner), recipe.samples.length, holdings.limit
    steps = {name: group.transforms[: group.same_each_epoch] for group in recipe.groups for name in group.pixels}
    return {name: (*shared, name, recipe.columns[name].decoding, repr(steps.get(name, ()))) for name in recipe.files}


def _stock_devices(recipe: Recipe) -> set[torch.device]:
    """The devices on which the stock loader's batches would be."""
    others = {CPU} if len(recipe.arrays) < len(recipe.columns) else set()
    return {column.device for column in recipe.arrays.values()} | others


def _device_refusal(recipe: Recipe, device: torch.device | None) -> Refusal | None:
    """A refusal, if the dataset's tensors lie on devices from which gpufeed cannot make its batches."""
    homes = _stock_devices(recipe)
    if any(devices.working_on(home) != home for home in homes):
        return Refusal("Its tensors lie on an Apple GPU. Keep them on the CPU, and give the loader device='mps'.")
    several = device is None and len(homes) > 1
    return Refusal("Its tensors lie on several devices. Give the loader a `device`.") if several else None


def _engines_to_try(fetcher: Fetcher, device: torch.device) -> list[str]:
    """The engines that `auto` tries for a fetcher, the best first.

    On a GPU, DALI decodes there. On a CPU, libjpeg-turbo and the native backend are faster than DALI.
    """
    if fetcher.decodes_images:
        return ["dali", "torch"] if devices.is_cuda(device) else ["torch"]
    if fetcher.in_workers:
        return ["workers"]
    return ["torch"] if fetcher.files else ["resident", "torch"]


def _accelerated(recipe: Recipe, store: Store) -> tuple[str, ...]:
    """What the recipe takes over, in the words of `Plan.accelerated`."""
    reader = recipe.samples.reader
    if recipe.sound is not None:
        taken = {"decode": True, "transforms": bool(recipe.sound.transforms), "cache": bool(store.caches)}
        return tuple(name for name, holds in taken.items() if holds)
    taken = {
        "gather": not recipe.has_pictures and bool(recipe.arrays) and not (reader and reader.runs_users_code),
        "decode": bool(recipe.files),
        # A swapped dataset's last transform is the conversion that ends every group.
        "transforms": any(
            group.transforms or group.views or (recipe.fallback and not recipe.samples.in_workers)
            for group in recipe.groups
        ),
        "cache": bool(store.caches or (store.declared_constant and store.uploads) or recipe.copied),
    }
    return tuple(name for name, holds in taken.items() if holds)
