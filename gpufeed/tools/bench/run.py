"""Run the workloads of `gpufeed bench`."""

from __future__ import annotations

import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from gpufeed.tools.bench import workloads
from gpufeed.tools.bench.findings import Comparison
from gpufeed.tools.bench.timing import Report, race
from gpufeed.tools.bench.training import CEILING, Training, Unsuited
from gpufeed.tools.bench.workloads import Workload

_BATCHES_TIMED = 4


def comparisons(
    given: Workload | None, model: str | None, device: torch.device, seconds: float, report: Report
) -> Iterator[Comparison]:
    """For the `given` workload, or else the built-in ones. A model trains on the first of those that suits it."""
    with tempfile.TemporaryDirectory(prefix="gpufeed-bench-", ignore_cleanup_errors=True) as folder:
        built_in = _for_model(model, device) if model else workloads.BUILT_IN
        makers: Sequence[Callable[[], Workload]] = [functools.partial(make, Path(folder)) for make in built_in]
        if given:
            makers = [lambda: given]
        if model:
            report(f"building {model}", 0)
            workload, training = _first_suited(makers, model, device)
            yield _compare(workload, device, seconds, report, model, training)
            return
        for number, make in enumerate(makers):

            def report_part(doing: str, share: float, before: int = number) -> None:
                report(doing, (before + share) / len(makers))

            yield _compare(make(), device, seconds, report_part)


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


def _compare(
    workload: Workload,
    device: torch.device,
    seconds: float,
    report: Report,
    model: str | None = None,
    training: Training | None = None,
) -> Comparison:
    report(f"{workload.name}: checking the data", 0)
    # A step's speed depends on the batch size, and the built-in workloads are sized to be quick.
    longest_batch_s = math.inf if training or workload.generated else seconds / _BATCHES_TIMED
    lineup = workloads.lineup(workload, device, longest_batch_s)
    if training:
        lineup.contenders.append(training.ceiling)
        if device.type == "cpu":
            lineup.notes.append("The model runs on the CPU, so it shares the cores with the loader.")
    step = training.step if training else None
    outcome = race(
        lineup.contenders, device, seconds, step, lambda doing, share: report(f"{workload.name}: {doing}", share)
    )
    ceiling, notes = outcome.results.pop(CEILING, None), (*lineup.notes, *outcome.notes)
    about = workload.name, workload.description, workload.generated, lineup.batch_size
    return Comparison(*about, tuple(outcome.results.values()), notes, model, ceiling, lineup.default)
