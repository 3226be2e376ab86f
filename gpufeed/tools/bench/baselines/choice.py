"""Find the baselines that can do a pipeline's work, by trying them."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpufeed.pipeline import Pipeline
from gpufeed.recipes.clips import ClipGroup
from gpufeed.recipes.recipe import Recipe
from gpufeed.tools.bench.baselines.dataset import Library, stock_arguments
from gpufeed.tools.bench.baselines.reading import Inexpressible
from gpufeed.tools.bench.baselines.with_albumentations import WithAlbumentations
from gpufeed.tools.bench.baselines.with_numpy import WithNumpy
from gpufeed.tools.bench.baselines.with_pyav import WithPyAV
from gpufeed.tools.bench.baselines.with_torchaudio import WithTorchaudio
from gpufeed.tools.bench.baselines.with_torchvision import WithTorchvision
from gpufeed.tools.bench.contenders import ours, stock
from gpufeed.tools.bench.race import last_line

#: Either can be the faster, so a fair ratio needs both.
_LIBRARIES: dict[str, Callable[[Recipe], Library]] = {
    "torchvision": WithTorchvision,
    "albumentations": WithAlbumentations,
}
_TRIAL_BATCH, _TRIAL_BATCHES, _TRIAL_S = 4, 16, 0.15


@dataclass(frozen=True)
class Baseline:
    """The stock loader with one library."""

    name: str
    library: Callable[[Recipe], Library]
    #: About how long one worker takes for a sample.
    sample_s: float


def usable_baselines(pipeline: Pipeline, batch_size: int, device: torch.device, notes: list[str]) -> list[Baseline]:
    """Those that make batches of the same form as ours. Each of the others gets a sentence in `notes`."""
    recipe, size, found = pipeline._recipe, min(batch_size, _TRIAL_BATCH, len(pipeline)), []
    # Samples that were stacked have one size, but a single one may have any. So may what a user's function returns,
    # and images of random sizes that were padded.
    sized = size > 1 and not recipe.after and not (recipe.random and any(one.targets.padded for one in recipe.groups))
    with ours("", pipeline, device, size, engine="torch", sampler=range(size)).build() as loader:
        expected = _form(next(iter(loader)), sized)
    indices = np.arange(size * _TRIAL_BATCHES) % len(pipeline)
    for name, library in _libraries(recipe).items():
        try:
            dataset, arguments = stock_arguments(pipeline, indices, library)
            batches = iter(stock(name, dataset, device, size, workers=[0], **arguments)[0].build())
            if _form(next(batches), sized) != expected:
                raise Inexpressible("would give other fields, shapes or types than the pipeline does")
            sample_s = _batch_seconds(batches) / size
        except Exception as error:
            reason = error if isinstance(error, Inexpressible) else f"failed ({last_line(error)})"
            notes.append(f"{name or 'The stock loader'} is left out, as it {reason}.")
        else:
            found.append(Baseline(f"DataLoader + {name}" if name else "DataLoader", library, sample_s))
    return found


def _libraries(recipe: Recipe) -> Mapping[str, Callable[[Recipe], Library]]:
    if recipe.sound:
        return {"torchaudio": WithTorchaudio}
    if any(isinstance(group, ClipGroup) for group in recipe.groups):
        return {"PyAV": WithPyAV}
    if any(column.scale > 1 for column in recipe.columns.values()):
        return {"NumPy": WithNumpy}
    return _LIBRARIES if recipe.groups else {"": WithTorchvision}


def _form(value: Any, sized: bool, depth: int = 0) -> Any:
    """A batch's structure and types, and if `sized` the shapes of its fields. Tensors in lists may have any size."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape if sized and depth <= 1 else value.ndim
    if isinstance(value, Mapping):
        return {key: _form(part, sized, depth + 1) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_form(part, sized, depth + 1) for part in value]
    return None


def _batch_seconds(batches: Iterator[Any]) -> float:
    """The usual time of a batch, from as many as a short trial holds."""
    threads, times = torch.get_num_threads(), [time.perf_counter()]
    torch.set_num_threads(1)  # as in a worker
    try:
        for _ in batches:
            times.append(time.perf_counter())
            if times[-1] - times[0] > _TRIAL_S:
                break
    finally:
        torch.set_num_threads(threads)
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
