"""What a translation has to keep beyond one step's pixels: seeds, effects, ranges, ties, streams and masks."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1
from torchvision.transforms import v2

import gpufeed
from gpufeed.swap.translate import steps_of
from tests.support.swapping import Stored, assert_same, photo

A = pytest.importorskip("albumentations")
ToTensorV2 = pytest.importorskip("albumentations.pytorch").ToTensorV2

LEVEL = 1 / 255
NEAREST = v1.InterpolationMode.NEAREST


def whole(dataset, kind=gpufeed.DataLoader, **arguments):
    torch.manual_seed(0)
    return next(iter(kind(dataset, len(dataset), **arguments)))


def seeded_through_its_state():
    compose = A.Compose([A.RandomCrop(16, 16), A.HorizontalFlip()])
    compose.set_random_state(np.random.default_rng(3), random.Random(3))
    return compose


@pytest.mark.parametrize(
    "make",
    [
        lambda: A.Compose([A.RandomCrop(16, 16), A.HorizontalFlip()], seed=7),
        lambda: A.Compose([A.OneOf([A.InvertImg(), A.Transpose()]), A.Resize(9, 9), ToTensorV2()], seed=0),
        lambda: A.Compose([A.InvertImg(p=1)], p=0.5, seed=1),
        seeded_through_its_state,
    ],
)
def test_a_transform_with_its_own_seed_gives_its_own_draws(make):
    ours, theirs = (Stored(make(), "array", 12, (30, 30)) for _ in range(2))
    assert_same(whole(ours), whole(theirs, data.DataLoader), LEVEL)


def test_a_seed_does_not_matter_where_nothing_is_drawn():
    dataset = Stored(A.Compose([A.Resize(9, 9), A.Normalize()], seed=7), "array")
    assert gpufeed.DataLoader(dataset).explain().accelerated == ("gather", "transforms")


class CalledForItsEffect(Stored):
    def __getitem__(self, index):
        image = v1.functional.to_tensor(Image.fromarray(self.images[index]))
        self.transform(image)
        return image


class ReturnsBoth(Stored):
    def __getitem__(self, index):
        image = v1.functional.to_tensor(Image.fromarray(self.images[index]))
        return image, self.transform(image)


@pytest.mark.parametrize("kind", [CalledForItsEffect, ReturnsBoth])
@pytest.mark.parametrize(
    "transform",
    [
        v1.Normalize(0.5, 0.5, inplace=True),
        v1.Compose([v1.CenterCrop(20), v2.Normalize([0.5], [0.5], inplace=True), v1.Resize(8)]),
        v1.RandomErasing(1, (1, 1), value=1, inplace=True),
    ],
    ids=["alone", "on a view", "erasing"],
)
def test_a_step_that_works_in_place_changes_the_image_that_it_was_given(kind, transform):
    assert_same(whole(kind(transform)), whole(kind(transform), data.DataLoader), LEVEL)


@pytest.mark.parametrize(
    "first",
    [
        [v1.ToTensor(), v1.Normalize(0.45, 0.22)],
        [v2.ToImage(), v2.ToDtype(torch.float32)],
        [v1.ToTensor(), v1.Pad(20, fill=-3.0)],
        [v1.ToTensor(), v1.RandomApply([v1.Normalize(0.45, 0.22)], 0.999999)],
    ],
    ids=["normalised", "unscaled", "padded", "by chance"],
)
@pytest.mark.parametrize(
    "step",
    [
        v1.ColorJitter(hue=(0.1, 0.1)),
        v2.ColorJitter(hue=(0.1, 0.1)),
        v1.ColorJitter(contrast=(1.4, 1.4)),
        v2.ColorJitter(saturation=(0.5, 0.5)),
        v1.GaussianBlur(3, 1),
        v2.GaussianNoise(sigma=0),
        v1.RandomRotation((30, 30), v1.InterpolationMode.BILINEAR),
        v1.Grayscale(),
    ],
    ids=lambda step: type(step).__name__,
)
def test_floats_beyond_black_and_white(first, step):
    dataset = Stored(v1.Compose([*first, step]), size=(24, 30))
    theirs = whole(dataset, data.DataLoader)
    assert_same(whole(dataset), theirs, LEVEL * max(float(theirs.abs().max()), 1))


@pytest.mark.parametrize(("white", "fast"), [(1, True), (255, False)])
def test_stored_floats_are_looked_at_where_a_step_clips_them(white, fast):
    blur = A.MotionBlur((3, 3), allow_shifted=False, angle_range=(0, 0), direction_range=(0, 0), p=1)
    dataset = Stored(A.Compose([blur]), "array")
    dataset.images = (dataset.images * (white / 255)).astype(np.float32)
    assert bool(gpufeed.DataLoader(dataset).explain().accelerated) == fast
    assert_same(whole(dataset), whole(dataset, data.DataLoader), LEVEL)


@pytest.mark.parametrize("size", [(101, 150), (40, 31), (30, 30), (33, 21)])
@pytest.mark.parametrize("form", ["pillow", "tensor"])
def test_quarter_turns_pick_the_librarys_pixels(size, form):
    steps = [v1.RandomRotation((angle, angle), expand=wider) for angle in (90, -90, 180) for wider in (False, True)]
    steps += [v2.RandomAffine((angle, angle)) for angle in (90, 270)]
    steps += [v1.RandomAffine(0, scale=(0.5, 0.5))] * (form == "pillow")
    for step in steps:
        dataset = Stored(v1.Compose([step, v1.PILToTensor()] if form == "pillow" else [step]), form, 1, size)
        assert_same(whole(dataset), whole(dataset, data.DataLoader))


@pytest.mark.parametrize(
    ("plain", "longer"),
    [
        ([v1.RandomCrop(9)], [v1.Grayscale(3), v1.Pad(0), v1.RandomCrop(9)]),
        ([v1.RandomCrop(9), v1.RandomVerticalFlip()], [v1.RandomCrop(9), v1.Grayscale(3), v1.RandomVerticalFlip()]),
        ([v1.RandomApply([v1.RandomCrop(30, 9)])], [v1.RandomApply([v1.Grayscale(3), v1.RandomCrop(30, 9)])]),
        ([v1.RandomResizedCrop(30)], [v1.RandomResizedCrop(30, interpolation=NEAREST)]),
    ],
    ids=["before", "between", "inside", "interpolation"],
)
def test_a_fixed_step_shifts_no_draw(plain, longer):
    first, second = (
        whole(Stored(v1.Compose([*steps, v1.Grayscale(), v1.ToTensor()]), count=16, size=(30, 30)), seed=0)
        for steps in (plain, longer)
    )
    assert_same(first, second, 8 * LEVEL)


class SharesAFlip(Stored):
    def __getitem__(self, index):
        image = self.transform(torch.from_numpy(self.images[index]).permute(2, 0, 1))
        return image, self.invert(image), self.transform(image)

    invert = v1.Compose([v1.Grayscale(3), v1.CenterCrop(20)])


def test_images_that_branch_after_a_random_step_share_its_draw():
    dataset = SharesAFlip(v1.RandomHorizontalFlip(), count=32, size=(20, 20))
    once, grey, twice = whole(dataset, engine="resident")
    assert torch.equal(SharesAFlip.invert(once), grey)
    assert 0 < sum(map(torch.equal, once, twice)) < 32


def test_the_steps_of_a_compose():
    steps = [v1.RandomCrop(9), v1.Lambda(lambda image: image), v1.Resize(5), v1.ToTensor(), v1.Normalize(0, 1)]
    assert steps_of(v1.Compose([*steps[:2], v2.Compose(steps[2:4]), torch.nn.Sequential(steps[4])])) == steps
    by_chance = A.Compose([A.Blur()], p=0.5)
    assert steps_of(A.Compose([by_chance])) == [by_chance]


class ThroughNumpy(data.Dataset):
    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 2

    def __getitem__(self, index):
        values = Image.fromarray(np.array(Image.open(self.path)))
        return np.array(values.convert("L")), np.array(values.convert("RGB"))


@pytest.mark.parametrize("mode", ["P", "L", "RGB", "RGBA", "CMYK", "1", "I;16"])
def test_pixels_that_went_through_numpy_have_lost_their_palette_and_mode(mode, tmp_path):
    path = tmp_path / "picture.tiff"
    image = Image.fromarray(photo(12, 12))
    (image.convert("L") if mode == "I;16" else image).convert(mode).save(path)
    assert_same(whole(ThroughNumpy(path)), whole(ThroughNumpy(path), data.DataLoader))
