"""Pairs of pictures that differ in size, which no library moves together. Users crop and flip those by hand."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchvision.transforms.v2 import functional as F

from gpufeed import transforms as T
from gpufeed.recipes.recipe import Recipe
from gpufeed.tools.bench.baselines import reading
from gpufeed.transforms.base import Transform
from gpufeed.transforms.map_scaling import NormalizeMap

#: From a picture's (H, W, C) pixels and its `Column.scale` to its new pixels.
Move = Callable[[np.ndarray, int], np.ndarray]


class WithNumpy:
    """Pillow decodes, and NumPy slices."""

    def __init__(self, recipe: Recipe) -> None:
        group = recipe.groups[0]
        self._moves, self._normalizing = group.transforms[: group.drawn], group.transforms[group.drawn :]
        if group.views or not all(isinstance(step, T.Normalize | NormalizeMap) for step in self._normalizing):
            raise reading.Inexpressible("has only crops, flips and quarter turns, and a closing normalize")
        for step in self._moves:
            _drawn(step, 2**16, 2**16)
        self._dtypes = reading.output_dtypes(recipe)

    def __call__(self, recipe: Recipe, row: int) -> dict[str, Any]:
        columns = {name: recipe.columns[name] for name in self._dtypes}
        pixels = {name: np.atleast_3d(reading.with_pillow(column, row)) for name, column in columns.items()}  # type: ignore[call-overload]
        for step in self._moves:
            move = _drawn(step, *(side // columns["image"].scale for side in pixels["image"].shape[:2]))
            pixels = {name: move(own, columns[name].scale) for name, own in pixels.items()}
        made = {}
        for name, own in pixels.items():
            tensor = F.to_dtype_image(torch.from_numpy(own.transpose(2, 0, 1).copy()), self._dtypes[name], scale=True)
            for one in (one for one in self._normalizing if (getattr(one, "field", None) or "image") == name):
                tensor = F.normalize_image(tensor, list(one.mean), list(one.std))  # type: ignore[attr-defined]
            made[name] = tensor
        return made


def _drawn(step: Transform, height: int, width: int) -> Move:
    """What the step does this time, where the smaller picture has this size."""
    if isinstance(step, T.CenterCrop) or (isinstance(step, T.RandomCrop) and not step.padding):
        spare = height - step.size[0], width - step.size[1]
        top, left = (random.randint(0, side) if step.random else round(side / 2) for side in spare)
        bottom, right = top + step.size[0], left + step.size[1]
        return lambda pixels, scale: pixels[top * scale : bottom * scale, left * scale : right * scale]
    if isinstance(step, T.RandomHorizontalFlip | T.RandomVerticalFlip):
        axes = (int(isinstance(step, T.RandomHorizontalFlip)),) * (random.random() < step.p)
        return lambda pixels, scale: np.flip(pixels, axes)
    if isinstance(step, T.RandomRotate90):
        turns = random.randrange(4) * (random.random() < step.p)
        return lambda pixels, scale: np.rot90(pixels, turns)
    raise reading.Inexpressible(f"has no {step.tag} for pictures of two sizes")
