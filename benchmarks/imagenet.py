"""The ImageNet recipes as each library's users write them."""

from __future__ import annotations

import os
from pathlib import Path

import torch
from harness import Run
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.tools.bench.contenders import stock
from gpufeed.tools.bench.timing import Contender

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

BATCH = 64
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
V1, V2, ALBUMENTATIONS = "stock, torchvision v1", "stock, torchvision v2", "stock, albumentations"


def training(library):
    """gpufeed's transforms and both of torchvision's have the same names."""
    return [library.RandomResizedCrop(224), library.RandomHorizontalFlip()]


def resized_training(library):
    return [library.Resize(256), *training(library)]


def policy(library):
    """A current recipe. Its erasing is moved behind the normalising."""
    steps = [library.ColorJitter(0.4, 0.4, 0.4, 0.1), library.TrivialAugmentWide(), library.RandomErasing(0.25)]
    return [*training(library), *steps]


def resized_policy(library):
    return [library.Resize(256), *policy(library)]


def validation(library):
    return [library.Resize(256), library.CenterCrop(224)]


def normalised(recipe, library, *scaling) -> list:
    """The steps, with what makes normalised floats. Each library erases after that."""
    steps = recipe(library)
    at = len(steps) - isinstance(steps[-1], library.RandomErasing)
    return [*steps[:at], *scaling, library.Normalize(MEAN, STD), *steps[at:]]


def pipeline(root: Path, recipe) -> Pipeline:
    return Pipeline(sources.ImageFolder(root), normalised(recipe, T))


def with_v1(recipe) -> v1.Compose:
    return v1.Compose(normalised(recipe, v1, v1.ToTensor()))


def with_v2(recipe) -> v2.Compose:
    """On uint8 tensors, which is what torchvision recommends for speed."""
    return v2.Compose([v2.PILToTensor(), *normalised(recipe, v2, v2.ToDtype(torch.float32, scale=True))])


def torchvision_loaders(run: Run, root: Path, recipe, **arguments) -> list[Contender]:
    return [
        *stock(V1, ImageFolder(root, with_v1(recipe)), run.device, BATCH, shuffle=True, **arguments),
        *stock(V2, ImageFolder(root, with_v2(recipe)), run.device, BATCH, shuffle=True, **arguments),
    ]


class AlbumentationsFolder(ImageFolder):
    """The training recipe, with OpenCV's decoder."""

    def __init__(self, root: Path) -> None:
        import albumentations as A
        from albumentations.pytorch import ToTensorV2

        steps = [A.RandomResizedCrop((224, 224)), A.HorizontalFlip(), A.Normalize(MEAN, STD), ToTensorV2()]
        super().__init__(root, A.Compose(steps))

    def __getitem__(self, index):
        import cv2

        cv2.setNumThreads(0)  # as albumentations advises inside a DataLoader
        path, label = self.samples[index]
        return self.transform(image=cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB))["image"], label
