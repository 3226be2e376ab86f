"""Names, arguments and defaults are torchvision's, the reference lists them, and misfits are refused early."""

import dataclasses
import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from gpufeed import ConfigError, DataError, DataLoader, Pipeline, sources
from gpufeed import transforms as T
from tests.support.pixels import TRANSFORM_NAMES, one_batch

REFERENCE = Path(__file__).parents[2] / "docs" / "transforms.md"
ON_PICTURES = [name for name in TRANSFORM_NAMES if getattr(T, name).needs not in ("time", "sound")]


def signature(cls):
    parameters = inspect.signature(cls).parameters.values()
    return [(each.name, each.kind, getattr(each.default, "value", each.default)) for each in parameters]


@pytest.mark.parametrize("name", [name for name in TRANSFORM_NAMES if hasattr(v2, name)])
def test_signature_is_torchvisions(name):
    if name == "Normalize":  # its numbers can be fitted on a `field`
        assert [each[:2] for each in signature(T.Normalize)[:-1]] == [each[:2] for each in signature(v2.Normalize)]
        return
    ours = signature(getattr(T, name))[: -1 if name == "RandomAffine" else None]  # it may also be given a `size`
    assert ours == [each for each in signature(getattr(v2, name)) if each[0] != "labels_getter"]


@pytest.mark.parametrize("name", ["Blur", "MotionBlur", "RandomRotate90"])
def test_signature_is_albumentations(name):
    assert signature(getattr(T, name)) == signature(getattr(pytest.importorskip("albumentations"), name))


def documented(name):
    """The cells of a transform's row in the reference."""
    (row,) = (line for line in REFERENCE.read_text("utf-8").splitlines() if f"(steps.md#{name.lower()}) |" in line)
    return [cell.strip() for cell in row.strip("|").split("|")]


@pytest.mark.parametrize("name", TRANSFORM_NAMES)
def test_the_reference_says_what_is_changed(name):
    cls = getattr(T, name)
    step, changes, _ = documented(name)
    assert step.startswith(f"[`{name if cls is T.OnBatch else cls.tag}`]")
    expected = {"pixels": "all", "boxes": "all", "image": "image", "labels": "image, label", "features": "features"}
    exceptions = {T.AutoAugment: "all", T.RandAugment: "all", T.TrivialAugmentWide: "all", T.OnBatch: "the batch"}
    expected |= {"time": "video" if cls is T.UniformClip else "sound, video", "sound": "sound"}
    assert changes == exceptions.get(cls, expected.get(cls.needs, "as its steps"))


@pytest.mark.parametrize("name", sorted(set(ON_PICTURES) - {"Standardize", "OnBatch", "RandomIoUCrop", "Views"}))
def test_the_reference_says_where_a_first_step_runs(name, tmp_path):
    pytest.importorskip("nvidia.dali")
    if name == "Albumentations":
        pytest.importorskip("albumentations")
    cls = getattr(T, name)
    examples = {"size": 64, "target_size": 200, "padding": 2, "degrees": 9, "kernel_size": 3, "mean": 0, "std": 1}
    examples |= {"transforms": [T.RandomRotate90()], "name": "ToGray", "scale_range": (1, 2), "brightness": 0.2}
    examples |= {"threshold": 9, "bits": 3, "sharpness_factor": 2}
    names = {field.name for field in dataclasses.fields(cls)} - ({"padding"} if cls is T.RandomCrop else set())
    step = cls(**{key: value for key, value in examples.items() if key in names})
    Image.new("RGB", (90, 70)).save(tmp_path / "a.png")
    pipeline = Pipeline(sources.ImageFolder([tmp_path / "a.png"], labels=None if cls is T.Mosaic else [0]), [step])
    (line,) = (line for line in str(DataLoader(pipeline, engine="dali").explain()).splitlines() if str(step) in line)
    assert ("DALI" in line, "host" in line) == (documented(name)[2] == "graph", documented(name)[2] == "host")


