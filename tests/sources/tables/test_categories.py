"""A category keeps its name and its declared order, whichever way a table stores it. A marker stays missing."""

import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from gpufeed import ConfigError, DataError, Pipeline
from gpufeed.sources import DetectionCsv, Table
from tests.support.opened import opened, write_image

SIZES = ["low", "mid", "high"]


@pytest.fixture
def stored(tmp_path_factory):
    """From a form and the cells of the column `c` to a table."""

    def store(form, cells):
        frame, path = pd.DataFrame({"x": 0.5, "c": cells}), tmp_path_factory.mktemp(form) / "t"
        if form == "csv":
            frame.to_csv(path, index=False)
        elif form != "frame":
            frame.to_parquet(path, partition_cols=["c"] if form == "hive" else None)
        return frame if form == "frame" else path

    return store


def embedded(table, fitted=None):
    """The indices, and what was fitted as it comes back from a file."""
    samples = opened(Table(table, categorical={"c": "embedding"}), fitted)
    return samples.columns["categories"].data[:, 0].tolist(), json.loads(json.dumps(samples.fitted))


@pytest.mark.parametrize("form", ["csv", "hive", "frame"])
def test_leading_zeros_are_kept(stored, form):
    assert embedded(stored(form, ["01", "02", "10"]))[1]["categories"] == {"c": ["01", "02", "10"]}
    assert sorted(embedded(stored(form, ["01", "1"]))[0]) == [1, 2]
    assert opened(Table(stored(form, ["007", "12"]), target="c", target_type="class")).classes == ("007", "12")
    assert Pipeline(Table(stored(form, ["007"]), drop="c"), output={"fields": ["c"]})[0] == ("007",)


def test_a_padded_partition_is_still_a_number_and_padded_labels_stay_apart(stored):
    assert opened(Table(stored("hive", ["01", "12"]))).columns["features"].data[:, 1].tolist() == [1, 12]
    for cells, classes in (["01 10", "02"], ("01", "02", "10")), (["01 1", "1"], ("01", "1")):
        assert opened(Table(stored("csv", cells), target="c", target_type="multi_label")).classes == classes


@pytest.mark.parametrize(
    ("train", "new", "expected"),
    [
        (("hive", ["01", "02", "A1"]), ("hive", ["01", "02"]), [1, 2]),
        (("hive", ["01", "02"]), ("hive", ["02", "A1"]), [2, 0]),
        (("csv", ["01", "02", "A1"]), ("frame", [2]), [2]),
        (("csv", ["01", "02", "A1"]), ("hive", ["2"]), [0]),
        (("csv", ["01", "02"]), ("csv", ["2"]), [2]),
        (("csv", ["01", "02"]), ("csv", ["02", "2"]), [2, 0]),
        (("frame", ["01", "1"]), ("csv", ["1"]), [2]),
        (("frame", [1, 2]), ("csv", ["02"]), [2]),
        (("frame", [1, 2]), ("csv", ["2.0", "other"]), [2, 0]),
        (("csv", ["1.0", "2.0", "other"]), ("csv", [2]), [2]),
        (("csv", ["1.10", "other"]), ("csv", ["1.1"]), [0]),
        (("frame", [False, True]), ("csv", ["TRUE", "other"]), [2, 0]),
        (("csv", ["False", "True", "other"]), ("frame", [True]), [2]),
        (("frame", np.float32([0.1, 0.7])), ("csv", [0.7]), [2]),
        (("csv", [0.1, 0.7]), ("frame", np.float32([0.7])), [2]),
        (("frame", [2**53]), ("frame", [2**53 + 1]), [0]),
        (("frame", pd.to_datetime(["2024-01-01", "2024-01-02"])), ("csv", ["2024-01-02"]), [2]),
    ],
    ids=str,
)
def test_categories_match_by_name(stored, train, new, expected):
    assert embedded(stored(*new), embedded(stored(*train))[1])[0] == expected


@pytest.mark.parametrize("form", ["frame", "parquet"])
def test_a_declared_order_is_kept_with_its_unused_categories(stored, form, tmp_path):
    cells = pd.Categorical(["high", "low", "high"], SIZES, ordered=True)
    table = stored(form, cells)
    assert embedded(table)[0] == (cells.codes + 1).tolist()
    np.testing.assert_array_equal(
        opened(Table(table, features="c", categorical="c")).columns["features"].data, pd.get_dummies(cells)
    )
    samples = opened(Table(table, target="c"))
    assert (samples.classes, samples.columns["target"].data.tolist()) == (tuple(SIZES), cells.codes.tolist())
    assert embedded(table, embedded(stored("csv", SIZES))[1])[0] == [1, 2, 1]
    assert embedded(stored(form, cells.as_unordered()))[1]["categories"] == {"c": ["high", "low"]}
    write_image(tmp_path / "a.png")
    boxes = pd.DataFrame({"file": "a.png", "class": cells, "x1": 1, "y1": 1, "x2": 5, "y2": 5})
    assert opened(DetectionCsv(boxes, tmp_path)).columns["target"].labels.tolist() == (cells.codes + 1).tolist()


