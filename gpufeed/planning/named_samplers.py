"""The samplers that have a name: `balanced` for equally frequent classes, and `by_length` for similar sounds."""

from __future__ import annotations

from collections.abc import Sized
from typing import Any

import numpy as np
import torch
from torch.utils import data

from gpufeed.errors import ConfigError
from gpufeed.order.by_length import ByLength
from gpufeed.order.samplers import Weighted
from gpufeed.planning.sound import lengths_of
from gpufeed.recipes.recipe import RecipeDataset
from gpufeed.sources.base import Source

# torch.multinomial draws from no more.
_MOST_WEIGHTS = 2**24


def named_sampler(
    name: str, dataset: Any, batch_size: int | None, generator: torch.Generator | None, by_epoch: bool
) -> data.Sampler[int]:
    """The sampler with this name. `by_epoch` says that the order follows from the epoch, which it is then told."""
    if name == "balanced":
        return _balanced(dataset, generator, by_epoch)
    if name != "by_length":
        raise ConfigError(
            f"`sampler` cannot be {name!r}. Give 'balanced', 'by_length' or a torch sampler.", key="sampler"
        )
    if (lengths := lengths_of(dataset)) is None:
        raise ConfigError(
            "`sampler: by_length` needs a Pipeline of sound, from `audio_folder` or `audio_table`. Use `shuffle`.",
            key="sampler",
        )
    return ByLength(lengths, batch_size or 1, generator)


def _balanced(dataset: Any, generator: torch.Generator | None, by_epoch: bool) -> data.WeightedRandomSampler:
    """A sampler that weights each sample by the inverse of its class's size."""
    if isinstance(dataset, Sized) and len(dataset) > _MOST_WEIGHTS:
        raise ConfigError(
            f"`sampler: balanced` takes at most {_MOST_WEIGHTS:,} samples, and there are {len(dataset):,}. Remove it.",
            key="sampler",
        )
    if (labels := _labels(dataset)) is None:
        owner = dataset.source if isinstance(dataset, RecipeDataset) else dataset
        owner = owner if isinstance(owner, Source) else type(owner).__name__
        raise ConfigError(
            f"`sampler: balanced` needs one class for each sample, which this {owner} does not have. "
            "Remove it, or pass a WeightedRandomSampler.",
            key="sampler",
        )
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    kind = Weighted if by_epoch else data.WeightedRandomSampler
    return kind(1 / counts[classes], len(labels), generator=generator)  # type: ignore[arg-type]


def _labels(dataset: Any) -> np.ndarray | None:
    """Each sample's class, where it can be had without reading samples."""
    if type(dataset) is data.Subset:
        labels = _labels(dataset.dataset)
        return None if labels is None else labels[np.asarray(dataset.indices, np.int64)]
    if type(dataset) is data.ConcatDataset:
        parts = [_labels(part) for part in dataset.datasets]
        return None if any(part is None for part in parts) else np.concatenate(parts)  # type: ignore[arg-type]
    rows: Any = slice(None)
    if isinstance(dataset, RecipeDataset):
        samples = dataset._recipe.samples
        column = samples.columns.get(samples.label_field or "label")
        if samples.reader is not None:
            return _labels(dataset.source)
        values, rows = None if column is None else column.data, samples.rows_of(np.arange(len(samples)))
    else:
        values = dataset.tensors[-1] if type(dataset) is data.TensorDataset else getattr(dataset, "targets", None)
    if values is None:
        return None
    labels = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    if labels.ndim != 1 or labels.dtype.kind not in "iubU":
        return None
    return labels[rows] if len(labels[rows]) == len(dataset) else None
