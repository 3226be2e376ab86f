"""Other libraries' training recipes in a Pipeline, against the stock loader with those libraries."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import cv2
from harness import Row, Run, main, ratio
from todays_code import Photos
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from gpufeed import Pipeline, sources, transforms
from gpufeed.base.machine import usable_cores
from gpufeed.tools.bench.contenders import ours, stock

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

STOCK, PIPELINE = "stock loader", "Pipeline"
# Timing takes many batches, and the stock loader's are slow here.
BATCH = 16


class WithOpenCv(Photos):
    def __getitem__(self, index):
        cv2.setNumThreads(0)  # as albumentations advises inside a DataLoader
        return self.transform(image=cv2.imread(self.paths[index], cv2.IMREAD_COLOR_RGB))["image"], 0


class Several:
    def __init__(self, composes):
        self.composes = composes

    def __call__(self, image):
        return [compose(image) for compose in self.composes]


def row(run: Run, work: str, dataset: Any, steps: Any, target: float | None = None) -> Row:
    pipeline = Pipeline(sources.ImageFolder(run.photos()), steps)
    contenders = [
        *stock(STOCK, dataset, run.device, BATCH, workers=[usable_cores()], shuffle=True),
        ours(PIPELINE, pipeline, run.device, BATCH, shuffle=True),
    ]
    return ratio(work, run.race(contenders), PIPELINE, STOCK, target)


def timm_policy(run: Run) -> Iterator[Row]:
    from timm.data import create_transform

    recipe = create_transform(
        224, True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", re_prob=0.25, re_mode="pixel"
    )
    yield row(run, "timm's RandAugment and erasing", ImageFolder(run.photos(), recipe), recipe, 1.8)


def albumentations_recipe(run: Run) -> Iterator[Row]:
    import albumentations as A
    from albumentations.pytorch import ToTensorV2

    warp = A.Affine((0.9, 1.1), (-0.06, 0.06), rotate=(-45, 45), border_mode=cv2.BORDER_REFLECT_101)
    colours = [A.HueSaturationValue(), A.RandomBrightnessContrast(), A.CoarseDropout()]
    steps = [A.RandomResizedCrop((224, 224)), A.HorizontalFlip(), warp, *colours, A.Normalize(), ToTensorV2()]
    recipe = A.Compose(steps)
    yield row(run, "albumentations' warp, colours and holes", WithOpenCv(run.photos(), recipe), recipe)


def views(run: Run) -> Iterator[Row]:
    def view(size: int, scale: tuple[float, float]) -> v1.Compose:
        jitter = v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
        steps = [v1.RandomResizedCrop(size, scale), v1.RandomHorizontalFlip(), jitter, v1.RandomGrayscale(0.2)]
        return v1.Compose([*steps, v1.ToTensor(), v1.Normalize(0.45, 0.23)])

    large, small = [view(224, (0.4, 1))] * 2, [view(96, (0.05, 0.4))] * 6
    for work, composes, target in ("two views with jitter", large, 2), ("and six small ones", large + small, None):
        yield row(run, work, ImageFolder(run.photos(), Several(composes)), [transforms.Views(composes)], target)


if __name__ == "__main__":
    main(__doc__, timm_policy, albumentations_recipe, views)
