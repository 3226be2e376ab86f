"""A grid of samples: each as stored, beside what the loader makes of it."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from gpufeed.base.nested import map_tensors
from gpufeed.base.rng import scramble
from gpufeed.errors import DataError, Unreachable
from gpufeed.loader import DataLoader
from gpufeed.order.requests import BatchRequest
from gpufeed.pipeline import Pipeline
from gpufeed.primitives import Convert
from gpufeed.recipes.recipe import FieldGroup, Recipe
from gpufeed.runtime.batch import on_the_cpu
from gpufeed.tools.preview.drawing import Cell, Colour, as_rgb, colour, grid
from gpufeed.transforms import Normalize
from gpufeed.transforms.map_scaling import NormalizeMap

_ROWS, _AUGMENTATIONS, _ATTEMPTS, _LEGEND = 8, 4, 64, 40
_IGNORED = (255, 255, 255)

#: One sample's value for each field.
Sample = dict[str, Any]


def draw_preview(pipeline: Pipeline, arguments: Mapping[str, Any]) -> tuple[Image.Image, list[int]]:
    """The picture, and the indices of the samples in it. The pipeline's batches must be dicts.

    `arguments` are those of its loader, without any that choose the samples.
    """
    painter = _Painter(pipeline._recipe, getattr(pipeline.source, "ignore_index", None))
    originals = _originals(pipeline._recipe, max(_ROWS // len(painter.panels), 2), arguments.get("on_error"))
    recipe, indices = pipeline._recipe, list(originals)
    views = len(recipe.groups[0].views)
    versions = max(_AUGMENTATIONS // (views or 1), 1) if recipe.random else 1
    with loader_of(pipeline, indices, versions, arguments) as loader:
        delivered = [sample for batch in loader for sample in delivered_views(batch, recipe)]
    rows = [
        row
        for place, original in enumerate(originals.values())
        for row in painter.rows([original, *itertools.chain(*delivered[place :: len(indices)])])
    ]
    headings = [f"augmentation {number + 1}" for number in range(versions)] if versions > 1 else ["as delivered"]
    headings = [f"view {number + 1}" for number in range(views)] * versions or headings
    legend = [entry for _, entry in sorted(painter.legend.items())[:_LEGEND]]
    return grid(["original", *headings], rows, legend), indices


def loader_of(pipeline: Pipeline, indices: list[int], versions: int, arguments: Mapping[str, Any]) -> DataLoader[Any]:
    """It gives these samples, some times over."""
    size = len(indices) if (arguments.get("batch_size") or 1) > 1 else 1
    fixed = {"sampler": indices * versions, "batch_size": size, "seed": arguments.get("seed") or 0, "on_error": "raise"}
    return DataLoader(pipeline, **{**arguments, **fixed})


def _originals(recipe: Recipe, count: int, on_error: str | None) -> dict[int, Sample]:
    """Untransformed samples."""
    groups = tuple(replace(group, transforms=(), views=(), finish=Convert(torch.float32)) for group in recipe.groups)
    return some_samples(replace(recipe, groups=groups), count, on_error)


def some_samples(recipe: Recipe, count: int, on_error: str | None) -> dict[int, Sample]:
    """By index, samples from all over the split, the same each time."""
    found, problem = {}, None
    for index in np.argsort(scramble(0, np.arange(len(recipe.samples))))[:_ATTEMPTS].tolist():
        try:
            found[index] = next(samples_of(on_the_cpu(recipe).unmixed(BatchRequest.single(index))))
        except DataError as error:
            if on_error in (None, "raise") or isinstance(error, Unreachable):
                raise
            problem = error
        if len(found) == count:
            break
    if not found:
        raise DataError(f"No sample that was tried can be read. Run `gpufeed check`, or look at this one: {problem}")
    return dict(sorted(found.items()))


def samples_of(batch: Mapping[str, Any]) -> Iterator[Sample]:
    def on_host(tensor: torch.Tensor) -> np.ndarray:
        return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()

    for values in zip(*batch.values(), strict=True):
        yield map_tensors(on_host, dict(zip(batch, values, strict=True)))


def delivered_views(batch: Mapping[str, Any], recipe: Recipe) -> Iterator[tuple[Sample, ...]]:
    """Each sample's views, or the sample alone."""
    group, views = recipe.groups[0], []
    for number, view in enumerate(group.each_view):
        own = {name: batch[name][number] for name in batch if group.views and name in group.fields}
        views.append([_restored(sample, recipe, view) for sample in samples_of({**batch, **own})])
    return zip(*views, strict=True)


