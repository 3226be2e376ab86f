"""From the description of a sample to the recipe whose batches `default_collate` would have made."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from gpufeed.base.nested import Way, leaves, mapped
from gpufeed.columns import Array, Column, Items
from gpufeed.errors import GpufeedError
from gpufeed.primitives import Convert
from gpufeed.recipes.outline import outline
from gpufeed.recipes.recipe import FieldGroup, Recipe
from gpufeed.sources.samples import Samples
from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.pure.stacker import Stacker
from gpufeed.swap.translate.steps import Cast
from gpufeed.swap.values import Listed, Rows, TracedImage, Unknown


@dataclass(frozen=True)
class FieldPlace:
    """The place of a field in a batch, and the order of axes in which the dataset gives it."""

    number: int
    axes: str = "CHW"


@dataclass(frozen=True)
class Packer:
    """Builds a batch in the form of `shape`, which has a FieldPlace for each field."""

    shape: Any

    def __call__(self, values: Sequence[Any]) -> Any:
        return _filled(self.shape, values)


def _filled(shape: Any, values: Sequence[Any]) -> Any:
    """`shape`, with each FieldPlace replaced by that field's value."""
    kind = type(shape)
    if kind is FieldPlace:
        return values[shape.number] if shape.axes == "CHW" else in_axes(values[shape.number], shape.axes)
    if kind is dict:
        return {key: _filled(part, values) for key, part in shape.items()}
    parts = [_filled(part, values) for part in shape]
    return parts if kind is list else getattr(kind, "_make", kind)(parts)


def axes_of_fields(recipe: Recipe) -> dict[str, str]:
    """By field of a recipe that was assembled here, the order of axes in which the dataset gives it."""
    places = [place for _, place, _ in leaves(recipe.pack.shape)] if isinstance(recipe.pack, Packer) else []
    return dict.fromkeys(recipe.fields, "CHW") | {recipe.fields[place.number]: place.axes for place in places}


def in_axes(pixels: Any, axes: str) -> Any:
    """An image, or a batch of them, from the backends' order of axes to the dataset's."""
    return pixels if axes == "CHW" else pixels.squeeze(-3) if axes == "HW" else pixels.movedim(-3, -1)


def packer(sample: Any) -> Callable[[Sequence[Any]], Any]:
    """What packs the fields as `default_collate` would. That gives a list for a plain tuple."""
    numbers = itertools.count()

    def shape_of(part: Any) -> Any:
        if type(part) is dict:
            return {key: shape_of(inner) for key, inner in part.items()}
        if isinstance(part, tuple):
            return getattr(type(part), "_make", list)([shape_of(inner) for inner in part])
        return FieldPlace(next(numbers), part.axes if isinstance(part, TracedImage) else "CHW")

    shape = shape_of(sample)
    flat = type(shape) is list and all(type(slot) is FieldPlace and slot.axes == "CHW" for slot in shape)
    return list if flat else Packer(shape)


def field_name(way: Way) -> str:
    return "sample" + "".join(f"[{key!r}]" for key in way)


def assemble(sample: Any, length: int, owner: object, stacker: Stacker | None = None) -> Recipe:
    """The recipe for `length` samples like `sample`, with a column for each part and a group for each image.

    `sample` describes a value, or tuples and dicts of them. Its Unknown parts get columns without items.
    """
    sample = mapped(sample, (stacker or Stacker()).spread)
    parts = {field_name(way): (leaf, container) for way, leaf, container in leaves(sample)}
    if stacker and any(isinstance(leaf, Rows) and _may_not_fit(leaf) for leaf, _ in parts.values()):
        stacker.watch.forbid_reuse()
    if not parts:
        raise NotRecognised("Its samples are empty.")
    columns = {name: _column(leaf, container, length) for name, (leaf, container) in parts.items()}
    images = {name: leaf for name, (leaf, _) in parts.items() if isinstance(leaf, TracedImage)}
    tokens = list(dict.fromkeys(token for pixels in images.values() for token in pixels.draws))
    groups = tuple(group_of(name, pixels, map(tokens.index, pixels.draws)) for name, pixels in images.items())
    numbered = any(
        isinstance(leaf, Unknown) or (isinstance(leaf, Rows) and leaf.numbered) for leaf, _ in parts.values()
    )
    picks = {name: _leading(leaf.picks, length) for name, (leaf, _) in parts.items() if _is_picked(leaf)}
    samples = Samples(columns, tuple(columns), length)
    recipe = Recipe(samples, samples.fields, groups, packer(sample), owner=owner, shows_index=numbered, picks=picks)
    for group in groups:
        try:
            outline(recipe, group)
        except GpufeedError as error:
            raise NotRecognised(f"Its transform does not fit its images. {error}") from None
    return recipe


def _column(leaf: Any, container: type, length: int) -> Column:
    """The column for one part of the sample."""
    if isinstance(leaf, Unknown):
        return Items((), container)
    if isinstance(leaf, Listed):
        return Items(list(_leading(leaf.items, length)), container)
    if isinstance(leaf, TracedImage):
        source = leaf.source
        return replace(source, data=_leading(source.data, length)) if leaf.stored and not _is_picked(leaf) else source
    if not isinstance(leaf, Rows):
        raise NotRecognised("A part of its samples is neither a number, a string, an array nor a tensor.")
    data = leaf.data if _is_picked(leaf) else _leading(leaf.data, length)
    return Array(data, dtype=leaf.cast, never_changes=leaf.never_changes, map_mode=leaf.map_mode)


def _may_not_fit(rows: Rows) -> bool:
    """Whether its cast is right only for values such as those that the data has now."""
    if rows.cast in (None, torch.bool, torch.float32, torch.float64) or rows.never_changes:
        return False
    return rows.data.dtype.is_floating_point or rows.data.dtype.itemsize >= rows.dtype.itemsize


def _is_picked(leaf: Any) -> bool:
    return getattr(leaf, "picks", None) is not None


def _leading(data: Any, length: int) -> Any:
    count = len(data)
    if count < length:
        raise NotRecognised(
            f"Its length is {length:,}, but its data has only {count:,} whole samples. Correct `__len__`."
        )
    return data if count == length else data[:length]


def group_of(name: str, pixels: TracedImage, draw_numbers: Iterable[int], ragged: bool = False) -> FieldGroup:
    """The group that runs a traced image's steps, and ends in its dtype and layout."""
    if pixels.form == "pillow":
        raise NotRecognised(
            "Its samples hold Pillow images, which cannot be collated. End its transform with ToTensor()."
        )
    if pixels.backwards:
        raise NotRecognised("Its arrays have their channels reversed by a slice, which torch refuses. Add `.copy()`.")
    if pixels.dtype == torch.float64 and any(step.leaves_eight_bits for step in pixels.steps):
        raise NotRecognised(f"Its images are {pixels.dtype}, and gpufeed computes in float32. Convert them to that.")
    steps, finish = pixels.steps, Convert(pixels.dtype, scaling="none", channels_last=pixels.axes == "HWC")
    if steps and isinstance(last := steps[-1], Cast):
        steps, finish = steps[:-1], replace(finish, scaling=last.scaling)
    return FieldGroup((name,), steps, finish, draw_numbers=tuple(draw_numbers), ragged=ragged)


def same_groups(first: Recipe, second: Recipe) -> bool:
    """Whether two recipes run the same steps on the same fields."""
    return list(map(_form, first.groups)) == list(map(_form, second.groups))


def _form(group: FieldGroup) -> tuple[Any, ...]:
    return group.fields, group.transforms, vars(group.finish), group.targets, group.labels, group.draw_numbers
