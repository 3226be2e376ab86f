"""Let contenders take turns at being timed, within a limit.

Taking turns makes drift in the machine's speed hit all alike, and a figure is the median of its turns.

Contenders of one name are variants, such as worker counts. Each gets a trial. The fastest goes on, with the
runner-up if that is close, and the better of those is reported.

Where time is short, the race does without the later variants, then the runners-up, and then takes fewer or shorter
turns. Each name always gets one turn.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from gpufeed.base.units import counted
from gpufeed.tools.bench import timing
from gpufeed.tools.bench.timing import TURN_S, Contender, Result, Runner, Step, now

#: Called with what is being done, and the share of the work that is over.
Report = Callable[[str, float], None]

_FEWEST_TURNS, _SHORTEST_TURN_S = 3, 0.1
_CLOSE = 0.9
#: The share of the limit that starting and trying the variants may take.
_WARMING_UP = 0.6


@dataclass
class RaceOutcome:
    """The results by name, in the contenders' order, and a sentence for all that could not be done."""

    results: dict[str, Result] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def time_needed(contenders: Sequence[Contender], seconds: float, batch_s: float) -> float:
    """A fair limit for a race in which one worker and the training step together take `batch_s` for a batch."""
    # Each name is measured for `seconds`, and fills and empties its queue in each turn.
    each_name = 1.25 * seconds + 0.75 + 10 * batch_s
    # Each variant of a stock loader has a trial. Workers that are not forked first import torch.
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    each_trial = min(seconds / _FEWEST_TURNS, TURN_S) + (0.2 if method == "fork" else 5)
    return each_name * len({one.name for one in contenders}) + each_trial * sum(one.baseline for one in contenders)


def race(
    contenders: Sequence[Contender],
    device: torch.device,
    seconds: float,
    step: Step | None = None,
    report: Report = lambda doing, share: None,
    limit_s: float = math.inf,
) -> RaceOutcome:
    """Time each contender for about `seconds`, calling `step` on each batch, in `limit_s` without any compiling.

    List those that fork workers first, so that no worker inherits another library's threads, and of several variants
    the likeliest to win.
    """
    began, turns, outcome = now(), max(_FEWEST_TURNS, round(seconds / TURN_S)), RaceOutcome()
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores are tried on purpose
        runners: list[Runner] = []
        started = 0
        for name in dict.fromkeys(contender.name for contender in contenders):
            report(f"warming up {name}", started / len(contenders) / 3)
            variants = [Runner(contender, device, step) for contender in contenders if contender.name == name]
            for runner in variants:
                stack.callback(runner.close)
            started += len(variants)
            until = began + _WARMING_UP * limit_s * started / len(contenders)
            # A step that competes with workers for the cores makes a trial too erratic to rule out the runner-up.
            runners += _finalists(variants, device, seconds / turns, 0 if step else _CLOSE, until, outcome.notes)
        runners = _take_turns(runners, device, seconds, turns, began + limit_s, report)
    outcome.results = {runner.contender.name: runner.result for runner in _fastest(runners)}
    if (taken := min((len(result.rates) for result in outcome.results.values()), default=turns)) < _FEWEST_TURNS:
        outcome.notes.append(f"There was time for only {counted(taken, 'turn')} each. Raise --seconds for more.")
    return outcome


def last_line(error: Exception) -> str:
    """An error in a few words. A worker's has its whole traceback as the message, and says what it is last."""
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1][:200]}"


def _finalists(
    variants: list[Runner], device: torch.device, seconds: float, close: float, until: float, notes: list[str]
) -> list[Runner]:
    """The variants that are worth timing in full, started: the fastest, and the next if it reaches `close` of that."""
    best: list[Runner] = []
    name, failures, trial_s, tried = variants[0].contender.name, [], 0.0, 0
    for runner in variants:
        began = now()
        if best and began + trial_s > until:
            break
        try:
            if (started := runner.start(until if best else math.inf)) and len(variants) > 1:
                runner.trial(seconds)
            timing.settle(device)  # spawned workers abort if they are closed in mid-batch
        except Exception as error:
            if not runner.contender.baseline:
                raise
            failures.append(last_line(error))
            runner.close()
            continue
        if not started:
            runner.close()
            break
        ranked = sorted([*best, runner], key=lambda one: -one.rate)
        best = [one for one in ranked[:2] if one.rate >= close * ranked[0].rate]
        for loser in ranked[len(best) :]:
            loser.close()
        trial_s, tried = now() - began, tried + 1
    if tried + len(failures) < len(variants):
        notes.append(f"{name} may be faster: there was time for only {tried} of its {len(variants)} worker counts.")
    if failures:
        extent = f"failed with {len(failures)} of its {len(variants)} settings" if best else "is left out, as it failed"
        notes.append(f"{name} {extent} ({failures[0]}).")
    return best


def _take_turns(
    runners: list[Runner], device: torch.device, seconds: float, turns: int, deadline: float, report: Report
) -> list[Runner]:
    """Measure each for `seconds` over as many rounds as `turns`, or for what fits. Return those that stayed in."""
    used, unmeasured_s = timing.settle(device), seconds
    for done in range(turns if runners else 0):
        left_s, fewest = deadline - now(), max(_FEWEST_TURNS - done, 1)
        if fewest * _overhead(runners) + len(_fastest(runners)) * unmeasured_s > left_s:
            runners = _fastest(runners)
        overhead_s = _overhead(runners)
        if done and overhead_s > left_s:
            break
        # Fewer and longer turns lose less time between them.
        affordable = (left_s - len(runners) * unmeasured_s) / overhead_s
        rounds = max(int(min(turns - done, affordable)), fewest)
        fitting_s = max((left_s / rounds - overhead_s) / len(runners), _SHORTEST_TURN_S)
        turn_s = min(unmeasured_s / rounds, fitting_s)
        for number, runner in enumerate(runners[:: -1 if done % 2 else 1]):
            report(f"timing {runner.contender.name}", (1 + 2 * (done + number / len(runners)) / (done + rounds)) / 3)
            used = runner.turn(turn_s, used)
        unmeasured_s -= turn_s
        if rounds == 1:
            break
    return runners


def _overhead(runners: list[Runner]) -> float:
    """How much longer a round takes than the measuring that is asked for."""
    return sum(runner.overhead_s for runner in runners)


def _fastest(runners: list[Runner]) -> list[Runner]:
    """The fastest variant of each name."""
    best: dict[str, Runner] = {}
    for runner in runners:
        if runner.rate >= best.get(runner.contender.name, runner).rate:
            best[runner.contender.name] = runner
    return list(best.values())
