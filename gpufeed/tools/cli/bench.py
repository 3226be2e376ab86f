"""`gpufeed bench`."""

from __future__ import annotations

import math
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpufeed.config.load import pipeline_and_arguments
from gpufeed.errors import ConfigError
from gpufeed.tools.cli import common

if TYPE_CHECKING:
    from gpufeed.tools.bench.workloads import Workload

_COMPILING_WORTH_TELLING_S = 1.0

Seconds = Annotated[float, typer.Option("--seconds", metavar="N", help="The measuring time for each loader.")]
Device = Annotated[
    str | None,
    typer.Option("--device", metavar="NAME", help="cpu, cuda or cuda:1. By default the pipeline's, or a GPU if any."),
]
Model = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="NAME", help="Time training steps of: mlp, a torchvision model, or module:function."
    ),
]
Plot = Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Save the comparison as a chart.")]


def bench(
    pipeline: common.OptionalPipelinePath = None,
    split: common.Split = None,
    settings: common.Set = None,
    seconds: Seconds = 2.0,
    device: Device = None,
    model: Model = None,
    plot: Plot = None,
    as_json: common.Json = False,
    debug: common.Debug = False,
) -> None:
    """Time the stock DataLoader and gpufeed on the same work. Without a file, on generated data.

    For each loader it shows the samples a second and their spread, the ratio to the fastest stock loader, the time to
    the first batch, and the CPU time for each sample. No figure includes compiling. torchvision or albumentations is
    left out if it lacks one of the steps, or would give batches of another form.

    It first says how long the timing will take. To keep to that, it may use fewer files, smaller batches, fewer worker
    counts or fewer turns, and a note says which. Raise --seconds to get them back.

    With --model, a batch's first two fields are the input and the target. The training is also timed on one batch that
    is replayed, which no loader can beat.
    """
    if not 0 < seconds < math.inf:
        raise ConfigError(f"--seconds cannot be {seconds:g}. Give a number above 0.")
    if pipeline is None and (split or settings):
        raise ConfigError("--split and --set change a pipeline file. Name one, as in `gpufeed bench pipeline.yaml`.")
    with common.quiet():
        workload = None if pipeline is None else _workload(pipeline, split, settings, device)
        from gpufeed.base import devices
        from gpufeed.base.progress import seconds_compiling
        from gpufeed.tools.bench import host, run, terminal, training
        from gpufeed.tools.bench import plot as plotting

        wanted = device or (workload.arguments.get("device") if workload else None)
        chosen = devices.resolve("auto" if wanted is None else wanted)
        if plot:
            plotting.check_path(plot)
        if model is not None:
            training.check_model(model)
    hardware, output, status, found = host.hardware(chosen), sys.stdout, terminal.Status(), []
    unicode = "utf" in (output.encoding or "utf-8").lower()
    if not as_json:
        common.say(hardware)
    compiled_before, announced_s = seconds_compiling(), 0

    def announce(limit_s: float) -> None:
        nonlocal announced_s
        announced_s = 5 * math.ceil(limit_s / 5)
        status.say(f"Timing will take up to {announced_s:,} seconds, and longer only if kernels have to be compiled.")

    try:
        with common.quiet():
            for comparison in run.comparisons(workload, model, chosen, seconds, status.report, announce):
                found.append(comparison)
                status.clear()
                if not as_json:
                    width = shutil.get_terminal_size((120, 24)).columns
                    common.say(f"\n{terminal.table(comparison, width, unicode)}", output)
    finally:
        status.clear()
    if (compile_s := seconds_compiling() - compiled_before) >= _COMPILING_WORTH_TELLING_S:
        status.say(f"Compiling and loading kernels took {compile_s:.0f} s, which no figure includes.")
    if plot:
        plotting.save_chart(found, hardware, plot)
        common.say(f"Saved {plot}.", sys.stderr)
    if as_json:
        workloads = [comparison.as_json() for comparison in found]
        times = {"seconds": seconds, "announced_s": announced_s, "compile_s": compile_s}
        common.say_json({"device": str(chosen), "hardware": hardware, **times, "workloads": workloads})


def _workload(path: str, split: str | None, settings: list[str] | None, device: str | None) -> Workload:
    # The file's own device need not exist where another is asked for.
    overrides = common.overrides(settings) | ({"loader.device": "cpu"} if device else {})
    pipeline, arguments = pipeline_and_arguments(path, split, overrides)
    from gpufeed.tools.bench.workloads import Workload

    steps = ", ".join(step.tag for step in pipeline.transforms)
    description = f"{len(pipeline):,} samples from {pipeline.source.tag}{steps and ': '}{steps}"
    return Workload(Path(path).name + (f" ({split})" if split else ""), description, pipeline, arguments)
