"""What a translation has to keep beyond one step's pixels: seeds, effects, ranges, ties, streams and masks."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import gpufeed
from gpufeed.swap import NotRecognised
from gpufeed.swap.translate import steps_of, transform_classes, translate, translate_steps
from tests.support.swapping import Stored, assert_same, made, photo, traced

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


def test_the_steps_of_a_compose_and_any_tail_of_them():
    steps = [v1.RandomCrop(9), v1.Lambda(lambda image: image), v1.Resize(5), v1.ToTensor(), v1.Normalize(0, 1)]
    assert steps_of(v1.Compose([*steps[:2], v2.Compose(steps[2:4]), torch.nn.Sequential(steps[4])])) == steps
    by_chance = A.Compose([A.Blur()], p=0.5)
    assert steps_of(A.Compose([by_chance])) == [by_chance]
    image = traced(photo(20, 20)[None], "pillow")
    with pytest.raises(NotRecognised, match="Lambda"):
        translate_steps(steps[1:], image)
    assert translate_steps(steps[2:], image)[0].steps == translate(v1.Compose(steps[2:]), image).steps
    assert {v1.ToTensor, v2.Compose, A.Compose, ToTensorV2} <= set(transform_classes())


IMAGES = np.stack([photo(33, 42, seed) for seed in range(3)])
MASKS = np.random.default_rng(0).integers(1, 9, (3, 33, 42), np.uint8)


@pytest.mark.parametrize(
    "masks", [MASKS, MASKS.astype(np.float32), np.stack([MASKS] * 2, 3)], ids=["ids", "float", "two"]
)
@pytest.mark.parametrize(
    "steps",
    [
        [A.Resize(27, 30), A.Normalize(), ToTensorV2()],
        [A.LongestMaxSize(30), A.PadIfNeeded(36, 36, fill=9, fill_mask=255), ToTensorV2(transpose_mask=True)],
        [A.OneOf([A.HorizontalFlip(p=0.1)], p=1), A.Blur((3, 3), p=1), A.CenterCrop(20, 21), A.Transpose(p=1)],
        [A.ToGray(p=1), A.PadIfNeeded(40, 50, border_mode=4), A.InvertImg(p=1)],
    ],
)
def test_a_mask_moves_as_albumentations_moves_it(steps, masks):
    compose = A.Compose(steps)
    theirs = data.default_collate([compose(image=image, mask=mask) for image, mask in zip(IMAGES, masks, strict=True)])
    image, mask = made(translate_steps([compose], traced(IMAGES), [traced(masks)], by_keyword=True), 3)
    assert_same(image, theirs["image"], LEVEL / 0.22)
    assert_same(mask, theirs["mask"])


@pytest.mark.parametrize("form", ["pillow", "tensor"])
@pytest.mark.parametrize(
    "steps",
    [
        [v2.Resize((27, 30)), v2.Grayscale(), v2.RandomHorizontalFlip(1)],
        [v2.Resize((27, 30), NEAREST), v2.Pad(3, 7), v2.ColorJitter((1.2, 1.2))],
        [v2.Resize(20, v2.InterpolationMode.NEAREST_EXACT), v2.CenterCrop(28)],
        [v2.RandomPerspective(0, 1), v2.RandomSolarize(9, 1)],
        [v2.RandomRotation((20, 20), fill={tv_tensors.Mask: 255, "others": (1, 2, 3)})],
        [v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, True), v2.Pad(1)],
    ],
)
def test_a_mask_moves_as_torchvision_moves_it(steps, form):
    compose = v2.Compose([*steps, v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()])
    given = map(Image.fromarray if form == "pillow" else v2.ToImage(), IMAGES)
    theirs = data.default_collate(list(map(compose, given, map(tv_tensors.Mask, MASKS))))
    image, mask = made(translate_steps([compose], traced(IMAGES, form, "Image"), [traced(MASKS, "tensor", "Mask")]), 3)
    assert_same(image, theirs[0], LEVEL)
    assert_same(mask, theirs[1])


def test_a_mask_gets_its_images_draws():
    ids = np.repeat(MASKS, 20, axis=0)
    compose = A.Compose(
        [
            A.Blur((3, 3), p=1e-9),
            A.OneOf([A.Sequential([A.ToGray(p=0.5), A.VerticalFlip()], p=0.5), A.HorizontalFlip()], p=0.9),
            A.RandomResizedCrop((20, 20), interpolation=0),
            A.RandomRotate90(),
        ]
    )
    image, mask = made(translate_steps([compose], traced(np.stack([ids] * 3, 3)), [traced(ids)], by_keyword=True), 60)
    assert torch.equal(image[..., 0], mask)
    assert len(mask.unique(dim=0)) > 50


@pytest.mark.parametrize(
    ("step", "mask"),
    [
        (A.Resize(9, 9, mask_interpolation=1), traced(MASKS)),
        (A.PadIfNeeded(50, 50, fill_mask=-1), traced(MASKS)),
        (v2.RandAugment(), traced(MASKS, "tensor", "Mask")),
        (v2.Pad(1, (1, 2, 3)), traced(MASKS, "tensor", "Mask")),
        (v2.Resize(9), traced(MASKS, "tensor")),
    ],
)
def test_what_a_library_does_otherwise_to_a_mask_is_not_translated(step, mask):
    by_keyword = mask.form == "array"
    with pytest.raises(NotRecognised):
        translate_steps([step], traced(IMAGES, mask.form), [mask], by_keyword)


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
