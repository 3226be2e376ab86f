"""How far the translations are from their libraries on real photos, as docs/translations.md states it."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from gpufeed import Pipeline, sources
from tests.support.pixels import levels, one_batch, one_thread  # noqa: F401

A = pytest.importorskip("albumentations")
timm = pytest.importorskip("timm.data")

BILINEAR, BICUBIC = v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC
UNCHANGED = {"brightness": (1, 1), "contrast": (1, 1), "saturation": (1, 1), "hue": (0, 0)}
JITTERS = {"brightness": (1.3, 1.3), "contrast": (0.7, 0.7), "saturation": (1.4, 1.4), "hue": (0.08, 0.08)}


def operations(*names):
    return [timm.auto_augment.AugmentOp(name, 1, 7) for name in names]


#: By the row of the docs: the most levels, and steps that draw nothing.
ROWS = {
    "torchvision geometry": (
        0.1,
        [
            *(v1.Resize(97, mode) for mode in (BILINEAR, BICUBIC)),
            *(v1.RandomRotation((20, 20), mode) for mode in (v1.InterpolationMode.NEAREST, BILINEAR, BICUBIC)),
        ],
    ),
    "torchvision colour": (
        0.1,
        [
            *(v1.ColorJitter(**{part: by}) for part, by in JITTERS.items() if part != "hue"),
            *(v1.RandomEqualize(1), v1.RandomAutocontrast(1), v1.RandomAdjustSharpness(2, 1)),
            *(v1.RandomSolarize(100, 1), v1.Grayscale(3), v2.GaussianBlur(9, 1.5)),
        ],
    ),
    "torchvision hue": (0.7, [v1.ColorJitter(hue=(by, by)) for by in (0.0075, -0.1, 0.5)]),
    "timm": (
        0.1,
        operations("Color", "Contrast", "Brightness", "Sharpness", "Equalize", "AutoContrast", "SolarizeAdd"),
    ),
    "timm blur": (0.1, operations("GaussianBlur")),
    "albumentations geometry": (
        0.3,
        [
            *(A.Resize(97, 131, flag) for flag in range(3)),
            *(A.Affine((0.8, 0.8), rotate=(20, 20), interpolation=flag, border_mode=4, p=1) for flag in range(3)),
        ],
    ),
    "albumentations colour": (
        0.3,
        [
            *(A.ColorJitter(**UNCHANGED | {part: by}, p=1) for part, by in JITTERS.items()),
            A.RandomBrightnessContrast((0.1, 0.1), (0.2, 0.2), p=1),
            A.HueSaturationValue((10, 10), (20, 20), (-10, -10), p=1),
            A.RandomGamma((120, 120), p=1),
            A.GaussianBlur(0, (2, 2), p=1),
        ],
    ),
}


@pytest.fixture(scope="module")
def photos(real_data):
    paths = sorted((real_data / "photos").glob("*/*.jpg"))
    return np.stack([Image.open(path).convert("RGB").resize((240, 180), reducing_gap=2) for path in paths])


@pytest.mark.parametrize("row", ROWS)
def test_no_photo_is_further_from_the_library_than_the_docs_say(photos, row):
    source, (most, steps) = sources.Arrays({"image": {"data": photos, "kind": "image", "layout": "NHWC"}}), ROWS[row]
    for step in steps:
        (ours,) = one_batch(Pipeline(source, [step, v1.PILToTensor()], output={"dtype": "uint8"}))
        theirs = (step(image=one)["image"] if row.startswith("alb") else step(Image.fromarray(one)) for one in photos)
        theirs = torch.from_numpy(np.stack(list(theirs))).permute(0, 3, 1, 2)
        assert max(map(levels, ours, theirs)) <= most, step
