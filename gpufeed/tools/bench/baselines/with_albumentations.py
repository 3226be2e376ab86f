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
from gpufeed.tools.bench.baselines.keypoints import SamplePoints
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
        kinds = {name: recipe.columns[name].role for name in group.pixels}
        stages = reading.stages(recipe)
        ours = flatten([stage.transform for part in stages for stage in part])
        for kind in {"map", "target"} & {*kinds.values()} if any(step.needs == "image" for step in ours) else ():
            raise reading.Inexpressible(f"cannot interpolate a {kind} without recolouring it")
        if any(isinstance(step, NormalizeMap) for step in ours):
            raise reading.Inexpressible("cannot normalize one map alone")
        images = [name for name, kind in kinds.items() if kind != "mask"]
        if not images:
            raise reading.Inexpressible("needs an image")
        self._keys = {name: "image" if name == images[0] else f"field_{name}" for name in kinds}
        others = {self._keys[name]: "image" if name in images else "mask" for name in kinds if name != images[0]}
        boxes = library.BboxParams("pascal_voc", label_fields=["numbers"], clip=True) if group.objects else None
        objects = recipe.objects(group)
        has_points = bool(group.points) or (objects is not None and objects.keypoints is not None)
        points = library.KeypointParams("xy", remove_invisible=False) if has_points else None
        if group.mosaic is not None and (has_points or others or (objects is not None and objects.mask)):
            raise reading.Inexpressible("is timed with a mosaic only for images and boxes")

        def compose(part: list[reading.Stage]) -> Any:
            steps = sample_steps(library, recipe, part)
            return library.Compose(steps, bbox_params=boxes, keypoint_params=points, additional_targets=others)

        #: Each of a mosaic's four images first takes the steps before it.
        self._for_tiles = None if group.mosaic is None else compose(stages[0][: group.mosaic])
        self._compose, *self._views = map(compose, [stages[0][group.mosaic or 0 :], *stages[1:]])
        self._dtypes = reading.output_dtypes(recipe)

    def __call__(self, recipe: Recipe, row: int) -> dict[str, Any]:
        import cv2

        cv2.setNumThreads(0)  # as albumentations advises inside a DataLoader
        sample, before = self._sample(recipe, row, 0)
        if (points := SamplePoints.of(recipe, row, *sample["image"].shape[:2])) is not None:
            sample["keypoints"] = points.xy
        if self._for_tiles is not None:
            sample = self._for_tiles(**sample) | {"mosaic_metadata": []}
            for other in recipe.samples.rows_of(np.random.randint(len(recipe.samples), size=3)).tolist():
                partner, own = self._sample(recipe, other, len(before.numbers))
                sample["mosaic_metadata"].append(self._for_tiles(**partner))
                before = reading.Found(*map(np.concatenate, zip(before, own, strict=True)))
        sample = self._compose(**sample)
        views = [self._finished(compose(**sample), recipe, row, before, points) for compose in self._views]
        return reading.by_field(views) if views else self._finished(sample, recipe, row, before, points)

    def _sample(self, recipe: Recipe, row: int, first: int) -> tuple[dict[str, Any], reading.Found]:
        """A row as the library takes it, with its objects numbered from `first`."""
        sample: dict[str, Any] = {key: _read(recipe.columns[name], row) for name, key in self._keys.items()}
        height, width = sample["image"].shape[:2]
        found = reading.found(recipe, row, height, width)
        if (objects := recipe.objects(recipe.groups[0])) is not None:
            if objects.mask and len(found.boxes):
                sample["masks"] = reading.instance_masks(objects, row, height, width)
            sample |= {"bboxes": found.boxes, "numbers": list(range(first, first + len(found.boxes)))}
        return sample, found

    def _finished(
        self, sample: dict[str, Any], recipe: Recipe, row: int, before: reading.Found, points: SamplePoints | None
    ) -> dict[str, Any]:
        group, columns = recipe.groups[0], recipe.columns
        made: dict[str, Any] = {}
        for name, key in self._keys.items():
            # What no step has touched may still be a read-only view of a file, which torch warns about.
            pixels = torch.from_numpy(np.require(np.atleast_3d(sample[key]), requirements=["C", "W"])).permute(2, 0, 1)
            if columns[name].kind == "image" and pixels.dtype == torch.uint8 != self._dtypes[name]:
                pixels = pixels / 255
            pixels = pixels.to(self._dtypes[name])
            made[name] = pixels[0] if len(pixels) == 1 and reading.is_flat(columns[name]) else pixels
        size = sample["image"].shape[:2]
        moved = None if points is None else points.finished(sample["keypoints"], *size)
        if group.points and moved is not None:
            made[group.points[0]] = moved[0]
        if group.objects and (objects := recipe.objects(group)) is not None:
            kept, masks = np.array(sample["numbers"], np.int64), None
            if objects.mask:
                masks = np.asarray(sample.get("masks", np.empty((0, *size), np.uint8)))[kept]
            further = {"masks": masks, "keypoints": None if moved is None else moved[kept]}
            left, boxes = reading.Found(before.numbers[kept], before.boxes[kept]), np.reshape(sample["bboxes"], (-1, 4))
            made[group.objects] = reading.target(recipe, row, size, left, boxes, further)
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
