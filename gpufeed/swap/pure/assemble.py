"""From the description of a sample to the recipe whose batches `default_collate` would have made."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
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
from gpufeed.swap.pure.lists import Stacker
from gpufeed.swap.translate.steps import Cast
from gpufeed.swap.values import Listed, Rows, TracedImage, Unknown


@dataclass(frozen=True)
class FieldPlace:
    """The place of a field in a batch, and the order of axes in which the dataset gives it."""

    number: int
    axes: str = "CHW"


@dataclass(frozen=True)
class Packer:
    """Builds a batch in the form of `shape`, in which slots stand for the fields."""

    shape: Any

    def __call__(self, values: tuple[Any, ...]) -> Any:
        return _filled(self.shape, values)


def _filled(shape: Any, values: tuple[Any, ...]) -> Any:
    if type(shape) is FieldPlace:
        return in_axes(values[shape.number], shape.axes)
    if type(shape) is dict:
        return {key: _filled(part, values) for key, part in shape.items()}
    parts = [_filled(part, values) for part in shape]
    return type(shape)(*parts) if hasattr(shape, "_fields") else parts


def in_axes(pixels: Any, axes: str) -> Any:
    """An image, or a batch of them, from the backends' order of axes to the dataset's."""
    return pixels if axes == "CHW" else pixels.squeeze(-3) if axes == "HW" else pixels.movedim(-3, -1)


def packer(sample: Any) -> Callable[[tuple[Any, ...]], Any]:
    numbers = itertools.count()
    shape = mapped(
        sample, lambda leaf: FieldPlace(next(numbers), leaf.axes if isinstance(leaf, TracedImage) else "CHW")
    )
    flat = type(shape) is tuple and all(type(slot) is FieldPlace and slot.axes == "CHW" for slot in shape)
    return list if flat else Packer(shape)


def field_name(way: Way) -> str:
    return "sample" + "".join(f"[{key!r}]" for key in way)


def assemble(sample: Any, length: int, owner: object, stacker: Stacker | None = None) -> Recipe:
    """`sample` is a value, or tuples and dicts of them. Its Unknown parts get columns without items."""
    spread = (stacker or Stacker()).spread
    sample = mapped(sample, lambda leaf: spread(leaf) if isinstance(leaf, Listed) else leaf)
    parts = {field_name(way): (leaf, container) for way, leaf, container in leaves(sample)}
    if not parts:
        raise NotRecognised("Its samples are empty.")
    columns = {name: _column(leaf, container, length) for name, (leaf, container) in parts.items()}
    images = {name: leaf for name, (leaf, _) in parts.items() if isinstance(leaf, TracedImage)}
    tokens = list(dict.fromkeys(token for pixels in images.values() for token in pixels.draws))
    groups = tuple(group_of(name, pixels, map(tokens.index, pixels.draws)) for name, pixels in images.items())
    recipe = Recipe(Samples(columns, tuple(columns), length), tuple(columns), groups, packer(sample), owner=owner)
    numbered = any(
        isinstance(leaf, Unknown) or (isinstance(leaf, Rows) and leaf.numbered) for leaf, _ in parts.values()
    )
    picks = {name: _leading(leaf.picks, length) for name, (leaf, _) in parts.items() if _is_picked(leaf)}
    recipe = replace(recipe, shows_index=numbered, picks=picks)
    for group in groups:
        try:
            outline(recipe, group)
        except GpufeedError as error:
            raise NotRecognised(f"Its transform does not fit its images. {error}") from None
    return recipe


def _column(leaf: Any, container: type, length: int) -> Column:
    if isinstance(leaf, Unknown):
        return Items((), container)
    if isinstance(leaf, Listed):
        return Items(list(_leading(leaf.items, length)), container)
    if isinstance(leaf, TracedImage):
        source = leaf.source
        return replace(source, data=_leading(source.data, length)) if leaf.stored and not _is_picked(leaf) else source
    if not isinstance(leaf, Rows) or (leaf.form == "python" and leaf.ndim):
        raise NotRecognised("A part of its samples is neither a number, a string, an array nor a tensor.")
    return Array(
        leaf.data if _is_picked(leaf) else _leading(leaf.data, length),
        dtype=leaf.cast,
        never_changes=leaf.never_changes,
    )


def _is_picked(leaf: Any) -> bool:
    return getattr(leaf, "picks", None) is not None


def _leading(data: Any, length: int) -> Any:
    count = len(data)
    if count < length:
        raise NotRecognised(
            f"Its length is {length:,}, but its data has only {count:,} whole samples. Correct `__len__`."
        )
    return data if count == length else data[:length]


def group_of(name: str, pixels: TracedImage, streams: Iterable[int], ragged: bool = False) -> FieldGroup:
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
    return FieldGroup((name,), steps, finish, streams=tuple(streams), ragged=ragged)


def same_groups(first: Recipe, second: Recipe) -> bool:
    return list(map(_form, first.groups)) == list(map(_form, second.groups))


def _form(group: FieldGroup) -> tuple[Any, ...]:
    return group.fields, group.transforms, vars(group.finish), group.targets, group.labels, group.streams
