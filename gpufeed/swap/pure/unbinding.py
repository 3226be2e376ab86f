"""Take a gathered batch apart again, for a `collate_fn` that expects the dataset's own samples."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gpufeed.base.randomness import PrivateRandomness
from gpufeed.recipes.fetcher import Uncollated
from gpufeed.recipes.recipe import Recipe
from gpufeed.sources.fetching import stock_samples
from gpufeed.swap.inspecting import NotRecognised


def comes_apart(recipe: Recipe) -> bool:
    """Whether a Pipeline's batch holds each sample as `pipeline[i]` gives it, before any step on whole batches."""
    grouped = {name for group in recipe.groups for name in (*group.pixels, group.objects)}
    plain = all(name in grouped or name in recipe.arrays for name in recipe.fields)
    return plain and not recipe.samples.in_workers and not any(group.mixes or group.views for group in recipe.groups)


def first_sample(dataset: Any) -> Any:
    """The dataset's real first sample, which shows the type of each part. Its code is known to be harmless."""
    try:
        with PrivateRandomness():
            [example] = stock_samples(dataset, [0])
    except Exception as error:
        raise NotRecognised(f"Its first sample raises {type(error).__name__}: {error}") from None
    return example


def for_collate(recipe: Recipe, example: Any, collate: Callable[[Any], Any]) -> Recipe:
    """The recipe that gives `collate` samples like `example`."""
    return replace(recipe, pack=Unbinder(recipe.pack, example), collate_fn=collate)


@dataclass(frozen=True, eq=False)
class Unbinder:
    """Packs gathered fields as a batch, and then splits that into samples like `example`."""

    pack: Callable[[tuple[Any, ...]], Any]
    example: Any

    def __call__(self, values: tuple[Any, ...]) -> Uncollated:
        return Uncollated(_apart(self.pack(values), self.example, len(values[0])))


def rows_of(batch: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The rows of a batch, each of which autograd takes for a tensor of its own.

    Those of `unbind` share one version, so that writing to one would break the `backward()` of another.
    """
    if batch.ndim < 2 or not batch.numel():
        return batch.unbind()
    return batch.flatten(0, 1).unsafe_split(batch.shape[1])


def _apart(batch: Any, example: Any, count: int) -> Iterator[Any]:
    """The `count` samples of a batch, each with the types of `example`."""
    kind = type(example)
    if type(batch) is list and kind is dict:  # a Pipeline's targets
        return iter(batch)
    if type(batch) is list and kind is torch.Tensor:  # its images or masks, of several sizes
        return (rows_of(part if part.ndim > example.ndim else part[None])[0] for part in batch)
    if isinstance(example, tuple | list | dict) and not example:
        return (kind() for _ in range(count))
    if isinstance(example, tuple | list) and isinstance(batch, torch.Tensor):  # a list of numbers
        return map(kind, batch.tolist())
    if kind is dict:
        parts = (_apart(batch[key], part, count) for key, part in example.items())
        return (dict(zip(example, row, strict=True)) for row in zip(*parts, strict=True))
    if isinstance(example, tuple | list):
        return map(
            getattr(kind, "_make", kind), zip(*map(_apart, batch, example, itertools.repeat(count)), strict=True)
        )
    if isinstance(example, torch.Tensor):
        return iter(rows_of(batch)) if kind is torch.Tensor else (part.as_subclass(kind) for part in rows_of(batch))
    if isinstance(example, str | bytes):
        return iter(batch)
    if isinstance(example, np.ndarray):
        array = batch.cpu().numpy()
        return (array[row, ...] for row in range(len(array)))
    return iter(batch.cpu().numpy() if isinstance(example, np.generic) else batch.tolist())
