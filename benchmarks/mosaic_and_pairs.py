"""The example pipelines for YOLO's recipe and for super-resolution, against Datasets as people write them."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from harness import PIPELINES, Row, Run, into_page_cache, main, ratio
from imagenet import ALBUMENTATIONS
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

import gpufeed
from gpufeed.tools.bench import generated
from gpufeed.tools.bench.contenders import ours, stock

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

COCO_SHAPES = [(640, 480), (640, 427), (480, 640), (500, 375)]
PILLOW = "DataLoader + Pillow"


def write_yolo(root: Path, count: int) -> None:
    """With seven boxes for each image, as COCO has."""
    rng = np.random.default_rng(0)
    for path in generated.write_photos(root / "images", count, COCO_SHAPES):
        file = root / "labels" / path.relative_to(root / "images").with_suffix(".txt")
        file.parent.mkdir(parents=True, exist_ok=True)
        rows = np.hstack(
            [rng.integers(80, size=(7, 1)), rng.uniform(0.2, 0.8, (7, 2)), rng.uniform(0.05, 0.39, (7, 2))]
        )
        np.savetxt(file, rows, "%g")


class Mosaics(Dataset):
    """The example's steps on uint8 pixels, with the labels in memory.

    Its mosaic is cut to 640 pixels at once, which is the least work that albumentations can do for this recipe.
    """

    def __init__(self, root: Path) -> None:
        import albumentations as A

        paths = sorted((root / "images").rglob("*.jpg"))
        labels = (root / "labels" / path.relative_to(root / "images").with_suffix(".txt") for path in paths)
        self.images = [(str(path), np.loadtxt(file, np.float32)) for path, file in zip(paths, labels, strict=True)]
        steps = [
            A.Mosaic((2, 2), (640, 640), (640, 640), (0.25, 0.75), "contain", fill=114, p=1),
            A.Affine(scale=(0.5, 1.5), translate_percent=(-0.1, 0.1), keep_ratio=True, fill=114, p=1),
            A.HueSaturationValue(3, 70, 40, p=1),
            A.HorizontalFlip(),
        ]
        self.transform = A.Compose(steps, bbox_params=A.BboxParams("yolo", label_fields=["labels"], clip=True))

    def __len__(self):
        return len(self.images)

    def read(self, index):
        import cv2

        cv2.setNumThreads(0)  # as albumentations advises inside a DataLoader
        path, rows = self.images[index]
        return {"image": cv2.imread(path, cv2.IMREAD_COLOR_RGB), "bboxes": rows[:, 1:], "labels": rows[:, 0]}

    def __getitem__(self, index):
        others = [self.read(other) for other in random.choices(range(len(self)), k=3)]
        made = self.transform(**self.read(index), mosaic_metadata=others)
        image = torch.from_numpy(np.ascontiguousarray(made["image"].transpose(2, 0, 1)))
        boxes = torch.as_tensor(made["bboxes"], dtype=torch.float32).reshape(-1, 4)
        return image, boxes, torch.as_tensor(made["labels"]).long()


def padded(samples):
    images, boxes, labels = zip(*samples, strict=True)
    return torch.stack(images), {"boxes": pad_sequence(boxes, True), "labels": pad_sequence(labels, True, -1)}


def as_floats(batch):
    """After the workers, so that they send a quarter of the bytes."""
    return batch[0] / 255, batch[1]


def yolo(run: Run) -> Iterator[Row]:
    count = run.size(512, 32)
    into_page_cache(root := run.kept(f"yolo-{count}", lambda root: write_yolo(root, count)))
    paths = {"source.path": str(root / "labels"), "source.root": str(root / "images")}
    example = gpufeed.load(PIPELINES / "yolo.yaml", overrides=paths, device=run.device)
    size, shared = example.batch_size, {"shuffle": True, "drop_last": True}
    contenders = stock(ALBUMENTATIONS, Mosaics(root), run.device, size, collate_fn=padded, after=as_floats, **shared)
    for name, cache in ("streamed", False), ("cached", True):
        contenders.append(ours(name, example.dataset, run.device, size, cache=cache, **shared))
    results, work = run.race(contenders), f"YOLO at 640: mosaic, affine, colour, flip, batch {size}"
    yield ratio(work, results, "streamed", ALBUMENTATIONS, 2.5)
    yield ratio(work, results, "cached", ALBUMENTATIONS, 4)


def write_pairs(root: Path, count: int) -> None:
    """Each pair is linked under eight names, so that a pass has many batches."""
    for name in "low", "high":
        (root / name).mkdir()
    for number, path in enumerate(generated.write_photos(root / "photos", count, [(480, 480)])):
        with Image.open(path) as image:
            image.save(root / "high" / f"{number}.png", compress_level=1)
            image.reduce(4).save(root / "low" / f"{number}x4.png", compress_level=1)
        for copy in range(number + count, count * 8, count):
            os.link(root / "high" / f"{number}.png", root / "high" / f"{copy}.png")
            os.link(root / "low" / f"{number}x4.png", root / "low" / f"{copy}x4.png")


class Pairs(Dataset):
    """Opens both files, and converts only the crops."""

    def __init__(self, root: Path) -> None:
        self.files = [(root / "low" / f"{path.stem}x4.png", path) for path in sorted((root / "high").iterdir())]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        low, high = map(Image.open, self.files[index])
        left, top = random.randint(0, low.width - 48), random.randint(0, low.height - 48)
        box, mirror, turns = np.array([left, top, left + 48, top + 48]), random.choice([1, -1]), random.randrange(4)
        crops = (np.asarray(image.crop(tuple(box * scale))) for image, scale in ((low, 1), (high, 4)))
        return tuple(
            torch.from_numpy(np.rot90(crop[:, ::mirror], turns).transpose(2, 0, 1).copy()) / 255 for crop in crops
        )


def super_resolution(run: Run) -> Iterator[Row]:
    """People cut DIV2K into tiles of 480 pixels beforehand, as whole pictures would take the Dataset far longer."""
    count = run.size(64, 4)
    into_page_cache(root := run.kept(f"tiles-of-480-{count}", lambda root: write_pairs(root, count)))
    paths = {"source.root": str(root / "low"), "source.targets": str(root / "high")}
    example = gpufeed.load(PIPELINES / "super_resolution.yaml", overrides=paths, device=run.device)
    contenders = stock(PILLOW, Pairs(root), run.device, example.batch_size, shuffle=True)
    contenders.append(ours("cached", example.dataset, run.device, example.batch_size, shuffle=True, cache=True))
    work = f"×4 from PNG tiles of 480: crop 48, flip, turn, batch {example.batch_size}"
    yield ratio(work, run.race(contenders), "cached", PILLOW, 10)


if __name__ == "__main__":
    main(__doc__, yolo, super_resolution)
