"""Time loaders against each other in a way that favours none.

Contenders take turns, so that drift in the machine's speed hits all alike, and a figure is the median of its turns.
But loaders prefetch: a paused one would fill its queue on another's time, and later hand those batches out for free.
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

Contenders of one name are variants, such as worker counts. Each gets a trial. The fastest goes on, with the
runner-up if that is close, and the better of those is reported.
"""

from __future__ import annotations

import contextlib
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gpufeed.base import devices
from gpufeed.tools.bench.host import settle

Step = Callable[[Any], object]
#: Called with what is being done, and the share of the work that is over.
Report = Callable[[str, float], None]

_TURN_S, _FEWEST_TURNS = 0.7, 3
_SHORT_PASS_S = 0.4
_BURSTS_A_TURN = 8
_CLOSE = 0.9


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


@dataclass
class RaceOutcome:
    """The results by name, in the contenders' order, and a sentence for each baseline that could not run."""

    results: dict[str, Result] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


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

    def start(self) -> None:
        """Build the loader and warm it up."""
        began = self._clock()
        self._loader = self.contender.build()
        self._length = len(self._loader)
        self.take(1)
        self._first_batch_s = self._clock() - began
        if self.contender.fills_cache:
            self.take(self._left)
        self._manner = manner = self.contender.manner(self._loader)
        self.take(manner.ahead)
        self._batch_s = self._timed(manner.burst, None, 0.01)
        if self._step:
            step_s = self._step_alone(self._step)
            self._never_waits, self._burst_s = step_s > 2 * self._batch_s, self._batch_s * manner.burst
            self._batch_s = max(self._batch_s, step_s)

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
        taken = self._taken
        self._lead_in()
        self._batch_s = self._measured(seconds)
        self._rates.append(self.rate)
        used = settle(self._device)
        self._cpu_s += used - idle_cpu_s
        self._counted += self._taken - taken
        return used

    @property
    def rate(self) -> float:
        """Samples a second, as last measured."""
        return self.contender.batch_size / self._batch_s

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
        while len(times) < 3 and sum(times) < _TURN_S:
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
        if self._batch_s * self._length < max(seconds, _SHORT_PASS_S):
            self.take(self._left, self._step)
            return self._timed(self._length, self._step, seconds)
        return self._timed(self._manner.burst, self._step, seconds, fewest=2)

    def _timed(self, unit: int, step: Step | None, seconds: float, fewest: int = 1) -> float:
        """The time that a batch takes, over as many whole units as fill `seconds`."""
        began, units = self._clock(), 0
        while units < fewest or time.perf_counter() - began < seconds:
            self.take(unit, step)
            units += 1
        return (self._clock() - began) / (units * unit)

    def _clock(self) -> float:
        devices.synchronize(self._device)
        return time.perf_counter()


def race(
    contenders: Sequence[Contender],
    device: torch.device,
    seconds: float,
    step: Step | None = None,
    report: Report = lambda doing, share: None,
) -> RaceOutcome:
    """Time each contender for about `seconds`, calling `step` on each batch.

    List those that fork workers first, so that no worker inherits another library's threads.
    """
    turns = max(_FEWEST_TURNS, round(seconds / _TURN_S))
    names, outcome = list(dict.fromkeys(contender.name for contender in contenders)), RaceOutcome()
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores are tried on purpose
        runners: list[Runner] = []
        for number, name in enumerate(names):
            report(f"warming up {name}", number / len(names) / 3)
            variants = [Runner(contender, device, step) for contender in contenders if contender.name == name]
            for runner in variants:
                stack.callback(runner.close)
            # A step that competes with workers for the cores makes a trial too erratic to rule out the runner-up.
            runners += _finalists(variants, device, seconds / turns, 0 if step else _CLOSE, outcome.notes)
        used, order = settle(device), [runners[:: -1 if turn % 2 else 1] for turn in range(turns)]
        for number, runner in enumerate(itertools.chain(*order)):
            report(f"timing {runner.contender.name}", (1 + 2 * number / turns / len(runners)) / 3)
            used = runner.turn(seconds / turns, used)
    for result in (runner.result for runner in runners):
        if result.samples_per_s >= outcome.results.get(result.name, result).samples_per_s:
            outcome.results[result.name] = result
    return outcome


def _finalists(
    variants: list[Runner], device: torch.device, seconds: float, close: float, notes: list[str]
) -> list[Runner]:
    """The variants that are worth timing in full, started: the fastest, and the next if it reaches `close` of that."""
    best: list[Runner] = []
    failures = []
    for runner in variants:
        try:
            runner.start()
            if len(variants) == 1:
                settle(device)
                return variants
            runner.trial(seconds)
            settle(device)  # spawned workers abort if they are closed in mid-batch
        except Exception as error:
            if not runner.contender.baseline:
                raise
            failures.append(f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1][:200]}")
            runner.close()
            continue
        ranked = sorted([*best, runner], key=lambda one: -one.rate)
        best = [one for one in ranked[:2] if one.rate >= close * ranked[0].rate]
        for loser in ranked[len(best) :]:
            loser.close()
    if failures:
        extent = f"failed with {len(failures)} of its {len(variants)} settings" if best else "is left out, as it failed"
        notes.append(f"{variants[0].contender.name} {extent} ({failures[0]}).")
    return best
