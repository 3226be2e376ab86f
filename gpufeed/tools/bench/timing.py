"""Time one loader, in turns between which other loaders run, in a way that favours none.

Loaders prefetch: a paused one would fill its queue on another's time, and later hand those batches out for free.
So each turn goes like this:

1. The turn before has ended only when this process and its workers went idle. Nobody else runs during this one.
2. Everything that the loader can have made ahead is taken off the clock, and one burst more. Its queue is then as it
   is in steady running.
3. The clock runs over whole passes if they are short, so that work at the start of a pass counts in full. Otherwise it
   runs over whole bursts, because workers finish their batches together. Either way it stops in the phase in which it
   started, so the work in flight at both ends cancels. The device is synchronised before both readings.

A training step that is much slower than its loader keeps the queue full, so there nothing is taken off the clock, and
a turn lasts long enough for the work in flight at its end to matter little.

CPU time is counted from idle to idle, over every batch taken, and includes the workers'. The time to the first batch
runs from building the loader, with its libraries already imported and the source already opened.
No time includes compiling.
"""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gpufeed.base import devices
from gpufeed.base.progress import seconds_compiling
from gpufeed.tools.bench.host import settle

Step = Callable[[Any], object]

#: The usual length of a turn.
TURN_S = 0.7
#: A pass is timed whole if it is shorter than the turn. That always holds below the first, and never above the second.
_SHORT_PASS_S, _LONG_PASS_S = 0.4, 1.0
_BURSTS_A_TURN = 8


def now() -> float:
    """A clock that stands still while gpufeed compiles."""
    return time.perf_counter() - seconds_compiling()


@dataclass(frozen=True)
class Manner:
    """How a loader delivers."""

    #: The most batches that it makes before they are asked for.
    ahead: int = 0
    #: The number of batches after which its rhythm repeats.
    burst: int = 1
    #: What sets this variant apart, such as "4 workers".
    detail: str = ""


@dataclass(frozen=True)
class Contender:
    """`build` gives a loader: anything with a length that can be iterated again and again."""

    name: str
    build: Callable[[], Any]
    batch_size: int
    manner: Callable[[Any], Manner] = lambda loader: Manner()
    baseline: bool = True
    #: Whether it is timed from its second pass on.
    fills_cache: bool = False


@dataclass(frozen=True)
class Result:
    """One contender's figures."""

    name: str
    detail: str
    baseline: bool
    #: Samples a second in each turn.
    rates: tuple[float, ...]
    first_batch_s: float
    cpu_s_per_sample: float

    @property
    def samples_per_s(self) -> float:
        return statistics.median(self.rates)

    @property
    def spread(self) -> float:
        """Half the range of the turns, as a share of their median."""
        return (max(self.rates) - min(self.rates)) / 2 / self.samples_per_s


