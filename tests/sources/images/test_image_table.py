import numpy as np
import pandas as pd
import pytest

from gpufeed import ConfigError, DataError
from gpufeed.sources import ImageTable
from tests.support.opened import opened, write_image


@pytest.fixture
def table(tmp_path):
    for seed, name in enumerate(["a.png", "sub/b.png", "007.png", "é.png"]):
        write_image(tmp_path / "images" / name, seed=seed)

    def table(text, **options):
        (tmp_path / "labels.csv").write_text(text, "utf-8")
        return ImageTable(tmp_path / "labels.csv", tmp_path / "images", **options)

    return table


def labels(samples):
    return samples.columns["label"].data


def contents(samples):
    return [bytes(samples.columns["image"].files.read(row)) for row in range(len(samples))]


def test_each_row_is_its_file_and_its_class(table, tmp_path):
    samples = opened(table("File Name;kind\nsub\\b.png;dog\n a.png ;cat\ne\u0301.png;dog\n", target="kind"))
    assert contents(samples) == [(tmp_path / "images" / name).read_bytes() for name in ("sub/b.png", "a.png", "é.png")]
    assert (samples.fields, samples.classes, labels(samples).tolist()) == (
        ("image", "label"),
        ("cat", "dog"),
        [1, 0, 1],
    )


def test_ids_keep_their_zeros_and_gain_the_extension(table, tmp_path):
    samples = opened(table("photo,x\n007,1\n", file="photo"))
    assert contents(samples) == [(tmp_path / "images/007.png").read_bytes()]
    assert samples.fields == ("image",) and ".png is added" in samples.notes[0]


def test_a_frame_of_paths_needs_no_root(table, tmp_path):
    path = tmp_path / "images/a.png"
    samples = opened(ImageTable(pd.DataFrame({"path": [path], "age": [1.5]}), target="age"))
    assert contents(samples) == [path.read_bytes()] and labels(samples).tolist() == [[1.5]]


@pytest.mark.parametrize(
    "cells", [("sky sea", "sea"), ("sky|sea", "sea"), ('"sky, sea"', "sea"), ("\"['sky', 'sea']\"", "['sea']")]
)
def test_listed_labels_become_multi_hot(table, cells):
    text = "file,tags\na.png,{}\nsub/b.png,\n007.png,{}\n".format(*cells)
    samples = opened(table(text, target="tags", target_type="multi_label"))
    expected = pd.Series(["sky|sea", None, "sea"]).str.get_dummies()
    assert samples.classes == tuple(expected.columns)
    np.testing.assert_array_equal(labels(samples), expected.to_numpy(np.float32), strict=True)


def test_validation_keeps_the_separator_and_the_labels_of_training(table):
    options = {"target": "tags", "target_type": "multi_label"}
    fitted = opened(table("file,tags\na.png,blue sky|sea\n", **options)).fitted
    assert labels(opened(table("file,tags\na.png,blue sky\n", **options), fitted)).tolist() == [[1, 0]]
    with pytest.raises(DataError, match="row 3, column 'tags': the class 'land' does not occur"):
        opened(table("file,tags\na.png,sea\n007.png,sea|land\n", **options), fitted)


def test_columns_of_zeros_and_ones_are_labels(table):
    options = {"target": ["sky", "sea"], "target_type": "multi_label"}
    samples = opened(table("file,sea,sky\na.png,1,0\n007.png,,1\n", missing=0, **options))
    assert (samples.classes, labels(samples).tolist()) == (("sky", "sea"), [[0, 1], [1, 0]])
    with pytest.raises(DataError, match="row 2, column 'sea': '2' is neither 0 nor 1"):
        opened(table("file,sea,sky\na.png,2,0\n", **options))


def test_rows_without_a_class_are_refused_or_dropped(table, tmp_path):
    text = "file,kind\na.png,\n007.png,cat\n"
    with pytest.raises(DataError, match="row 2, column 'kind': the value is missing"):
        opened(table(text, target="kind"))
    assert contents(opened(table(text, target="kind", missing="drop"))) == [(tmp_path / "images/007.png").read_bytes()]


def test_a_fraction_keeps_files_and_labels_together(table, tmp_path):
    source = table("file,age\na.png,0.5\n007.png,1.5\nsub/b.png,2.5\n", target="age")
    samples = opened(source, split=lambda length, classes: np.array([1]))
    assert contents(samples) == [(tmp_path / "images/007.png").read_bytes()]
    assert (labels(samples).tolist(), samples.columns["index"].data.tolist()) == ([[1.5]], [1])


def test_a_wrong_root_shows_at_once_and_one_lost_file_when_it_is_read(table):
    with pytest.raises(DataError, match=r"row 2, column 'file': .* is not there.*remove the folders"):
        opened(table("file\nC:\\photos\\a.png\n"))
    samples = opened(table("file\nlost.png\na.png\n"))
    with pytest.raises(DataError, match=r"lost\.png: the file is not there"):
        samples.columns["image"].read(0)


def test_an_unusual_file_column_must_be_named(table):
    with pytest.raises(ConfigError, match=r"set `file`.*It has 'photo', 'kind'"):
        opened(table("photo,kind\na.png,cat\n"))
