"""Make a pass's batches ahead of the loop, and hand them over in order."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from gpufeed.backends.base import Decoder
from gpufeed.base import devices, private
from gpufeed.base.machine import cores_per_rank
from gpufeed.base.nested import send_objects, send_tensors, tensors_in
from gpufeed.base.process import ProcessBound
from gpufeed.base.rng import derive
from gpufeed.base.threads import Stopped, ThreadPool
from gpufeed.base.workspace import Workspace
from gpufeed.decoders.host import HostDecoder
from gpufeed.order.bookmarks import Bookmarks
from gpufeed.order.orders import Order, PeersUnknown
from gpufeed.order.requests import BatchRequest
from gpufeed.planning.plan import Plan
from gpufeed.planning.store import Stored
from gpufeed.recipes.recipe import Recipe, Uncollated
from gpufeed.runtime.collating import Collator
from gpufeed.runtime.error_policy import BadSample, ErrorPolicy
from gpufeed.runtime.maker import BatchMaker
from gpufeed.runtime.making import Made, fall_back, falls_back, make
from gpufeed.runtime.read_ahead import ReadAhead
from gpufeed.runtime.workers import Block, WorkerPool
from gpufeed.sources.fetching import Fetched
from gpufeed.swap.lazy.finishing import HandedBack

#: Requests that are worked on at once, so that one's reading overlaps another's decoding, and requests under way.
_DRIVERS, DEPTH = 2, 3
_MAPPED_READ_S = 10
_NO_POSITIONS = np.zeros(1, np.int64)
#: Threads that read and decode, when they mostly wait.
_MOST_WAITING = 16
#: Threads that share a block of small images, which is a millisecond or two of work.
_MOST_SHARING = 4


class TimedOut(RuntimeError):
    """The batch is still to come."""


@dataclass(eq=False)
class _Job:
    request: BatchRequest
    #: What workers have fetched for it, the samples that they found bad, and how far they had come then.
    fetched: Fetched | None = None
    bad: Sequence[BadSample] = ()
    bookmarks: Bookmarks | None = None
    future: concurrent.futures.Future[Made] | None = None
    #: Whether it runs ahead of its epoch. If it then meets a bad file, the cache may have the image by now.
    early: bool = False
    #: For such a job: what its files were like before it read them.
    stamps: list[Any] = field(default_factory=list)

    def result(self) -> Made:
        assert self.future is not None
        try:
            return self.future.result()
        finally:
            self.future = None  # its exception would otherwise keep the pass alive, through the traceback


class Prefetcher(ProcessBound):
    """The threads and the decoder of a plan. It serves one pass at a time, and can be kept for the next."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._built_for, self._decoder = _shape_of(plan), plan.decoder or HostDecoder()
        self._workspace = Workspace(plan.working_device, _work_threads(plan))
        self._drivers = ThreadPool(_DRIVERS, "batch") if plan.threads else None
        self._streams = threading.local()
        #: Jobs for the epoch after the one that has ended, and the recipe that they follow.
        self._ahead: list[_Job] = []
        self._recipe: Recipe | None = None
        self._remote: ReadAhead | None = None
        self._stopped = False
        self._finalizer = weakref.finalize(self, _free, self._workspace, self._drivers, self._decoder)

    def serves(self, plan: Plan) -> bool:
        """Whether it can be used again for `plan`, and is not busy with batches that the plan has no use for."""
        useful = self._recipe is plan.recipe or not self._ahead
        return useful and not (self.inherited or self._stopped) and self._built_for == _shape_of(plan)

    def begin(
        self,
        plan: Plan,
        stored: Stored,
        order: Order,
        upcoming: Iterator[Order | None],
        workers: WorkerPool | None,
        policy: ErrorPolicy,
        timeout: float,
        pin: torch.device | None,
        apart: bool,
    ) -> None:
        """`upcoming` gives the next epoch's order if it is known. `workers` walk `order` themselves, and fetch.

        `apart` says that torch would run the user's code in other processes.
        """
        assert plan.recipe is not None
        recipe, self._plan, self._order, self.workers = plan.recipe, plan, order, workers
        self._policy, self._timeout, self._pin = policy, 0 if workers else timeout, pin
        if self._remote is None or self._remote.given is not recipe:
            self._remote = ReadAhead(recipe, plan.store.constant) if ReadAhead.suits(recipe) else None
        recipe = self._remote.recipe if self._remote else recipe
        self._maker = BatchMaker(recipe, plan.backends, self._decoder, self._workspace, stored)
        constant = recipe.settled or (recipe.steady and plan.store.constant)
        # Its user may save a mapped file again between passes, and a thread that read it then would die of SIGBUS.
        self._reads_a_map = any(one.mapped and one not in plan.store.uploads for one in recipe.arrays.values())
        self._upcoming = upcoming if self._drivers and constant and not self._reads_a_map else iter(())
        self._next_order: Order | None = None
        self._collator = recipe.collate and Collator(recipe.collate, apart)
        # Without workers, reading ahead would run a user's code at another moment than the stock loader does.
        self._reads_ahead = bool(self._drivers) and (apart or not recipe.lazy)
        self._depth = DEPTH if self._reads_ahead else 1
        #: As of the last batch that was handed over.
        self.bookmarks = workers.bookmarks if workers else None
        # The loop may have queued writes to data that is on the device already.
        self._began = devices.mark(self._workspace.device) if self._drivers else None
        #: What was raised when a request was taken ahead. It belongs after the jobs that were under way then.
        self._late_error: Exception | None = None
        self._jobs: collections.deque[_Job] = collections.deque()
        self._early, self._ahead, self._recipe = collections.deque(self._ahead), [], plan.recipe

    def next(self) -> Block | None:
        """The next batches, or None at the end. An exception stands for one batch, and the pass can go on."""
        self._top_up()
        if self._stopped:
            raise Stopped
        action = self._policy.action
        while self._jobs:
            job = self._jobs[0]
            self._wait(job)
            self._jobs.popleft()
            self._policy.note(job.bad)
            self.bookmarks = job.bookmarks
            try:
                made = (
                    job.result() if job.future else make(self._maker, job.request, job.fetched, action, self._pin, True)
                )
            except Exception as error:
                if job.early or len(job.request.sizes) > 1:  # the other batches of a block must still arrive
                    self._jobs.extendleft(_Job(request) for request in reversed(job.request.batches()))
                    continue
                if isinstance(error, PeersUnknown | HandedBack):  # it has no future now, so this thread makes it
                    self._jobs.appendleft(job)
                    continue
                if not falls_back(error, self._maker.recipe, action):
                    raise
                why = str(error)
            else:
                if job.early and made.bad:
                    self._jobs.appendleft(_Job(job.request))
                    continue
                return self._hand_over(made, job.request)
            return self._hand_over(fall_back(self._maker, job.request, why, action), job.request)
        if self._late_error is not None:
            try:
                raise self._late_error
            finally:
                self._late_error = None
        return None

    def interrupt(self) -> None:
        """Make a `next` on another thread raise."""
        self._stopped = True
        if (workers := self.workers) is not None:
            workers.interrupt()

    def stop(self) -> None:
        self._stopped |= self._drivers is not None

    def end(self) -> bool:
        """End the pass. Returns whether it was through, so that the threads are free for another."""
        _cancel([*self._jobs, *self._early])
        if self._reads_a_map and not self._stopped:
            running = [job.future for job in self._jobs if job.future and not job.future.cancelled()]
            concurrent.futures.wait(running, _MAPPED_READ_S)
        through = self._order.exhausted and not self._jobs and not self._stopped
        self._jobs.clear()
        self._early.clear()
        self._upcoming, self._order, self.workers = iter(()), Order(), None
        return through

    def close(self) -> None:
        _cancel(self._ahead)
        self._ahead, self._recipe = [], None
        if self._remote:
            self._remote.close()
        self._finalizer()

    def _wait(self, job: _Job) -> None:
        """In short steps, as Windows does not interrupt a wait for Ctrl-C."""
        deadline = time.monotonic() + (self._timeout or float("inf"))
        while job.future is not None and not job.future.done():
            if self._stopped:
                raise Stopped
            with contextlib.suppress(concurrent.futures.TimeoutError):
                job.future.exception(min(0.2, self._timeout or 1))
            if time.monotonic() > deadline and not job.future.done():
                raise TimedOut(f"DataLoader timed out after {self._timeout} seconds")

    def _hand_over(self, made: Made, request: BatchRequest) -> Block:
        recipe, device, batches = self._maker.recipe, self._workspace.device, made.batches
        if self._depth > 1:
            self._top_up()
        if made.mark is not None:
            devices.hand_over(made.mark, tensors_in(batches), device)
        wanted = self._plan.device or devices.CPU
        if collates := bool(self._collator) and type(batches[0]) is Uncollated:
            batches = [self._collator(batches[0], derive(request.key, request.positions[0]))]  # type: ignore[misc]
            batches = private.pinned(batches) if self._pin else batches
        if wanted != device or (collates and wanted != devices.CPU):
            batches = send_tensors(batches, wanted)
        if (recipe.lazy or recipe.collate) and wanted != devices.CPU:
            batches = send_objects(batches, wanted)
        self._policy.note(made.bad)
        return [recipe.finished(batch) for batch in batches] if recipe.after else batches, made.sizes

    def _top_up(self) -> None:
        while len(self._jobs) < self._depth and self._late_error is None and not self._stopped:
            try:
                job = self._next_job()
            except Exception as error:
                job, self._late_error = None, error
            if job is None:
                break
            self._jobs.append(self._adopted(job.request) or self._submit(job))
        if self._order.exhausted and self._next_order is None:
            self._next_order = next(self._upcoming, None)
        while self._next_order and len(self._jobs) + len(self._ahead) < self._depth:
            if (request := self._next_order.take(self._plan.block)) is None:
                break
            self._ahead.append(self._submit(_Job(request, early=True)))
        if self._remote:
            taken = [job.request.indices for job in (*self._jobs, *self._early, *self._ahead)]
            self._remote.expect(taken, self._order, self._maker.stored)

    def _next_job(self) -> _Job | None:
        if self.workers is None:
            request = self._order.take(self._plan.block)
            return None if request is None else _Job(request)
        try:
            report = self.workers.fetch()
        except StopIteration:
            return None
        if report.request is None:  # the dataset's own code has made the whole batch
            request, fetched = BatchRequest((), [report.size or 0], _NO_POSITIONS, 0), Fetched(batch=report.batch)
        else:
            request, fetched = replace(report.request, peers=self._order.peers), report.batch
        job = _Job(request, fetched, report.bad, self.workers.bookmarks)
        self._depth = DEPTH if self._reads_ahead and not self._is_done(job) else 1
        return job

    def _is_done(self, job: _Job) -> bool:
        """Whether the dataset's own code has left nothing for our threads to do."""
        on_host = self._workspace.device == devices.CPU and not self._pin
        return on_host and self._maker.recipe.lazy and job.fetched is not None and not job.fetched.known

    def _adopted(self, request: BatchRequest) -> _Job | None:
        """The job that the last pass began for this request, if nothing has changed since."""
        if not self._early:
            return None
        job, recipe = self._early.popleft(), self._maker.recipe
        same = np.array_equal(job.request.indices, request.indices) and job.request.sizes == request.sizes
        same = same and job.request.positions[0] == request.positions[0]
        # The key decides the draws, and the stand-ins for bad samples.
        same = same and (job.request.key == request.key or not (recipe.random or self._policy.action != "raise"))
        if same and (not job.stamps or job.stamps[0] == _stamps(recipe, request)):
            return job
        _cancel([job])
        return None

    def _submit(self, job: _Job) -> _Job:
        if self._drivers and not self._is_done(job):
            # Nothing here may refer to the prefetcher, or dropping a loader would not free its threads.
            task = functools.partial(make, self._maker, job.request, job.fetched, self._policy.action, self._pin, False)
            watched = (self._maker.recipe, job.request) if job.early and not self._plan.store.constant else None
            streams, device, began, stamps = self._streams, self._workspace.device, self._began, job.stamps

            def drive() -> Made:
                if watched:
                    stamps.append(_stamps(*watched))
                if not hasattr(streams, "side"):
                    streams.side = devices.SideStream(device)
                with streams.side.active(after=began):
                    made = task()
                    made.mark = devices.mark(device)
                return made

            job.future = self._drivers.submit(drive)
        return job


