"""Pillow decodes, and torchvision v2 transforms uint8 tensors, as its documentation advises for speed."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from gpufeed.recipes.recipe import Recipe
from gpufeed.tools.bench.baselines import reading
from gpufeed.tools.bench.baselines.keypoints import SamplePoints
from gpufeed.tools.bench.baselines.torchvision_steps import Map, is_one_image, sample_steps

_WRAPPERS = {"image": tv_tensors.Image, "map": Map, "target": Map, "mask": tv_tensors.Mask}
# Keys of a sample that no field can have.
_BOXES, _MASKS, _POINTS = 0, 1, 2


class WithTorchvision:
    def __init__(self, recipe: Recipe) -> None:
        self._steps, *self._views = (sample_steps(recipe, stages) for stages in reading.stages(recipe))
        self._one_image, self._dtypes = is_one_image(recipe), reading.output_dtypes(recipe)

    def __call__(self, recipe: Recipe, row: int) -> dict[str, Any]:
        group, columns = recipe.groups[0], recipe.columns
        sample: dict[Any, Any] = {name: _read(columns[name], row) for name in group.pixels}
        if not self._one_image:  # a bare tensor spares the cost of dispatching on its type
            sample = {name: _WRAPPERS[columns[name].role](pixels) for name, pixels in sample.items()}
        size = next(iter(sample.values())).shape[-2:]
        before, points = reading.found(recipe, row, *size), SamplePoints.of(recipe, row, *size)
        if points is not None:
            sample[_POINTS] = tv_tensors.KeyPoints(points.xy, canvas_size=size)
        if (objects := recipe.objects(group)) is not None:
            boxes = before.boxes.astype(np.float32)
            sample[_BOXES] = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size)
            if objects.mask:
                sample[_MASKS] = tv_tensors.Mask(reading.instance_masks(objects, row, *size))
        sample = self._transformed(self._steps, sample)
        views = [self._finished(self._transformed(steps, sample), recipe, row, before, points) for steps in self._views]
        return reading.by_field(views) if views else self._finished(sample, recipe, row, before, points)

    def _transformed(self, steps: list[Any], sample: dict[Any, Any]) -> dict[Any, Any]:
        for step in steps:
            sample = {name: step(image) for name, image in sample.items()} if self._one_image else step(sample)
        return sample

    def _finished(
        self, sample: dict[Any, Any], recipe: Recipe, row: int, before: reading.Found, points: SamplePoints | None
    ) -> dict[str, Any]:
        group, columns = recipe.groups[0], recipe.columns
        made: dict[str, Any] = {}
        for name in group.pixels:
            pixels = sample[name] if self._one_image else sample[name].as_subclass(torch.Tensor)
            if pixels.dtype != self._dtypes[name]:
                pixels = F.to_dtype_image(pixels, self._dtypes[name], scale=columns[name].kind == "image")
            made[name] = pixels[0] if len(pixels) == 1 and reading.is_flat(columns[name]) else pixels
        size = sample[group.pixels[0]].shape[-2:]
        moved = None if points is None else points.finished(sample[_POINTS].numpy(), *size)
        if group.points and moved is not None:
            made[group.points[0]] = moved[0]
        if group.objects and (objects := recipe.objects(group)) is not None:
            boxes = F.clamp_bounding_boxes(sample[_BOXES]).numpy()
            kept = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
            masks = sample[_MASKS].numpy()[kept] if objects.mask else None
            further = {"masks": masks, "keypoints": None if moved is None else moved[kept]}
            left = reading.Found(before.numbers[kept], before.boxes[kept])
            made[group.objects] = reading.target(recipe, row, size, left, boxes[kept], further)
        return made


def _read(column: Any, row: int) -> torch.Tensor:
    if reading.is_encoded_image(column):
        return F.pil_to_tensor(reading.with_pillow(column, row))
    return torch.from_numpy(np.array(reading.stored(column, row)))
