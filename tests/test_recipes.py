"""Each recipe of the manual runs as it is written, and does what it says."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import gpufeed
from tests.support import datasets
from tests.support.commands import write
from tests.support.manual import RECIPES
from tests.support.poses import write_pairs, write_poses

START, *SECTIONS = re.split(r"^## ", RECIPES.read_text("utf-8"), flags=re.MULTILINE)
TEXTS = {re.sub(r"\W", "_", section.partition("\n")[0].lower()): section for section in SECTIONS}


def code(text, language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL))


@pytest.fixture
def follow(request, tmp_path, monkeypatch):
    """Runs the recipe that the test is named for. Python gives its names, and YAML its first batch."""
    monkeypatch.chdir(tmp_path)
    text = TEXTS[request.node.name.removeprefix("test_")]

    def follow(**names):
        if pipeline := code(text, "yaml"):
            with gpufeed.load(write(Path("pipeline.yaml"), pipeline), device="cpu") as loader:
                return next(iter(loader))
        return runpy.run_path(str(write(Path("recipe.py"), code(START + text, "python"))), names)

    return follow


def test_every_recipe_has_a_test():
    assert {f"test_{name}" for name in TEXTS} <= set(globals())


def test_progressive_resizing(follow):
    datasets.classes(Path("data/train"), 4)
    sizes = []

    def train_step(images, labels):
        sizes.append(images.shape[-1])
        shutil.rmtree("data", ignore_errors=True)

    follow(train_step=train_step)
    assert sizes == [128, 160, 224]


def test_test_time_augmentation(follow):
    datasets.classes(Path("data/val"), 4)
    names = follow(model=lambda images: images.mean((2, 3)))
    plain, mirrored = names["batches"]
    assert torch.allclose(plain.flip(-1), mirrored) and not torch.allclose(plain, mirrored)
    assert names["scores"].shape == (len(names["labels"]), 3)


def test_yolo_with_mosaic(follow):
    datasets.yolo(Path("labels/train"), Path("images/train"), 4)
    images, targets = follow()
    assert images.shape == (4, 3, 640, 640)
    assert targets["boxes"].shape == (*targets["labels"].shape, 4)
    assert 0 < targets["boxes"].max() <= 1


def test_pose(follow):
    write_poses(Path())
    write(Path("annotations/person_keypoints.json"), Path("poses.json").read_text())
    images, targets = follow()
    assert len(images) == 4
    assert {target["keypoints"].shape[1:] for target in targets} == {(3, 3)}


def test_super_resolution(follow):
    write_pairs(Path(), 3, scale=4, size=(56, 64))
    low, high = follow()
    assert high.shape == (3, 3, 192, 192)
    assert torch.equal(low, high[:, :, ::4, ::4])


def test_captions(follow):
    write(datasets.picture(Path("images/cat.jpg")).with_suffix(".txt"), "A cat.\n")
    images, captions = follow()
    assert (images.shape, list(captions)) == ((1, 3, 512, 512), ["A cat."])


def test_mixing_two_datasets(follow):
    datasets.classes(Path("data/train"), 30)
    datasets.classes(Path("data/sketches"), 4, names=["dog"])
    torch.manual_seed(0)
    loader = follow()["loader"]
    labels = torch.cat([labels for _ in range(4) for _, labels in loader])
    assert labels.float().mean() == pytest.approx(0.75, abs=0.1)  # half of the photos, and all sketches
    assert "transforms" in loader.explain().accelerated


def test_token_windows(follow):
    np.arange(400, dtype=np.uint16).tofile("train.bin")
    batches = []
    follow(train_step=lambda *batch: batches.append(batch))
    x, y = (torch.cat(field).cpu() for field in zip(*batches, strict=True))
    assert sorted(x[:, 0].tolist()) == list(range(400 - 256))
    assert torch.equal(x, x[:, :1] + torch.arange(256)) and torch.equal(y, x + 1)


def test_cuda_graphs(follow):
    datasets.classes(Path("data/train"), 70)
    model = torch.nn.Sequential(torch.nn.AvgPool2d(224), torch.nn.Flatten(), torch.nn.Linear(3, 2))
    assert follow(model=model)["images"].shape == (64, 3, 224, 224)
    assert model[2].weight.grad.any()


def test_slurm(follow, monkeypatch):
    datasets.classes(Path("data/train"), 4)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    for rank in "01":
        monkeypatch.setenv("SLURM_PROCID", rank)
        loader = follow()["loader"]
        assert len(next(iter(loader))[1]) == len(loader.dataset) // 2
