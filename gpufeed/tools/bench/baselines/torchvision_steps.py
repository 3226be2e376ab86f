"""Each of our transforms as torchvision v2's, or written as its users would where it has none."""

from __future__ import annotations

import dataclasses
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional as nn
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from gpufeed import transforms as T
from gpufeed.recipes.recipe import Recipe
from gpufeed.tools.bench.baselines.reading import Inexpressible, Stage
from gpufeed.transforms.base import Transform
from gpufeed.transforms.map_scaling import NormalizeMap


class Map(tv_tensors.Image):
    """Moved and interpolated like an image, but never recoloured."""


class _Rotate90(v2.Transform):
    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        return {"turns": random.randrange(4) if random.random() < self.p else 0}

    def transform(self, value: Any, params: dict[str, Any]) -> Any:
        return F.rotate(value, 90 * params["turns"], expand=True) if params["turns"] else value


class _Letterbox(v2.Transform):
    def __init__(self, size: Sequence[int], fill: Any, **resizing: Any) -> None:
        super().__init__()
        self.size, self.fill, self.resizing = size, fill, resizing

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        sides = np.array(v2.query_size(flat_inputs))
        fitted = np.rint(sides * (self.size / sides).min()).astype(int).clip(1)
        down, across = (self.size - fitted).tolist()
        return {"size": fitted.tolist(), "padding": [across // 2, down // 2, (across + 1) // 2, (down + 1) // 2]}

    def transform(self, value: Any, params: dict[str, Any]) -> Any:
        fill = self.fill.get(type(value), self.fill["others"])
        return F.pad(F.resize(value, params["size"], **self.resizing), params["padding"], fill)


class _Blur(v2.Transform):
    """A box, or with angles a line. Shifting or weighting the line would cost no more, so that is left out."""

    def __init__(self, blur_limit: list[int], p: float, angle_range: list[float] | None = None, **line: Any) -> None:
        super().__init__()
        self.blur_limit, self.p, self.angle_range = blur_limit, p, angle_range

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        if random.random() >= self.p:
            return {}
        side = random.randrange(self.blur_limit[0], self.blur_limit[1] + 1, 2)
        kernel = torch.ones(side, side)
        if self.angle_range is not None:
            angle, along = math.radians(random.uniform(*self.angle_range)), torch.linspace(-1, 1, 2 * side)
            down, across = ((side // 2 * (1 + along * part(angle))).round().long() for part in (math.sin, math.cos))
            kernel.zero_()[down, across] = 1
        return {"kernel": kernel / kernel.sum()}

    def transform(self, value: Any, params: dict[str, Any]) -> Any:
        if (kernel := params.get("kernel")) is None:
            return value
        channels = value.shape[-3]
        padded = nn.pad(value.float(), [len(kernel) // 2] * 4, "reflect")
        blurred = nn.conv2d(padded, kernel.expand(channels, 1, -1, -1), groups=channels)
        return _like(value, blurred if value.is_floating_point() else blurred.round_().to(value.dtype))


class _Albumentations(v2.Transform):
    def __init__(self, name: str, args: dict[str, Any]) -> None:
        super().__init__()
        self.built = T.Albumentations(name, args).build()

    def transform(self, value: Any, params: dict[str, Any]) -> Any:
        pixels = np.ascontiguousarray(value.movedim(-3, -1).numpy())
        each = [self.built(image=image)["image"] for image in pixels.reshape(-1, *pixels.shape[-3:])]
        return _like(value, torch.from_numpy(np.reshape(each, pixels.shape)).movedim(-1, -3))


def _like(value: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return result.as_subclass(type(value))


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


#: Standardize has no row, as it changes the table once, and OnBatch has none, as the loop calls it.
STEPS: dict[type[Transform], Callable[..., Any]] = {
    T.Albumentations: _Albumentations,
    T.Blur: _Blur,
    T.Letterbox: _Letterbox,
    T.MotionBlur: _Blur,
    T.RandomRotate90: _Rotate90,
    **{getattr(T, name): getattr(v2, name) for name in T.__all__ if name != "Transform" and hasattr(v2, name)},
}


def is_one_image(recipe: Recipe) -> bool:
    group = recipe.groups[0]
    return [recipe.columns[name].kind for name in group.pixels] == ["image"] and not group.objects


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
    given = {field.name: getattr(transform, field.name) for field in dataclasses.fields(transform)}
    given.pop("field", None)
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
    step = STEPS[type(transform)](**arguments)
    if transform.needs != "image" or is_one_image(recipe):
        return step
    is_policy = isinstance(transform, T.AutoAugment | T.RandAugment | T.TrivialAugmentWide)
    return _EachImage(step) if is_policy else _OnImages(step)


def _fills(fill: tuple[float, ...], recipe: Recipe) -> dict[Any, Any]:
    fills: dict[Any, Any] = {"others": fill[0] if len(fill) == 1 else list(fill), tv_tensors.Mask: 0}
    for column in recipe.columns.values():
        if column.kind in ("map", "mask"):
            fills[Map if column.kind == "map" else tv_tensors.Mask] = getattr(column, "fill", 0)
    return fills
