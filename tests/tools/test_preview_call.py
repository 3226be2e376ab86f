"""`gpufeed.preview`, from Python."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import gpufeed
from gpufeed import sources
from gpufeed import transforms as T
from gpufeed.tools.preview import datasets as previews
from gpufeed.tools.preview.drawing import colour
from tests.support import datasets
from tests.support.commands import run, write_pipeline


@pytest.fixture
def rows(monkeypatch):
    """The cells that get drawn for a Dataset."""
    seen, grid = [], previews.grid
    monkeypatch.setattr(
        previews, "grid", lambda headings, rows, legend: seen.extend(rows) or grid(headings, rows, legend)
    )
    return seen


def test_a_notebook_gets_the_commands_picture_from_a_file_a_loader_or_a_pipeline(tmp_path):
    datasets.classes(tmp_path / "data", 3)
    path = write_pipeline(tmp_path, {"type": "image_folder", "root": "data"}, transforms=[{"random_crop": 32}])
    run("preview", path, "--out", tmp_path / "p.png")
    steps = [T.RandomCrop(32), T.OnBatch(lambda batch: batch[0])]
    pipeline = gpufeed.Pipeline(sources.ImageFolder(tmp_path / "data"), steps, output={"fields": ["image"]})
    for given in path, gpufeed.load(path), pipeline, data.DataLoader(pipeline, 2):
        shown = Image.open(io.BytesIO(gpufeed.preview(given)._repr_png_()))
        assert np.array_equal(shown, Image.open(tmp_path / "p.png"))


def test_a_dataset_is_drawn_as_it_delivers_and_no_generator_moves(tmp_path, rows):
    files = datasets.classes(tmp_path, 2)
    before = torch.get_rng_state()
    assert gpufeed.preview(ImageFolder(tmp_path)).indices == [0, 1]
    assert [[cell.caption for cell in row] for row in rows] == [["cat, 64x48"], ["dog, 64x48"]]
    assert np.array_equal(rows[0][0].pixels, Image.open(files[0]))
    steps = [v2.RandomCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize([0.5] * 3, [0.5] * 3)]
    gpufeed.preview(data.DataLoader(ImageFolder(tmp_path, v2.Compose(steps))))
    assert [cell.caption for cell in rows[2]] == ["cat, 32x32, -1 to 1"] * 4
    assert torch.equal(torch.get_rng_state(), before)


def test_a_datasets_masks_boxes_and_views_are_drawn(rows):
    image, mask = torch.rand(3, 16, 20), torch.zeros(16, 20, dtype=torch.int64)
    mask[:4] = 2
    target = {"boxes": torch.tensor([[1.0, 2, 8, 9]]), "labels": torch.tensor([5]), "masks": mask[None] > 0}
    gpufeed.preview([{"image": image, "mask": mask}, (image, target), ([image, image.flip(-1)], "two views")])
    masked, boxed, *views = (row[0] for row in rows)
    assert [(region.sum(), tint) for region, tint in masked.regions] == [(80, colour(2))]
    assert boxed.boxes == [([1, 2, 8, 9], "5", colour(5))] and len(boxed.regions) == 1
    assert [view.caption for view in views] == ["two views, 20x16"] * 2


def test_data_without_pixels_is_shown_as_text():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return ({"ids": torch.arange(12) + at, "text": "\x1b[2Ja"} for at in range(10**9))

    shown = gpufeed.preview(Stream())
    assert shown._repr_png_() is None and "\x1b" not in repr(shown)
    assert "sample 1\n  ['ids'] int64 [12]: 1 2 3 4 5 6 7 8 ...\n" in repr(shown)
    assert "Over all rows" in repr(gpufeed.preview(gpufeed.Pipeline(sources.Arrays({"x": np.ones((9, 2))}))))
    with pytest.raises(gpufeed.ConfigError, match="no picture"):
        shown.save("p.png")


def test_a_pipeline_over_a_dataset_shows_its_originals(tmp_path):
    datasets.classes(tmp_path, 2)
    shown = gpufeed.preview(gpufeed.Pipeline(ImageFolder(tmp_path), [T.RandomCrop(32)]))
    assert shown.indices == [0, 1] and shown.image.width > 5 * 224


@pytest.mark.parametrize(
    ("arguments", "words"), [([5], "Give a Dataset"), ([[]], "no samples"), ([[1], "val"], "no file")]
)
def test_a_wrong_call_is_refused(arguments, words):
    with pytest.raises(gpufeed.GpufeedError, match=words):
        gpufeed.preview(*arguments)