@pytest.mark.parametrize(
    ("given", "normal"),
    [
        (T.Resize(np.int64(5), v2.InterpolationMode.NEAREST_EXACT), T.Resize([5], "nearest-exact")),
        (T.Resize(torch.Size([4, 5]), Image.Resampling.BICUBIC), T.Resize((4, 5), "bicubic")),
        (T.Normalize(torch.tensor([0.5]), np.array([0.25])), T.Normalize(0.5, 0.25)),
        (T.ColorJitter(1.5, hue=0.25), T.ColorJitter((0, 2.5), hue=(-0.25, 0.25))),
        (T.RandomAffine(10, shear=5), T.RandomAffine((-10, 10), shear=(-5, 5))),
        (T.AutoAugment(v2.AutoAugmentPolicy.SVHN), T.AutoAugment("svhn")),
        (T.Pad((1, 2)), T.Pad((1, 2, 1, 2))),
    ],
    ids=str,
)
def test_arguments_take_torchvisions_forms(given, normal):
    assert given == normal


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.Resize(0), "`size` cannot be 0"),
        (lambda: T.Resize(True), "should be a number"),
        (lambda: T.Resize((1, 2, 3)), "1 or 2 values"),
        (lambda: T.Resize((60_000, 60_000)), "at most 250,000,000 pixels"),
        (lambda: T.Resize(None), "give `size`"),
        (lambda: T.Resize(8, "bilinaer"), "Did you mean 'bilinear'"),
        (lambda: T.Resize(8, max_size=8), "one smaller number"),
        (lambda: T.RandomHorizontalFlip(50), "`p` cannot be 50"),
        (lambda: T.RandomResizedCrop(8, scale=(1, 0.1)), "lowest, highest"),
        (lambda: T.Normalize(0, 0), "`std` cannot be 0"),
        (lambda: T.Normalize(float("nan"), 1), "finite"),
        (lambda: T.ColorJitter(hue=0.7), "between -0.5 and 0.5"),
        (lambda: T.GaussianBlur(4), "odd"),
        (lambda: T.Pad(-1), "`padding` cannot be -1"),
        (lambda: T.RandAugment(magnitude=31), "below 31"),
        (lambda: T.RandomChoice([T.Pad(1)], [0.5, 0.5]), "needs 1 weights"),
        (lambda: T.RandomApply([v2.Pad(1)]), "list of gpufeed transforms"),
        (lambda: T.RandomApply([T.OnBatch(print)]), "cannot hold"),
    ],
)
def test_wrong_arguments_are_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def arrays(kind="image", channels=3, **others):
    pixels = {"data": np.zeros((2, channels, 12, 12), np.uint8), "kind": kind}
    return sources.Arrays({"x": pixels, "label": [0, 2], **others})


@pytest.mark.parametrize(
    ("source", "step", "message"),
    [
        (arrays("value"), T.Resize(4), "resize needs an image, a map or a mask"),
        (arrays("map"), T.ColorJitter(0.1), "color_jitter needs an image"),
        (arrays("mask"), T.RandomApply([T.Blur()]), "blur needs an image"),
        (arrays(), T.RandomIoUCrop(), "needs boxes"),
        (arrays(), T.Standardize(), "needs a table's features"),
        (arrays(y={"data": np.zeros((2, 12, 12), int), "kind": "mask"}), T.MixUp(), "without masks or boxes"),
        (arrays(), T.CutMix(num_classes=2), "at least 3"),
        (arrays(), T.RandomChoice([T.MixUp(num_classes=4), T.CutMix(num_classes=5)]), r"\[4, 5\] as `num_classes`"),
        (arrays(), T.RandomChoice([T.MixUp(), T.Grayscale()]), "changes the channels"),
        (arrays(), T.RandomApply([T.Grayscale()], p=0.01), "changes the channels"),
        (arrays(), T.RandomApply([T.Normalize(0, 1)], p=0.01), "or the dtype"),
        (arrays(channels=5), T.TrivialAugmentWide(), "grey or RGB"),
        (arrays(channels=1), T.Normalize([0, 0, 0], 1), "`mean` has 3 values"),
        (arrays(), T.Pad(1, fill=0.5), "whole numbers from 0 to 255"),
        (arrays(), T.RandomSolarize(0.5), "8-bit here. Give 128"),
        (arrays(), T.RandomCrop(13), "too few for random_crop"),
        (arrays(), v2.JPEG(50), "not a gpufeed transform"),
    ],
    ids=lambda value: getattr(value, "tag", ""),
)
def test_a_step_that_cannot_apply_is_refused_when_the_pipeline_is_built(source, step, message):
    with pytest.raises(ConfigError, match=message):
        Pipeline(source, [step])


def test_a_file_that_a_step_cannot_take_is_named(tmp_path):
    Image.new("RGB", (9000, 1)).save(tmp_path / "strip.png")
    for step, message in [(T.RandomCrop(8), "it has 9000×1 pixels"), (T.Resize(256), ".*above the limit")]:
        with pytest.raises(DataError, match=f"strip.png: {message}"):
            one_batch(Pipeline(sources.ImageFolder(tmp_path), [step]), "torch")
