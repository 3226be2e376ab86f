"""Run a user's code where the stock loader would: torch's own loader, over our order."""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils import data

from gpufeed.base import devices, private
from gpufeed.base.process import ProcessBound
from gpufeed.base.randomness import PrivateRandomness
from gpufeed.errors import ConfigError
from gpufeed.order.bookmarks import Bookmark, Bookmarks
from gpufeed.order.epochs import Epoch
from gpufeed.order.orders import Order
from gpufeed.order.requests import BatchRequest
from gpufeed.order.sampling import draw_seed
from gpufeed.planning.plan import Plan
from gpufeed.runtime.iterable_task import IterableTask, PipeTask
from gpufeed.runtime.worker_tasks import MapTask, PassBegins, Requested, WorkerReport
from gpufeed.sources.fetching import unchanged, worker_arguments
from gpufeed.swap.pure.containers import pipelines_in

#: Batches, and the number of samples in each.
Block = tuple[list[Any], Sequence[int]]

_PASSED_ON = ("prefetch_factor", "persistent_workers", "in_order")
_DIFFERS = (
    "{name} gave other batches than before the checkpoint, so going on would repeat and miss samples. Give it "
    "`state_dict` and `load_state_dict`, or let it draw from the global generators and give the loader a `seed`. With "
    "this state, set state['pass'] = None to start the next epoch, or state['pass']['workers'] = None to go on "
    "unchecked."
)


class _MessageSampler:
    """The inner loader's sampler: it gives the `first` messages, and then one for each batch of `order`."""

    def __init__(self, count: int, action: str, sends_requests: bool) -> None:
        self._count, self._action, self._sends_requests = count, action, sends_requests
        self.order = Order()
        self.first: list[PassBegins | None] = []
        self.passes = 0
        #: What the sampler raised. torch would raise it at once, and so lose the batches that are under way.
        self.error: Exception | None = None

    def __iter__(self) -> Iterator[Any]:
        order, informed = self.order, 0
        yield from self.first
        try:
            if not self._sends_requests:
                yield from iter(order.take_indices, None)
            while request := order.take(1, force=True):
                informs = informed < self._count and self._action != "raise" and order.knows_peers
                if informs:
                    informed += 1
                yield self.message(request, informs)
        except Exception as error:
            self.error = error

    def message(self, request: BatchRequest, informs: bool) -> Requested:
        """The message that asks a worker for a batch. If it `informs`, it has the samples that can replace bad ones."""
        sendable = replace(request, peers=tuple) if self._count else request
        return Requested(sendable, self.passes, self.order.peers() if informs else None)