def _shape_of(plan: Plan) -> tuple[Any, ...]:
    return plan.working_device, plan.threads, plan.block, plan.parts


def _work_threads(plan: Plan) -> ThreadPool | None:
    if not plan.threads:
        # The loop waits for its batches, so the native kernels may use the cores as torch's own operations would.
        count = min(torch.get_num_threads(), cores_per_rank(), _MOST_SHARING)
        return ThreadPool(count - 1, "work") if plan.backend == "native" and count > 1 else None
    return ThreadPool(plan.threads - 1, "work")


def _free(workspace: Workspace, drivers: ThreadPool | None, decoder: Decoder) -> None:
    pools = [pool for pool in (drivers, workspace.threads) if pool]  # after a fork they have no thread, and are false
    for pool in pools:
        pool.stop()
    for pool in reversed(pools):
        pool.join()
    if drivers:
        devices.synchronize(workspace.device)  # side streams may still read what is about to be freed
        decoder.close()


def _cancel(jobs: Iterable[_Job]) -> None:
    for job in jobs:
        if job.future is not None:
            job.future.cancel()


def _stamps(recipe: Recipe, request: BatchRequest) -> list[Any]:
    rows = recipe.samples.rows_of(request.indices).tolist()
    return [files.stamp(row) for files in recipe.files.values() for row in rows]
