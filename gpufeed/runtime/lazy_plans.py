"""The plan for a dataset whose own code runs, and whose images are put off as far as that code allows."""

from __future__ import annotations

import linecache
import multiprocessing
import sys
from dataclasses import replace
from typing import Any

import torch
from torch.utils import data

from gpufeed.planning.plan import Plan, Refusal
from gpufeed.planning.planner import Planner
from gpufeed.planning.recipe import Recipe
from gpufeed.sources.samples import Samples
from gpufeed.swap.lazy.fetcher import LazyFetcher
from gpufeed.swap.lazy.kept import KeptImages
from gpufeed.swap.lazy.trial import Trial, trial

_ALONE = (
    "Worker processes cannot start from this script, so your `__getitem__` runs on the loop's thread. To use them, "
    'define the dataset at the top level of a file, and put the rest under `if __name__ == "__main__":`.'
)


def lazy_plan(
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
    alone = _cannot_start_workers(loader)
    if tried is None and (alone or planner.options.engine != "auto"):
        tried = trial(loader.dataset)
    if tried is not None and tried.example is None and kept is None:
        blockers = [*map(Refusal, tried.findings.blockers)] or [refusal]
        if tried.failure:
            blockers = [Refusal(f"What is taken over shows only in a pass, as on a copy of it {tried.failure}.")]
        plan = planner.tried(Refusal(" ".join(blocker.text for blocker in blockers)), loader, device)
        return replace(plan, refusals=tuple(blockers))
    fetcher = LazyFetcher(loader.dataset, loader.collate_fn, bool(loader.num_workers), kept)
    collate = None if loader.collate_fn is data.default_collate else loader.collate_fn
    recipe = Recipe(Samples({}, (), 0, fetcher=fetcher), (), steady=False, lazy=True, collate=collate)
    plan = planner.tried(recipe, loader, device)
    if alone:
        plan = replace(plan, processes=0, refusals=(*plan.refusals, Refusal(_ALONE)))
    if tried is None:
        return replace(plan, findings=fetcher.findings)
    return replace(plan, findings=tried.findings, recipe=replace(recipe, example=tried.example)).as_found()


def _cannot_start_workers(loader: data.DataLoader[Any]) -> bool:
    """Unless it is forked, a worker runs the script again, and looks for the dataset's class in it."""
    context = loader.multiprocessing_context
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    if not loader.num_workers or (method or multiprocessing.get_all_start_methods()[0]) == "fork":
        return False
    dataset = loader.dataset
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    file = getattr(sys.modules["__main__"], "__file__", None)
    if "<locals>" in type(dataset).__qualname__ or (file is None and type(dataset).__module__ == "__main__"):
        return True
    source = "".join(linecache.getlines(file)) if file and not file.endswith("__main__.py") else ""
    return bool(source) and "__main__" not in source
