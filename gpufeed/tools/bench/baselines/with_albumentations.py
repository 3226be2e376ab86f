"""OpenCV decodes, and albumentations transforms uint8 arrays."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch

from gpufeed.errors import ConfigError
from gpufeed.planning.recipe import Recipe
from gpufeed.sources.objects import Objects
from gpufeed.tools.bench.baselines import reading
from gpufeed.tools.bench.baselines.albumentations_steps import sample_steps
from gpufeed.transforms.base import flatten
from gpufeed.transforms.escapes import import_albumentations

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
        if "map" in kinds.values() and any(step.needs == "image" for step in flatten(group.transforms)):
            raise reading.Inexpressible("cannot interpolate a map without recolouring it")
        images = [name for name, kind in kinds.items() if kind != "mask"]
        if not images:
            raise reading.Inexpressible("needs an image")
        self._keys = {name: "image" if name == images[0] else f"field_{name}" for name in kinds}
        others = {self._keys[name]: "image" if name in images else "mask" for name in kinds if name != images[0]}
        boxes = library.BboxParams("pascal_voc", label_fields=["numbers"], clip=True) if group.objects else None
        steps = sample_steps(library, recipe)
        self._compose = library.Compose(steps, bbox_params=boxes, additional_targets=others)
        self._dtypes = reading.output_dtypes(recipe)

    def __call__(self, recipe: Recipe, row: int) -> dict[str, Any]:
        import cv2

        cv2.setNumThreads(0)  # as albumentations advises inside a DataLoader
        group, columns = recipe.groups[0], recipe.columns
        sample = {key: _read(columns[name], row) for name, key in self._keys.items()}
        made: dict[str, Any] = {}
        if group.objects and (objects := recipe.objects(group)) is not None:
            sample, made[group.objects] = self._with_objects(sample, objects, row)
        else:
            sample = self._compose(**sample)
        for name, key in self._keys.items():
            # What no step has touched may still be a read-only view of a file, which torch warns about.
            pixels = torch.from_numpy(np.require(np.atleast_3d(sample[key]), requirements=["C", "W"])).permute(2, 0, 1)
            if columns[name].kind == "image" and pixels.dtype == torch.uint8 != self._dtypes[name]:
                pixels = pixels / 255
            pixels = pixels.to(self._dtypes[name])
            made[name] = pixels[0] if len(pixels) == 1 and reading.is_flat(columns[name]) else pixels
        return made

    def _with_objects(self, sample: dict[str, Any], objects: Objects, row: int) -> tuple[Any, dict[str, torch.Tensor]]:
        height, width = sample["image"].shape[:2]
        before = objects.boxes_on(row, height, width, f"image {row}")
        if objects.mask and len(before):
            sample["masks"] = reading.instance_masks(objects, row, height, width)
        sample = self._compose(**sample, bboxes=before, numbers=list(range(len(before))))
        kept, masks = np.array(sample["numbers"], np.int64), None
        if objects.mask:
            masks = np.asarray(sample.get("masks", np.empty((0, *sample["image"].shape[:2]), np.uint8)))[kept]
        return sample, reading.target(objects, row, before, np.reshape(sample["bboxes"], (-1, 4)), kept, masks)


def _read(column: Any, row: int) -> np.ndarray:
    """(H, W, C)."""
    import cv2

    if column.files is None or column.kind != "image":
        return np.ascontiguousarray(reading.stored(column, row).transpose(1, 2, 0))
    colour = column.decoding.mode == "rgb"
    flags = cv2.IMREAD_COLOR if colour else cv2.IMREAD_GRAYSCALE
    flags |= 0 if column.decoding.exif else cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(column.files.read(row), np.uint8), flags)
    if pixels is None:  # a format that OpenCV lacks
        return np.atleast_3d(np.array(reading.with_pillow(column, row)))
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if colour else pixels[:, :, None]
