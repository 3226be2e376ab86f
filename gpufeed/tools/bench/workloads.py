"""What is measured: a user's pipeline or a built-in one, and who competes on it."""

from __future__ import annotations

import copy
import math
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpufeed import sources
from gpufeed import transforms as T
from gpufeed.base.machine import usable_cores
from gpufeed.decoders.dali.decoder import dali_problem
from gpufeed.errors import ConfigError, DataError
from gpufeed.loader import DataLoader
from gpufeed.memory.holdings import shared_budget
from gpufeed.pipeline import Pipeline
from gpufeed.planning.options import LoaderOptions
from gpufeed.tools.bench import generated
from gpufeed.tools.bench.baselines.dataset import stock_arguments
from gpufeed.tools.bench.baselines.reading import Inexpressible
from gpufeed.tools.bench.baselines.with_albumentations import WithAlbumentations
from gpufeed.tools.bench.baselines.with_torchvision import WithTorchvision
from gpufeed.tools.bench.contenders import ours, stock, worker_counts
from gpufeed.tools.bench.timing import Contender

#: Their bytes exceed any processor's cache, and the decoded cache fills in seconds.
_MOST_FILES = 2048
_BATCHES_PER_WORKER = 8
_SMALLEST_BATCH = 4
_IMAGENET = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass(frozen=True)
class Workload:
    """`arguments` are DataLoader's."""

    name: str
    description: str
    pipeline: Pipeline
    arguments: Mapping[str, Any]
    generated: bool = False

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


def lineup(workload: Workload, device: torch.device, longest_batch_s: float = math.inf) -> Lineup:
    """The baselines, and each engine that applies, all on the same samples.

    Timing takes hundreds of batches, so those of image files are halved until they take at most `longest_batch_s`.
    """
    pipeline, size, result = workload.pipeline, workload.batch_size, Lineup(workload.batch_size)
    recipe, given = pipeline._recipe, workload.arguments
    distinct, share = None, 1.0
    if recipe.files:
        began = time.process_time()
        distinct, share = _readable_files(workload, result.notes)
        sample_s = (time.process_time() - began) / len(distinct) / usable_cores()
        if on_server := [files for files in recipe.files.values() if files.remote]:
            began = time.perf_counter()
            for files in on_server:
                files.read(int(recipe.samples.rows_of(distinct)[0]))
            sample_s += (time.perf_counter() - began) / usable_cores()
            result.notes.append(
                "The files are fetched in every epoch. Each of the stock loader's workers waits for one at a time, so "
                "more workers than are tried here would speed it up."
            )
        while size * sample_s > longest_batch_s and size // 2 >= _SMALLEST_BATCH:
            size = result.batch_size = size // 2
        if size < workload.batch_size:
            result.notes.append(
                f"Batches of {workload.batch_size:,} take too long to time in these --seconds, so all are of {size:,}."
            )
    indices = _enough(distinct, len(pipeline), size, result.notes)
    order: dict[str, Any] = {
        "shuffle": bool(given.get("shuffle") or given.get("sampler") is not None),
        "drop_last": True,
    }
    if given.get("sampler") is not None:
        result.notes.append("Every loader shuffles plainly, in place of the pipeline's sampler.")

    libraries: dict[str, Any] = {"torchvision": WithTorchvision, "albumentations": WithAlbumentations}
    for name, library in libraries.items() if recipe.groups else [("", WithTorchvision)]:
        try:
            dataset, arguments = stock_arguments(pipeline, indices, library)
        except Inexpressible as reason:
            result.notes.append(f"{name} is left out, as it {reason}.")
        except (TypeError, ValueError) as error:
            result.notes.append(f"{name} is left out, as it refuses a step's arguments ({str(error).strip()}).")
        else:
            title = f"DataLoader + {name}" if name else "DataLoader"
            result.contenders += stock(title, dataset, device, size, **order, **arguments)

    measured = _selected(pipeline, indices)
    shared = {**order, **{key: given[key] for key in ("num_workers", "seed", "memory_budget") if key in given}}
    for engine in ("dali", "torch") if recipe.decodes_images else ("torch",) if recipe.files else ("resident", "torch"):
        if problem := dali_problem(device) if engine == "dali" else _obstacle(measured, device, engine, shared):
            result.notes.append(f"The {engine} engine is left out: {problem}.")
        else:
            result.contenders.append(ours(f"gpufeed {engine}", measured, device, size, engine=engine, **shared))
    result.default = f"gpufeed {DataLoader(measured, size, device=device, **shared).explain().engine}"
    if recipe.files:
        # With a budget that shrinks like the data, the cache holds the share that it would hold of all the files.
        budget = LoaderOptions(memory_budget=given.get("memory_budget")).memory_budget
        shared["memory_budget"] = int(share * (shared_budget(device).limit if budget is None else budget))
        result.contenders.append(ours("gpufeed cached", measured, device, size, cache=True, **shared))
        result.notes.append("`cache: true` is timed from its second epoch on.")
        if given.get("cache") == "disk":
            unbudgeted = shared | {"memory_budget": 0}
            result.contenders.append(ours("gpufeed from disk", measured, device, size, cache="disk", **unbudgeted))
            result.notes.append("So is `cache: disk`, with every image read from the cache folder in each epoch.")
    return result


