"""Each of our transforms as the torchvision v2 class of the same name, with the same arguments."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from gpufeed import transforms as T
from gpufeed.recipes.recipe import Recipe
from gpufeed.tools.bench.baselines.reading import Inexpressible, Stage
from gpufeed.transforms.base import Transform
from gpufeed.transforms.map_scaling import NormalizeMap


class Map(tv_tensors.Image):
    """Moved and interpolated like an image, but never recoloured."""


class _OnImages(torch.nn.Module):
    """Keeps a step of colour away from the maps, masks and boxes of a sample."""

    def __init__(self, step: Any) -> None:
        super().__init__()
        self.step = step

    def forward(self, sample: dict[Any, Any]) -> dict[Any, Any]:
        return {**sample, **self.step({key: part for key, part in sample.items() if type(part) is tv_tensors.Image})}


class _EachImage(_OnImages):
    """For the policies, which refuse a sample of several images."""

    def forward(self, sample: dict[Any, Any]) -> dict[Any, Any]:
        return {key: self.step(part) if type(part) is tv_tensors.Image else part for key, part in sample.items()}


class _OnMap(torch.nn.Module):
    def __init__(self, step: NormalizeMap) -> None:
        super().__init__()
        self.name, self.step = step.field, v2.Normalize(step.mean, step.std)

    def forward(self, sample: dict[Any, Any]) -> dict[Any, Any]:
        return {key: self.step(part) if key == self.name else part for key, part in sample.items()}


def is_one_image(recipe: Recipe) -> bool:
    group = recipe.groups[0]
    return [recipe.columns[name].kind for name in group.pixels] == ["image"] and group.fields == group.pixels


def sample_steps(recipe: Recipe, stages: list[Stage]) -> list[Any]:
    """The images become floats where ours do."""
    steps = []
    for transform, _, converts in stages:
        if converts:
            to_float = v2.ToDtype(torch.float32, scale=True)
            steps.append(to_float if is_one_image(recipe) else _OnImages(to_float))
        steps.append(_step(transform, recipe))
    return steps


def batch_steps(recipe: Recipe) -> list[Any]:
    group = recipe.groups[0]
    steps = [_step(transform, recipe) for transform in group.transforms[group.per_sample :]]
    return [*steps, v2.ToDtype(group.finish.dtype)]


def _step(transform: Transform, recipe: Recipe) -> Any:
    if isinstance(transform, NormalizeMap):
        return _OnMap(transform)
    theirs, given = _namesake(transform)
    arguments = {key: list(value) if isinstance(value, tuple) else value for key, value in given.items()}
    if transform.children():
        arguments["transforms"] = [_step(child, recipe) for child in transform.children()]
    if "interpolation" in given:
        arguments["interpolation"] = v2.InterpolationMode(given["interpolation"])
    if given.get("interpolation") == "bicubic" and "antialias" not in given:
        raise Inexpressible(f"has no bicubic {transform.tag} for tensors")
    if "inplace" in given and recipe.groups[0].views:  # they start from one tensor
        arguments["inplace"] = False
    if "policy" in given:
        arguments["policy"] = v2.AutoAugmentPolicy(given["policy"])
    if given.get("fill") is not None:
        arguments["fill"] = _fills(given["fill"], recipe)
    if "num_classes" in given:
        arguments["num_classes"] = given["num_classes"] or len(recipe.samples.classes)
    step = theirs(**arguments)
    if transform.needs != "image" or is_one_image(recipe):
        return step
    is_policy = isinstance(transform, T.AutoAugment | T.RandAugment | T.TrivialAugmentWide)
    return _EachImage(step) if is_policy else _OnImages(step)


def _namesake(transform: Transform) -> tuple[Any, dict[str, Any]]:
    """torchvision's class for the transform, and those of the transform's arguments that it takes."""
    name = type(transform).__name__
    # A user's own class may do anything, whatever it is called.
    if getattr(T, name, None) is not type(transform) or not hasattr(v2, name):
        raise Inexpressible(f"has no {transform.tag}")
    theirs, given = getattr(v2, name), {}
    for field in dataclasses.fields(transform):
        value = getattr(transform, field.name)
        if field.name in inspect.signature(theirs).parameters:
            given[field.name] = value
        elif value != field.default and field.name != "field":  # which `_step`'s wrappers see to
            raise Inexpressible(f"has no {transform.tag} with `{field.name}`")
    return theirs, given


def _fills(fill: tuple[float, ...], recipe: Recipe) -> dict[Any, Any]:
    fills: dict[Any, Any] = {"others": fill[0] if len(fill) == 1 else list(fill), tv_tensors.Mask: 0}
    for column in recipe.columns.values():
        if column.kind in ("map", "mask"):
            fills[Map if column.kind == "map" else tv_tensors.Mask] = getattr(column, "fill", 0)
    return fills
