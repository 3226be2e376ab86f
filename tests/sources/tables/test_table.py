import json

import numpy as np
import pandas as pd
import pytest
import torch

from gpufeed import ConfigError, DataError
from gpufeed.sources import Table
from gpufeed.sources.arrays.sliding import windowed
from gpufeed.sources.base import whole
from tests.support.opened import opened

FRAME = pd.DataFrame(
    {
        "size": [1.5, None, 3.0, 10.0, 4.5, 6.0],
        "colour": ["red", "blue", "red", None, "green", "blue"],
        "grade": [10, 2, 2, 10, 33, 2],
        "price": [0.5, 1.0, 1.5, 2.0, 2.5, 3.0],
    }
)


@pytest.fixture
def save(tmp_path):
    def save(frame, name="table.csv"):
        frame.to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return save


def features(samples):
    return samples.columns["features"].data


def target(samples):
    return samples.columns["target"].data


def rows(*numbers):
    return lambda length, labels: np.array(numbers)


def test_penguins_match_pandas(real_data):
    path = real_data / "penguins/penguins.csv"
    samples = opened(Table(path, target="species", categorical=["island", "sex"], missing="drop"))
    frame = pd.read_csv(path).dropna()
    expected = pd.get_dummies(frame.drop(columns="species"), prefix_sep="=")
    names = list(samples.columns["features"].names)
    assert sorted(names) == sorted(expected.columns)
    assert list(dict.fromkeys(name.split("=")[0] for name in names)) == list(frame.columns[1:])
    np.testing.assert_array_equal(features(samples), expected[names].to_numpy(np.float32))
    np.testing.assert_array_equal(target(samples), frame["species"].astype("category").cat.codes)


def test_raw_penguins_match_pandas(real_data):
    path = real_data / "penguins/penguins_raw.csv"
    numeric, coded = ["Delta 13 C (o/oo)", "Culmen Length (mm)", "Body Mass (g)"], ["Stage", "Date Egg", "Sex"]
    samples = opened(
        Table(
            path,
            target="Species",
            features=numeric + coded,
            categorical=dict.fromkeys(coded, "codes"),
            missing="median",
        )
    )
    frame = pd.read_csv(path)
    expected = frame[numeric].fillna(frame[numeric].median())
    expected = expected.assign(**{name: frame[name].astype("category").cat.codes for name in coded})
    np.testing.assert_allclose(features(samples), expected.to_numpy(np.float32), rtol=1e-6)
    assert samples.classes == tuple(sorted(frame["Species"].unique()))


def test_features_are_one_matrix_that_may_be_changed_in_place(save):
    samples = Table(save(FRAME), categorical="colour", missing=0)._open(None, whole)
    column = samples.columns["features"]
    assert samples.fields == ("features",)
    assert column.data.dtype == np.float32 and column.data.flags.c_contiguous and column.data.flags.writeable
    assert column.names == ("size", "colour=blue", "colour=green", "colour=red", "grade", "price")
    assert column.categorical == set(column.names[1:4])
    np.testing.assert_array_equal(column.data[:, 1:4], pd.get_dummies(FRAME["colour"]))


def test_the_callers_frame_is_never_shared():
    frame = pd.DataFrame({"x": np.float32([1, 2]), "y": np.float32([0.5, 1])})
    samples = Table(frame, target="y")._open(None, whole)
    features(samples)[:] = target(samples)[:] = 0
    assert frame.to_numpy().tolist() == [[1, 0.5], [2, 1]]


@pytest.mark.parametrize(
    ("missing", "expected"),
    [
        ("drop", FRAME["size"].dropna()),
        ("mean", FRAME["size"].fillna(FRAME["size"].mean())),
        ("median", FRAME["size"].fillna(FRAME["size"].median())),
        ("keep", FRAME["size"]),
        (-1, FRAME["size"].fillna(-1)),
    ],
)
def test_missing_values_follow_pandas(save, missing, expected):
    samples = opened(Table(save(FRAME), features=["price", "size"], missing=missing))
    np.testing.assert_array_equal(features(samples)[:, 1], expected.to_numpy(np.float32))
    assert "missing values in 'size'" in samples.notes[0]


