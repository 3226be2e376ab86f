"""Cells that hold lists, in every way that they are written."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from gpufeed import ConfigError, DataError, Pipeline
from gpufeed import transforms as T
from gpufeed.sources import DetectionCsv, Table
from tests.support.opened import opened, targets, write_image

NAMES = ["sky", "open sea", "it's, well", 'a "b"', "été 🐱", "a/b", "(x)", *(f"long name {n}" for n in range(9))]
WRITERS = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "array": np.array,
    "array's repr": lambda items: repr(np.array(items)),
    "objects": lambda items: repr(np.array(items, object)),
    "scalars": lambda items: list(np.array(items)),
    "json": json.dumps,
}


def saved(tmp_path, frame, form="csv"):
    path = tmp_path / f"t.{form}"
    getattr(frame, f"to_{form}")(path, index=False)
    return path


def label_sets(source, **options):
    samples = opened(Table(source, target="y", **{"target_type": "multi_label", **options}))
    return [{samples.classes[at] for at in np.flatnonzero(row)} for row in samples.columns["target"].data]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("labels", [NAMES, [-1, 2, 10, 300]], ids=["names", "numbers"])
def test_label_lists_are_read_as_they_are_printed(tmp_path, writer, labels):
    rows = [labels, labels[:1], [], labels[1:3]]
    frame = pd.DataFrame({"x": 0.5, "y": [str(WRITERS[writer](row)) for row in rows]})
    assert label_sets(saved(tmp_path, frame)) == list(map(set, rows))


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        ("[New York, Rome]", {"New York", "Rome"}),
        ("[traffic light]", {"traffic light"}),
        ('{a,"b c"}', {"a", "b c"}),
        ("[1. 2.]", {1, 2}),
        ("(none)", {"(none)"}),
        ("(a)|(b, c)", {"(a)", "(b, c)"}),
    ],
)
def test_lists_without_quotes(tmp_path, cell, labels):
    assert label_sets(saved(tmp_path, pd.DataFrame({"x": [0.5], "y": [cell]}))) == [labels]


@pytest.mark.parametrize("options", [{}, {"target": "y", "target_type": "multi_label"}], ids=["vector", "labels"])
def test_an_array_that_numpy_shortened_is_refused(tmp_path, options):
    with pytest.raises(DataError, match=r"row 2, column 'y'.*shortened"):
        opened(Table(saved(tmp_path, pd.DataFrame({"x": [0.5], "y": [np.arange(2000)]})), **options))


def test_typed_lists_of_names_are_labels_by_default(tmp_path):
    frame = pd.DataFrame({"x": 0.5, "y": [["a b", "c"], [], None, ["c"]]})
    for source in frame, saved(tmp_path, frame, "parquet"):
        assert label_sets(source, target_type=None, missing="drop") == [{"a b", "c"}, set(), {"c"}]


@pytest.mark.parametrize(
    ("form", "cells"),
    [
        ("parquet", [["a", "b"], None, []]),
        ("parquet", [["a", "b"], ["a", None], []]),
        ("parquet", [[1, 1], [None, 0], [0, 0]]),
        ("parquet", ["['a', 'b']", None, "[]"]),
        ("parquet", ["a b", None, ""]),
        ("csv", ["a b", "NA", ""]),
        ("csv", ["a b", "?", ""]),
        ("csv", ["[1, 1]", "NA", "[0, 0]"]),
    ],
)
def test_a_missing_list_of_labels_is_not_an_empty_one(tmp_path, form, cells):
    path = saved(tmp_path, pd.DataFrame({"x": [1.5, 2.5, 3.5], "y": cells}), form)

    def target(missing):
        source = Table(path, target="y", target_type="multi_label", na_values="?", missing=missing)
        return opened(source).columns["target"].data

    with pytest.raises(DataError, match="the value is missing"):
        target("error")
    assert target("drop").tolist() == [[1, 1], [0, 0]]
    assert np.isnan(target("keep")[:, 0]).tolist() == [False, True, False]


def test_lists_that_could_be_two_things_ask_for_the_target_type(tmp_path):
    frame = pd.DataFrame({"x": 0.5, "y": [[3, 1], [2, 3]]})
    with pytest.raises(ConfigError, match="multi_label or float"):
        opened(Table(frame, target="y"))
    with pytest.warns(UserWarning, match="Set `target_type` to multi_label"):
        opened(Table(saved(tmp_path, frame), target="y"))
    assert label_sets(frame) == [{1, 3}, {2, 3}]


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_multi_hot_vectors_are_not_lists_of_the_labels_0_and_1(tmp_path, form):
    hot = [[0, 1, 1], [1, 0, 0], [0, 0, 0]]
    source = Table(saved(tmp_path, pd.DataFrame({"x": 0.5, "y": hot}), form), target="y", target_type="multi_label")
    assert opened(source).columns["target"].data.tolist() == hot
    assert opened(source, opened(source).fitted).columns["target"].data.tolist() == hot


VALUES = np.array([[1.5, -2, 1e-9, 4], [1.125, 0, 7, 8], [3, 2, 1, 0]], np.float32)
VECTORS = {
    "parquet": lambda tmp: saved(tmp, pd.DataFrame({"v": list(VALUES), "x": 9}), "parquet"),
    "nested": lambda tmp: saved(tmp, pd.DataFrame({"v": VALUES.reshape(3, 2, 2).tolist(), "x": 9}), "parquet"),
    "fixed size": lambda tmp: pa.table({"v": pa.FixedSizeListArray.from_arrays(VALUES.ravel(), 4), "x": [9] * 3}),
    "extension": lambda tmp: pa.table({"v": pa.FixedShapeTensorArray.from_numpy_ndarray(VALUES), "x": [9] * 3}),
    "tensors": lambda tmp: pd.DataFrame({"v": pd.Series(list(torch.tensor(VALUES)), dtype=object), "x": 9}),
    "matrices": lambda tmp: pd.DataFrame({"v": list(VALUES.reshape(3, 2, 2)), "x": 9}),
    **{
        f"text of {name}": lambda tmp, name=name: saved(
            tmp, pd.DataFrame({"v": [str(WRITERS[name](row)) for row in VALUES.tolist()], "x": 9})
        )
        for name in ("list", "tuple", "array", "array's repr", "scalars")
    },
}


@pytest.mark.parametrize("form", VECTORS)
def test_lists_of_numbers_are_vectors(tmp_path, form):
    source = VECTORS[form](tmp_path)
    np.testing.assert_allclose(opened(Table(source)).columns["features"].data, np.c_[VALUES, [9] * 3], rtol=1e-6)
    target = opened(Table(source, target="v", target_type="float")).columns["target"].data
    np.testing.assert_allclose(target, VALUES, rtol=1e-6)


def test_vectors_have_gaps_statistics_and_one_length():
    frame = pd.DataFrame({"v": [[1.0, 2], None, [3.0, 6]], "x": 9})
    train = Pipeline(Table(frame, missing="mean"), [T.Standardize(["v"])])
    assert train[1][0].tolist() == [0, 0, 9]
    with pytest.raises(DataError, match=r"row 1 .*has 3 numbers, but the first list has 2"):
        opened(Table(pd.DataFrame({"v": [[1.0, 2], [1.0, 2, 3]]})))
    for vector, words in ([1.0], r"lacks 'v\[1\]'"), ([1.0, 2, 3], "lists are shorter"):
        with pytest.raises(DataError, match=words):
            opened(Table(pd.DataFrame({"v": [vector], "x": 9})), train.fitted)


def test_decimal_commas_do_not_reach_into_lists(tmp_path):
    (tmp_path / "t.csv").write_text("v;x\n[1.125, 2.500];0,5\n")
    assert opened(Table(tmp_path / "t.csv", decimal=",")).columns["features"].data.tolist() == [[1.125, 2.5, 0.5]]


@pytest.mark.parametrize("writer", ["tuple", "array", "array's repr", "scalars"])
def test_a_box_in_one_cell(tmp_path, writer):
    write_image(tmp_path / "a.png")
    frame = pd.DataFrame({"file": ["a.png"], "class": "a", "box": [str(WRITERS[writer]([1.0, 2, 10, 20]))]})
    assert targets(opened(DetectionCsv(saved(tmp_path, frame), box="box"))) == [([[1, 2, 10, 20]], ["a"])]


@pytest.mark.parametrize("cell", ["['sky', 'se", "**['sky', 'sea']**"])
def test_a_list_with_something_round_it_or_cut_short_is_refused(tmp_path, cell):
    with pytest.raises(DataError, match=r"row 3, column 'y'.*not one whole list"):
        label_sets(saved(tmp_path, pd.DataFrame({"x": 0.5, "y": ["['sky']", cell]})))


def test_a_masked_number_in_a_vector_is_missing():
    frame = pd.DataFrame({"v": [np.ma.array([1.0, 99], mask=[0, 1]), np.ma.array([3.0, 4])]})
    assert opened(Table(frame, missing="mean")).columns["features"].data.tolist() == [[1, 4], [3, 4]]


def test_a_null_among_labels_as_text_is_missing_though_no_cell_is_empty(tmp_path):
    frame = pd.DataFrame({"x": [1.5, 2.5, 3.5], "y": ["a b", None, "b"]})
    options = {"target": "y", "target_type": "multi_label"}
    for source in frame, saved(tmp_path, frame, "parquet"):
        with pytest.raises(DataError, match=r"row 1 .*'y': the value is missing"):
            opened(Table(source, **options))
        assert opened(Table(source, **options, missing="drop")).columns["target"].data.tolist() == [[1, 1], [0, 1]]
    assert opened(Table(frame.fillna(""), **options)).columns["target"].data.tolist() == [[1, 1], [0, 0], [0, 1]]
