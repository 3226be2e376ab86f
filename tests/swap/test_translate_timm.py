"""What timm's `create_transform` builds, against timm itself."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1

from gpufeed.base.rng import Draws
from gpufeed.primitives.base import flattened
from gpufeed.swap import NotRecognised
from gpufeed.swap.translate import translate
from gpufeed.swap.translate.timm_policies import AMOUNTS
from gpufeed.swap.values import TracedImage
from tests.support.distributions import assert_distributed_alike, assert_images_distributed_alike, assert_shares
from tests.support.pixels import executed, geometry, levels, lowered
from tests.support.swapping import Stored, assert_alike_in_distribution, assert_like_stock, photo

timm = pytest.importorskip("timm.data")
policies = timm.auto_augment

LEVEL, COUNT = 1 / 255, 1000
PLAIN = {"mean": (0, 0, 0), "std": (1, 1, 1)}


@pytest.fixture(autouse=True)
def seeded():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def drawn(transform, height=60, width=90, count=COUNT, channels=3):
    """The primitives for some Pillow images."""
    steps = translate(transform, TracedImage(None, "pillow", "HWC", channels)).steps
    return lowered(steps, geometry(count, height, width, channels=channels))[0]


def both(transform, image, count, route="native"):
    """Our results and timm's, for one Pillow image."""
    x = v1.PILToTensor()(image).expand(count, -1, -1, -1)
    ours = executed(drawn(transform, *x.shape[2:], count, x.shape[1]), x, route)
    theirs = [transform(image) for _ in range(count)]
    return torch.stack(ours), torch.stack(list(map(timm.MaybePILToTensor(), theirs)))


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


def test_tensors_pass_through_the_conversions():
    assert_like_stock(Stored(timm.create_transform(64, normalize=False), "tensor"), True, LEVEL)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"interpolation": "random", "color_jitter_prob": 0.5, "grayscale_prob": 0.2, "gaussian_blur_prob": 0.3},
        {"train_crop_mode": "rkrc", "vflip": 0.5},
        {"train_crop_mode": "rkrr", "interpolation": "random"},
        {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25, "re_mode": "pixel"},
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


def test_every_operation_of_timms_has_an_amount():
    assert AMOUNTS.keys() == policies.NAME_TO_OP.keys()


@pytest.mark.parametrize("name", sorted(AMOUNTS.keys() - {"GaussianBlurRand"}))
def test_each_operation_gives_timms_pixels_with_either_sign(name):
    for magnitude, interpolation, mode in [(9, 3, "RGB"), (3, 2, "RGB"), (10, 3, "L"), (5.5, 0, "RGB"), (17, 2, "L")]:
        hparams = {"img_mean": (124, 116, 9)[: len(mode)], "translate_const": 15, "interpolation": interpolation}
        operation = policies.AugmentOp(name, 1, magnitude, hparams | {"magnitude_max": 20})
        for route in "native", "torch":
            ours, theirs = (
                one.unique(dim=0) for one in both(operation, Image.fromarray(photo(30, 37)).convert(mode), 16, route)
            )
            distances = np.array([[levels(own, other) for other in theirs] for own in ours])
            assert max(distances.min(0).max(), distances.min(1).max()) < 0.4, (magnitude, route)


@pytest.mark.parametrize(
    "policy",
    [
        *("rand-m9-mstd0.5-inc1", "rand-m7-n3-p0.9", "rand-m14-mmax20-mstd101-n1-p1", "rand-mstd3-n4-tweights"),
        *("rand-m8-t3aw", "originalr-mstd0.5", "v0", "3a"),
    ],
)
def test_policies_match_in_distribution(policy):
    make = policies.rand_augment_transform if policy.startswith("rand") else policies.auto_augment_transform
    transform = make(policy, {"translate_const": 7, "img_mean": (124, 116, 104)})
    assert_images_distributed_alike(*both(transform, Image.fromarray(photo(16, 20)), 1500))


def test_weighted_operations_are_picked_without_replacement():
    transform = policies.rand_augment_transform("rand-n2-p1", transforms={"Invert": 5, "Rotate": 3, "Equalize": 1})
    step = translate(transform, TracedImage(None, "pillow", "HWC", 3)).steps[0].transforms[0]
    pairs, counts = np.unique(step._picks(Draws(0, np.arange(3000))), axis=0, return_counts=True)
    weights = transform.choice_weights
    assert_shares(counts, [weights[first] * weights[second] / (1 - weights[first]) for first, second in pairs])
    assert len(pairs) == 6


@pytest.mark.parametrize(("mode", "count"), [("const", 1), ("rand", 3), ("pixel", 2)])
def test_erasing_matches_in_distribution(mode, count):
    erasing = timm.random_erasing.RandomErasing(0.7, mode=mode, max_count=count, device="cpu")
    ours, theirs = both(v1.Compose([v1.ToTensor(), erasing]), Image.new("RGB", (20, 16), "white"), 1500)
    assert_images_distributed_alike(ours, theirs)
    assert_distributed_alike(*((images != 1).sum((1, 2, 3)).numpy() for images in (ours, theirs)))


def edited(change):
    transform = policies.rand_augment_transform("rand-m9")
    change(transform.ops[3])
    return transform


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (policies.augment_and_mix_transform("augmix-m5"), "AugMixAugment has no translation"),
        (policies.rand_augment_transform("rand", {"interpolation": Image.Resampling.LANCZOS}), "`filters`"),
        (policies.rand_augment_transform("rand", {"img_mean": (128,)}), "for 3 channels"),
        (edited(lambda op: setattr(op, "aug_fn", policies.invert)), "Rotate was replaced"),
        (edited(lambda op: op.kwargs.update(fillcolor=(0, 0, 0))), "differ in their fill"),
        (timm.RandomResizedCropAndInterpolation(8, interpolation="hamming"), "hamming"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_equal_is_refused(transform, cause):
    with pytest.raises(NotRecognised, match=cause):
        drawn(transform)
