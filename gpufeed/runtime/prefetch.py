"""Run requests on an executor, ahead of the loop, and hand the batches over in order."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from torch.utils.data._utils.pin_memory import pin_memory

from gpufeed.base import devices
from gpufeed.base.nested import send_tensors, tensors_in
from gpufeed.base.threads import ThreadPool
from gpufeed.errors import DataError, Declined, UnreadableSamples
from gpufeed.order.orders import Order
from gpufeed.planning.recipe import BatchRequest, Recipe
from gpufeed.runtime.engine import EngineExecutor
from gpufeed.runtime.error_policy import BadSample, ErrorPolicy, repairing
from gpufeed.runtime.maker import make_batches
from gpufeed.sources.columns import Array, ImageFiles, MaskFiles

#: Batches, and the number of samples in each.
Block = tuple[list[Any], Sequence[int]]

#: Requests that are worked on at once, so that one's reading overlaps another's decoding, and requests under way.
_DRIVERS, DEPTH = 2, 3


class Feed(Protocol):
    """One pass on one engine."""

    def next(self) -> Block | None:
        """The next batches, or None at the end. An exception stands for one batch, and the pass can go on."""

    def close(self) -> None: ...


class TimedOut(RuntimeError):
    """The batch is still to come."""


class _NotPlain(Declined):
    """A request's indices are not all positions in the dataset."""


@dataclass(eq=False)
class _Made:
    batches: list[Any]
    sizes: Sequence[int]
    bad: list[BadSample]
    mark: Any = None


@dataclass(eq=False)
class _Job:
    request: BatchRequest
    future: concurrent.futures.Future[_Made] | None = None
    #: For a job that runs ahead of its epoch: what its files were like before it read them.
    stamps: list[Any] = field(default_factory=list)

    def result(self) -> _Made:
        assert self.future is not None
        try:
            return self.future.result()
        finally:
            self.future = None  # its exception would otherwise keep the pass alive, through the traceback


class Crew:
    """An executor with the threads that drive it. It serves one pass at a time, and can be kept for the next."""

    def __init__(self, executor: EngineExecutor) -> None:
        self.executor, self.pid = executor, os.getpid()
        self.drivers = ThreadPool(_DRIVERS, "batch") if executor.threads else None
        self.streams = threading.local()
        #: Jobs for the epoch after the one that has ended, and the recipe that they follow.
        self.ahead: list[_Job] = []
        self.recipe: Recipe | None = None
        self._finalizer = weakref.finalize(self, _disband, executor, self.drivers, self.pid)

    def close(self) -> None:
        _cancel(self.ahead)
        self.ahead, self.recipe = [], None
        self._finalizer()


def _disband(executor: EngineExecutor, drivers: ThreadPool | None, pid: int) -> None:
    if os.getpid() != pid:
        return
    if drivers and executor.threads:
        for threads in (drivers, executor.threads):
            threads.stop()
        executor.threads.join()
        drivers.join()
        devices.synchronize(executor.device)  # side streams may still read what is about to be freed
    executor.close()


def _cancel(jobs: Sequence[_Job]) -> None:
    for job in jobs:
        if job.future is not None:
            job.future.cancel()


