"""Datasets as today's scripts write them, given to both loaders with the same arguments."""

from __future__ import annotations

import random
from collections.abc import Iterator

import cv2
import imagenet
import torch
from harness import Row, Run, main, ratio
from PIL import Image
from torch.utils.data import Dataset
from torchvision.datasets import ImageFolder

from gpufeed.base.machine import usable_cores
from gpufeed.tools.bench.contenders import ours, stock

STOCK, SWAPPED = "stock loader", "swapped"


class Photos(Dataset):
    def __init__(self, root, transform=None):
        self.paths, self.transform = sorted(map(str, root.glob("*/*.jpg"))), transform

    def __len__(self):
        return len(self.paths)


class TriesAndMeasures(Photos):
    def __getitem__(self, index):
        try:
            image = Image.open(self.paths[index]).convert("RGB")
        except OSError:
            image = Image.new("RGB", (256, 256))
        return self.transform(image), torch.tensor(image.size)


class TwoViews:
    def __init__(self, transform):
        self.transform = transform

    def __call__(self, image):
        return [self.transform(image) for _ in range(2)]


class OwnCrops(Photos):
    def __getitem__(self, index):
        image = cv2.imread(self.paths[index])
        top, left = (random.randint(0, side - 128) for side in image.shape[:2])
        crop = cv2.cvtColor(image[top : top + 128, left : left + 128], cv2.COLOR_BGR2RGB)
        return torch.from_numpy(crop).permute(2, 0, 1).float() / 255


def rows(
    run: Run, work: str, dataset: Dataset, target: float, workers: tuple = (), batch: int = imagenet.BATCH, **extra
) -> Iterator[Row]:
    """A row without workers, and one with a worker for each core."""
    for count in workers or (0, usable_cores()):
        same = {"shuffle": True, "num_workers": count, "persistent_workers": count > 0}
        results = run.race(
            [
                *stock(STOCK, dataset, run.device, batch, workers=[count], shuffle=True),
                ours(SWAPPED, dataset, run.device, batch, **same, **extra),
            ]
        )
        yield ratio(work, results, SWAPPED, STOCK, target)


def timm_training(run: Run) -> Iterator[Row]:
    from timm.data import create_transform

    yield from rows(run, "timm's training transform", ImageFolder(run.photos(), create_transform(224, True)), 1.8)


def try_and_size(run: Run) -> Iterator[Row]:
    dataset = TriesAndMeasures(run.photos(), imagenet.with_v1(imagenet.training))
    yield from rows(run, "a class with `try` and `.size`", dataset, 1.5)


def two_views(run: Run) -> Iterator[Row]:
    yield from rows(run, "two views", ImageFolder(run.photos(), TwoViews(imagenet.with_v1(imagenet.training))), 2)


def cached_opencv(run: Run) -> Iterator[Row]:
    yield from rows(run, "`cv2.imread` and its own crops, cache=True", OwnCrops(run.photos()), 3, cache=True)


if __name__ == "__main__":
    main(__doc__, timm_training, try_and_size, two_views, cached_opencv)
