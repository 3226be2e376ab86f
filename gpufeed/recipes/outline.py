"""Work out sizes and steps from a recipe alone, before any data moves."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from gpufeed.base.rng import Draws
from gpufeed.primitives import Boxes, Geometry, Primitive
from gpufeed.recipes.recipe import FieldGroup, Recipe
from gpufeed.transforms.base import lower_all

# Files are only measured when they are read, so their transforms are tried on a size that any crop fits.
_ANY_SIZE = np.array([[8192, 8192]])


@dataclass(frozen=True, eq=False)
class Outline:
    """A group's geometry before its first transform and after each, and each transform's primitives."""

    stages: list[Geometry]
    steps: list[list[Primitive]]


def outline(recipe: Recipe, group: FieldGroup, sizes: np.ndarray = _ANY_SIZE) -> Outline:
    """Lower the group for one sample of an array, or for pictures of the given `sizes`."""
    name = recipe.leading_field(group)
    column = recipe.columns[name]
    spec = column.spec
    assert spec is not None
    sizes = sizes if spec.size is None else np.array([spec.size])
    eight_bit = spec.dtype == torch.uint8 and (column.kind == "image" or column.from_images)
    none = np.empty(0, np.int64)
    boxes = Boxes(np.empty((0, 4)), none, none) if group.objects else None
    classes = recipe.class_count(group)
    batch = Geometry(sizes, spec.channels, eight_bit, boxes, classes, column.from_images, lambda _: f"`{name}`")
    result = Outline([batch], [])
    for number, transform in enumerate(group.transforms):
        steps, batch = lower_all([transform], batch, Draws(0, np.arange(len(sizes))), number, limited=False)
        result.stages.append(batch)
        result.steps.append(steps)
    return result
