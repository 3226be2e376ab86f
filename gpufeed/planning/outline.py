"""Work out sizes and steps from a recipe alone, before any data moves."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.planning.recipe import FieldGroup, Recipe
from gpufeed.primitives import Boxes, Geometry, Primitive
from gpufeed.sources.columns import Array, Column, Decoded, ImageFiles
from gpufeed.transforms.base import lower_all


@dataclass(frozen=True, eq=False)
class Outline:
    """A group's geometry before its first transform and after each, and each transform's primitives."""

    stages: list[Geometry]
    steps: list[list[Primitive]]


def leading_field(group: FieldGroup, columns: Mapping[str, Column]) -> str:
    """The field whose channels and dtype the transforms see."""
    return next((name for name in group.pixels if columns[name].kind == "image"), group.pixels[0])


def outline(recipe: Recipe, group: FieldGroup, sizes: np.ndarray | None = None) -> Outline:
    """Lower the group for one sample of an array, or for files of the given `sizes`."""
    name = leading_field(group, recipe.columns)
    column = recipe.columns[name]
    channels, eight_bit = 1, True
    if isinstance(column, Array):
        sizes = np.array([column.data.shape[-2:]])
        channels = column.data.shape[1] if column.data.ndim == 4 else 1
        eight_bit = column.kind == "image" and str(column.data.dtype).endswith("uint8")
    elif isinstance(column, ImageFiles):
        channels = column.decoding.channels
    elif isinstance(column, Decoded) and (pixels := column.pictures[0].pixels) is not None:
        channels, eight_bit = pixels.shape[2], pixels.dtype == np.uint8
    assert sizes is not None
    none = np.empty(0, np.int64)
    boxes = Boxes(np.empty((0, 4)), none, none) if group.objects else None
    classes = recipe.class_count(group)
    batch = Geometry(sizes, channels, eight_bit, boxes, classes, not isinstance(column, Array), lambda _: f"`{name}`")
    result = Outline([batch], [])
    for number, transform in enumerate(group.transforms):
        steps, batch = lower_all([transform], batch, Draws(0, np.arange(len(sizes))), number)
        result.stages.append(batch)
        result.steps.append(steps)
    return result
