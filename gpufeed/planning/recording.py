"""The plan for a dataset whose own code runs, and whose images are put off as far as that code allows."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.utils import data

from gpufeed.planning.plan import Plan, Refusal
from gpufeed.planning.planner import Planner
from gpufeed.planning.spawning import cannot_start_workers
from gpufeed.sources.fetching import worker_arguments
from gpufeed.swap.lazy.fetcher import LazyFetcher
from gpufeed.swap.lazy.kept import KeptImages
from gpufeed.swap.lazy.trial import Trial, trial
from gpufeed.swap.lazy.worth import Worth

_ALONE = (
    "Worker processes cannot start from this script, so your `__getitem__` runs on the loop's thread. To use them, "
    "define the dataset at the top level of a file and without lambdas, and put the rest "
    'under `if __name__ == "__main__":`.'
)


def tried_out(loader: data.DataLoader[Any]) -> Trial:
    return trial(loader.dataset, loader, bool(loader.num_workers) and not cannot_start_workers(loader))


def recording_plan(
    planner: Planner,
    loader: data.DataLoader[Any],
    device: torch.device | None,
    refusal: Refusal,
    kept: KeptImages | None,
    tried: Trial | None,
) -> Plan:
    """`refusal` says why the code has to run. With a trial, the plan says what a pass would take over.

    A pass needs none, and so reads no sample twice: each batch shows by itself what is left to do.
    """
    alone = cannot_start_workers(loader)
    if tried is None and (alone or planner.options.engine != "auto"):
        tried = tried_out(loader)
    if tried is not None and tried.example is None and kept is None:
        blockers = [*map(Refusal, tried.findings.blockers)] or [refusal]
        if tried.failure:
            blockers = [Refusal(f"What is taken over shows only in a pass, as on a copy of it {tried.failure}.")]
        plan = planner.tried(Refusal(" ".join(blocker.text for blocker in blockers)), loader, device)
        return replace(plan, refusals=tuple(blockers))
    starting = worker_arguments(loader) if loader.worker_init_fn and not alone else {}
    workers = starting if loader.num_workers else None
    fetcher = LazyFetcher(loader.dataset, loader.collate_fn, Worth.of(loader.dataset, loader), workers, kept)
    plan = planner.tried(fetcher, loader, device)
    if alone:
        threads = plan.threads or loader.num_workers
        plan = replace(plan, processes=0, whole=False, threads=threads, helpers=threads - 1, reads_ahead=True).noting(
            _ALONE
        )
    fetcher.sends = bool(plan.processes) and not plan.whole
    if tried is None:
        return replace(plan, findings=fetcher.findings)
    return replace(plan, findings=tried.findings, example=tried.example).as_found()