class Runner:
    """A contender's loader as an endless stream of batches."""

    def __init__(self, contender: Contender, device: torch.device, step: Step | None = None) -> None:
        self.contender, self._device, self._step = contender, device, step
        self._loader: Any = None
        self._pass: Iterator[Any] | None = None
        self._manner, self._length, self._left = Manner(), 0, 0
        self._first_batch_s = self._batch_s = self._burst_s = self._cpu_s = 0.0
        self._taken = self._counted = 0
        self._never_waits = False
        self._rates: list[float] = []
        self._overhead_s: float | None = None

    def start(self, until: float = math.inf) -> bool:
        """Build the loader and warm it up. Return False instead if its first batch shows that `until` would pass."""
        began = self._clock()
        self._loader = self.contender.build()
        self._length = len(self._loader)
        self.take(1)
        self._first_batch_s = self._clock() - began
        if now() + self._first_batch_s > until:
            return False
        if self.contender.fills_cache:
            self.take(self._left)
        self._manner = manner = self.contender.manner(self._loader)
        self.take(manner.ahead)
        self._batch_s = self._timed(manner.burst, None, 0.01)
        if self._step:
            step_s = self._step_alone(self._step)
            self._never_waits, self._burst_s = step_s > 2 * self._batch_s, self._batch_s * manner.burst
            self._batch_s = max(self._batch_s, step_s)
        return True

    def take(self, count: int, step: Step | None = None) -> None:
        """Consume batches as a training loop does, holding each until the next has come."""
        self._taken += count
        while count:
            if self._pass is None:
                self._pass, self._left = iter(self._loader), self._length
            now = min(count, self._left)
            for batch in itertools.islice(self._pass, now):
                if step:
                    step(batch)
            count, self._left = count - now, self._left - now
            if not self._left:
                next(self._pass, None)  # a loop only ends its pass by asking once more
                self._pass = None

    def trial(self, seconds: float) -> None:
        """Measure straight after `start`, only to rank variants."""
        if self._step:
            self._lead_in()
        self._batch_s = self._measured(seconds)

    def turn(self, seconds: float, idle_cpu_s: float) -> float:
        """Measure once, from an idle machine that has used `idle_cpu_s`. Return that figure when it is idle again."""
        began, taken = now(), self._taken
        self._lead_in()
        self._batch_s = self._measured(seconds)
        self._rates.append(self.contender.batch_size / self._batch_s)
        used = settle(self._device)
        self._cpu_s += used - idle_cpu_s
        self._counted += self._taken - taken
        self._overhead_s = now() - began - seconds
        return used

    @property
    def rate(self) -> float:
        """Samples a second: the median of the turns, or before any what the trial gave."""
        return statistics.median(self._rates or [self.contender.batch_size / self._batch_s])

    @property
    def overhead_s(self) -> float:
        """How much longer a turn takes than was asked for: as the last one did, or else by estimate."""
        if self._overhead_s is not None:
            return self._overhead_s
        if self._never_waits:
            return self._batch_s + _BURSTS_A_TURN * self._burst_s
        return (self._manner.ahead + 2 * self._manner.burst) * self._batch_s

    @property
    def result(self) -> Result:
        contender, samples = self.contender, self._counted * self.contender.batch_size
        figures = tuple(self._rates), self._first_batch_s, self._cpu_s / samples
        return Result(contender.name, self._manner.detail, contender.baseline, *figures)

    def close(self) -> None:
        loader, self._loader, self._pass = self._loader, None, None
        if hasattr(loader, "close"):
            loader.close()

    def _step_alone(self, step: Step) -> float:
        """A step's time while the loader is idle. Beside busy workers, a step on the CPU can take many times that."""
        batches: list[Any] = []
        self.take(1, batches.append)
        settle(self._device)
        times: list[float] = []
        while len(times) < 3 and sum(times) < TURN_S:
            began = self._clock()
            step(batches[0])
            times.append(self._clock() - began)
        return min(times)

    def _lead_in(self) -> None:
        if not self._never_waits:
            self.take(self._manner.ahead)
            self.take(self._manner.burst, self._step)

    def _measured(self, seconds: float) -> float:
        if self._never_waits:
            return self._timed(1, self._step, max(seconds, _BURSTS_A_TURN * self._burst_s))
        if self._batch_s * self._length < min(max(seconds, _SHORT_PASS_S), _LONG_PASS_S):
            self.take(self._left, self._step)
            return self._timed(self._length, self._step, seconds)
        return self._timed(self._manner.burst, self._step, seconds, fewest=2)

    def _timed(self, unit: int, step: Step | None, seconds: float, fewest: int = 1) -> float:
        """The time that a batch takes, over as many whole units as fill `seconds`."""
        began, units, end = self._clock(), 0, time.perf_counter() + seconds
        while units < fewest or time.perf_counter() < end:
            self.take(unit, step)
            units += 1
        return (self._clock() - began) / (units * unit)

    def _clock(self) -> float:
        devices.synchronize(self._device)
        return now()
