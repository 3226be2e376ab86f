"""Whether a dataset is worth running lazily, and what would be taken over."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
import types
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

from gpufeed.base import generators
from gpufeed.base.randomness import PrivateRandomness
from gpufeed.recipes.recipe import Recipe, RecipeDataset
from gpufeed.sources.fetching import WorkerTask, unchanged, worker_arguments
from gpufeed.swap.caching.drawing import DrawWatch
from gpufeed.swap.isolation import twin
from gpufeed.swap.lazy.fetcher import LazyFetcher
from gpufeed.swap.lazy.findings import Findings
from gpufeed.swap.lazy.finishing import parts_of_batch
from gpufeed.swap.lazy.samples import Sample
from gpufeed.swap.lazy.worth import Worth

_TRIED = 8
_IMAGE_MODULES = ("PIL", "cv2", "torchvision", "albumentations", "timm", "datasets.features.image")


def may_hold_images(dataset: Any) -> bool:
    """Whether it refers to a library for images. Any other dataset is spared the cost of finding out by running it."""
    found = False
    for thing in generators.reachable(dataset):
        kind = type(thing)
        if issubclass(kind, RecipeDataset):
            return False
        named = issubclass(kind, type | types.FunctionType)
        module = thing.__name__ if issubclass(kind, types.ModuleType) else (thing if named else kind).__module__
        found = found or str(module).startswith(_IMAGE_MODULES)
    return found


@dataclass(frozen=True)
class Trial:
    findings: Findings
    #: How the images of some of the samples are made.
    example: Recipe | None
    #: Whether the dataset's own code, or a transform, draws random numbers, and whether it opens image files.
    draws: bool
    opens: bool
    #: Why no sample could be read.
    failure: str | None


def trial(dataset: Any, loader: data.DataLoader[Any], may_start_worker: bool = False) -> Trial:
    """A dataset that fails here may need what only a worker gives it."""
    worth = Worth.of(dataset, loader)
    tried = _trial(dataset, worth)
    if tried.failure and may_start_worker and worth.length:
        arguments: Any = worker_arguments(loader) | {"num_workers": 1, "generator": torch.Generator()}
        task = WorkerTask(dataset, functools.partial(_pickled_trial, dataset))
        with contextlib.suppress(Exception):
            [sent] = data.DataLoader(task, None, sampler=[worth], collate_fn=unchanged, **arguments)
            return pickle.loads(sent)
    return tried


def _pickled_trial(dataset: Any, worth: Worth) -> bytes:
    """If it failed to pickle in the worker's queue, nothing would ever arrive."""
    return pickle.dumps(_trial(dataset, worth))


def _trial(dataset: Any, worth: Worth) -> Trial:
    """It reads a few samples from a copy of the dataset, and leaves all generators as they are."""
    copy, failure = twin(dataset), "it has no samples"
    samples: list[Sample] = []
    fetcher, count = LazyFetcher(copy, list, worth, None, None), min(worth.length, sys.maxsize // _TRIED)
    with PrivateRandomness(generators.held_by(copy)), fetcher.noting() as notes:
        watch = DrawWatch(copy)
        for index in dict.fromkeys(np.arange(_TRIED if count else 0) * (count - 1) // (_TRIED - 1)):
            try:
                with watch:
                    made = fetcher.samples([int(index)])
            except Exception as error:
                failure = f"dataset[{index}] raised {type(error).__name__}: {error}"
            else:
                samples += [made] if type(made) is Sample else made
        drew = watch.drew  # before the generators are put back
    findings = fetcher.found_in(samples, notes)
    parts = parts_of_batch(samples)
    findings.merge(fetcher.findings)
    draws = drew or any(part.recipe.random for part in parts)
    example = parts[0].recipe if "transforms" in findings.taken else None
    return Trial(findings, example, draws, notes.opens, None if samples else failure)
