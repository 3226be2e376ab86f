"""`gpufeed preview`, judged by the pixels of its picture."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from gpufeed.tools.preview import pictures
from gpufeed.tools.preview.drawing import CELL, colour
from tests.support import datasets
from tests.support.commands import run, write_pipeline

SCALE = CELL / datasets.WIDTH
NORMALIZE = {"normalize": {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}}
FOLDER = {"type": "image_folder", "root": "data"}


def first_row(path, *arguments):
    """The cells of the first sample, whose image has the shape of those in `datasets`."""
    result = run("preview", path, "--out", path.with_suffix(".png"), *arguments)
    assert result.status == 0, result.err
    sheet = np.array(Image.open(path.with_suffix(".png")), np.int64)
    return [
        sheet[24 : 24 + round(datasets.HEIGHT * SCALE), left : left + CELL]
        for left in range(6, sheet.shape[1], CELL + 6)
    ]


@pytest.fixture
def captions(monkeypatch):
    """The captions of the cells that get drawn."""
    seen, grid = [], pictures.grid

    def watched(headings, rows, legend):
        seen.extend([cell.caption for cell in row] for row in rows)
        return grid(headings, rows, legend)

    monkeypatch.setattr(pictures, "grid", watched)
    return seen


@pytest.mark.parametrize("output", [{}, {"dtype": "float16", "fields": ["image"], "channels_last": True}])
def test_the_original_stands_beside_its_augmentations_without_the_normalisation(tmp_path, captions, output):
    files = datasets.classes(tmp_path / "data", 2)
    steps = [{"random_horizontal_flip": 1}, NORMALIZE]
    original, *others = first_row(write_pipeline(tmp_path, FOLDER, transforms=steps, output=output))
    assert np.array_equal(original, Image.open(files[0]).resize(original.shape[1::-1], Image.Resampling.NEAREST))
    assert len(others) == 4
    assert all(np.abs(other[:, ::-1] - original).mean() < 3 for other in others)
    assert captions == [["cat, 64x48"] * 5, ["dog, 64x48"] * 5]


def test_mixed_labels_show_both_classes(tmp_path, captions):
    datasets.classes(tmp_path / "data", 2)
    first_row(write_pipeline(tmp_path, FOLDER, transforms=[{"mixup": 50}], loader={"batch_size": 8}))
    assert all("cat (" in caption and "dog (" in caption for caption in captions[0][1:])


def test_boxes_are_drawn_on_their_objects(tmp_path):
    datasets.detection_csv(tmp_path / "boxes.csv", tmp_path / "data", 1)
    source = {"type": "detection_csv", "path": "boxes.csv", "root": "data"}
    original, flipped, *_ = first_row(write_pipeline(tmp_path, source, transforms=[{"random_horizontal_flip": 1}]))
    left, _, right, bottom = (round(value * SCALE) for value in datasets.BOX)
    for cell in (original, flipped[:, ::-1]):
        assert np.flatnonzero((cell[bottom - 1] == colour(1)).all(axis=1)).tolist() == list(range(left, right))


def test_masks_tint_their_regions(tmp_path):
    datasets.segmentation(tmp_path / "data", tmp_path / "masks", 1, value=2)
    source = {"type": "segmentation", "root": "data", "masks": "masks"}
    original, flipped, *_ = first_row(write_pipeline(tmp_path, source, transforms=[{"random_horizontal_flip": 1}]))
    for cell in (original, flipped[:, ::-1]):
        assert np.abs(cell[80, 70] - (0.55 * 255 + 0.45 * np.array(colour(2)))).max() <= 1
        assert cell[80, 150].max() < 40


def test_each_map_gets_a_row_scaled_to_its_values(tmp_path, captions):
    ramp = np.broadcast_to(np.linspace(270, 300, 64, dtype=np.float32), (1, 5, 48, 64))
    np.savez(tmp_path / "a.npz", x=ramp, y=ramp[:, :1])
    fields = {name: {"path": "a.npz", "kind": "map"} for name in "xy"}
    original, delivered = first_row(write_pipeline(tmp_path, {"type": "arrays", "fields": fields}))
    assert np.array_equal(original, delivered)
    assert original[0, 0].sum() < original[0, CELL // 2].sum() < original[0, -1].sum()
    assert [row[0] for row in captions] == ["x, 64x48", "y, 64x48"]


def test_an_unreadable_sample_follows_on_error(tmp_path):
    datasets.classes(tmp_path / "data", 3)[0].write_bytes(b"")
    path, out = write_pipeline(tmp_path, FOLDER), ("--out", tmp_path / "p.png")
    result = run("preview", path, *out)
    assert (result.status, "data00.png: the file is empty" in result.err) == (1, True)
    assert run("preview", path, *out, "--set", "loader.on_error=skip", "--json").json["indices"] == [1, 2]


def test_it_writes_nothing_but_a_png(tmp_path):
    path = write_pipeline(tmp_path, FOLDER)
    before = path.read_text()
    assert (run("preview", path, "--out", path).status, path.read_text()) == (2, before)


def test_a_tables_rows_and_statistics_are_those_of_pandas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"[b]": rng.normal(5, 2, 40), "time": 16e6 + np.arange(40), "kind": list("uv") * 20})
    frame.loc[[1, 9], "[b]"] = np.nan
    frame.to_csv("t.csv", index=False)
    source = {"type": "table", "path": "t.csv", "target": "kind", "missing": "keep"}
    write_pipeline(tmp_path, source, loader={"shuffle": True, "sampler": "balanced", "drop_last": True})
    columns = {column["name"]: column for column in run("preview", "--json").json["columns"]}
    for name in ("[b]", "time"):
        values = frame[name]
        expected = [values.mean(), values.std(ddof=0), values.min(), values.max(), values.isna().sum()]
        assert [columns[name][key] for key in ("mean", "std", "min", "max", "missing")] == pytest.approx(expected)
    assert columns["[b]"]["first"] == pytest.approx([frame["[b]"][0], None, *frame["[b]"][2:5]])
    assert columns["kind"]["first"] == list("uvuvu")
    text = run("preview").out
    assert ("[b]" in text, "Classes: u: 20, v: 20" in text, (tmp_path / "preview.png").exists()) == (True, True, False)


def test_a_forecasts_target_is_told_from_the_feature_of_its_name(tmp_path):
    pd.DataFrame({"x": np.arange(20) + 0.5}).to_csv(tmp_path / "t.csv", index=False)
    path = write_pipeline(tmp_path, {"type": "table", "path": "t.csv", "features": "x", "target": "x", "window": 3})
    columns = run("preview", path, "--json").json["columns"]
    assert [(column["name"], column["first"][0]) for column in columns] == [("x", 2.5), ("x (target)", 3.5)]
    assert "17 windows, each by its last row" in run("preview", path).out


def test_a_column_of_text_that_is_a_field_is_not_taken_for_a_feature(tmp_path):
    (tmp_path / "t.csv").write_text("id,x,y\na,1,0.5\nb,3,1.5\n")
    path = write_pipeline(tmp_path, {"type": "table", "path": "t.csv", "target": "y"}, output={"fields": ["id"]})
    columns = run("preview", path, "--json").json["columns"]
    assert [(column["name"], column["mean"]) for column in columns] == [("x", 2), ("y", 1)]
