"""Whole loaders over large and odd files: the default backend must give what the reference gives."""

import random

import numpy as np
import pytest
import torch
from PIL import Image

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.base.nested import tensors_in
from tests.support.swapping import photo

SIDE = 258  # so that a single plane counts as large
FLIPS = [T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.RandomRotate90()]
STEPS = [
    *FLIPS * 3,
    T.Resize(262),
    T.Resize((260, 270), "bicubic"),
    T.Resize(270, "nearest"),
    T.RandomCrop(SIDE, padding=3, pad_if_needed=True),
    T.RandomRotation(20),
    T.ColorJitter(0.3, 0.3),
    T.Blur(),
    T.RandomErasing(),
    T.Normalize([0.5], [0.25]),
    T.RandomApply([T.GaussianBlur(3)]),
    T.RandomChoice([T.RandomRotate90(), T.RandomResizedCrop(SIDE)]),
]
SQUARES = [T.RandomResizedCrop(SIDE), T.Resize((SIDE, SIDE), antialias=False), T.CenterCrop(SIDE)]
WAYS = [{}, {"cache": True}, {"cache": True, "memory_budget": 500_000}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """JPEGs that EXIF turns, a grey one and a 16-bit PNG, each with a mask."""
    root = tmp_path_factory.mktemp("large")
    for folder in ("images", "masks"):
        (root / folder).mkdir()
    for number, orientation in enumerate([1, 3, 6, 1, 1]):
        pixels, exif = photo(262 + 5 * number, 290 - 4 * number, number), Image.Exif()
        exif[0x0112] = orientation
        if number == 4:
            Image.fromarray(pixels[..., 0].astype(np.uint16) * 257).save(root / "images" / "4.png")
        else:
            image = Image.fromarray(pixels[..., 0] if number == 3 else pixels)
            image.save(root / "images" / f"{number}.jpg", exif=exif)
        mask = (pixels[..., 1].T if orientation == 6 else pixels[..., 1]) // 64
        Image.fromarray(mask).save(root / "masks" / f"{number}.png")
    return root


def source_of(kind, root):
    if kind == "masks":
        return sources.Segmentation(root / "images", root / "masks")
    if kind == "floats":
        return [(photo(270, 280 + number, number) / np.float32(255), number) for number in range(5)]
    return sources.ImageFolder(root / "images", mode=kind)


def two_epochs(pipeline, **arguments):
    with gpufeed.DataLoader(pipeline, 3, True, device="cpu", seed=0, **arguments) as loader:
        return list(tensors_in([list(loader), list(loader)]))


@pytest.mark.filterwarnings("ignore:gpufeed. list is not cached")
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", ["rgb", "gray", "masks", "floats"])
def test_random_chains_match_the_torch_backend(kind, seed, root, monkeypatch):
    rng = random.Random(f"{kind}{seed}")
    steps = [*rng.choices(STEPS, k=rng.randint(0, 2)), rng.choice(SQUARES), *rng.choices(FLIPS, k=rng.randint(0, 2))]
    mean = [0.4] if kind == "gray" else [0.4, 0.5, 0.6]
    steps += rng.choice([[], [T.RandomApply([T.Blur(p=1)])]]) + rng.choice([[], [T.Normalize(mean, mean)]])
    pipeline = Pipeline(source_of(kind, root), steps)
    arguments = {"engine": "auto" if kind == "floats" else rng.choice(["auto", "torch"]), **rng.choice(WAYS)}

    default = two_epochs(pipeline, **arguments)
    monkeypatch.setenv("GPUFEED_BACKEND", "torch")
    for ours, batched in zip(default, two_epochs(pipeline, **arguments), strict=True):
        assert (ours.shape, ours.dtype) == (batched.shape, batched.dtype)
        # The two round a resize a little differently.
        assert (ours - batched).abs().double().mean() <= (1e-3 if ours.is_floating_point() else 0), steps


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_flipping_a_gathered_batch_in_place_spares_the_stored_images(dtype, count):
    images = np.stack([photo(SIDE, SIDE, seed).transpose(2, 0, 1) for seed in range(count)]).astype(dtype)
    before = torch.tensor(images)
    steps = [T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)]
    pipeline = Pipeline(sources.Arrays({"image": {"path": images, "kind": "image"}}), steps, output={"dtype": dtype})
    for batch in two_epochs(pipeline):
        assert all(any(torch.equal(image, stored.flip(1, 2)) for stored in before) for image in batch)
    assert torch.equal(torch.from_numpy(images), before)
