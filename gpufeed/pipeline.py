"""A source with its transforms: the description that the engines run, and a Dataset in its own right."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from gpufeed.base.devices import CPU
from gpufeed.base.nested import uncollated
from gpufeed.base.rng import Draws
from gpufeed.base.workspace import Workspace
from gpufeed.columns import Array
from gpufeed.columns.array import gather_rows
from gpufeed.errors import ConfigError, GpufeedError
from gpufeed.order.requests import BatchRequest
from gpufeed.primitives import Geometry
from gpufeed.recipes.clips import ClipGroup
from gpufeed.recipes.compile import compile_recipe
from gpufeed.recipes.output import Output
from gpufeed.recipes.recipe import FieldGroup, Recipe, RecipeDataset
from gpufeed.runtime import sound
from gpufeed.runtime.batch import on_the_cpu
from gpufeed.runtime.mixing import mix
from gpufeed.runtime.padding import stacked, stacked_targets
from gpufeed.runtime.sizes import require_equal_sizes
from gpufeed.sources.base import Source, Split, whole
from gpufeed.sources.datasets.parts import stated_parts
from gpufeed.sources.datasets.source import open_dataset
from gpufeed.sources.fitted import require_fitted, require_same_labels
from gpufeed.sources.samples import Samples
from gpufeed.sources.tables.base import TableSource
from gpufeed.swap.translate import library_of
from gpufeed.swap.translate.pipelines import may_move_pixels, translated
from gpufeed.transforms.base import Transform
from gpufeed.transforms.standardize import Standardize, unstandardized


class Pipeline(RecipeDataset):
    """Samples from `source`, taken through `transforms`.

    Args:
        source: One of `gpufeed.sources`, or a map-style Dataset whose samples hold an image.
        transforms: Steps from `gpufeed.transforms`, in order. Those of torchvision, albumentations and timm are
            translated, and one of their Composes can stand among the steps or in place of the list.
        output: A dict with any of `dtype`, `channels_last`, `fields`, `dict` and `rename`, which say what a batch
            looks like, and for detection `padded`, `pixel_mask`, `box_format` and `relative`.
        fit_on: The training Pipeline, or its `fitted`, from which this one takes class names, categories, means and
            fill values.
        fields: For a Dataset, what the parts of a sample are, by position or key. Each is a kind (image, map, mask,
            keypoints or value), or a dict with its `kind`, and its `layout` (NCHW or NHWC) or `flip_pairs`. The rest is
            guessed.
    """

    def __init__(
        self,
        source: Source | Dataset[Any],
        transforms: Iterable[Any] | Callable[..., Any] = (),
        *,
        output: Mapping[str, Any] | None = None,
        fit_on: Pipeline | Mapping[str, Any] | None = None,
        fields: Mapping[Any, str | Mapping[str, str]] | None = None,
    ) -> None:
        if fields is not None and isinstance(source, Source):
            raise ConfigError(
                "`fields` describes the samples of a Dataset, and a source knows its own. To choose those of a batch, "
                "give `output={'fields': [...]}`."
            )
        self._stated = stated_parts(fields)
        self._set_up(source, transforms, output, fit_on, whole)

    @classmethod
    def _of_split(
        cls,
        source: Source,
        transforms: Iterable[Transform],
        output: Output | None,
        fit_on: Pipeline | Mapping[str, Any] | None,
        split: Split,
    ) -> Pipeline:
        """Part of a source. An error's `key` starts with "source", "splits", "transforms" or "output"."""
        pipeline = cls.__new__(cls)
        pipeline._set_up(source, transforms, output, fit_on, split)
        return pipeline

    def _set_up(self, source: Any, transforms: Any, output: Any, fit_on: Any, split: Split) -> None:
        if not isinstance(fit_on, Pipeline | Mapping | None):
            raise ConfigError(
                f"`fit_on` cannot be {type(fit_on).__name__}. Give a Pipeline, as in `loader.dataset`, or its `fitted`."
            )
        if isinstance(fit_on, Mapping):
            require_fitted(fit_on)
        self.source, self._transforms, self._output = source, _listed(transforms), Output.of(output)
        self._fit_on = fit_on.fitted if isinstance(fit_on, Pipeline) else copy.deepcopy(fit_on)
        self._split, self._dict_chosen = split, not isinstance(output, Mapping | None) or "dict" in (output or ())
        self._compiled: Recipe | None = self._compile()

    @property
    def transforms(self) -> tuple[Transform, ...]:
        """The steps. Assign others, and they hold from the next pass on. A cache is kept if its own steps stay."""
        return self._transforms

    @transforms.setter
    def transforms(self, transforms: Iterable[Any] | Callable[..., Any]) -> None:
        changed = object.__new__(type(self))  # so that a mistake leaves this one as it is
        vars(changed).update(vars(self))
        changed._transforms = _listed(transforms)
        # Standardizing changes a table in place, and how a Dataset's samples are read depends on the steps.
        standardizes = any(isinstance(step, Standardize) for step in (*self._transforms, *changed._transforms))
        reusable = self._compiled is not None and isinstance(self.source, Source) and not standardizes
        changed._compiled = changed._compile(cast(Samples, self._described.owner) if reusable else None)
        vars(self).update(vars(changed))

    def _compile(self, samples: Samples | None = None) -> Recipe:
        """The recipe, from the source's `samples` if they are open already. They own what is cached of them."""
        try:
            samples = self._open() if samples is None else samples
            require_same_labels(samples.classes, self._fit_on or {})
        except GpufeedError as error:
            error.key = error.key if error.key[:1] in (("splits",), ("output",)) else ("source", *error.key)
            raise
        self._transforms = translated(self.transforms, samples.columns.values(), getattr(torch, self._output.dtype))
        recipe = compile_recipe(samples, self.transforms, self._output, self._fit_on)
        return replace(recipe, owner=samples)

    def _open(self) -> Samples:
        if isinstance(self.source, TableSource):
            return self.source._open(self._fit_on, self._split, self._output.fields or ())
        if isinstance(self.source, Source):
            return self.source._open(self._fit_on, self._split)
        if isinstance(self.source, str | bytes | type | Mapping) or not hasattr(self.source, "__getitem__"):
            raise ConfigError(
                f"`source` cannot be {self.source!r}. Give one of gpufeed.sources, or a map-style Dataset."
            )
        samples, as_dicts = open_dataset(self.source, self._stated, may_move_pixels(self.transforms))
        if as_dicts and not self._dict_chosen:
            self._output = replace(self._output, dict=True)
        return samples

    @property
    def _recipe(self) -> Recipe:
        """For whoever is about to read samples, as a pass does at its start."""
        recipe = self._described
        for column in recipe.arrays.values():
            if column.mapped is not None:
                column.mapped.require_unchanged()
        return recipe

    @property
    def _described(self) -> Recipe:
        kept = self._compiled
        if kept is None or (kept.samples.in_workers and kept.samples.length != len(self.source)):
            kept = self._compiled = self._compile()
        return kept

    @property
    def classes(self) -> list[Any]:
        """The class names, by label."""
        return list(self._described.samples.classes)

    @property
    def labels(self) -> torch.Tensor | None:
        """Each sample's label or target, without reading an image. None for boxes, masks and a Dataset's samples."""
        samples = self._recipe.samples
        names = samples.label_field, "label", "target", "labels", "targets", "y"
        column = next((samples.columns[name] for name in names if name in samples.fields), None)
        if column is None or column.kind != "value" or column.data is None or samples.reader is not None:
            return None
        return gather_rows(cast(Array, column).readable, samples.rows_of(np.arange(len(samples))), Workspace())

    @property
    def category_counts(self) -> dict[str, int]:
        """For each column of a table's `categories`, in order, the `num_embeddings` of its `nn.Embedding`."""
        samples = self._described.samples
        names = getattr(samples.columns.get("categories"), "names", ())
        return {name: len(samples.fitted["categories"][name]) + 1 for name in names}

    def unstandardize(self, values: Any) -> Any:
        """Targets or predictions in the table's own units, after `Standardize(target=True)`.

        They may be a tensor on any device, or an array. With several targets, those are the last axis.
        """
        return unstandardized(values, {**(self._fit_on or {}), **self._described.samples.fitted})

    @property
    def fitted(self) -> dict[str, Any]:
        """What was fitted, as data that JSON can hold."""
        return copy.deepcopy(self._described.samples.fitted)

    def __len__(self) -> int:
        return len(self._described.samples)

    def __getitem__(self, index: int) -> Any:
        """One sample as CPU tensors, drawn afresh from torch's global generator."""
        recipe, index = self._recipe, operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for a pipeline of {len(self)} samples")
        request = BatchRequest.single(index % len(self), _fresh_key(recipe.random))
        if any(group.mosaic is not None for group in recipe.groups):  # it has no batch to take partners from
            indices = np.append(request.indices, Draws(request.key, np.arange(3)).integers(len(self)))
            request = BatchRequest(indices, [4], np.arange(4), request.key)
        if self._output.padded:  # `collate` pads
            unpadded = self._output.targets._replace(padded=False)
            recipe = replace(recipe, groups=tuple(replace(group, targets=unpadded) for group in recipe.groups))
        values = on_the_cpu(recipe).unmixed(request)
        sample = tuple(_only_sample(values[name], name, recipe) for name in recipe.fields)
        return recipe.pack(sample) if self._output.dict else sample

    def collate(self, samples: Sequence[Any]) -> Any:
        """Make a batch of samples from `pipeline[i]`, and apply the steps that need a whole batch."""
        recipe = self._described
        rows = (sample.values() if self._output.dict else sample for sample in samples)
        values = {name: self._collate(name, list(parts)) for name, *parts in zip(recipe.fields, *rows, strict=True)}
        if recipe.sound is not None and recipe.sound.field in values:
            values |= sound.collated(recipe.sound, values, Draws(_fresh_key(recipe.mixes), np.arange(len(samples))))
        elif recipe.mixes:
            draws = Draws(_fresh_key(True), np.arange(len(samples)))
            mix(recipe, values, draws, on_the_cpu(recipe).loading.runner, Workspace())
        return recipe.finished(recipe.pack(tuple(values.values())))

    def _collate(self, name: str, parts: list[Any]) -> Any:
        group = _group_of(name, self._described)
        if self._described.columns[name].kind == "sound":
            return parts
        if group is None:
            return default_collate(parts)
        if group.views:
            return [self._pixels(name, group, list(view)) for view in zip(*parts, strict=True)]
        return self._pixels(name, group, parts)

    def _pixels(self, name: str, group: FieldGroup, parts: list[Any]) -> Any:
        if name in group.points:
            return torch.stack(parts) if parts[0].ndim == 2 else parts
        if group.objects and not group.targets.padded:
            return parts
        if name == group.objects:
            return stacked_targets(parts)
        if group.objects:
            batch = stacked(parts)
        else:
            require_equal_sizes(Geometry(np.array([part.shape[-2:] for part in parts]), 0, False))
            if isinstance(group, ClipGroup):
                return group.stacked(parts)
            batch = default_collate(parts)
        laid_out = self._output.channels_last and self._described.columns[name].kind != "mask" and batch.ndim == 4
        return batch.contiguous(memory_format=torch.channels_last) if laid_out else batch

    def __getstate__(self) -> dict[str, Any]:
        """Pickling would write out a memory-mapped file whole, or every window, so those are opened again."""
        columns = self._compiled.samples.columns.values() if self._compiled else ()
        for column in columns:
            if column.mapped and not column.never_changes:  # a user's own map is written out
                column.mapped.require_unchanged()
        again = any(column.never_changes and column.is_virtual for column in columns)
        return {**vars(self), "_compiled": None if again else self._compiled}

    def __repr__(self) -> str:
        source = self.source if isinstance(self.source, Source) else type(self.source).__name__
        return f"Pipeline({source}, [{', '.join(map(str, self.transforms))}])"


def _listed(transforms: Any) -> tuple[Any, ...]:
    transforms = [transforms] if library_of(transforms) else transforms
    if not isinstance(transforms, Iterable):
        raise ConfigError(f"`transforms` cannot be {transforms!r}. Give a list of steps from gpufeed.transforms.")
    return tuple(transforms)


def _fresh_key(needed: bool) -> int:
    return int(torch.empty((), dtype=torch.int64, device=CPU).random_()) if needed else 0


def _group_of(name: str, recipe: Recipe) -> FieldGroup | None:
    return next((group for group in recipe.groups if name in group.fields), None)


def _only_sample(values: Any, name: str, recipe: Recipe) -> Any:
    column, group = recipe.columns[name], _group_of(name, recipe)
    if group is not None and group.views:
        return [view[0] for view in values]
    on_the_host = column.kind == "value" and column.data is None and column.files is None
    return uncollated(values) if on_the_host else values[0]
