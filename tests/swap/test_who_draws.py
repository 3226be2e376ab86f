"""gpufeed draws for a pure dataset's random steps only where nothing suggests that the user steers them."""

import functools
from unittest import mock

import pytest
import torch
import torchvision
from PIL import Image, ImageOps, JpegImagePlugin
from torch.utils import data
from torchvision import datasets, transforms
from torchvision.transforms import functional

import gpufeed
from tests.support.swapping import Stored, assert_same, epoch

LEVEL = 1 / 255


def cropped():
    return transforms.Compose([transforms.RandomResizedCrop(24), transforms.ToTensor()])


def resized():
    return transforms.Compose([transforms.Resize((24, 24)), transforms.ToTensor()])


@pytest.fixture(params=["files", "memory"])
def dataset_with(request, photo_folder):
    return functools.partial(datasets.ImageFolder, photo_folder) if request.param == "files" else Stored


def test_the_plan_says_who_draws(dataset_with):
    assert gpufeed.DataLoader(dataset_with(cropped())).explain().draws == "gpufeed"
    assert gpufeed.DataLoader(dataset_with(cropped()), engine="workers").explain().draws == "library"
    assert gpufeed.DataLoader(dataset_with(resized()), generator=torch.Generator()).explain().draws is None


@pytest.mark.parametrize("steering", [{"generator": torch.Generator()}, {"worker_init_fn": torch.manual_seed}])
def test_the_library_draws_where_the_loader_steers_it(dataset_with, steering):
    plan = gpufeed.DataLoader(dataset_with(cropped()), 4, **steering).explain()
    assert plan.draws == "library"
    assert plan.in_workers


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (transforms.RandomResizedCrop, "get_params", staticmethod(lambda *given: (0, 0, 20, 20))),
        (transforms.RandomResizedCrop, "get_params", mock.Mock(return_value=(0, 0, 20, 20))),
        (functional, "resized_crop", lambda image, *given, **named: image.resize((24, 24))),
        (functional, "to_tensor", functools.partial(functional.pil_to_tensor)),
        (functional, "hflip", functional.vflip),
        (transforms.RandomHorizontalFlip, "forward", transforms.RandomVerticalFlip.forward),
        (Image.Image, "resize", functools.partialmethod(Image.Image.resize, reducing_gap=1)),
        (JpegImagePlugin.JpegImageFile, "load_read", lambda image, count: image.fp.read(count)),
        (Image.Image, "crop", lambda image, box: ImageOps.mirror(image)),
        (torch, "randint", lambda *given, size: torch.zeros(size, dtype=torch.int64)),
        (torchvision, "__version__", "9.0.0"),
    ],
)
def test_a_patched_or_untested_library_draws_for_itself(dataset_with, owner, name, replacement, monkeypatch):
    loader = gpufeed.DataLoader(dataset_with(cropped()), 4)
    assert loader.explain().draws == "gpufeed"
    monkeypatch.setattr(owner, name, replacement)
    assert loader.explain().draws == "library"
    monkeypatch.undo()
    assert loader.explain().draws == "gpufeed"


def test_a_replaced_opener_opens_a_folders_files_and_leaves_stored_images_fast(photo_folder, monkeypatch):
    original = Image.open
    monkeypatch.setattr(Image, "open", lambda file: ImageOps.flip(original(file)))
    folder = datasets.ImageFolder(photo_folder, resized())
    assert_same(epoch(gpufeed.DataLoader(folder, 4)), epoch(data.DataLoader(folder, 4)), LEVEL)
    assert gpufeed.DataLoader(Stored(cropped())).explain().draws == "gpufeed"


def test_ranks_draw_alike_if_they_were_seeded_alike(dataset_with, monkeypatch):
    def first_batch(rank, seed):
        monkeypatch.setenv("RANK", str(rank))
        torch.manual_seed(seed)
        return next(iter(gpufeed.DataLoader(dataset_with(cropped()), 4)))[0]

    monkeypatch.setenv("WORLD_SIZE", "2")
    assert torch.equal(first_batch(0, 0), first_batch(1, 0))
    assert not torch.equal(first_batch(0, 0), first_batch(1, 1))