def test_bins_and_numbers_have_their_order_too(stored):
    for cells in pd.cut([25, 3, 120], [0, 5, 20, 100, 200]), pd.Categorical([1, 3], [3, 2, 1], ordered=True):
        assert embedded(stored("frame", cells))[0] == (cells.codes + 1).tolist()


def test_files_must_agree_on_the_order(stored):
    fewer, whole, turned = (
        stored("parquet", pd.Categorical(["high"], order, ordered=True)) for order in (SIZES[::2], SIZES, SIZES[::-1])
    )
    assert embedded([fewer, whole])[0] == [3, 3]
    with pytest.raises(DataError, match="do not agree on the order"):
        embedded([whole, turned])


def class_labels(names, numbers):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"c": numbers}, datasets.Features(c=datasets.ClassLabel(names=names)))


def test_a_class_label_that_is_read_as_a_number_is_missing_at_minus_one():
    table = class_labels(SIZES, [0, -1, 2])
    assert opened(Table(table, missing="mean")).columns["features"].data.tolist() == [[0], [1], [2]]
    with pytest.raises(DataError, match=r"row 1 .*'c': the value is missing"):
        opened(Table(table))


def test_a_class_label_among_the_features_matches_by_name(stored):
    indices, fitted = embedded(class_labels(SIZES, [0, 1, 2]))
    assert (indices, embedded(class_labels(SIZES[::-1], [0, 1, 2, -1]), fitted)[0]) == ([1, 2, 3], [3, 2, 1, 0])
    assert embedded(class_labels(SIZES, [2]), fitted | {"categories": {"c": [0, 2]}})[0] == [2]
    with pytest.raises(DataError, match="it holds numbers, such as 2, but the training data has names"):
        embedded(pd.DataFrame({"c": [2]}), fitted)


def test_columns_that_a_dataset_hides_stay_hidden():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"id": [7], "x": [1.5], "y": [0.5]})
    shown = dataset.with_format("numpy", columns=["y", "x"])
    assert opened(Table(shown.select([0]), target="y")).fitted["features"] == ["x"]
    assert opened(Table(dataset.with_format(columns=["x"], output_all_columns=True))).fitted["features"][0] == "id"
    with pytest.raises(ConfigError, match="no column 'id'"):
        opened(Table(shown, target="id"))


def test_a_datasets_own_transform_is_refused_with_ways_on_that_work():
    def doubled(rows):
        return {"x": [2 * value for value in rows["x"]]}

    dataset = pytest.importorskip("datasets").Dataset.from_dict({"x": [1.5, 2.5]}).with_transform(doubled)
    with pytest.raises(ConfigError, match=r"transform of its own.*`dataset.with_format\(None\)`.*`dataset.map`"):
        opened(Table(dataset))
    mapped = dataset.with_format(None).map(doubled, batched=True)
    assert opened(Table(mapped)).columns["features"].data[:, 0].tolist() == dataset[:]["x"]


@pytest.mark.parametrize(
    ("cells", "marker"),
    [
        (pa.array([-999.9, 1], pa.float32()), -999.9),
        (pa.array([-999.9, 1], pa.float32()), "-999.9"),
        (pa.array([-999.9, 1], pa.float32()).cast(pa.float64()), -999.9),
        (pa.array([[-999.9], [1]], pa.list_(pa.float32())), -999.9),
        (pa.array(np.float16([-9999, 1])), -9999),
        (pa.array(np.float32([99999999, 1])), 99999999),
        (pa.array(np.float32([9.96921e36, 1])), 9.96921e36),
        (pa.array([decimal.Decimal("-999.900"), 1]), -999.9),
        (pa.array([-999, 1]), -999.0),
        (pa.array([str(float(np.float32(-999.9))), "1"]), -999.9),
    ],
    ids=lambda value: str(getattr(value, "type", value)),
)
def test_a_marker_is_found_however_the_column_rounds_it(cells, marker):
    table, options = pa.table({"c": cells}), {"na_values": [marker]}
    assert opened(Table(table, missing="mean", **options)).columns["features"].data.tolist() == [[1], [1]]
    if pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type):
        assert Pipeline(Table(table, missing="keep", **options), output={"fields": ["c"]})[0][0].isnan()
        assert opened(Table(table, categorical="c", missing="keep", **options)).fitted["categories"] == {"c": [1]}


def test_a_marker_takes_no_likely_value_with_it_and_is_found_among_wider_files(stored):
    assert len(opened(Table(pa.table({"c": [1e8, 99999999]}), na_values=99999999, missing="drop"))) == 1
    files = [stored("parquet", np.array([99999999, 1], kind)) for kind in ("f4", "f8")]
    assert len(opened(Table(files, na_values=99999999, missing="drop"))) == 2
