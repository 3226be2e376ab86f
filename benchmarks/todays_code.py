"""Datasets as today's scripts write them, given to both loaders with the same arguments."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator

import cv2
import imagenet
import numpy as np
import torch
from harness import Row, Run, main, ratio
from PIL import Image, ImageFilter, ImageOps
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional, v2

from gpufeed.base.machine import usable_cores
from gpufeed.tools.bench.contenders import ours, stock

STOCK, SWAPPED = "stock loader", "swapped"
TWO = (2,)
TO_FLOATS = [v1.ToTensor(), v1.Normalize(imagenet.MEAN, imagenet.STD)]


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


class Blur:
    def __init__(self, p):
        self.p = p

    def __call__(self, image):
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2))) if random.random() < self.p else image


def solarize_at_times(image):
    return ImageOps.solarize(image) if random.random() < 0.2 else image


class TenViews:
    """DINO's recipe: two large crops and eight small ones."""

    def __init__(self):
        def view(size, scale, *own):
            jitter = v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
            crop = v1.RandomResizedCrop(size, scale, interpolation=v1.InterpolationMode.BICUBIC)
            return v1.Compose([crop, v1.RandomHorizontalFlip(), jitter, v1.RandomGrayscale(0.2), *own, *TO_FLOATS])

        self.views = [view(224, (0.4, 1), Blur(1)), view(224, (0.4, 1), Blur(0.1), solarize_at_times)]
        self.views += [view(96, (0.05, 0.4), Blur(0.5))] * 8

    def __call__(self, image):
        return [view(image) for view in self.views]


class Segments(Photos):
    def __init__(self, root, masks):
        super().__init__(root)
        self.masks = masks

    def __getitem__(self, index):
        image, mask = Image.open(self.paths[index]).convert("RGB"), Image.open(self.masks / f"{index}.png")
        region = v1.RandomResizedCrop.get_params(image, (0.3, 1), (3 / 4, 4 / 3))
        image = functional.resized_crop(image, *region, (224, 224))
        mask = functional.resized_crop(mask, *region, (224, 224), v1.InterpolationMode.NEAREST)
        if random.random() < 0.5:
            image, mask = functional.hflip(image), functional.hflip(mask)
        image = functional.normalize(functional.to_tensor(image), imagenet.MEAN, imagenet.STD)
        return image, torch.as_tensor(np.array(mask), dtype=torch.int64)


class Boxes(Photos):
    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        corners = torch.tensor([[0.1, 0.2, 0.6, 0.7], [0.4, 0.3, 0.9, 0.9]]) * torch.tensor(image.size * 2)
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
        return self.transform(image, {"boxes": boxes, "labels": torch.tensor([1, 2])})


def side_by_side(samples):
    return tuple(zip(*samples, strict=True))


def write_masks(paths, folder):
    """A palette PNG of a few regions for each photo."""
    folder.mkdir(exist_ok=True)
    for number, path in enumerate(paths):
        classes = Image.fromarray(np.random.default_rng(number).integers(0, 21, (4, 5), np.uint8))
        classes.resize(Image.open(path).size, Image.NEAREST).convert("P").save(folder / f"{number}.png")


def rows(
    run: Run,
    work: str,
    dataset: Dataset,
    target: float,
    workers: tuple = (),
    batch: int = imagenet.BATCH,
    cache: bool = False,
    **both,
) -> Iterator[Row]:
    """A row without workers, and one with a worker for each core."""
    for count in workers or (0, usable_cores()):
        same = {"shuffle": True, "num_workers": count, "persistent_workers": count > 0} | both
        results = run.race(
            [
                *stock(STOCK, dataset, run.device, batch, workers=[count], shuffle=True, **both),
                ours(SWAPPED, dataset, run.device, batch, cache=cache, **same),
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


def ten_views(run: Run) -> Iterator[Row]:
    work = "DINO's ten views, with a hand-written blur and solarize"
    yield from rows(run, work, ImageFolder(run.photos(), TenViews()), 2, TWO, batch=32)


def segmentation(run: Run) -> Iterator[Row]:
    paths = Photos(run.photos()).paths
    masks = run.kept(f"masks-{len(paths)}", functools.partial(write_masks, paths))
    yield from rows(run, "segmentation by `get_params` and functional calls", Segments(run.photos(), masks), 1.5, TWO)


def v2_with_boxes(run: Run) -> Iterator[Row]:
    steps = [v2.ToImage(), v2.RandomPhotometricDistort(p=0.5), v2.Resize((320, 320)), v2.RandomHorizontalFlip()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()]
    yield from rows(run, "v2 with boxes", Boxes(run.photos(), v2.Compose(steps)), 1.5, TWO, 16, collate_fn=side_by_side)


def lanczos(run: Run) -> Iterator[Row]:
    steps = [v1.Resize(256, v1.InterpolationMode.LANCZOS), v1.RandomCrop(256), v1.Lambda(lambda image: image)]
    dataset = ImageFolder(run.photos(), v1.Compose([*steps, v1.ToTensor(), v1.Normalize([0.5], [0.5])]))
    yield from rows(run, "Lanczos, a random crop and a `Lambda`", dataset, 1.8, TWO)


def small_resize(run: Run) -> Iterator[Row]:
    dataset = TriesAndMeasures(run.photos(), v1.Compose([v1.Resize((64, 64)), v1.ToTensor()]))
    yield from rows(run, "a class with `try`, `.size` and a small resize", dataset, 1.5, TWO)


def timm_script(run: Run) -> Iterator[Row]:
    from timm.data import create_dataset, create_transform
    from timm.data.loader import fast_collate

    steps = create_transform(224, True, interpolation="random", use_prefetcher=True)
    dataset, work = create_dataset("", str(run.photos()), transform=steps), "timm's `train.py` loader"
    yield from rows(run, work, dataset, 2, TWO, collate_fn=fast_collate, persistent_workers=False)


def cached_own_code(run: Run) -> Iterator[Row]:
    dataset = TriesAndMeasures(run.photos(), v1.Compose([v1.Resize(256), v1.RandomCrop(224), *TO_FLOATS]))
    yield from rows(run, "a class with `try` and a random crop, cache=True", dataset, 4, cache=True)


def cached_opencv(run: Run) -> Iterator[Row]:
    yield from rows(run, "`cv2.imread` and its own crops, cache=True", OwnCrops(run.photos()), 3, cache=True)


if __name__ == "__main__":
    main(
        __doc__,
        timm_training,
        try_and_size,
        two_views,
        ten_views,
        segmentation,
        v2_with_boxes,
        lanczos,
        small_resize,
        timm_script,
        cached_own_code,
        cached_opencv,
    )
