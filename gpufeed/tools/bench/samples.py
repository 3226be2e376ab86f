"""Choose the samples on which a pipeline is timed."""

from __future__ import annotations

import copy
import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gpufeed.base.machine import usable_cores
from gpufeed.errors import DataError
from gpufeed.loader import DataLoader
from gpufeed.pipeline import Pipeline
from gpufeed.tools.bench.timing import now

#: Their bytes exceed any processor's cache, and the decoded cache fills in seconds.
_MOST_FILES = 2048
_FEWEST_FILES, _READ_TOGETHER = 64, 16
_BATCHES_PER_WORKER = 8


@dataclass(frozen=True)
class Chosen:
    """Some of a pipeline's samples."""

    #: None for all of them.
    indices: np.ndarray | None = None
    #: Their share of all samples.
    share: float = 1.0
    #: About how long gpufeed takes for one that it reads from its files.
    sample_s: float = 0.0


def readable_files(
    pipeline: Pipeline, batch_size: int, on_error: str, device: torch.device, seconds: float, notes: list[str]
) -> Chosen:
    """Random samples, as many as can be read in about `seconds`. After that, no contender pays for a cold disk."""
    total = len(pipeline)
    indices = np.random.default_rng(0).choice(total, min(total, _MOST_FILES), replace=False)
    size, read = min(batch_size, max(_READ_TOGETHER, usable_cores())), 0
    policy: Any = "raise" if on_error == "raise" else "skip"
    loader = DataLoader(selected(pipeline, indices), size, device=device, engine="torch", on_error=policy)
    with loader, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        began = now()
        for _ in loader:
            read = min(read + size, len(indices))
            if read >= _FEWEST_FILES and now() - began > seconds:
                break
        sample_s = (now() - began) / max(read, 1)
        bad = [sample.index for sample in loader.bad_samples if sample.index < read]
    if len(bad) == read:
        raise DataError("No sample can be read. Run `gpufeed check` to see why.")
    if read < total:
        notes.append(
            f"Measured on {read:,} of the {total:,} samples, with the cache's budget cut in proportion. "
            "They were read beforehand, so the disk's speed is not measured."
        )
    if bad:
        notes.append(f"Unreadable samples are left out: {len(bad):,}. `gpufeed check` lists them.")
    return Chosen(np.sort(np.delete(indices[:read], bad)), read / total, sample_s)


def enough(distinct: np.ndarray | None, total: int, samples_a_round: int, notes: list[str]) -> np.ndarray | None:
    """The indices, repeated until each of the stock loader's workers has several batches to make in a pass."""
    count, needed = total if distinct is None else len(distinct), _BATCHES_PER_WORKER * samples_a_round
    if count >= needed:
        return distinct
    notes.append(f"A pass holds each sample up to {math.ceil(needed / count):,} times, so that every worker has work.")
    return np.resize(np.arange(total) if distinct is None else distinct, needed)


def selected(pipeline: Pipeline, indices: np.ndarray | None) -> Pipeline:
    """A Pipeline of these samples, which keeps its cached pixels to itself."""
    if indices is None:
        return pipeline
    part, recipe = copy.copy(pipeline), pipeline._recipe.select(indices)
    part._compiled = replace(recipe, owner=recipe.samples)
    return part
