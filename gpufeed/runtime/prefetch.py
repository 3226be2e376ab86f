"""Make one pass's batches ahead of the loop, and hand them over in order."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from gpufeed.base import devices, private, streams
from gpufeed.base.nested import send_objects, send_tensors, tensors_in
from gpufeed.base.process import process
from gpufeed.base.rng import derive
from gpufeed.base.threads import Stopped
from gpufeed.errors import NeedsLoopThread
from gpufeed.order.bookmarks import Bookmarks
from gpufeed.order.orders import Order
from gpufeed.order.requests import BatchRequest
from gpufeed.planning.plan import Plan
from gpufeed.planning.store import Stored
from gpufeed.recipes.fetcher import Uncollated
from gpufeed.recipes.recipe import Recipe
from gpufeed.runtime.batch import BatchMaker, Made, is_finished
from gpufeed.runtime.collating import Collator
from gpufeed.runtime.error_policy import BadSample, ErrorPolicy
from gpufeed.runtime.threads import BatchThreads
from gpufeed.runtime.workers import Block, WorkerPool
from gpufeed.sources.fetching import Fetched

#: The requests that are under way.
DEPTH = 3
_MAPPED_READ_S = 10


class TimedOut(RuntimeError):
    """The loader's `timeout` has passed. The batch is not lost, and may still come."""


class Pass(NamedTuple):
    """What one pass is to deliver, and how."""

    order: Order
    #: Gives the next epoch's order, if that is known.
    upcoming: Iterator[Order | None]
    #: Whether the loader has a `seed`. Only then is that order's key known too.
    seeded: bool
    #: The workers, if the fetcher runs in them. They then take the requests from `order` themselves.
    workers: WorkerPool | None
    policy: ErrorPolicy
    timeout: float
    #: The accelerator for which batches that stay on the host are pinned.
    pin: torch.device | None
    #: Whether torch would run the user's code in other processes.
    has_processes: bool


@dataclass(eq=False)
class _Job:
    """A request that is under way, with the future of the thread that makes it."""

    request: BatchRequest
    #: What workers have fetched for it, the samples that they found bad, and how far they had come then.
    fetched: Fetched | None = None
    bad: Sequence[BadSample] = ()
    bookmarks: Bookmarks | None = None
    #: None if the loop's thread is to make it.
    future: concurrent.futures.Future[Made] | None = None
    #: Whether it runs ahead of its epoch. Its thread then notes what its files were like before it read them.
    early: bool = False
    stamps: list[Any] = field(default_factory=list)

    def cancel(self) -> None:
        if self.future is not None:
            self.future.cancel()

    def result(self) -> Made:
        assert self.future is not None
        try:
            return self.future.result()
        finally:
            self.future = None  # its exception would otherwise keep the pass alive, through the traceback


