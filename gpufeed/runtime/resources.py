"""What a loader holds between passes, and how a pass is started from its plan and ended."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from gpufeed.backends import choice
from gpufeed.base import devices, private
from gpufeed.base.machine import rank_and_world
from gpufeed.base.process import ProcessBound, process
from gpufeed.errors import warn
from gpufeed.memory.holdings import Holdings
from gpufeed.order.epochs import Epoch, OrderOptions, follow_torchs_generator
from gpufeed.order.orders import Order
from gpufeed.order.sampling import Sampling, draw_seed, length_of
from gpufeed.planning.datasets import DatasetPlanner
from gpufeed.planning.options import LoaderOptions
from gpufeed.planning.plan import Plan
from gpufeed.planning.planner import Planner
from gpufeed.planning.store import Stored
from gpufeed.runtime.checking import CheckedPrefetcher
from gpufeed.runtime.error_policy import BadSample, ErrorPolicy
from gpufeed.runtime.gathering import Gatherer, Gathering
from gpufeed.runtime.prefetch import Pass, Prefetcher
from gpufeed.runtime.stats import Stats
from gpufeed.runtime.threads import BatchThreads
from gpufeed.runtime.uploading import Uploader
from gpufeed.runtime.workers import WorkerPool

#: A plan with its data in place, and what carries it out for one pass.
Prepared = tuple[Plan, Stored]
Running = Prefetcher | Gatherer | Uploader


class LoaderResources(ProcessBound):
    """Holds a loader's planner, threads, workers and caches between passes, and starts and ends each pass.

    It holds no reference to its loader, so that dropping a loader frees its threads at once.
    """

    def __init__(self, options: LoaderOptions, forced_backend: str | None) -> None:
        super().__init__()
        #: Held while a pass takes its epoch, and while it plans and prepares.
        self.starting = threading.RLock()
        self.options, self.holdings = options, Holdings(options.memory_budget)
        self.planner = DatasetPlanner(Planner(options, self.holdings, forced_backend))
        self.bad_samples: dict[Any, BadSample] = {}
        #: Of the passes that have ended.
        self.stats = Stats()
        self._threads: BatchThreads | None = None
        self._workers: WorkerPool | None = None
        #: What the last pass gathered with, and the rank and world size then, on which no gathered row depends.
        self._gathering: Gathering | None = None
        self._place = 0, 1
        self._started = False

    def disown(self) -> None:
        self.starting = threading.RLock()
        self.planner.last_gathering = self._gathering = None

    def rank_and_world(self) -> tuple[int, int]:
        """The rank and the number of ranks, for a new pass.

        A pass that only gathers uses the last answer, as asking the environment would take a tenth of a small table's
        pass.
        """
        if self._gathering is None or self.options.shard:
            self._place = rank_and_world()
        return self._place

    def prepare(self, loader: data.DataLoader[Any], sampling: Sampling | None) -> Prepared:
        """Plan a pass over the dataset as it is now, and copy what that plan needs."""
        with self.starting:
            return self._prepare(loader, sampling)

    def start(
        self,
        loader: data.DataLoader[Any],
        prepared: Prepared,
        epoch: Epoch,
        upcoming: Iterator[Order | None],
        options: OrderOptions,
    ) -> Running:
        """Begin a pass. Give what this returns to `finish`."""
        plan, stored = prepared
        assert epoch.order is not None and plan.fetcher is not None
        recipe = plan.recipe
        if recipe and recipe.follows_torch and follow_torchs_generator(epoch, options) and recipe.random:
            draw_seed(None)  # our draws have come from torch's global generator, which has to move on
        if loader.pin_memory:
            _let_torch_warn(loader)
        policy = ErrorPolicy(self.options.on_error, length_of(loader.dataset), epoch.order.size, self.bad_samples)
        workers = self._start_workers(loader, plan, epoch) if plan.in_workers else None
        if workers is not None and plan.whole:
            return Uploader(workers, plan.device, policy)
        pin = devices.pinning_device() if loader.pin_memory and plan.device in (None, devices.CPU) else None
        seeded = options.seed is not None
        wanted = Pass(epoch.order, upcoming, seeded, workers, policy, loader.timeout, pin, bool(loader.num_workers))
        if plan.gathers:
            gathering = self._gathering if self._gathering and self._gathering.plan is plan else Gathering(plan, stored)
            self._gathering = None if plan.store.uploads else gathering
            return Gatherer(gathering, wanted)
        with process.accounts:
            threads, self._threads = self._threads, None
        if threads is not None and not threads.serves(plan):
            threads.close()
            threads = None
        kind = CheckedPrefetcher if any(plan.checks) else Prefetcher
        return kind(plan, stored, threads or BatchThreads(plan), wanted)

    def finish(self, ended: Running) -> None:
        """End a pass, and keep what the next one can use."""
        workers, threads, reusable = ended.workers, ended.threads, ended.end()
        with process.accounts:
            if reusable:
                threads, self._threads = self._threads, threads
            if workers is not None and workers.persistent and self._workers is None and not ended.interrupted:
                self._workers, workers = workers, None
        _close(threads, workers)

    def close(self) -> None:
        """Free all that is kept. The loader can start again."""
        with process.accounts:
            kept, self._threads, self._workers = (self._threads, self._workers), None, None
            self.planner.last_recipe = self.planner.last_gathering = self._gathering = None
        _close(*kept)
        # A pass that is being prepared on another thread holds on to what it finds, until it is closed as well.
        if self.starting.acquire(blocking=False):
            try:
                self.holdings.keep_only(set())
            finally:
                self.starting.release()
        if self.planner.device is not None:
            devices.release_cached(self.planner.device)

    def _prepare(self, loader: data.DataLoader[Any], sampling: Sampling | None) -> Prepared:
        """The best plan whose data fits the device, with that data in place."""
        while True:
            plan = self.planner.plan(loader, sampling, for_a_pass=True)
            if self._gathering is not None and self._gathering.plan is plan:
                return plan, self._gathering.stored
            self._gathering = None
            self._warn_if_slower(plan)
            if plan.recipe is None:
                self.holdings.keep_only(self.planner.snapshot_keys)
                return plan, Stored()
            device = plan.working_device
            try:
                stored = plan.store.prepare(plan.recipe.samples, plan.recipe.owner, device, self.holdings)
            except (RuntimeError, MemoryError) as error:
                if not (plan.store.uploads and devices.is_out_of_memory(error)):
                    raise
            else:
                self.holdings.keep_only(plan.store.keys(device) | self.planner.snapshot_keys)
                return plan, stored
            self.holdings.keep_only(self.planner.snapshot_keys)
            self.planner.parts.give_up_uploads(f"{device} ran out of memory while the data was uploaded")

    def _warn_if_slower(self, plan: Plan) -> None:
        """Warn, at the first pass, if a faster backend, DALI or the disk cache could not be used.

        DALI and Triton are no part of Windows or macOS, so there it is left to `explain()`.
        """
        for refusal in () if self._started else plan.refusals:
            if refusal.part in choice.BACKENDS and (sys.platform == "linux" or refusal.part != "triton"):
                choice.say_slower(refusal.part, refusal.cause)
            elif refusal.part == "dali" and sys.platform == "linux":
                warn(f"{refusal.text} The torch engine runs instead. Ask for engine='torch' to silence this.")
            elif refusal.part == "disk":
                warn(refusal.text)
        self._started = True

    def _start_workers(self, loader: data.DataLoader[Any], plan: Plan, epoch: Epoch) -> WorkerPool:
        """Begin a pass on the persistent workers if they can serve it, and otherwise on new ones."""
        with process.accounts:
            workers, self._workers = self._workers, None
        if workers is None or not workers.serves(plan) or epoch.bookmarks or epoch.carried or epoch.unread:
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


def _close(*parts: BatchThreads | WorkerPool | None) -> None:
    for part in parts:
        if part is not None:
            part.close()


def _let_torch_warn(loader: data.DataLoader[Any]) -> None:
    """Let torch give its usual warnings about the pinning arguments.

    It does so when it makes an iterator, which we may never ask for.
    """
    pinning = {"pin_memory": True, "pin_memory_device": loader.pin_memory_device}
    iter(data.DataLoader((), generator=torch.Generator(torch.get_default_device()), **pinning))  # type: ignore[arg-type]
