"""The plan for a dataset whose own code runs, and whose work on pixels is recorded."""

from __future__ import annotations

import functools
import io
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data

from gpufeed.backends.base import Backend
from gpufeed.backends.running import Runner
from gpufeed.base import devices
from gpufeed.columns import ImageFiles, Loading, Selection
from gpufeed.order.sampling import length_of
from gpufeed.planning.plan import Plan, Refusal
from gpufeed.planning.planner import Planner
from gpufeed.planning.spawning import cannot_start_workers
from gpufeed.primitives import Blend, Convert, Window
from gpufeed.swap.pure.openers import Named
from gpufeed.swap.recording.fetcher import RecordingFetcher, has_few_samples, least_pixels
from gpufeed.swap.recording.kept import RecordingCaches
from gpufeed.swap.recording.trial import Trial, trial

_NO_WORKERS = (
    "Worker processes cannot start from this script, so your `__getitem__` runs on the loop's thread. To use them, "
    "define the dataset at the top level of a file and without lambdas, and put the rest "
    'under `if __name__ == "__main__":`.'
)


def try_samples(loader: data.DataLoader[Any]) -> Trial:
    """Run a few samples of the loader's dataset on a copy, to see what a pass would take over."""
    return trial(loader.dataset, loader, bool(loader.num_workers) and not cannot_start_workers(loader))


def recording_plan(
    planner: Planner,
    loader: data.DataLoader[Any],
    device: torch.device | None,
    refusal: Refusal,
    keeper: RecordingCaches | None,
    tried: Trial | None,
) -> Plan:
    """The plan that runs the dataset's code and records its images, or runs it as it is if that would gain nothing.

    `refusal` says why the code has to run. `tried` is a trial for `explain()`. A pass needs none, and so reads no
    sample twice: each batch shows by itself what is left to do.
    """
    no_workers = cannot_start_workers(loader)
    if tried is None and (no_workers or planner.options.engine != "auto"):
        tried = try_samples(loader)
    held = tuple(id(part) for part in getattr(loader.dataset, "__dict__", {}).values() if type(part) is not int)
    last = planner.last_findings.get(held)
    # Without workers, even a paused recording would slow the cheapest batches down.
    if tried is None and last is not None and last.has_merged and not (last.taken or loader.num_workers):
        return replace(
            planner.tested_plan(refusal, loader, device), refusals=(*map(Refusal, last.blockers),) or (refusal,)
        )
    if tried is not None and not tried.findings.taken and keeper is None:
        blockers = [*map(Refusal, tried.findings.blockers)] or [refusal]
        if tried.failure:
            blockers = [Refusal(f"What is taken over shows only in a pass, as on a copy of it {tried.failure}.")]
        plan = planner.tested_plan(Refusal(" ".join(blocker.text for blocker in blockers)), loader, device)
        return replace(plan, refusals=tuple(blockers))
    fetcher = RecordingFetcher(loader.dataset, loader.collate_fn, least_pixels(loader), isolates=no_workers)
    plan = planner.tested_plan(fetcher, loader, device)
    if no_workers:
        threads = plan.threads or loader.num_workers
        plan = replace(plan, processes=0, whole=False, threads=threads, helpers=threads - 1, reads_ahead=True)
        plan = plan.with_note(_NO_WORKERS)
    fetcher.leaves_process = bool(plan.processes) and not plan.whole
    if keeper is not None:
        _give_caches(fetcher, keeper, plan, planner, loader)
    if tried is None:
        if plan.whole and not loader.persistent_workers and last is not None and last.taken:
            _load_usual_kernels(tuple(plan.backends))
        planner.last_findings.clear()
        planner.last_findings[held] = fetcher.findings
        return replace(plan, findings=fetcher.findings)
    return replace(plan, findings=tried.findings, recorded_steps=tuple(tried.findings.steps)).with_findings()


@functools.cache
def _load_usual_kernels(backends: tuple[Backend, ...]) -> None:
    """Make a small picture here, so that each pass's new workers inherit the kernels and need not load them."""
    Image.new("RGB", (32, 32)).save(file := io.BytesIO(), "JPEG")
    column, loading = ImageFiles(Named({0: file.getvalue()})), Loading(runner=Runner(backends))
    images, _ = column.open(Selection.of([0]), loading).load(slice(0, 1), [], False)
    resize = Window.resizing(images.geometry, np.array([[16, 16]]), "bilinear", True)
    for colours in ([], [Blend(np.ones(1), "mean"), Blend(np.ones(1), "gray")]):
        for dtype in (torch.uint8, torch.float32):
            loading.runner.result([resize, *colours, Convert(dtype)], images, loading.workspace, interleaved=False)


def _give_caches(
    fetcher: RecordingFetcher, keeper: RecordingCaches, plan: Plan, planner: Planner, loader: data.DataLoader[Any]
) -> None:
    """Give the fetcher its caches on the host and, where that helps, on the device.

    Workers that make whole batches cannot reach the device's cache, and on the CPU the disk's needs no copy.
    """
    device = plan.working_device
    fetcher.keeps_on_device = not plan.whole and not (planner.options.cache == "disk" and device == devices.CPU)
    fetcher.kept, fetcher.keeper = keeper.files(has_few_samples(loader), not fetcher.keeps_on_device), keeper
    if fetcher.keeps_on_device:
        fetcher.on_device = keeper.on_device(length_of(loader.dataset), device, planner.holdings.budget(device))
