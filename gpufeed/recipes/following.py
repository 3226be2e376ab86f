"""Check that each target of a batch can follow the steps that move its image."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpufeed.columns.keypoints import Keypoints
from gpufeed.errors import ConfigError, DataError
from gpufeed.primitives.keypoints import any_mirrors, unknown_pairs
from gpufeed.recipes.outline import outline
from gpufeed.recipes.recipe import FieldGroup, Recipe
from gpufeed.transforms import Mosaic
from gpufeed.transforms.base import flatten

Key = tuple[str | int, ...]

# So many draws show a mirror that has one chance in a hundred. A rarer one is refused when it is drawn.
_TRIED = np.full((1024, 2), 8192)


def check_following(recipe: Recipe, group: FieldGroup, keys: Sequence[Key]) -> None:
    """`group` has the steps of one view, and `keys` are their places."""
    _check_mosaic(recipe, group, keys)
    _check_mirrors(recipe, group, keys)


def _check_mosaic(recipe: Recipe, group: FieldGroup, keys: Sequence[Key]) -> None:
    for place, (key, step) in enumerate(zip(keys, group.transforms, strict=True)):
        if any(isinstance(inner, Mosaic) for inner in flatten(step.children())):
            raise ConfigError(f"mosaic cannot stand inside {step.tag}. Move it out, and give it a `p`.", key=key)
        if not isinstance(step, Mosaic):
            continue
        if place != recipe.groups[0].mosaic:
            raise ConfigError(
                "There can be one mosaic, and it must stand before any `views`. Move or remove this one.", key=key
            )
        if any(column.timed for column in recipe.columns.values()):
            raise ConfigError("mosaic is for still images. Remove it.", key=key)
        for name in recipe.fields:
            if name not in (*group.pixels, group.objects, "index", "path"):
                raise ConfigError(
                    f"mosaic puts four images on one canvas, and `{name}` describes only one of them. It is for boxes "
                    f"and masks. Remove the step, or leave `{name}` out of `output.fields`.",
                    key=key,
                )
        if group.mixes:
            raise ConfigError("mosaic cannot be used with steps that mix labels. Remove one of them.", key=key)


def _check_mirrors(recipe: Recipe, group: FieldGroup, keys: Sequence[Key]) -> None:
    objects = recipe.objects(group) if group.objects in recipe.fields else None
    columns = [None if objects is None else objects.keypoints, *(recipe.columns[name] for name in group.points)]
    if not any(isinstance(column, Keypoints) and column.mirrored is None for column in columns):
        return
    try:
        tried = outline(recipe, group, _TRIED)
    except DataError:  # the steps are for other sizes
        return
    for key, transform, steps in zip(keys, group.transforms, tried.steps, strict=True):
        if any_mirrors(steps, len(tried.stages[0])):
            error = unknown_pairs(transform.tag)
            error.key = key
            raise error
