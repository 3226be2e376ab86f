"""Small images that are held in memory."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from harness import Row, Run, main, ratio
from imagenet import MEAN, STD, V1, V2
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision.datasets import MNIST
from torchvision.transforms import v2

from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.tools.bench import generated
from gpufeed.tools.bench.contenders import ours, stock


class LikeCifar(Dataset):
    """What torchvision's CIFAR10 does with its array."""

    def __init__(self, images, labels, transform):
        self.images, self.labels, self.transform = images, labels.tolist(), transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def augmentation(library):
    return [library.RandomCrop(32, padding=4), library.RandomHorizontalFlip()]


def cifar_pipeline(images: np.ndarray, labels: np.ndarray) -> Pipeline:
    source = sources.Arrays({"image": {"data": images, "kind": "image", "layout": "NHWC"}, "label": labels})
    return Pipeline(source, [*augmentation(T), T.Normalize(MEAN, STD)])


def cifar(run: Run) -> Iterator[Row]:
    images, labels = generated.small_images(run.size(50_000, 512))
    recipes = {
        V1: v1.Compose([*augmentation(v1), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
        V2: v2.Compose([v2.PILToTensor(), *augmentation(v2), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)]),
    }
    contenders = []
    for name, recipe in recipes.items():
        contenders += stock(name, LikeCifar(images, labels, recipe), run.device, 256, shuffle=True)
    results = run.race([*contenders, ours("Pipeline", cifar_pipeline(images, labels), run.device, 256, shuffle=True)])
    for name in recipes:
        yield ratio("32×32: pad 4, crop, flip, normalise, batch 256", results, "Pipeline", name, 12)


def write_mnist(root: Path, count: int) -> None:
    images, labels = generated.small_images(count, side=28)
    (raw := root / "MNIST" / "raw").mkdir(parents=True)
    for part in "train", "t10k":
        for name, array in ("images-idx3", images[..., 0]), ("labels-idx1", labels.astype(np.uint8)):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (raw / f"{part}-{name}-ubyte").write_bytes(header + array.tobytes())


def mnist(run: Run) -> Iterator[Row]:
    count = run.size(60_000, 128)
    root = run.kept(f"mnist-{count}", lambda root: write_mnist(root, count))
    dataset = MNIST(root, transform=v1.Compose([v1.ToTensor(), v1.Normalize((0.1307,), (0.3081,))]))
    swapped = ours("swapped MNIST", dataset, run.device, 64, shuffle=True)
    results = run.race([*stock(V1, dataset, run.device, 64, shuffle=True), swapped])
    yield ratio("MNIST: ToTensor, Normalize, batch 64", results, swapped.name, V1, 80)


if __name__ == "__main__":
    main(__doc__, cifar, mnist)