class WorkerPool(ProcessBound):
    """A stock loader with the user's arguments. With persistent workers it is kept from one pass to the next.

    Its workers run the plan's fetcher, and either leave the rest to this process or make whole batches.
    """

    def __init__(self, loader: data.DataLoader[Any], pin: bool, action: str, plan: Plan, seeded: bool) -> None:
        super().__init__()
        self.count, self._seeded, self.only_fetch = loader.num_workers, seeded, not plan.whole
        #: The longest time that one of its processes has spent on compiling.
        self.compile_seconds = 0.0
        #: What its batches have shown of a dataset whose code is recorded.
        self.findings = plan.findings
        # Bare indices cost less to send. A request's key is for our draws, and for a `collate_fn` on the loop's thread.
        collates_here = plan.fetcher is not None and plan.fetcher.collate_fn is not None and not plan.whole
        self._sampler = _MessageSampler(
            self.count, action, plan.recipe is not None or collates_here or action != "raise"
        )
        self._arguments = worker_arguments(loader) | {"batch_size": None, "collate_fn": unchanged}
        self._arguments["pin_memory"] = pin and plan.whole
        arguments = self._arguments | {name: getattr(loader, name) for name in _PASSED_ON}
        self._task: MapTask | IterableTask
        self._is_iterable = isinstance(loader.dataset, data.IterableDataset)
        if self._is_iterable:
            self._task = (PipeTask if isinstance(loader.dataset, data.IterDataPipe) else IterableTask)(loader, seeded)
            self._stateful = True
        else:
            self._task = MapTask(loader, seeded, action, plan)
            self._stateful = self._task.stateful is not None
            arguments |= {
                "sampler": self._sampler,
                "in_order": loader.in_order or (self.only_fetch and plan.recipe is not None),
            }
        self._loader = data.DataLoader(self._task, **arguments)  # type: ignore[arg-type]
        # A stream's `worker_init_fn` may seed all workers alike, so that they agree on an order.
        self._task.reseeds = seeded and self.persistent and not (self._is_iterable and loader.worker_init_fn)
        self._steps = [pipeline.transforms for pipeline in pipelines_in(loader.dataset)]
        self._iterator: Any = None
        self._randomness: PrivateRandomness | None = None
        #: How far the workers had come with the last batch that was fetched. None where the order says it all.
        self.bookmarks: Bookmarks | None = None

    @property
    def persistent(self) -> bool:
        return self._loader.persistent_workers

    def serves(self, plan: Plan) -> bool:
        """Whether its workers can go on with this plan, and their copies of Pipelines have today's steps."""
        steps = [pipeline.transforms for pipeline in pipelines_in(self._task.dataset)]
        same_steps = len(steps) == len(self._steps) and all(map(operator.is_, steps, self._steps))
        return not self.inherited and self.only_fetch != plan.whole and same_steps

    def begin(self, epoch: Epoch, device: torch.device | None, reported: int | None) -> None:
        """Start a pass on the workers. `reported` is the length that an IterableDataset claims.

        A pass that has bookmarks to go on from needs a new pool.
        """
        assert epoch.order is not None and epoch.generator is not None
        task, resumed = self._task, (epoch.bookmarks or epoch.carried) if self._stateful else None
        task.resumed, task.carried = resumed, epoch.bookmarks is None
        if self._stateful:
            self.bookmarks = epoch.bookmarks or Bookmarks(self.count, (Bookmark(),) * max(self.count, 1))
        self._unread, self._fetched, self._reported = epoch.unread, epoch.delivered - epoch.unread, reported
        self._differs = False
        if epoch.randomness_key is not None:
            same = torch.Generator().set_state(epoch.generator.get_state())
            seed = draw_seed(same) if self.count else epoch.randomness_key
            task.seed.fill_(seed - 2**64 * (seed >= 2**63))
        elif self._is_iterable and epoch.delivered and not resumed:  # the state has nothing but the workers' seed
            task.seed.fill_(epoch.base_seed)
            task.reseeds = True
        if not self.count and (self._seeded or (self._is_iterable and epoch.bookmarks)):
            self._randomness = PrivateRandomness(task.to_seed)
        if self._stateful or self._seeded:
            turn = epoch.bookmarks.turn if epoch.bookmarks else 0
            self._sampler.first = [*[PassBegins()] * max(self.count, 1), *[None] * turn]
        self._sampler.order, self._sampler.error, self._loader.generator = epoch.order, None, epoch.generator
        self._sampler.passes += 1
        # torch's pinning thread starts on the current GPU, which need not be ours.
        with self._randomness or contextlib.nullcontext(), devices.using(device if self._loader.pin_memory else None):
            if self.count or self._loader.pin_memory or isinstance(task, PipeTask):
                self._iterator = iter(self._loader)
            else:  # torch's iterator would add nothing here but 20 microseconds a batch
                self._iterator = map(task.__getitem__, self._sampler) if isinstance(task, MapTask) else iter(task)
        if self.count:  # they have their copies
            task.resumed = None

    def fetch(self) -> WorkerReport:
        """The next batch, or StopIteration."""
        while self._unread:
            self._unread -= 1
            with contextlib.suppress(StopIteration):
                self._next()
        return self._next()

    def interrupt(self) -> None:
        """Make a `fetch` on another thread raise. The pool can only be closed after that."""
        if self.count and (iterator := self._iterator) is not None:
            with contextlib.suppress(ValueError):  # its queue has been closed already
                private.wake(iterator)

    def close(self) -> None:
        if self.count and self._iterator is not None and not self.inherited:
            private.end_workers(self._iterator)
        self._iterator = None
        private.forget_iterator(self._loader)

    def _next(self) -> WorkerReport:
        """The next report that has a batch. The bookmarks and findings of all reports are noted on the way."""
        while not self._differs:
            try:
                if self._randomness is None:
                    report: WorkerReport = next(self._iterator)
                else:
                    with self._randomness:
                        report = next(self._iterator)
            except StopIteration:
                if self._sampler.error is None:
                    raise
                break
            if report.size is None and report.request is not None:
                report = self._make_again(report.request)
            if report.bookmark is not None:
                self._note(report)
            if report.compile_seconds > self.compile_seconds:
                self.compile_seconds = report.compile_seconds
            if report.findings is not None and self.findings is not None:
                self.findings.merge(report.findings)
            if report.size is not None:
                self._fetched += 1
                if self._reported is not None and self._fetched > self._reported:
                    self._warn_of_length()
                return report
            self._differs = report.differs
        try:
            raise self._sampler.error or ConfigError(_DIFFERS.format(name=type(self._task.dataset).__name__))
        finally:
            self._sampler.error = None

    def _make_again(self, request: BatchRequest) -> WorkerReport:
        """Make a batch again that has a bad sample, and was sent before its replacements were known.

        It starts a worker for this, as the pool's own are busy.
        """
        messages = [PassBegins(), self._sampler.message(request, informs=True)]
        arguments = self._arguments | {"num_workers": 1, "generator": torch.Generator().manual_seed(request.key)}
        return list(data.DataLoader(self._task, sampler=messages, **arguments))[1]  # type: ignore[arg-type]

    def _note(self, report: WorkerReport) -> None:
        """Update the bookmarks with a worker's report."""
        assert self.bookmarks is not None and report.bookmark is not None
        workers, new = list(self.bookmarks.workers), report.bookmark
        old = workers[report.worker]
        workers[report.worker] = Bookmark(new.generators or old.generators, new.states or old.states, *new[2:])
        turn = self.bookmarks.turn if report.size is None else (report.worker + 1) % len(workers)
        self.bookmarks = Bookmarks(self.count, tuple(workers), turn)

    def _warn_of_length(self) -> None:
        """Warn that an IterableDataset has given more than its length.

        torch's own warning would name our task, and count its bookkeeping.
        """
        advice = " Each worker reads its own copy, so split the stream with `get_worker_info()`."
        warnings.warn(
            f"Length of IterableDataset {self._task.dataset} was reported to be {self._reported}, but {self._fetched} "
            f"samples have been fetched.{advice if self.count > 1 else ''}",
            stacklevel=2,
        )
