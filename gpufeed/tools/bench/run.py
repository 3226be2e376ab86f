"""Run the workloads of `gpufeed bench`."""

from __future__ import annotations

import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from gpufeed.tools.bench import workloads
from gpufeed.tools.bench.findings import Comparison
from gpufeed.tools.bench.race import Report, race, time_needed
from gpufeed.tools.bench.timing import now
from gpufeed.tools.bench.training import CEILING, Training, Unsuited
from gpufeed.tools.bench.workloads import Lineup, Workload

#: The fewest batches that fit in `--seconds`.
_BATCHES_TIMED = 8
#: The races aim below the time that is announced, as the length of a turn is only roughly known.
_MARGIN = 1.1
_NO_BASELINE = (
    "There is no baseline, so no ratio: these figures are gpufeed's alone. `gpufeed.compare(dataset)` times a Dataset "
    "of your own under the stock loader."
)


@dataclass(frozen=True)
class _Prepared:
    """A workload that is ready to be timed, and the time that it may take."""

    workload: Workload
    lineup: Lineup
    training: Training | None
    limit_s: float


def comparisons(
    given: Workload | None,
    model: str | None,
    device: torch.device,
    seconds: float,
    report: Report = lambda doing, share: None,
    announce: Callable[[float], None] = lambda seconds: None,
) -> Iterator[Comparison]:
    """Time the `given` workload, or else the built-in ones. A model trains on the first of those that suits it.

    Before anything is timed, `announce` is told how many seconds that will take at most, without any compiling.
    """
    with tempfile.TemporaryDirectory(prefix="gpufeed-bench-", ignore_cleanup_errors=True) as folder:
        built_in = _for_model(model, device) if model else workloads.BUILT_IN
        makers: Sequence[Callable[[], Workload]] = [functools.partial(make, Path(folder)) for make in built_in]
        if given:
            makers = [lambda: given]
        report(f"building {model}" if model else "checking the data", 0)
        chosen = [_first_suited(makers, model, device)] if model else [(make(), None) for make in makers]
        prepared = [_prepare(workload, training, device, seconds) for workload, training in chosen]
        began, total_s, due_s = now(), sum(one.limit_s for one in prepared), 0.0
        announce(_MARGIN * total_s)
        for one in prepared:

            def report_part(doing: str, share: float, one: _Prepared = one, before_s: float = due_s) -> None:
                report(f"{one.workload.name}: {doing}", (before_s + share * one.limit_s) / total_s)

            due_s += one.limit_s  # so one workload's spare time, or its overrun, passes to the next
            yield _compare(one, model, device, seconds, report_part, began + due_s - now())


def _for_model(model: str, device: torch.device) -> Sequence[Callable[[Path], Workload]]:
    if model == "mlp":
        return [workloads.table]
    if device.type == "cpu":  # a step on large images would take it seconds
        return [workloads.small_images, workloads.jpegs, workloads.table]
    return [workloads.jpegs, workloads.small_images, workloads.table]


def _first_suited(
    makers: Sequence[Callable[[], Workload]], model: str, device: torch.device
) -> tuple[Workload, Training]:
    refusals = []
    for make in makers:
        try:
            return (workload := make()), Training(model, workload, device)
        except Unsuited as refusal:
            refusals.append(refusal)
    if len(refusals) == 1:
        raise refusals[0]
    raise Unsuited(f"{refusals[0]} No built-in workload suits it, so you can also give a pipeline file that does.")


def _prepare(workload: Workload, training: Training | None, device: torch.device, seconds: float) -> _Prepared:
    # A step's speed depends on the batch size, and the built-in workloads are sized to be quick.
    keeps_batch_size = training or workload.generated or workload.keeps_batch_size
    longest_batch_s = math.inf if keeps_batch_size else seconds / _BATCHES_TIMED
    lineup = workloads.lineup(workload, device, longest_batch_s, math.inf if workload.generated else max(seconds, 1))
    if training:
        lineup.contenders.append(training.ceiling)
        if device.type == "cpu":
            lineup.notes.append("The model runs on the CPU, so it shares the cores with the loader.")
    batch_s = lineup.batch_s + (training.step_seconds() if training else 0)
    return _Prepared(workload, lineup, training, time_needed(lineup.contenders, seconds, batch_s) + lineup.filling_s)


def _compare(
    prepared: _Prepared, model: str | None, device: torch.device, seconds: float, report: Report, limit_s: float
) -> Comparison:
    workload, lineup = prepared.workload, prepared.lineup
    step = prepared.training.step if prepared.training else None
    outcome = race(lineup.contenders, device, seconds, step, report, limit_s)
    ceiling, notes = outcome.results.pop(CEILING, None), [*lineup.notes, *outcome.notes]
    if not any(result.baseline for result in outcome.results.values()):
        notes.append(_NO_BASELINE)
    about = workload.name, workload.description, workload.generated, lineup.batch_size
    return Comparison(*about, tuple(outcome.results.values()), tuple(notes), model, ceiling, lineup.default)
