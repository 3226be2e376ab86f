"""Datasets of which little or nothing can be taken over, given to both loaders with the same arguments."""

from __future__ import annotations

import functools
import io
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path

import imagenet
import numpy as np
import torch
from harness import Row, Run, main
from PIL import Image
from todays_code import Photos, TriesAndMeasures, rows
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

FLOOR = 0.95


class OverASlowNetwork(Photos):
    def __getitem__(self, index):
        time.sleep(0.02)
        return self.transform(Image.open(io.BytesIO(Path(self.paths[index]).read_bytes())).convert("RGB"))


class LooksAtTheResult(Photos):
    def __getitem__(self, index):
        image = self.transform(Image.open(self.paths[index]).convert("RGB"))
        return image - image.mean()


class TinyImages(Dataset):
    def __init__(self, count):
        self.images = np.random.default_rng(0).integers(0, 256, (count, 28, 28), np.uint8)
        self.transform = transforms.Compose([transforms.ToTensor(), transforms.Lambda(torch.flatten)])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index]))


class NoisyRows(Dataset):
    def __init__(self, count):
        self.rows = torch.rand(count, 16)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + torch.randn(16)


class Decoded(Dataset):
    """It counts its reads, so its code has to run for each sample."""

    reads = 0

    def __init__(self, count, side, transform):
        self.images = np.random.default_rng(0).integers(0, 256, (256, side, side, 3), np.uint8)
        self.count, self.transform = count, transform

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads += 1
        return self.transform(image=self.images[index % len(self.images)])["image"]


class SmallFiles(Photos):
    def __init__(self, folder, transform):
        self.paths, self.transform = sorted(map(str, folder.iterdir())), transform

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index])), random.random()


def write_small_files(ending, shape, count, folder):
    folder.mkdir(exist_ok=True)
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{number}.{ending}")


def small_files(run: Run) -> Iterator[Row]:
    count, steps = run.size(4000, 256), transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor()])
    for work, ending, shape, arguments in (
        ("grey PNGs at batch 1", "png", (128, 128), {"batch": 1}),
        ("small uncompressed files, cache=True", "bmp", (32, 32, 3), {"cache": True}),
    ):
        folder = run.kept(f"small-{ending}-{count}", functools.partial(write_small_files, ending, shape, count))
        yield from rows(run, work, SmallFiles(folder, steps), FLOOR, **arguments)


def own_code(run: Run) -> Iterator[Row]:
    recipe = imagenet.with_v1(imagenet.training)
    yield from rows(run, "20 ms for each read", OverASlowNetwork(run.photos(), recipe), FLOOR, (8,), batch=8)
    yield from rows(run, "code that looks at each result", LooksAtTheResult(run.photos(), recipe), FLOOR)
    yield from rows(run, "28×28 images and a last Lambda", TinyImages(run.size(60_000, 256)), FLOOR)
    yield from rows(run, "rows with noise", NoisyRows(run.size(200_000, 256)), FLOOR)


def cheap_steps(run: Run) -> Iterator[Row]:
    import albumentations as A
    from albumentations.pytorch import ToTensorV2

    for side, steps in (
        (32, [A.RandomCrop(28, 28), A.HorizontalFlip(), A.Normalize()]),
        (256, [A.Resize(128, 128)]),
        (256, [A.RandomGamma()]),
        (256, [A.RandomGamma(), A.Normalize()]),
    ):
        work = f"{side}×{side} arrays: {', '.join(type(step).__name__ for step in steps)}"
        yield from rows(run, work, Decoded(run.size(20_000, 256), side, A.Compose([*steps, ToTensorV2()])), FLOOR)


def small_batches(run: Run) -> Iterator[Row]:
    recipe = imagenet.with_v1(imagenet.validation)
    for kind in ImageFolder, TriesAndMeasures:
        for batch in 1, 2, 4:
            yield from rows(run, f"{kind.__name__} at batch {batch}", kind(run.photos(), recipe), FLOOR, batch=batch)


if __name__ == "__main__":
    main(__doc__, own_code, cheap_steps, small_batches, small_files)