class Prefetcher:
    """Runs one pass: it keeps a few requests under way on threads, and gives their batches in order."""

    #: What turns each item of a block into its batch once the loop asks for it. With None, the items are the batches.
    deliver: Callable[[Any], Any] | None = None

    def __init__(self, plan: Plan, stored: Stored, threads: BatchThreads, wanted: Pass) -> None:
        self._plan, self.threads, self._order, self.workers = plan, threads, wanted.order, wanted.workers
        self._policy, self._timeout, self._pin = wanted.policy, 0 if wanted.workers else wanted.timeout, wanted.pin
        self._fetcher = fetcher = threads.fetcher_for(plan)
        self._maker = BatchMaker(fetcher, threads.loading, stored, wanted.policy.action, wanted.pin)
        self._make: Callable[..., Made] = self._maker.make
        self._device = device = threads.loading.workspace.device
        self._collator = fetcher.collate_fn and Collator(fetcher.collate_fn, wanted.has_processes)
        #: The key decides the draws, and the replacements for bad samples.
        self._key_matters = bool(plan.recipe and plan.recipe.random) or wanted.policy.action != "raise"
        can_foresee = plan.runs_into_next_epoch and (wanted.seeded or not self._key_matters)
        # Nobody would wait for work that an exit handler leaves behind, and a thread that is in torch then aborts.
        self._upcoming = wanted.upcoming if can_foresee and not process.exiting else iter(())
        self._next_order: Order | None = None
        self._depth = DEPTH if plan.reads_ahead else 1
        #: Blocks of pictures start small, so that the first batch comes soon and a peek wastes little.
        self._block = 1 if fetcher.has_pictures else plan.block
        # The loop may have queued writes to data that is on the device already.
        self._began = streams.mark(device) if threads.streams is not None else None
        self._pace = streams.Pace(device)
        self._jobs: collections.deque[_Job] = collections.deque()
        self._early, threads.ahead = collections.deque[_Job](threads.ahead), []
        #: What was raised when a request was taken ahead. It belongs after the jobs that were under way then.
        self._late_error: Exception | None = None
        self.interrupted = False
        #: As of the last batch that was handed over.
        self.bookmarks = wanted.workers.bookmarks if wanted.workers else None

    @property
    def held_back(self) -> float:
        """The seconds for which `next` has waited for the loop's own work on the GPU, and so not for data."""
        return self._pace.seconds

    def next(self) -> Block | None:
        """The next batches, or None at the end. An exception stands for one batch, and the pass can go on.

        The loop's thread makes a job again if it needs the user's code, or if a failure may not be its first batch's:
        because it has several batches, or because it ran ahead of its epoch, and the cache may have the file by now.
        """
        self._top_up()
        while self._jobs:
            job = self._jobs[0]
            self._wait(job)
            self._jobs.popleft()
            if job.bad:
                self._policy.note(job.bad)
            self.bookmarks, job.bad = job.bookmarks, ()
            try:
                made = job.result() if job.future else self._make(job.request, job.fetched)
            except Exception as error:
                if job.early or len(job.request.sizes) > 1:
                    self._jobs.extendleft(_Job(request) for request in reversed(job.request.batches()))
                elif isinstance(error, NeedsLoopThread):
                    self._jobs.appendleft(job)
                else:
                    raise
            else:
                if not (job.early and made.bad):
                    return self._hand_over(made)
                self._jobs.appendleft(_Job(job.request))
        if self.interrupted or self.threads.stopped:
            raise Stopped
        if self._late_error is not None:
            try:
                raise self._late_error
            finally:
                self._late_error = None
        return None

    def interrupt(self) -> None:
        """Make a `next` on another thread raise."""
        self.interrupted = True
        if (workers := self.workers) is not None:
            workers.interrupt()

    def end(self) -> bool:
        """End the pass. Returns whether its threads are fit for another."""
        for job in (*self._jobs, *self._early):
            job.cancel()
        running = [job.future for job in self._jobs if job.future and not job.future.done()]
        if self._plan.reads_a_map and not (self.interrupted or self.threads.stopped):
            concurrent.futures.wait(running, _MAPPED_READ_S)
        through = self._order.exhausted and not self._jobs
        if self.threads.remote and not through:
            self.threads.remote.expect([], Order(), self._maker.stored)
        self._jobs.clear()
        self._early.clear()
        self._upcoming, self._order, self.workers = iter(()), Order(), None
        # Building DALI's graphs again would stall the GPU. Threads alone cost little, and a busy one may be stuck.
        return not self.interrupted and (through or (self.threads.streams is not None and not self._timeout))

    def _wait(self, job: _Job) -> None:
        """Wait until the job is done, or raise at a timeout or an interruption.

        It waits in short steps, as Windows does not interrupt a wait for Ctrl-C.
        """
        deadline = time.monotonic() + (self._timeout or float("inf"))
        while not (self.interrupted or self.threads.stopped):
            if job.future is None or job.future.done():
                return
            if time.monotonic() > deadline:
                raise TimedOut(f"DataLoader timed out after {self._timeout} seconds")
            with contextlib.suppress(concurrent.futures.TimeoutError):
                job.future.exception(min(0.2, self._timeout or 1))
        raise Stopped

    def _hand_over(self, made: Made) -> Block:
        """Let the loop's stream wait for the batches, start further requests, and return the batches."""
        if made.mark is not None:
            self._pace.keep()
            streams.hand_over(made.mark, tensors_in(made.batches), self._device)
        if self._depth > 1:
            self._top_up()
        return self._finished(made), made.request.sizes

    def _finished(self, made: Made) -> list[Any]:
        """The batches after the user's own functions, and on the device where they are wanted."""
        fetcher, batches, wanted = self._fetcher, made.batches, self._plan.device or devices.CPU
        if collates := bool(self._collator) and type(batches[0]) is Uncollated:
            batches = [self._collator(batches[0], derive(made.request.key, made.request.positions[0]))]  # type: ignore[misc]
            batches = private.pinned(batches) if self._pin else batches
        if wanted != self._device or (collates and wanted != devices.CPU):
            batches = send_tensors(batches, wanted)
        if fetcher.holds_objects and wanted != devices.CPU:
            batches = send_objects(batches, wanted)
        if made.bad:
            self._policy.note(made.bad)
        if fetcher.after:
            batches = [fetcher.finished(batch) for batch in batches]
        return batches

    def _top_up(self) -> None:
        """Keep `_depth` requests under way, from the next epoch too once this one has none left."""
        ahead, new = self.threads.ahead, []
        while len(self._jobs) < self._depth and self._late_error is None and not self.interrupted:
            try:
                job = self._next_job()
            except Exception as error:
                job, self._late_error = None, error
            if job is None:
                break
            if (begun := self._adopted(job.request)) is not None:
                self._jobs.append(begun)
            else:
                self._jobs.append(job)
                new.append(job)
        if self._order.exhausted and self._next_order is None and not self._is_filling_a_cache():
            self._next_order = next(self._upcoming, None)
        while self._next_order and len(self._jobs) + len(ahead) < self._depth:
            if (request := self._next_order.take(self._plan.block)) is None:
                break
            new.append(_Job(request, early=True))
            ahead.append(new[-1])
        if self.threads.remote:  # first, so that no new job is given a failure from an outage that has ended
            taken = [job.request.indices for job in (*self._jobs, *self._early, *ahead)]
            self.threads.remote.expect(taken, self._order, self._maker.stored)
        for job in new:
            self._submit(job)

    def _is_filling_a_cache(self) -> bool:
        """Whether jobs that fill a cache are still running.

        The next epoch then has to wait, or it would read the files again that are about to be kept.
        """
        return bool(self._plan.store.caches) and not all(job.future and job.future.done() for job in self._jobs)

    def _next_job(self) -> _Job | None:
        """Take the next request from the order or from the workers. Returns None at the end of the pass."""
        if self.workers is None:
            request = self._order.take(len(self._early[0].request.sizes) if self._early else self._block)
            if request is not None:
                self._block = min(2 * max(self._block, len(request.sizes)), self._plan.block)
            return None if request is None else _Job(request)
        try:
            report = self.workers.fetch()
        except StopIteration:
            return None
        if report.request is None:  # the dataset's own code has made the whole batch
            request = BatchRequest((), [report.size or 0], np.zeros(1, np.int64), 0)
            fetched = Fetched(batch=report.batch)
        else:
            request, fetched = replace(report.request, peers=self._order.peers), report.batch
        job = _Job(request, fetched, report.bad, self.workers.bookmarks)
        self._depth = DEPTH if self._plan.reads_ahead and not self._is_done(job) else 1
        return job

    def _is_done(self, job: _Job) -> bool:
        """Whether the dataset's own code has left nothing for our threads to do."""
        return job.fetched is not None and is_finished(job.fetched) and self._device == devices.CPU and not self._pin

    def _adopted(self, request: BatchRequest) -> _Job | None:
        """The job that the last pass began for this request, if nothing has changed since."""
        if not self._early:
            return None
        job = self._early.popleft()
        same = np.array_equal(job.request.indices, request.indices) and job.request.sizes == request.sizes
        same = same and job.request.positions[0] == request.positions[0]
        same = same and (job.request.key == request.key or not self._key_matters)
        if same and (not job.stamps or job.stamps[0] == _stamps(self._maker, request)):
            return job
        job.cancel()
        return None

    def _submit(self, job: _Job) -> None:
        """Start the job on a thread, unless it is left to the loop's.

        Nothing that the thread gets may refer to the prefetcher, or dropping a loader would not free its threads.
        """
        if self.threads.drivers and not self._is_done(job):
            task = functools.partial(self._make, job.request, job.fetched, False)
            if job.early and not self._plan.store.declared_constant:
                task = functools.partial(_after_stamping, self._maker, job.request, job.stamps)
            if (idle := self.threads.streams) is None:
                job.future = self.threads.drivers.submit(task)
            else:
                job.future = self.threads.drivers.submit(functools.partial(_on_a_side_stream, task, idle, self._began))
                streams.finish_before_capture(job.future)


def _on_a_side_stream(task: Callable[[], Made], idle: list[streams.SideStream], after: Any) -> Made:
    """Run a task on an idle CUDA stream once the event `after` has passed, and mark where its work ends."""
    stream = idle.pop()
    try:
        with stream.active(after):
            made = task()
            made.mark = streams.mark(stream.device)
        return made
    finally:
        idle.append(stream)


def _after_stamping(maker: BatchMaker, request: BatchRequest, stamps: list[Any]) -> Made:
    """Add the sizes and times of a request's files to `stamps`, and then make its batches."""
    stamps.append(_stamps(maker, request))
    return maker.make(request, runs_users_code=False)


def _stamps(maker: BatchMaker, request: BatchRequest) -> list[object]:
    """The size and time of each of a request's files, by which a change can be seen."""
    recipe = cast(Recipe, maker.fetcher)
    rows = recipe.samples.rows_of(recipe.checked(request).indices)
    return [files.stamps(rows, maker.loading.workspace) for files in recipe.files.values()]
