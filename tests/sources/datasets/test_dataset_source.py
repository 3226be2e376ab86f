"""Pipeline(dataset, transforms)."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms

import gpufeed
from gpufeed import ConfigError, DataError, Pipeline
from gpufeed import transforms as T
from tests.support.swapping import Counted, assert_same, photo

LEVEL = 1 / 255
SQUARE = transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()])


class Made(Counted):
    classes = ("cat", "dog")

    def __init__(self, make, length=10):
        super().__init__(make, length)


def picture(index, varied=True):
    return photo(30 + index * varied, 40, index)


def labelled(index):
    return Image.fromarray(picture(index)), index % 2, f"row {index}"


FORMS = {
    "pillow": Image.fromarray,
    "array": lambda pixels: pixels,
    "tensor": lambda pixels: torch.from_numpy(pixels).permute(2, 0, 1),
    "float": lambda pixels: pixels / 255,
    "rgba": lambda pixels: Image.fromarray(pixels).convert("RGBA"),
}


@pytest.mark.parametrize("form", FORMS)
def test_images_of_any_form_get_our_transforms(form):
    pipeline = Pipeline(Made(lambda index: (FORMS[form](picture(index)), index)), [T.Resize((16, 16))])
    expected = data.DataLoader(Made(lambda index: (SQUARE(Image.fromarray(picture(index))), index)), 4)
    assert_same(list(gpufeed.DataLoader(pipeline, 4, device="cpu")), list(expected), LEVEL)


def test_the_users_code_runs_in_workers_and_the_draws_do_not_depend_on_them():
    dataset = Made(labelled)
    pipeline = Pipeline(dataset, [T.RandomResizedCrop(8)], output={"fields": ["image", "label2", "index"]})
    before = dataset.reads
    in_workers = list(gpufeed.DataLoader(pipeline, 4, True, num_workers=1, seed=1, device="cpu"))
    assert dataset.reads == before
    assert_same(in_workers, list(gpufeed.DataLoader(pipeline, 4, True, seed=1, device="cpu")))
    assert in_workers[0][1] == [f"row {index}" for index in in_workers[0][2]]


def test_dicts_stay_dicts_also_through_the_stock_loader():
    def make(index):
        return {"id": str(index), "pixels": picture(index), "meta": {"age": index, "tags": ["a", "b"]}}

    pipeline = Pipeline(Made(make), [T.Resize((16, 16))])
    ours = list(gpufeed.DataLoader(data.Subset(pipeline, [5, 1, 2]), 3, device="cpu"))
    assert_same(ours, list(data.DataLoader(data.Subset(pipeline, [5, 1, 2]), 3)))
    assert ours[0]["meta"]["age"].tolist() == [5, 1, 2]
    assert "pixels" in str(gpufeed.DataLoader(pipeline, 3).explain())


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("as_mask", [Image.fromarray, lambda plane: plane.astype(np.int64) * 300])
def test_a_mask_follows_the_geometry(as_mask, cache):
    def make(index):
        plane = (picture(index, varied=False)[:, :, 0] > 128).astype(np.uint8)
        return plane[:, :, None].repeat(3, 2) * 255, as_mask(plane)

    steps = [T.RandomCrop(20), T.RandomHorizontalFlip(), T.RandomRotate90()]
    for images, masks in gpufeed.DataLoader(Pipeline(Made(make), steps), 5, cache=cache, device="cpu"):
        assert masks.dtype == torch.int64
        assert torch.equal(images[:, 0] > 0, masks > 0)


@pytest.mark.parametrize(
    "target", [np.zeros((2, 4)), {"boxes": torch.zeros(0, 4)}, [{"bbox": [1, 2, 3, 4]}], {"m": np.zeros((30, 40))}]
)
def test_what_cannot_follow_the_geometry_is_refused(target):
    dataset = Made(lambda index: (picture(0), target))
    with pytest.raises(ConfigError, match="cannot follow"):
        Pipeline(dataset, [T.RandomHorizontalFlip()])
    assert len(Pipeline(dataset, [T.ColorJitter(0.2)])) == 10


def test_a_dataset_without_images_is_refused():
    with pytest.raises(ConfigError, match="no image"):
        Pipeline(data.TensorDataset(torch.rand(4, 3)))


def test_mixup_uses_the_datasets_classes():
    pipeline = Pipeline(Made(labelled), [T.Resize((8, 8)), T.MixUp()])
    _, labels, _ = next(iter(gpufeed.DataLoader(pipeline, 4, device="cpu")))
    torch.testing.assert_close(labels.sum(1), torch.ones(4))
    assert labels.shape == (4, 2)


@pytest.mark.parametrize("varied", [False, True])
def test_the_cache_reads_once_and_keeps_the_transforms_random(varied):
    dataset = Made(lambda index: (picture(index, varied), index, str(index)))
    pipeline = Pipeline(dataset, [T.RandomCrop(12)])
    cached, plain = (gpufeed.DataLoader(pipeline, 4, True, seed=0, cache=on, device="cpu") for on in (True, False))
    dataset.reads = 0
    epochs = [list(cached), list(cached)]
    assert dataset.reads == len(dataset)
    assert cached.explain().engine == "resident"
    assert_same(epochs, [list(plain), list(plain)], 1e-6)


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 1}, {"cache": True}], ids=str)
def test_the_datasets_exception_keeps_its_type_unless_it_is_skipped(arguments):
    def make(index):
        if index == 4:
            raise FileNotFoundError("gone")
        return labelled(index)

    subset = data.Subset(Pipeline(Made(make), [T.Resize((8, 8))]), range(2, 10))
    with pytest.raises(FileNotFoundError, match="gone"):
        list(gpufeed.DataLoader(subset, 4, **arguments))
    with pytest.warns(UserWarning, match="gone"):
        names = [batch[2] for batch in gpufeed.DataLoader(subset, 4, on_error="skip", **arguments)]
    assert names[0] == ["row 2", "row 3", "row 5"]


def test_an_image_of_another_form_is_named():
    dataset = Made(lambda index: picture(0)[:, :, : 1 if index == 4 else 3])
    with pytest.raises(DataError, match=r"dataset\[4\].*1 channels"):
        list(gpufeed.DataLoader(Pipeline(dataset), 4))