def _readable_files(workload: Workload, notes: list[str]) -> tuple[np.ndarray, float]:
    """The samples to measure on, and their share of all. Each is read once, so that nobody pays for a cold disk."""
    total = len(workload.pipeline)
    indices = np.sort(np.random.default_rng(0).choice(total, min(total, _MOST_FILES), replace=False))
    if len(indices) < total:
        notes.append(
            f"Measured on {len(indices):,} of the {total:,} samples, with the cache's budget cut in proportion. "
            "They were read beforehand, so the disk's speed is not measured."
        )
    policy: Any = "raise" if workload.arguments.get("on_error", "raise") == "raise" else "skip"
    selected = _selected(workload.pipeline, indices)
    with DataLoader(selected, workload.batch_size, device="cpu", engine="torch", on_error=policy) as loader:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in loader:
                pass
        bad = [sample.index for sample in loader.bad_samples]
    if len(bad) == len(indices):
        raise DataError("No sample can be read. Run `gpufeed check` to see why.")
    if bad:
        notes.append(f"Unreadable samples are left out: {len(bad):,}. `gpufeed check` lists them.")
    return np.delete(indices, bad), len(indices) / total


def _enough(distinct: np.ndarray | None, total: int, batch_size: int, notes: list[str]) -> np.ndarray | None:
    """A pass of a few batches would leave most of the stock loader's workers without work."""
    count, needed = (
        total if distinct is None else len(distinct),
        _BATCHES_PER_WORKER * max(worker_counts()) * batch_size,
    )
    if count >= needed:
        return distinct
    notes.append(f"A pass holds each sample up to {math.ceil(needed / count):,} times, so that every worker has work.")
    return np.resize(np.arange(total) if distinct is None else distinct, needed)


def _selected(pipeline: Pipeline, indices: np.ndarray | None) -> Pipeline:
    """A Pipeline of these samples, which keeps its cached pixels to itself."""
    if indices is None:
        return pipeline
    selected, recipe = copy.copy(pipeline), pipeline._recipe.select(indices)
    selected._compiled = replace(recipe, owner=recipe.samples)
    return selected


def _obstacle(pipeline: Pipeline, device: torch.device, engine: Any, arguments: dict[str, Any]) -> str | None:
    try:
        DataLoader(pipeline, device=device, engine=engine, **arguments).explain()
    except ConfigError as error:
        if error.key != ("engine",):
            raise
        return str(error).partition(": ")[2].partition(". Use engine")[0]
    return None
