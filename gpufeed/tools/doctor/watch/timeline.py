"""Cut a script's time into steps, and give each step to its loop.

A step runs from one request for a batch to the next request on the same pass. Passes that are under way form a stack.
When a lower one moves on, those above it are over: one that gave a single batch was a second loader of the same step
(`zip`, or `next(other)`), and any other was a loop within the step.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field, replace

from gpufeed.base.progress import seconds_compiling
from gpufeed.tools.doctor.record import Call, LoaderSite, Loop, Place, Recording, Steps, Tally, Training

_MOST_SPANS = 2000


@dataclass(eq=False)
class Step(Steps):
    began: float = 0.0
    within: float = 0.0
    training: Training | None = None
    #: `seconds_compiling()` as the step began.
    compiled: float = 0.0


@dataclass(eq=False)
class Visit:
    """One pass over a loader."""

    source: LoaderSite
    length: int | None
    #: How long `iter()` took.
    opening: float = 0.0
    #: Its workers or its engine only start up during the first request.
    starts_late: bool = False
    #: When the script let go of the iterator. The garbage collector sets it, at any moment and on any thread.
    dropped: float | None = None
    delivered: int = 0
    #: The batches since it was last put on the stack, and when that was.
    run: int = 0
    entered: float = 0.0
    loop: Loop = field(init=False)
    step: Step = field(default_factory=Step)

    @property
    def complete(self) -> bool:
        return self.length is not None and self.delivered >= self.length


class Timeline:
    """All times are those of `time.perf_counter`."""

    def __init__(self) -> None:
        self.recording = Recording()
        self.training_steps = 0
        self._loops: dict[tuple[tuple[Place, ...], LoaderSite], Loop] = {}
        self._stack: list[Visit] = []
        #: When a loader last answered.
        self.latest = -math.inf
        #: When the script last left its outermost loop.
        self._left = math.inf
        self._to_shared_clock = time.time() - time.perf_counter()

    def ask(self, visit: Visit, stack: tuple[Place, ...], now: float) -> None:
        """The script asks `visit` for a batch, which ends one step and begins the next."""
        self._settle()
        if not visit.delivered:
            now = max(now - visit.opening, self.latest)
        if visit.delivered <= 1:  # a pass's first batch is often fetched ahead, on another line than the loop's
            if (stack, visit.source) not in self._loops:
                self._loops[stack, visit.source] = Loop(stack, visit.source)
                self.recording.loops.append(self._loops[stack, visit.source])
            visit.loop = self._loops[stack, visit.source]
        if visit in self._stack:
            self._unwind(self._stack.index(visit) + 1, now)
            self._commit(visit, now)
        else:
            if self.training_steps and not self._stack:
                self.recording.between_seconds += max(now - self._left, 0.0)
            self._retire_earlier_pass(visit, now)
            visit.run, visit.entered = 0, now
            self._stack.append(visit)
        visit.step = Step(began=now, compiled=seconds_compiling())

    def deliver(self, visit: Visit, samples: int, now: float) -> None:
        step, source, loop = visit.step, visit.source, visit.loop
        compiling = min(seconds_compiling() - step.compiled, now - step.began)
        wait, step.within = now - step.began - compiling, step.within + compiling
        if not visit.delivered:
            if source.passes:
                source.restart_seconds += wait if visit.starts_late else min(visit.opening, wait)
            source.passes += 1
        visit.delivered, visit.run, self.latest = visit.delivered + 1, visit.run + 1, now
        loop.batches, loop.batch_size = loop.batches + 1, max(loop.batch_size, samples)
        step.count, step.samples, step.waits[source] = 1, samples, Tally(1, wait, wait)

    def exhaust(self, visit: Visit, now: float) -> None:
        """The request found no batch. What it took went into ending the pass."""
        ending = now - visit.step.began
        if visit.loop.later.count:
            visit.loop.later.seconds += ending
            visit.loop.later.waits.setdefault(visit.source, Tally()).add(0, ending, 0)
            visit.source.restart_seconds += ending if visit.source.workers else 0
        self.latest, visit.length = now, visit.delivered
        if visit in self._stack:
            self._unwind(self._stack.index(visit), now)

    def call(self, call: Call, seconds: float, size: int) -> None:
        self._settle()
        if call.kind == "discarded_to":
            self.recording.discarded.setdefault(call, Tally()).add(1, seconds, size)
        if self._stack:
            self._stack[-1].step.calls.setdefault(call, Tally()).add(1, seconds, size)

    def train(self, training: Training) -> None:
        self._settle()
        if self._stack:
            step = self._stack[-1].step
            step.training = _fuller(step.training, training)

    def close(self, now: float) -> None:
        """A step without an end may hold the whole rest of the script, so it counts only if there is no other."""
        while self._stack:
            visit = self._stack[-1]
            if visit.step.training and not visit.loop.steps.count:
                self._commit(visit, now)
                visit.step = Step()
            self._unwind(len(self._stack) - 1, now)

    def _settle(self) -> None:
        """End passes that were left with `break`. After `next(iter(loader))` the step is only beginning."""
        while self._stack and (top := self._stack[-1]).dropped is not None and top.run > 1:
            self._unwind(len(self._stack) - 1, top.dropped)

    def _retire_earlier_pass(self, visit: Visit, now: float) -> None:
        for depth, earlier in enumerate(self._stack):
            if earlier.loop is visit.loop:
                if earlier.run == 1 and not any(above.loop.training for above in self._stack[depth + 1 :]):
                    self._unwind(depth + 1, now)
                    self._commit(earlier, now)
                del self._stack[depth]
                return

    def _unwind(self, depth: int, now: float) -> None:
        while len(self._stack) > depth:
            visit = self._stack.pop()
            if not self._stack:
                self._left = now
                return
            outer = self._stack[-1]
            if visit.step.training and not visit.loop.training:
                outer.step.training = _fuller(outer.step.training, visit.step.training)
            if visit.run <= 1 and (visit.step.count or not visit.run) and not (visit.complete and visit.delivered == 1):
                outer.step.absorb(visit.step)
                outer.step.within += visit.step.within
                continue
            seconds = now - visit.entered
            outer.step.within += seconds
            if visit.run == visit.delivered and not outer.complete:
                outer.step.nested.setdefault(visit.loop, Tally()).add(1, seconds, visit.run)

    def _commit(self, visit: Visit, now: float) -> None:
        step, loop = visit.step, visit.loop
        if not step.count:  # the loader raised, and the script went on
            return
        seconds = max(now - step.began - step.within, step.wait)
        if step.training:
            loop.training = _fuller(loop.training, step.training)
            self.training_steps += 1
        # Compiling slows all of a step, so the step says nothing about those to come.
        total = loop.later if loop.warm_up.count and seconds_compiling() <= step.compiled else loop.warm_up
        total.count, total.samples, total.seconds = (
            total.count + 1,
            total.samples + step.samples,
            total.seconds + seconds,
        )
        total.absorb(step)
        if total is loop.warm_up:
            return
        if step.training and step.samples == loop.batch_size:
            loop.least_work = min(loop.least_work, seconds - step.wait)
        began, ended = step.began + self._to_shared_clock, now + self._to_shared_clock
        if loop.spans and (visit.run > 1 or len(loop.spans) >= _MOST_SPANS):
            loop.spans[-1][1] = ended
        else:
            loop.spans.append([began, ended])


def _fuller(known: Training | None, new: Training) -> Training:
    """The first sign of training gives the line, and the largest optimiser the size of the model and its device."""
    if known is None:
        return new
    return known if known.parameters >= new.parameters else replace(new, place=known.place)
