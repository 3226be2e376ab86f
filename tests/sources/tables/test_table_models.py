"""What real models need of a table: embeddings, scaled targets, windows of series, ids, and new rows."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import gpufeed
from gpufeed import ConfigError, DataError, Pipeline
from gpufeed import transforms as T
from gpufeed.sources import ImageFolder, ImageTable, Table
from tests.support import datasets
from tests.support.commands import write_pipeline

HOUSES = pd.DataFrame(
    {
        "id": 2**60 + np.arange(8),
        "town": ["Ayr", "Bath", None, "Cork", "Ayr", "Bath", "Cork", "Ayr"],
        "area": np.linspace(40.5, 180, 8),
        "rooms": [10, 2, 2, 3, 10, 3, 2, 2],
        "price": np.geomspace(90_000.5, 800_000, 8),
        "rent": np.linspace(400.5, 900, 8),
    }
)
EMBEDDED = {"features": ["town", "area", "rooms"], "categorical": {"town": "embedding", "rooms": "embedding"}}
#: Three stations, sorted by time and then by station. The third starts late.
WEATHER = pd.DataFrame(
    [(station, hour, 100 * number + hour + 0.5) for hour in range(20) for number, station in enumerate("cab")],
    columns=["station", "hour", "heat"],
).query("station != 'b' or hour >= 4")


def batch(pipeline):
    return next(iter(gpufeed.DataLoader(pipeline, batch_size=1000, device="cpu")))


def test_categories_are_pandas_codes_plus_one_and_fit_an_embedding():
    train = Pipeline(Table(HOUSES, target="price", **EMBEDDED), [T.Standardize()])
    features, categories, _ = batch(train)
    expected = [HOUSES[name].astype("category").cat.codes + 1 for name in ("town", "rooms")]
    assert (features.shape, categories.dtype, train.category_counts) == ((8, 1), torch.int64, {"town": 4, "rooms": 4})
    np.testing.assert_array_equal(categories.T, expected)

    saved = json.loads(json.dumps(train.fitted, sort_keys=True))
    rows = pd.DataFrame({"rooms": [3, 7], "area": 1.5, "town": ["Derry", "Cork"]})
    new = Pipeline(Table(rows, **EMBEDDED), [T.Standardize()], fit_on=saved)
    assert batch(new)[1].tolist() == [[0, 2], [3, 0]]
    assert list(new.category_counts.items()) == list(train.category_counts.items())


def test_a_table_of_embedded_categories_alone_has_no_features():
    (categories,) = batch(
        Pipeline(Table(HOUSES[["town"]], categorical={"town": "embedding"}, missing="drop", window=3))
    )
    assert categories[..., 0].tolist() == [[3, 1, 2], [1, 2, 3], [2, 3, 1]]


@pytest.mark.parametrize("target", [["price"], ["rent", "price"]])
def test_targets_are_standardized_as_by_pandas_and_come_back(target):
    steps = [T.Standardize(target=True)]
    train = Pipeline(Table(HOUSES[:6], target=target, features="area"), steps)
    saved = json.loads(json.dumps(train.fitted, sort_keys=True))
    _, scaled = batch(Pipeline(Table(HOUSES[6:], target=target, features="area"), steps, fit_on=saved))
    seen, unseen = HOUSES[target][:6], HOUSES[target][6:]
    np.testing.assert_allclose(scaled, (unseen - seen.mean()) / seen.std(ddof=0), rtol=1e-5)
    serving = Pipeline(Table(HOUSES[["area"]]), steps, fit_on=saved)
    for values in scaled, scaled.numpy(), scaled.half(), scaled.clone().requires_grad_():
        np.testing.assert_allclose(serving.unstandardize(values).tolist(), unseen, rtol=1e-3)


def test_the_way_back_takes_any_shape_for_one_target_and_checks_it_for_several():
    one, two = (
        Pipeline(Table(HOUSES, target=target, features="area"), [T.Standardize([], target=True)])
        for target in ("rent", ["rent", "price"])
    )
    features, scaled = batch(one)
    np.testing.assert_allclose(one.unstandardize(scaled[:, 0]), HOUSES.rent, rtol=1e-6)
    np.testing.assert_allclose(features[:, 0], HOUSES.area, rtol=1e-6)
    with pytest.raises(ConfigError, match="last axis must be the 2 targets"):
        two.unstandardize(scaled)


def test_a_target_is_standardized_on_both_sides_or_on_neither():
    source = Table(HOUSES, target="rent", features="area")
    for trained in True, False:
        with pytest.raises(ConfigError, match="Give both the same `target`"):
            Pipeline(
                source, [T.Standardize(target=not trained)], fit_on=Pipeline(source, [T.Standardize(target=trained)])
            )
    with pytest.raises(ConfigError, match="needs a table's float target"):
        Pipeline(Table(HOUSES, target="rooms", target_type="class", features="area"), [T.Standardize(target=True)])
    with pytest.raises(ConfigError, match="is not standardized"):
        Pipeline(source).unstandardize(torch.zeros(1))


def test_the_targets_of_images_are_standardized_too(tmp_path):
    datasets.picture(tmp_path / "a.jpg")
    source = ImageTable(HOUSES.assign(file="a.jpg"), tmp_path, target="rent")
    pipeline = Pipeline(source, [T.Resize(8), T.Standardize(target=True)], output={"fields": ["image", "label", "id"]})
    _, scaled, ids = batch(pipeline)
    assert (round(scaled.std(correction=0).item(), 5), ids.tolist()) == (1, HOUSES.id.tolist())
    np.testing.assert_allclose(pipeline.unstandardize(scaled)[:, 0], HOUSES.rent, rtol=1e-6)


def windows_by_pandas(frame, window, horizon, steps, stride):
    for station, rows in frame.groupby("station"):
        heat = rows.heat.tolist()
        for start in range(0, len(heat) - window - horizon - steps + 2, stride):
            ahead = start + window - 1 + horizon
            yield heat[start : start + window], heat[ahead : ahead + steps], station, rows.hour.iloc[start + window - 1]


@pytest.mark.parametrize(("window", "horizon", "steps", "stride"), [(4, 1, 1, 1), (3, 2, 4, 3), (1, 0, 2, 5)])
def test_windows_of_series_equal_those_of_pandas(window, horizon, steps, stride):
    settings = {"window": window, "horizon": horizon, "target_steps": steps, "stride": stride, "series": "station"}
    source = Table(WEATHER, target="heat", features="heat", **settings)
    pipeline = Pipeline(source, output={"fields": ["features", "target", "station", "hour"]})
    features, target, stations, hours = batch(pickle.loads(pickle.dumps(pipeline)))
    found = zip(features[..., 0].tolist(), target[..., 0].tolist(), stations, hours.tolist(), strict=True)
    assert list(found) == list(windows_by_pandas(WEATHER, window, horizon, steps, stride))


def test_last_holds_out_the_end_of_each_series_and_a_scaled_forecast_comes_back(tmp_path):
    WEATHER.to_csv(tmp_path / "t.csv", index=False)
    source = {"type": "table", "path": "t.csv", "features": "heat", "target": "heat", "series": "station"}
    path = write_pipeline(
        tmp_path,
        source | {"window": 2, "target_steps": 2},
        transforms=[{"standardize": {"target": True}}],
        splits={"val": {"fraction": 0.25, "last": True}},
    )
    late = WEATHER.hour >= np.where(WEATHER.station == "b", 16, 15)
    for name, rows in ("train", WEATHER[~late]), ("val", WEATHER[late]):
        pipeline = gpufeed.load(path, name).dataset
        inputs, targets, *_ = zip(*windows_by_pandas(rows, 2, 1, 2, 1), strict=True)
        for scaled, expected in zip(batch(pipeline), (inputs, targets), strict=True):
            np.testing.assert_allclose(pipeline.unstandardize(scaled)[..., 0], expected, atol=1e-4)


def test_a_dropped_row_breaks_the_windows_of_its_own_series_alone():
    frame = WEATHER.assign(heat=WEATHER.heat.mask(WEATHER.heat == 110.5))
    (features,) = batch(Pipeline(Table(frame, drop="hour", series="station", window=8, stride=8, missing="drop")))
    assert features[:, 0, 0].tolist() == [100.5, 111.5, 204.5, 212.5, 0.5, 8.5]
    with pytest.warns(UserWarning, match="1 series have no 18 consecutive rows"):
        Pipeline(Table(WEATHER, series="station", window=18))
    with pytest.raises(DataError, match="Every row must name its series"):
        Pipeline(Table(HOUSES, series="town", window=2))


@pytest.mark.parametrize("key", ["stride", "series", "target_steps"])
def test_the_settings_of_windows_need_a_window(key):
    with pytest.raises(ConfigError, match=f"`{key}` needs a `window`"):
        Table(WEATHER, target="heat", **{key: 2})


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["9007199254740993", "-2"], torch.tensor([9007199254740993, -2])),
        (["007", "12"], ["007", "12"]),
        (["18446744073709551616", "1"], ["18446744073709551616", "1"]),
        (["9007199254740993", ""], ["9007199254740993", ""]),
        (["a b", "=1+1"], ["a b", "=1+1"]),
        (["2020-01-31", "2020-02-01"], ["2020-01-31", "2020-02-01"]),
        (["0.25", "2"], torch.tensor([0.25, 2])),
        (["True", "false"], torch.tensor([True, False])),
        (['"[1, 2]"', '"[3, 4]"'], torch.tensor([[1.0, 2], [3, 4]])),
    ],
)
def test_a_further_column_arrives_unchanged(tmp_path, cells, expected):
    (tmp_path / "t.csv").write_text(f"x,key\n1.5,{cells[0]}\n2.5,{cells[1]}\n")
    pipeline = Pipeline(Table(tmp_path / "t.csv", features="x"), output={"fields": ["key", "features"]})
    for keys in batch(pipeline)[0], pipeline.collate([pipeline[0], pipeline[1]])[0]:
        if isinstance(expected, list):
            assert keys == expected
        else:
            torch.testing.assert_close(keys, expected, rtol=0, atol=0)


def test_passing_a_column_on_changes_no_feature_and_a_wrong_name_is_located(tmp_path):
    HOUSES[["town", "area", "rooms"]].to_csv(tmp_path / "t.csv", index=False)
    path = write_pipeline(
        tmp_path, {"type": "table", "path": "t.csv"}, output={"fields": ["features", "town", "rooms"]}
    )
    loader = gpufeed.load(path)
    assert loader.dataset.fitted["features"] == ["area", "rooms"]
    assert "'rooms' is also a feature" in str(loader.explain())
    with pytest.raises(ConfigError, match=r"overrides.*no field 'twon'. Did you mean 'town'"):
        gpufeed.load(path, overrides={"output.fields": ["twon"]})


def test_renamed_fields_and_labels(tmp_path):
    datasets.classes(tmp_path, 6)
    source = ImageFolder(tmp_path)
    pipeline = Pipeline(source, [T.Resize((8, 8))], output={"rename": {"image": "pixel_values", "label": "labels"}})
    for made in batch(pipeline), pipeline.collate([pipeline[index] for index in range(6)]):
        assert (list(made), made["labels"].tolist()) == (["pixel_values", "labels"], pipeline.labels.tolist())
    assert list(pipeline[0]) == ["pixel_values", "labels"]
    for rename, message in ({"imag": "x"}, "Did you mean 'image'"), ({"image": "label"}, "two fields would be called"):
        with pytest.raises(ConfigError, match=message):
            Pipeline(source, output={"rename": rename})


def test_labels_are_a_copy_of_those_of_the_split(tmp_path):
    datasets.classes(tmp_path / "photos", 12)
    source, splits = {"type": "image_folder", "root": "photos"}, {"val": {"fraction": 0.3}}
    val = gpufeed.load(write_pipeline(tmp_path, source, splits=splits), "val").dataset
    val.labels.fill_(9)
    assert val.labels.tolist() == [label.item() for _, label in val] == [0, 0, 1, 1]
    assert Pipeline(Table(HOUSES[["area"]])).labels is None
    assert Pipeline(Table(HOUSES[["area"]].assign(label=1), drop="label"), output={"fields": ["label"]}).labels is None
    assert Pipeline(gpufeed.sources.Arrays({"x": np.ones((2, 3)), "y": np.array([0.5, 2])})).labels.tolist() == [0.5, 2]


@pytest.fixture
def trained(tmp_path):
    """A pipeline file whose training data has gone, and what was fitted on it."""
    HOUSES.to_csv(tmp_path / "t.csv", index=False)
    HOUSES.drop(columns="price").to_csv(tmp_path / "new.csv", index=False)
    path = write_pipeline(
        tmp_path,
        {"type": "table", "path": "t.csv", "target": "price", "target_type": "float", **EMBEDDED},
        transforms=[{"standardize": {"target": True}}],
        loader={"batch_size": 3, "shuffle": True, "drop_last": True},
        output={"fields": ["features", "categories", "target", "id"]},
        splits={"val": {"fraction": 0.25}, "test": {"source": {"path": "test.csv"}}},
    )
    fitted = json.loads(json.dumps(gpufeed.load(path).dataset.fitted))
    (tmp_path / "t.csv").rename(tmp_path / "test.csv")
    return path, fitted


def test_new_rows_are_all_loaded_in_order_without_the_training_data_or_a_target(trained):
    path, fitted = trained
    loader = gpufeed.load(path, overrides={"source.path": path.parent / "new.csv"}, fit_on=fitted, device="cpu")
    features, _, ids = map(torch.cat, zip(*loader, strict=True))
    statistics = fitted["standardize"]
    assert ids.tolist() == HOUSES.id.tolist()
    np.testing.assert_allclose(
        features[:, 0] * statistics["std"]["area"] + statistics["mean"]["area"], HOUSES.area, 1e-5
    )
    without = {"source.path": path.parent / "test.csv", "source.target": None, "output.fields": None}
    assert len(gpufeed.load(path, overrides=without, fit_on=fitted).dataset[0]) == 2


def test_a_named_split_keeps_its_members_under_fit_on(trained):
    path, fitted = trained
    moved = {"source.path": path.parent / "test.csv"}
    assert len(gpufeed.load(path, "test", fit_on=fitted).dataset) == 8
    assert [len(gpufeed.load(path, name, moved, fit_on=fitted).dataset) for name in ("train", "val")] == [6, 2]
    with pytest.raises(ConfigError, match="has no column 'price'"):
        gpufeed.load(path, overrides={"source.path": path.parent / "new.csv"})
    with pytest.raises(ConfigError, match="`fit_on` cannot be str"):
        gpufeed.load(path, "test", fit_on="fitted.json")


def test_random_steps_on_new_rows_get_a_warning(tmp_path):
    datasets.classes(tmp_path / "photos", 4)
    path = write_pipeline(tmp_path, {"type": "image_folder", "root": "gone"}, transforms=["random_horizontal_flip"])
    with pytest.warns(UserWarning, match="new rows go through random_horizontal_flip"):
        gpufeed.load(path, overrides={"source.root": tmp_path / "photos"}, fit_on={"classes": ["cat", "dog"]})
