"""OpenCV decodes, and albumentations transforms uint8 arrays."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch

from gpufeed.errors import ConfigError
from gpufeed.recipes.recipe import Recipe
from gpufeed.tools.bench.baselines import reading
from gpufeed.tools.bench.baselines.albumentations_steps import sample_steps
from gpufeed.transforms.base import flatten
from gpufeed.transforms.escapes import import_albumentations
from gpufeed.transforms.map_scaling import NormalizeMap

# A spawned worker imports albumentations while it unpickles the steps, and must not ask the network for updates.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")


class WithAlbumentations:
    def __init__(self, recipe: Recipe) -> None:
        try:
            library = import_albumentations()
        except ConfigError:
            raise reading.Inexpressible("is not installed") from None
        group = recipe.groups[0]
        kinds = {name: recipe.columns[name].kind for name in group.pixels}
        stages = reading.stages(recipe)
        ours = flatten([stage.transform for part in stages for stage in part])
        if "map" in kinds.values() and any(step.needs == "image" for step in ours):
            raise reading.Inexpressible("cannot interpolate a map without recolouring it")
        if any(isinstance(step, NormalizeMap) for step in ours):
            raise reading.Inexpressible("cannot normalize one map alone")
        images = [name for name, kind in kinds.items() if kind != "mask"]
        if not images:
            raise reading.Inexpressible("needs an image")
        self._keys = {name: "image" if name == images[0] else f"field_{name}" for name in kinds}
        others = {self._keys[name]: "image" if name in images else "mask" for name in kinds if name != images[0]}
        boxes = library.BboxParams("pascal_voc", label_fields=["numbers"], clip=True) if group.objects else None
        self._compose, *self._views = (
            library.Compose(sample_steps(library, recipe, part), bbox_params=boxes, additional_targets=others)
            for part in stages
        )
        self._dtypes = reading.output_dtypes(recipe)

    def __call__(self, recipe: Recipe, row: int) -> dict[str, Any]:
        import cv2

        cv2.setNumThreads(0)  # as albumentations advises inside a DataLoader
        sample: dict[str, Any] = {key: _read(recipe.columns[name], row) for name, key in self._keys.items()}
        before = np.empty((0, 4))
        if (objects := recipe.objects(recipe.groups[0])) is not None:
            height, width = sample["image"].shape[:2]
            before = objects.boxes_on(row, height, width, f"image {row}")
            if objects.mask and len(before):
                sample["masks"] = reading.instance_masks(objects, row, height, width)
            sample |= {"bboxes": before, "numbers": list(range(len(before)))}
        sample = self._compose(**sample)
        views = [self._finished(compose(**sample), recipe, row, before) for compose in self._views]
        return reading.by_field(views) if views else self._finished(sample, recipe, row, before)

    def _finished(self, sample: dict[str, Any], recipe: Recipe, row: int, before: np.ndarray) -> dict[str, Any]:
        group, columns = recipe.groups[0], recipe.columns
        made: dict[str, Any] = {}
        for name, key in self._keys.items():
            # What no step has touched may still be a read-only view of a file, which torch warns about.
            pixels = torch.from_numpy(np.require(np.atleast_3d(sample[key]), requirements=["C", "W"])).permute(2, 0, 1)
            if columns[name].kind == "image" and pixels.dtype == torch.uint8 != self._dtypes[name]:
                pixels = pixels / 255
            pixels = pixels.to(self._dtypes[name])
            made[name] = pixels[0] if len(pixels) == 1 and reading.is_flat(columns[name]) else pixels
        if group.objects and (objects := recipe.objects(group)) is not None:
            kept, masks = np.array(sample["numbers"], np.int64), None
            if objects.mask:
                masks = np.asarray(sample.get("masks", np.empty((0, *sample["image"].shape[:2]), np.uint8)))[kept]
            made[group.objects] = reading.target(
                objects, row, before, np.reshape(sample["bboxes"], (-1, 4)), kept, masks
            )
        return made


def _read(column: Any, row: int) -> np.ndarray:
    """(H, W, C)."""
    import cv2

    if not reading.is_encoded_image(column):
        return np.ascontiguousarray(reading.stored(column, row).transpose(1, 2, 0))
    colour = column.decoding.mode == "rgb"
    flags = cv2.IMREAD_COLOR if colour else cv2.IMREAD_GRAYSCALE
    flags |= 0 if column.decoding.exif else cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(column.files.read(row), np.uint8), flags)
    if pixels is None:  # a format that OpenCV lacks
        return np.atleast_3d(np.array(reading.with_pillow(column, row)))
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if colour else pixels[:, :, None]
