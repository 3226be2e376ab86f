"""What timm's `create_transform` builds, against timm itself."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1

from gpufeed.primitives.base import flattened
from gpufeed.swap.translate import transform_classes, translate
from gpufeed.swap.values import TracedImage
from tests.support.distributions import assert_distributed_alike, assert_shares
from tests.support.pixels import executed, geometry, lowered
from tests.support.swapping import Stored, assert_alike_in_distribution, assert_like_stock

timm = pytest.importorskip("timm.data")

LEVEL, COUNT = 1 / 255, 1000
PLAIN = {"mean": (0, 0, 0), "std": (1, 1, 1)}


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def drawn(transform, height=60, width=90, count=COUNT):
    """The primitives for some RGB images."""
    steps = translate(transform, TracedImage(None, "pillow", "HWC", 3)).steps
    return lowered(steps, geometry(count, height, width))[0]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"interpolation": "bicubic", "crop_pct": 0.95},
        {"interpolation": "nearest", "crop_mode": "squash"},
        {"crop_mode": "border", "crop_pct": 0.9, "mean": (0.2, 0.4, 0.6)},
        {"input_size": (3, 40, 70), "interpolation": "bicubic"},
        {"crop_border_pixels": 7},
        {"use_prefetcher": True},
        {"is_training": True, "no_aug": True, "interpolation": "random"},
        {"is_training": True, "scale": (1, 1), "ratio": (1.25, 1.25), "hflip": 1, "color_jitter": None},
    ],
    ids=str,
)
def test_recipes_that_draw_nothing_give_timms_batches(arguments):
    assert_like_stock(Stored(timm.create_transform(**{"input_size": 64, **PLAIN, **arguments})), True, LEVEL / 2)


@pytest.mark.parametrize("last", [timm.transforms.ToNumpy(), timm.transforms.ToTensor(), timm.MaybePILToTensor()])
def test_conversions_are_bit_identical(last):
    assert_like_stock(Stored(v1.Compose([timm.CenterCropOrPad((101, 113), 9), last])), fast=True)
    assert type(last) in transform_classes()


def test_tensors_pass_through_the_conversions():
    assert_like_stock(Stored(timm.create_transform(64, normalize=False), "tensor"), True, LEVEL)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"interpolation": "random", "color_jitter_prob": 0.5, "grayscale_prob": 0.2, "gaussian_blur_prob": 0.3},
        {"train_crop_mode": "rkrc", "vflip": 0.5},
        {"train_crop_mode": "rkrr", "interpolation": "random"},
    ],
    ids=str,
)
def test_training_recipes_match_in_distribution(arguments):
    transform = timm.create_transform(16, True, **PLAIN, **arguments)
    assert_alike_in_distribution(Stored(transform, count=400, size=(20, 24)))


@pytest.mark.parametrize("size", [(60, 90), (10, 200)])
def test_crops_and_filters_are_drawn_as_timm_draws_them(size):
    theirs, image = timm.RandomResizedCropAndInterpolation(8, interpolation="random"), Image.new("RGB", size[::-1])
    windows = [branch.steps[0] for branch in flattened(drawn(theirs, *size))]
    assert [window.interpolation for window in windows] == ["bilinear", "bicubic"]
    assert_shares([len(window.source) for window in windows], [1, 1])
    expected = [theirs.get_params(image, theirs.scale, theirs.ratio) for _ in range(COUNT)]
    assert_distributed_alike(np.concatenate([window.source for window in windows]), expected)


@pytest.mark.parametrize("by_area", [False, True])
def test_sizes_that_keep_the_ratio_are_drawn_as_timm_draws_them(by_area):
    arguments = 0.6, (0.5, 1.2), by_area, 0.4, (0.6, 1.1)
    theirs, image = timm.ResizeKeepRatio((50, 40), 0.3, "bilinear", *arguments), Image.new("RGB", (90, 60))
    expected = [theirs.get_params(image, (50, 40), 0.3, *arguments) for _ in range(COUNT)]
    assert_distributed_alike(drawn(theirs)[0].scaled, expected)


@pytest.mark.parametrize("size", [(3, 7), (6, 4)])
def test_a_random_crop_or_pad_gives_each_of_timms_results(size):
    theirs, x = timm.RandomCropOrPad(size, 200), torch.arange(60, dtype=torch.uint8).view(3, 4, 5)
    ours = torch.stack(executed(drawn(theirs, 4, 5, 300), x.expand(300, -1, -1, -1), "native"))
    found, counts = ours.unique(dim=0, return_counts=True)
    assert torch.equal(found, torch.stack([theirs(x) for _ in range(100)]).unique(dim=0))
    assert_shares(counts.numpy(), [1] * 6)
