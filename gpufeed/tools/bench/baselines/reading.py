"""What both libraries' baselines read, and the form in which they hand it on."""

from __future__ import annotations

import io
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.ops import box_convert

from gpufeed.recipes.outline import outline
from gpufeed.recipes.recipe import FieldGroup, Recipe
from gpufeed.sources.arrays.column import ArrayFiles
from gpufeed.sources.detection.objects import Objects
from gpufeed.transforms.base import Transform


class Inexpressible(Exception):
    """A library cannot do the work. The message completes "… is left out, as it"."""


class Stage(NamedTuple):
    transform: Transform
    #: Whether the images are 8-bit before it, and whether it makes floats of them.
    eight_bit: bool
    converts: bool


def stages(recipe: Recipe) -> list[list[Stage]]:
    """The steps before the first that needs a whole batch, and then those of each view."""
    group = recipe.groups[0]

    def of(whole: FieldGroup) -> list[Stage]:
        pairs = itertools.pairwise(stage.eight_bit for stage in outline(recipe, whole).stages)
        return [
            Stage(step, before, before > after) for step, (before, after) in zip(whole.transforms, pairs, strict=True)
        ]

    return [of(group)[: group.per_sample], *(of(view)[group.per_sample :] for view in group.each_view if group.views)]


def by_field(views: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: [view[name] for view in views] for name in views[0]}


def output_dtypes(recipe: Recipe) -> dict[str, torch.dtype]:
    group = recipe.groups[0]
    return {name: recipe.last_step(group, name).dtype for name in group.pixels}


def is_encoded_image(column: Any) -> bool:
    return column.files is not None and column.kind == "image" and column.from_images


def with_pillow(column: Any, row: int) -> Image.Image:
    image = Image.open(io.BytesIO(column.files.read(row)))
    if column.decoding.exif:
        ImageOps.exif_transpose(image, in_place=True)
    mode = "RGB" if column.decoding.mode == "rgb" else "L"
    return image if image.mode == mode else image.convert(mode)


def stored(column: Any, row: int) -> np.ndarray:
    """A mask file's or an array's pixels as (C, H, W), in a dtype that both libraries take."""
    if isinstance(column, ArrayFiles):
        pixels = column.values(row)
    elif column.files is not None:
        pixels = column.decode(column.files.read(row), column.files.name(row))
    else:
        pixels = np.asarray(column.data[row])
    whole = column.kind == "mask" and pixels.dtype.kind != "f"
    if pixels.dtype != np.uint8 or column.kind == "map" or (whole and not 0 <= column.fill <= 255):
        pixels = pixels.astype(np.int32 if whole else np.float32, copy=False)
    return pixels.reshape(-1, *pixels.shape[-2:])


def is_flat(column: Any) -> bool:
    """Whether a sample has no axis for channels."""
    return len(column.spec.shape) == 2


def instance_masks(objects: Objects, row: int, height: int, width: int) -> np.ndarray:
    assert objects.mask is not None
    masks = [objects.mask(number, height, width) for number in range(objects.starts[row], objects.starts[row + 1])]
    return np.array(masks, np.uint8).reshape(-1, height, width)


class Found(NamedTuple):
    """The objects that a sample starts with: their numbers in the source, and their boxes."""

    numbers: np.ndarray
    boxes: np.ndarray


def found(recipe: Recipe, row: int, height: int, width: int) -> Found:
    if (objects := recipe.objects(recipe.groups[0])) is None:
        return Found(np.empty(0, np.int64), np.empty((0, 4)))
    numbers = np.arange(objects.starts[row], objects.starts[row + 1])
    return Found(numbers, objects.boxes_on(row, height, width, f"image {row}"))


def target(
    recipe: Recipe, row: int, size: Sequence[int], before: Found, boxes: np.ndarray, further: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """What torchvision's detectors take, with the `further` masks and keypoints that are not None.

    The objects that are left were `before`, and are now `boxes` on an image of this `size`.
    """
    objects, form = recipe.objects(recipe.groups[0]), recipe.groups[0].targets
    assert objects is not None
    numbers, area = before.numbers, _areas(boxes)
    if objects.area is not None:
        area = np.where(np.isclose(area, _areas(before.boxes)), objects.area[numbers], area)
    made = {
        "boxes": box_convert(torch.as_tensor(boxes, dtype=torch.float32), "xyxy", form.box_format),
        "labels": torch.as_tensor(objects.labels[numbers], dtype=torch.int64),
        "area": torch.as_tensor(area, dtype=torch.float32),
        "iscrowd": torch.as_tensor(numbers * 0 if objects.iscrowd is None else objects.iscrowd[numbers]).long(),
        "image_id": torch.tensor(int(objects.image_id[row])),
        **{key: torch.as_tensor(values) for key, values in further.items() if values is not None},
    }
    if form.relative:
        made["boxes"] /= torch.tensor([size[1], size[0]] * 2)
        if "keypoints" in made:
            made["keypoints"] /= torch.tensor([size[1], size[0], 1])
    return {**made, "pixel_mask": torch.ones(*size, dtype=torch.bool)} if form.pixel_mask else made


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