def test_a_missing_target_is_never_filled(save):
    with pytest.raises(DataError, match=r"row 3, column 'size'.*never made up"):
        opened(Table(save(FRAME), target="size", features="price", missing="mean"))
    assert np.isnan(target(opened(Table(save(FRAME), target="size", features="price", missing="keep")))[1, 0])


def test_whole_numbers_must_say_what_they_are(save):
    for source in save(FRAME), FRAME.astype({"grade": float}):
        with pytest.raises(ConfigError, match="`target_type` to class or float"):
            opened(Table(source, target="grade", features="price"))
        samples = opened(Table(source, target="grade", features="price", target_type="class"))
        assert json.dumps(samples.classes) == "[2, 10, 33]"
        assert target(samples).dtype == np.int64 and target(samples).tolist() == [1, 0, 0, 1, 2, 0]


def test_float_targets_are_a_column_each(save):
    samples = opened(Table(save(FRAME), target=["price", "grade"], features="size", missing=0))
    np.testing.assert_array_equal(target(samples), FRAME[["price", "grade"]].to_numpy(np.float32), strict=True)
    assert target(opened(Table(save(FRAME), target="price", features="grade"))).shape == (6, 1)


def test_a_stray_word_does_not_turn_a_regression_into_classes(save):
    with pytest.raises(DataError, match=r"row 4, column 'price': '\?' is not a number"):
        opened(Table(save(FRAME.assign(price=[0.5, 1, "?", 2, 3, 4])), target="price", features="grade"))


def test_classes_that_differ_only_in_case_are_pointed_out(save):
    with pytest.warns(UserWarning, match="both 'Cat' and 'cat'"):
        assert opened(Table(save(pd.DataFrame({"x": [1, 2], "y": ["cat", "Cat"]})), target="y")).classes == (
            "Cat",
            "cat",
        )


def test_validation_uses_what_training_fitted(save):
    options = {"target": "grade", "categorical": "colour", "missing": "mean"}
    fitted = json.loads(json.dumps(opened(Table(save(FRAME), target_type="class", **options)).fitted))
    other = pd.DataFrame({"Price": [9.0], "grade": [33.0], "colour": ["red"], "size": [None], "extra": [1]})
    with pytest.warns(UserWarning, match="'extra'"):
        samples = opened(Table(save(other, "val.csv"), **options), fitted)
    assert features(samples).tolist() == [[FRAME["size"].mean(), 0, 0, 1, 9]]
    assert target(samples).tolist() == [2] and samples.fitted == fitted
    with pytest.raises(DataError, match="lacks 'size', a feature of the training data"):
        opened(Table(other.drop(columns="size"), **options), fitted)


def test_classes_match_where_only_one_file_has_a_word_among_the_numbers(save):
    options = {"target": "y", "target_type": "class"}
    fitted = opened(Table(save(pd.DataFrame({"x": 1, "y": ["10", "2", "ace"]})), **options)).fitted
    assert target(opened(Table(save(pd.DataFrame({"x": 1, "y": [2, 10]})), **options), fitted)).tolist() == [1, 0]


def test_what_training_never_saw_is_refused(save):
    fitted = opened(Table(FRAME[:3], target="colour", features="grade", categorical="grade")).fitted
    options = {"target": "colour", "features": "grade", "categorical": "grade", "missing": "drop"}
    with pytest.raises(DataError, match="row 6, column 'grade': the category 33 does not occur in the training"):
        opened(Table(save(FRAME), **options), fitted)
    with pytest.raises(DataError, match="row 6, column 'colour': the class 'green' does not occur"):
        opened(Table(save(FRAME), unseen="ignore", **options), fitted)
    samples = opened(Table(FRAME.replace("green", "red"), unseen="ignore", **options), fitted)
    assert features(samples)[3].tolist() == [0, 0] and "such as 33" in samples.notes[0]