class FastFeed:
    """`foresee` gives the next epoch's order if it is known. `retire` gets the crew once the pass is through."""

    def __init__(
        self,
        crew: Crew,
        recipe: Recipe,
        order: Order,
        tolerance: ErrorPolicy,
        timeout: float,
        foresee: Callable[[], Order | None],
        retire: Callable[[Crew], None],
    ) -> None:
        self._crew, self._recipe, self._order, self._tolerance = crew, recipe, order, tolerance
        self._timeout, self._retire = timeout, retire
        self._setup = crew.executor.setup
        arrays = [column for column in recipe.columns.values() if isinstance(column, Array)]
        steady = recipe.steady and (self._setup.cache or all(column.constant for column in arrays))
        self._foresee = foresee if crew.drivers and steady else None
        self._next_order: Order | None = None
        # The loop may have queued writes to data that is on the device already.
        self._began = devices.mark(self._setup.device) if crew.drivers else None
        #: What the order raised when asked ahead. It belongs after the jobs that were under way then.
        self._late_error: Exception | None = None
        self._jobs: collections.deque[_Job] = collections.deque()
        self._early, crew.ahead = collections.deque(crew.ahead if crew.recipe is recipe else ()), []
        crew.recipe = recipe

    def next(self) -> Block | None:
        self._top_up()
        policy = self._tolerance.policy
        while self._jobs:
            job = self._jobs[0]
            self._wait(job)
            self._jobs.popleft()
            try:
                made = job.result() if job.future else self._task(job.request)()
            except Exception as error:
                if len(job.request.sizes) > 1:  # the other batches of the block must still arrive
                    self._jobs.extendleft(_Job(request) for request in reversed(job.request.batches()))
                    continue
                falls_back = isinstance(error, Declined) or (isinstance(error, DataError) and policy == "raise")
                if isinstance(error, _NotPlain) and self._recipe.fallback is None:
                    raise IndexError(str(error)) from None
                if not falls_back or self._recipe.fallback is None:
                    raise
                why = str(error)
            else:
                return self._hand_over(made)
            batch, request, bad = repairing(
                functools.partial(_fall_back, self._recipe, why, policy), job.request, policy
            )
            return self._hand_over(_Made([send_tensors(batch, self._setup.device)], request.sizes, bad))
        if self._late_error is not None:
            try:
                raise self._late_error
            finally:
                self._late_error = None
        return None

    def close(self) -> None:
        _cancel([*self._jobs, *self._early])
        if self._order.exhausted and not self._jobs:
            self._retire(self._crew)
        else:
            self._crew.close()
        self._jobs.clear()

    def _wait(self, job: _Job) -> None:
        """In short steps, as Windows does not interrupt a wait for Ctrl-C."""
        deadline = time.monotonic() + (self._timeout or float("inf"))
        while job.future is not None and not job.future.done():
            with contextlib.suppress(concurrent.futures.TimeoutError):
                job.future.exception(min(0.2, self._timeout or 1))
            if time.monotonic() > deadline and not job.future.done():
                raise TimedOut(f"DataLoader timed out after {self._timeout} seconds")

    def _hand_over(self, made: _Made) -> Block:
        if self._crew.drivers:
            self._top_up()
        if made.mark is not None:
            devices.hand_over(made.mark, tensors_in(made.batches), self._setup.device)
        self._tolerance.note(made.bad)
        batches = [self._recipe.finished(batch) for batch in made.batches] if self._recipe.after else made.batches
        return batches, made.sizes

    def _top_up(self) -> None:
        depth = DEPTH if self._crew.drivers else 1
        while len(self._jobs) < depth and self._late_error is None:
            try:
                request = self._order.take(self._setup.block)
            except Exception as error:
                request, self._late_error = None, error
            if request is None:
                break
            self._jobs.append(self._adopted(request) or self._submit(_Job(request)))
        if self._foresee and self._order.exhausted:
            self._next_order, self._foresee = self._foresee(), None
        while self._next_order and len(self._jobs) + len(self._crew.ahead) < depth:
            if (request := self._next_order.take(self._setup.block)) is None:
                break
            self._crew.ahead.append(self._submit(_Job(request), early=True))

    def _adopted(self, request: BatchRequest) -> _Job | None:
        """The job that the last pass began for this request, if nothing has changed since."""
        if not self._early:
            return None
        job = self._early.popleft()
        same = np.array_equal(job.request.indices, request.indices) and job.request.sizes == request.sizes
        same = same and job.request.positions[0] == request.positions[0]
        # The key decides the draws, and the stand-ins for bad samples.
        same = same and (
            job.request.key == request.key or not (self._recipe.random or self._tolerance.policy != "raise")
        )
        if same and (self._setup.cache or not job.stamps or job.stamps[0] == _stamps(self._recipe, request)):
            return job
        _cancel([job])
        return None

    def _task(self, request: BatchRequest) -> Callable[[], _Made]:
        return functools.partial(_make, self._recipe, request, self._crew.executor, self._tolerance.policy)

    def _submit(self, job: _Job, early: bool = False) -> _Job:
        if self._crew.drivers:
            task, streams = self._task(job.request), self._crew.streams
            device, began = self._setup.device, self._began
            watched, stamps = (self._recipe, job.request) if early and not self._setup.cache else None, job.stamps

            def drive() -> _Made:
                if watched:
                    stamps.append(_stamps(*watched))
                if not hasattr(streams, "side"):
                    streams.side = devices.SideStream(device)
                with streams.side.active(after=began):
                    made = task()
                    made.mark = devices.mark(device)
                return made

            job.future = self._crew.drivers.submit(drive)
        return job


def _make(recipe: Recipe, request: BatchRequest, executor: EngineExecutor, policy: str) -> _Made:
    request = replace(request, indices=_positions(request.indices, len(recipe.samples), recipe.fallback is None))
    batches, request, bad = repairing(lambda mended: make_batches(recipe, mended, executor), request, policy)
    return _Made(pin_memory(batches) if executor.setup.pin else batches, request.sizes, bad)


def _fall_back(recipe: Recipe, why: str, policy: str, request: BatchRequest) -> Any:
    """The batch from the dataset's own code, or the samples at which that code fails."""
    assert recipe.fallback is not None
    indices = request.listed()
    try:
        return recipe.fallback(indices, why)
    except Exception:
        reasons = {}
        for place, index in enumerate(indices if policy != "raise" else ()):
            try:
                recipe.fallback([index], None)
            except Exception as error:
                reasons[place] = f"dataset[{index!r}] raised {type(error).__name__}: {error}"
        if not reasons:
            raise
    raise UnreadableSamples(reasons=reasons)


def _positions(indices: Any, length: int, wraps: bool) -> np.ndarray:
    """Only a swapped dataset's own code knows what a negative index means to it, so its indices do not wrap."""
    try:
        array = np.asarray(indices)
    except (TypeError, ValueError, RuntimeError):
        array = np.empty(0)
    if array.ndim == 1 and array.dtype.kind in "iu" and len(array):
        lowest, highest = array.min(), array.max()
        if -length * wraps <= lowest and highest < length:
            return (array % length if lowest < 0 else array).astype(np.int64, copy=False)
    raise _NotPlain(f"the sampler gave {list(indices)[:8]}, which are not all indices below {length}")


def _stamps(recipe: Recipe, request: BatchRequest) -> list[Any]:
    files = [column.files for column in recipe.columns.values() if isinstance(column, ImageFiles | MaskFiles)]
    return [column.stamp(row) for column in files for row in recipe.samples.rows_of(request.indices).tolist()]