def _restored(sample: Sample, recipe: Recipe, group: FieldGroup) -> Sample:
    """With its images and maps as floats in the originals' range again."""
    for name in (name for name in sample if recipe.columns[name].kind == "image"):
        image = sample[name] / 255 if sample[name].dtype == np.uint8 else sample[name]
        for step in reversed(group.transforms) if recipe.columns[name].role == "image" else ():
            if isinstance(step, Normalize):
                mean, std = (np.resize(values or (), (image.shape[-3], 1, 1)) for values in (step.mean, step.std))
                image = image * std + mean
        sample[name] = image
    for step in group.transforms:
        if isinstance(step, NormalizeMap):
            shape = (*sample[step.field].shape[:-2], 1, 1)
            sample[step.field] = sample[step.field] * np.resize(step.std, shape) + np.resize(step.mean, shape)
    return sample


def label_of(sample: Sample, recipe: Recipe, shown: Collection[str | None]) -> str:
    """A caption from the sample's label, or else from its first field that is not `shown` already."""
    others = [name for name in sample if name not in shown]
    name = next((name for name in others if name == recipe.samples.label_field), others[0] if others else None)
    if name is None:
        return ""
    value, classes = sample[name], recipe.samples.classes
    if not isinstance(value, np.ndarray):
        return str(value)
    if value.ndim == 0 and name == recipe.samples.label_field:
        return _class_name(recipe, int(value))
    if classes and value.shape == (len(classes),):  # mixed classes, or several labels
        present = [at for at in np.argsort(-value, kind="stable").tolist() if value[at] >= 0.005]
        return " + ".join(
            _class_name(recipe, at) + ("" if value[at] > 0.995 else f" ({value[at]:.0%})") for at in present
        )
    return f"{name}: {' '.join(f'{number:.4g}' for number in value.reshape(-1)[:4].tolist())}"


def _class_name(recipe: Recipe, label: int) -> str:
    classes = recipe.samples.classes
    return str(classes[label] if 0 <= label < len(classes) else label)


class _Painter:
    """Turns samples into cells. Each image or map has a row of its own, and a mask lies over the first."""

    def __init__(self, recipe: Recipe, ignored: int | None) -> None:
        self._recipe, self._ignored, self._group = recipe, ignored, recipe.groups[0]
        masks = [name for name in self._group.pixels if self._holds_classes(name)]
        others = [name for name in self._group.pixels if name not in masks]
        self._overlay = masks[0] if masks and others else None
        self.panels = others + [name for name in masks if name != self._overlay]
        self.legend: dict[int, tuple[str, Colour]] = {}

    def rows(self, versions: list[Sample]) -> Iterator[list[Cell]]:
        """`versions` are one sample's, the original first."""
        for name in self.panels:
            values = versions[0][name][
                : 1 if self._recipe.columns[name].kind != "image" and versions[0][name].ndim == 3 else None
            ]
            finite = values[np.isfinite(values)]
            low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
            if self._recipe.columns[name].kind == "image" and low >= 0 and high <= 1:
                low, high = 0, 1
            yield [self._cell(name, sample, low, high) for sample in versions]

    def _cell(self, name: str, sample: Sample, low: float, high: float) -> Cell:
        values = sample[name].reshape(-1, *sample[name].shape[-2:])
        words = [name] if len(self.panels) > 1 else []
        words += [
            label_of(sample, self._recipe, self._group.fields),
            f"{values.shape[2]}x{values.shape[1]}",
        ]
        caption = ", ".join(filter(None, words))
        if self._holds_classes(name):
            return Cell(np.zeros((*values.shape[1:], 3), np.uint8), caption, self._regions(values))
        cell = Cell(as_rgb(values, low, high, self._recipe.columns[name].kind == "image"), caption)
        if self._overlay and name == self.panels[0]:
            cell.regions = self._regions(sample[self._overlay])
        if self._group.objects:
            target = sample[self._group.objects]
            labels = target["labels"].tolist()
            cell.boxes = [
                (box, _class_name(self._recipe, at), colour(at))
                for box, at in zip(target["boxes"].tolist(), labels, strict=True)
            ]
            cell.regions = [(mask > 0, colour(at)) for mask, at in zip(target.get("masks", ()), labels, strict=False)]
            cell.keypoints += list(target.get("keypoints", ()))
        for points in (sample[own] for own in self._group.points):
            cell.keypoints += list(points.reshape(-1, *points.shape[-2:]))
        return cell

    def _regions(self, mask: np.ndarray) -> list[tuple[np.ndarray, Colour]]:
        """Class 0 is left bare, as it is most often the background."""
        mask, regions = mask.reshape(-1, *mask.shape[-2:])[0].astype(np.int64), []
        for value in (value for value in np.unique(mask)[:256].tolist() if value):
            name, tint = (
                ("ignored", _IGNORED) if value == self._ignored else (_class_name(self._recipe, value), colour(value))
            )
            self.legend[value] = name, tint
            regions.append((mask == value, tint))
        return regions

    def _holds_classes(self, name: str) -> bool:
        column = self._recipe.columns[name]
        return column.kind == "mask" and not (column.spec and column.spec.dtype.is_floating_point)
