"""What is measured: a user's pipeline or a built-in one, and who competes on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gpufeed import sources
from gpufeed import transforms as T
from gpufeed.base.machine import usable_cores
from gpufeed.decoders.dali.trial import dali_problem
from gpufeed.errors import ConfigError
from gpufeed.loader import DataLoader
from gpufeed.memory.holdings import shared_budget
from gpufeed.pipeline import Pipeline
from gpufeed.planning.options import LoaderOptions
from gpufeed.tools.bench import generated
from gpufeed.tools.bench.baselines.choice import usable_baselines
from gpufeed.tools.bench.baselines.dataset import stock_arguments
from gpufeed.tools.bench.contenders import ours, stock, worker_counts
from gpufeed.tools.bench.samples import Chosen, enough, readable_files, selected
from gpufeed.tools.bench.timing import Contender

_SMALLEST_BATCH = 2
_IMAGENET = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass(frozen=True)
class Workload:
    """`arguments` are DataLoader's."""

    name: str
    description: str
    pipeline: Pipeline
    arguments: Mapping[str, Any]
    generated: bool = False
    #: Whether the batch size stays as it is, even where that makes the timing slow.
    keeps_batch_size: bool = False

    @property
    def batch_size(self) -> int:
        return self.arguments.get("batch_size") or 1


@dataclass
class Lineup:
    """The contenders, and what the reader should know about them."""

    batch_size: int
    contenders: list[Contender] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: The name of the contender that `engine="auto"` gives.
    default: str | None = None
    #: About how long one of the stock loader's workers takes for a batch, and all the caches take to fill.
    batch_s: float = 0.0
    filling_s: float = 0.0


def table(folder: Path) -> Workload:
    features, labels = generated.table(200_000)
    pipeline = Pipeline(sources.Arrays({"features": features, "label": labels}))
    return Workload("table", "200,000 rows of 50 floats", pipeline, {"batch_size": 64, "shuffle": True}, True)


def small_images(folder: Path) -> Workload:
    images, labels = generated.small_images(20_000)
    source = sources.Arrays({"image": {"data": images, "kind": "image", "layout": "NHWC"}, "label": labels})
    pipeline = Pipeline(source, [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), _IMAGENET])
    description = "20,000 images of 32×32: pad, crop, flip, normalise"
    return Workload("small images", description, pipeline, {"batch_size": 256, "shuffle": True}, True)


def jpegs(folder: Path) -> Workload:
    generated.write_photos(folder, 384)
    pipeline = Pipeline(sources.ImageFolder(folder), [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), _IMAGENET])
    description = "384 files of about 500×375: random resized crop 224, flip, normalise"
    return Workload("JPEGs", description, pipeline, {"batch_size": 32, "shuffle": True}, True)


#: Each may write to the folder that it is given.
BUILT_IN: tuple[Callable[[Path], Workload], ...] = (table, small_images, jpegs)


def lineup(
    workload: Workload, device: torch.device, longest_batch_s: float = math.inf, reading_s: float = math.inf
) -> Lineup:
    """The baselines, and each engine that applies, all on the same samples.

    Timing takes hundreds of batches, so they are halved until one arrives every `longest_batch_s`. Of files, only as
    many are used as can be read in `reading_s`.
    """
    pipeline, given, result = workload.pipeline, workload.arguments, Lineup(workload.batch_size)
    recipe, size, notes, chosen = pipeline._recipe, workload.batch_size, result.notes, Chosen()
    if recipe.files:
        chosen = readable_files(pipeline, size, given.get("on_error", "raise"), device, reading_s, notes)
    baselines = usable_baselines(selected(pipeline, chosen.indices), size, device, notes)
    if baselines and any(files.remote for files in recipe.files.values()):
        notes.append(
            "The files are fetched in every epoch. Each of the stock loader's workers waits for one at a time, so "
            "more workers than are tried here would speed it up."
        )

    is_table = not (recipe.files or recipe.groups)
    sample_s = max((baseline.sample_s for baseline in baselines), default=chosen.sample_s * usable_cores())
    while size * sample_s / usable_cores() > longest_batch_s and size // 2 >= _SMALLEST_BATCH and not is_table:
        size //= 2
    if size < workload.batch_size:
        notes.append(
            f"Batches of {workload.batch_size:,} take too long to time in these --seconds, so all are of {size:,}."
        )
    result.batch_size, result.batch_s = size, size * sample_s
    indices = enough(chosen.indices, len(pipeline), max(worker_counts()) * size, notes)
    order: dict[str, Any] = {
        "shuffle": bool(given.get("shuffle") or given.get("sampler") is not None),
        "drop_last": True,
    }
    if given.get("sampler") is not None:
        notes.append("Every loader shuffles plainly, in place of the pipeline's sampler.")

    likeliest = 0 if is_table else usable_cores()
    workers = sorted(worker_counts(), key=lambda count: abs(count - likeliest))
    for baseline in baselines:
        dataset, arguments = stock_arguments(pipeline, indices, baseline.library)
        result.contenders += stock(baseline.name, dataset, device, size, workers=workers, **order, **arguments)

    measured = selected(pipeline, indices)
    shared = {**order, **{key: given[key] for key in ("num_workers", "seed", "memory_budget") if key in given}}
    _add_engines(result, measured, device, shared)
    if recipe.files:
        _add_caches(result, measured, device, shared, chosen, on_disk=given.get("cache") == "disk")
    return result


def _add_engines(result: Lineup, pipeline: Pipeline, device: torch.device, arguments: dict[str, Any]) -> None:
    recipe, size = pipeline._recipe, result.batch_size
    for engine in ("dali", "torch") if recipe.decodes_images else ("torch",) if recipe.files else ("resident", "torch"):
        if problem := dali_problem(device) if engine == "dali" else _obstacle(pipeline, device, engine, arguments):
            result.notes.append(f"The {engine} engine is left out: {problem}.")
        else:
            result.contenders.append(ours(f"gpufeed {engine}", pipeline, device, size, engine=engine, **arguments))
    result.default = f"gpufeed {DataLoader(pipeline, size, device=device, **arguments).explain().engine}"


def _add_caches(
    result: Lineup, pipeline: Pipeline, device: torch.device, arguments: dict[str, Any], chosen: Chosen, on_disk: bool
) -> None:
    def add(name: str, note: str, **cache: Any) -> None:
        result.contenders.append(ours(name, pipeline, device, result.batch_size, **arguments | cache))
        result.notes.append(note)
        result.filling_s += len(pipeline) * chosen.sample_s

    # With a budget that shrinks like the data, the cache holds the share that it would hold of all the files.
    whole = LoaderOptions(memory_budget=arguments.get("memory_budget")).memory_budget
    budget = int(chosen.share * (shared_budget(device).limit if whole is None else whole))
    add("gpufeed cached", "`cache: true` is timed from its second epoch on.", cache=True, memory_budget=budget)
    if on_disk:
        note = "So is `cache: disk`, with every image read from the cache folder in each epoch."
        add("gpufeed from disk", note, cache="disk", memory_budget=0)


def _obstacle(pipeline: Pipeline, device: torch.device, engine: Any, arguments: dict[str, Any]) -> str | None:
    """Why the engine cannot run the pipeline, if it cannot."""
    try:
        DataLoader(pipeline, device=device, engine=engine, **arguments).explain()
    except ConfigError as error:
        if error.key != ("engine",):
            raise
        return str(error).partition(": ")[2].partition(". Use engine")[0]
    return None
