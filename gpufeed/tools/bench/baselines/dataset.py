"""The Dataset and the collate function of a baseline."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset, default_collate
from torchvision.transforms import v2

from gpufeed.base.nested import map_tensors
from gpufeed.columns import Column
from gpufeed.pipeline import Pipeline
from gpufeed.recipes.recipe import Recipe
from gpufeed.runtime.padding import stacked, stacked_targets
from gpufeed.sources.arrays.column import ArrayFiles
from gpufeed.tools.bench.baselines.reading import Inexpressible
from gpufeed.tools.bench.baselines.torchvision_steps import batch_steps
from gpufeed.tools.bench.baselines.with_torchaudio import PaddingCollate

#: The kinds of column that the baselines read without gpufeed's decoders and steps.
_KINDS = ("value", "features", "image", "map", "mask", "objects", "keypoints", "sound")


class Library(Protocol):
    """Reads and transforms the pixels and the objects of one row."""

    def __call__(self, recipe: Recipe, row: int) -> dict[str, Any]: ...


def stock_arguments(
    pipeline: Pipeline, indices: np.ndarray | None, library: Callable[[Recipe], Library]
) -> tuple[Dataset[Any], dict[str, Any]]:
    """A Dataset of the samples at `indices`, and the other arguments of `contenders.stock`."""
    recipe = pipeline._recipe
    for column in recipe.columns.values():
        if column.kind not in _KINDS:
            raise Inexpressible(f"has no reader for {column.kind}")
    rows = recipe.samples.rows if indices is None else recipe.samples.rows_of(indices)
    arguments: dict[str, Any] = {"after": recipe.finished if recipe.after else None}
    columns = [recipe.columns[name] for name in recipe.fields]
    arrays = [column for column in columns if column.data is not None and not column.is_virtual]
    if not recipe.groups and recipe.pack is list and len(arrays) == len(columns):
        return TensorDataset(*(_values(column, slice(None) if rows is None else rows) for column in arrays)), arguments
    if recipe.sound:
        return StockDataset(pipeline, rows, library(recipe)), arguments | {"collate_fn": PaddingCollate(recipe)}
    if recipe.pack is not list or any(
        group.objects or group.mixes or group.finish.channels_last for group in recipe.groups
    ):
        arguments["collate_fn"] = Collate(recipe)
    return StockDataset(pipeline, rows, library(recipe) if recipe.groups else None), arguments


class StockDataset(Dataset[tuple[Any, ...]]):
    """It holds the pipeline and not its columns, so that a spawned worker maps large files and does not copy them."""

    def __init__(self, pipeline: Pipeline, rows: np.ndarray | None, library: Library | None) -> None:
        self._pipeline, self._rows, self._library = pipeline, rows, library

    def __len__(self) -> int:
        return len(self._pipeline if self._rows is None else self._rows)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        recipe, row = self._pipeline._recipe, index if self._rows is None else int(self._rows[index])
        made = self._library(recipe, row) if self._library else {}
        return tuple(made[name] if name in made else _value(recipe.columns[name], row) for name in recipe.fields)


class Collate:
    """Lists for detection, and MixUp and CutMix in the workers, as torchvision's documentation has them."""

    def __init__(self, recipe: Recipe) -> None:
        self._fields, self._pack = recipe.fields, recipe.pack
        self._group = group = recipe.groups[0] if recipe.groups else None
        self._listed = (*group.pixels, group.objects) if group and group.objects else ()
        self._images = [name for name in group.pixels if recipe.columns[name].kind != "mask"] if group else []
        self._mix = v2.Compose(batch_steps(recipe)) if group and group.mixes else None

    def __call__(self, samples: Sequence[tuple[Any, ...]]) -> Any:
        parts, group = zip(self._fields, zip(*samples, strict=True), strict=True), self._group
        batch = {name: self._field(name, part) for name, part in parts}
        if self._mix and group and group.labels:
            labels = batch.get(group.labels, torch.zeros(len(samples), dtype=torch.int64))
            batch[group.pixels[0]], batch[group.labels] = self._mix(batch[group.pixels[0]], labels)
        for name in (
            self._images if group and group.finish.channels_last and (group.targets.padded or not self._listed) else ()
        ):
            if name in batch:
                batch[name] = map_tensors(_channels_last, batch[name])
        return self._pack(tuple(batch[name] for name in self._fields))

    def _field(self, name: str, parts: Sequence[Any]) -> Any:
        if name not in self._listed:
            return default_collate(list(parts))
        assert self._group is not None
        views = list(map(list, zip(*parts, strict=True))) if self._group.views else [list(parts)]
        if self._group.targets.padded:
            views = list(map(stacked_targets if name == self._group.objects else stacked, views))  # type: ignore[arg-type]
        return views if self._group.views else views[0]


def _channels_last(images: torch.Tensor) -> torch.Tensor:
    return images.contiguous(memory_format=torch.channels_last) if images.ndim == 4 else images


def _values(column: Column, rows: Any) -> torch.Tensor:
    values = column.data[rows]
    if not isinstance(values, torch.Tensor):
        values = torch.from_numpy(np.array(values, _native(values.dtype)))
    return values.to(column.dtype) if column.dtype else values


def _value(column: Column, row: int) -> Any:
    if isinstance(column, ArrayFiles):
        return torch.from_numpy(np.array(column.values(row), column.decoding.held))
    return column.read_batch(np.array([row]))[0] if column.data is None else _values(column, row)


@functools.cache
def _native(dtype: np.dtype) -> np.dtype:
    return dtype.newbyteorder("=")