def test_a_fraction_fits_on_its_own_rows_alone(save):
    source = Table(save(FRAME), target="price", features=["size", "colour"], categorical="colour", missing="mean")
    train = opened(source, split=rows(0, 2, 3, 5))
    assert train.fitted["categories"] == {"colour": ["blue", "red"]}
    val = opened(source, train.fitted, rows(1))
    assert features(val).tolist() == [[FRAME["size"][[0, 2, 3, 5]].mean(), 1, 0]]
    assert (len(train), train.columns["index"].data.tolist(), target(val).tolist()) == (4, [0, 2, 3, 5], [[1]])


def test_the_split_sees_the_classes_of_the_rows_that_stay(save):
    seen = []
    opened(Table(save(FRAME), target="colour", missing="drop"), split=lambda *given: seen.append(given))
    assert (seen[0][0], seen[0][1].tolist()) == (4, [2, 2, 1, 0])


def test_the_index_column_is_a_feature_when_asked_for(tmp_path):
    FRAME.to_csv(tmp_path / "table.csv")
    assert features(opened(Table(tmp_path / "table.csv", features="Unnamed: 0")))[:, 0].tolist() == list(range(6))


def test_rounding_of_large_whole_numbers_is_reported():
    assert "float32 rounds" in opened(Table(pd.DataFrame({"time": [1_700_000_001]}))).notes[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "prize"}, "Did you mean 'price'"),
        ({"drop": "color"}, "Did you mean 'colour'"),
        ({"features": ["price", "Price"]}, "lists 'price' twice"),
        ({"features": "price", "drop": "price"}, "no column is left"),
        ({"target": ["grade", "price"], "target_type": "class"}, "one column"),
        ({"target_type": "class"}, "needs a `target`"),
        ({"horizon": 2}, "needs a `window`"),
        ({"missing": "meen"}, "Did you mean 'mean'"),
    ],
)
def test_wrong_settings_say_what_to_change(options, words):
    with pytest.raises(ConfigError, match=words):
        opened(Table(FRAME, **options))


def test_dates_are_not_numbers():
    with pytest.raises(DataError, match=r"column 'day': it holds timestamp.*`drop`"):
        opened(Table(pd.DataFrame({"day": pd.date_range("2020-01-01", periods=2)})))


SERIES = pd.DataFrame({"x": np.arange(12.0), "y": np.arange(12) + 0.5})


@pytest.mark.parametrize("horizon", [0, 1, 3])
def test_windows_are_slices_that_share_their_rows(horizon):
    samples = Table(SERIES, target="y", features=["x", "y"], window=4, horizon=horizon)._open(None, whole)
    starts = range(12 - 4 - horizon + 1)
    assert len(samples) == len(target(samples)) == len(starts)
    np.testing.assert_array_equal(features(samples), [SERIES[i : i + 4] for i in starts])
    assert target(samples)[:, 0].tolist() == [SERIES["y"][i + 4 + horizon - 1] for i in starts]
    assert np.shares_memory(features(samples)[0], features(samples)[1])


def test_windows_without_a_target_reach_the_last_row():
    assert features(opened(Table(SERIES, window=5)))[-1, -1, 0] == 11


def test_no_window_spans_a_dropped_row():
    samples = opened(Table(SERIES.replace(5.0, np.nan), target="y", window=3, missing="drop"))
    kept = samples.rows_of(np.arange(len(samples)))
    assert features(samples)[kept, 0, 0].tolist() == [0, 1, 6, 7, 8]
    assert target(samples)[kept, 0].tolist() == [3.5, 4.5, 9.5, 10.5, 11.5]


def test_windows_refuse_a_fraction_and_too_few_rows():
    with pytest.raises(ConfigError, match="neighbouring windows share rows"):
        opened(Table(SERIES, window=3), split=rows(0))
    with pytest.raises(DataError, match="needs 13 consecutive rows"):
        opened(Table(SERIES, target="y", window=12))


def test_tensors_are_windowed_like_unfold():
    tensor = torch.arange(60).reshape(10, 6)[1:, ::2]
    assert torch.equal(windowed(tensor, 4, 6), tensor.unfold(0, 4, 1).transpose(1, 2))
