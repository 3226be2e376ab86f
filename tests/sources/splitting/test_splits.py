"""Splits by `where`, `group`, `last` and `fold`."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpufeed
from gpufeed import ConfigError, DataError
from gpufeed.sources.splitting.splits import Cells, HeldOut, Holdout
from tests.support import datasets
from tests.support.commands import write_pipeline

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "x": np.arange(120) + 0.5,
        "year": np.repeat([2019, 2020, 2021], 40),
        "patient": RNG.permutation(np.repeat([f"p{number:02}" for number in range(30)], 4)),
        "part": RNG.choice(["train", "val", "test"], 120),
        "y": RNG.choice(["ill", "well"], 120, p=[0.25, 0.75]),
    }
)
TABLE = {"type": "table", "path": "t.csv", "target": "y", "features": ["x"]}


def rows_of(folder, splits, source=TABLE, frame=FRAME):
    frame.to_csv(folder / "t.csv", index=False)
    path = write_pipeline(folder, source, output={"fields": ["index"]}, splits=splits)
    loaders = {name: gpufeed.load(path, name, batch_size=1000, device="cpu") for name in ("train", *splits)}
    return {name: next(iter(loader))[0].tolist() for name, loader in loaders.items()}


def is_partition(found, length=120):
    return sorted(itertools.chain(*found.values())) == list(range(length))


def members(holdouts, name, labels, groups=None):
    cells = Cells([], [], groups)
    return HeldOut(holdouts, name, lambda column, key: cells)(len(labels), labels)


@pytest.mark.parametrize(
    ("where", "query"),
    [
        ({"year": 2020}, "year == 2020"),
        ({"Year": "2020"}, "year == 2020"),
        ({"year": [2019.0, 2021]}, "year != 2020"),
        ({"year": 2021, "part": ["val", "test"]}, "year == 2021 and part != 'train'"),
    ],
)
def test_where_holds_out_what_pandas_selects(tmp_path, where, query):
    found = rows_of(tmp_path, {"val": {"where": where}})
    assert found["val"] == FRAME.query(query).index.tolist()
    assert is_partition(found)


@pytest.mark.parametrize(
    ("cells", "wanted"),
    [(["1.10", "1.1"], "1.10"), (["007", "7"], "007"), ([True, False], "true"), ([None, "a"], "null")],
)
def test_where_reads_values_as_they_are_typed(tmp_path, cells, wanted):
    pd.DataFrame({"x": np.arange(4.5, 8), "k": cells * 2}).to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "p.yaml").write_text(
        f"version: 1\nsource: {{type: table, path: t.csv, features: x}}\nsplits: {{val: {{where: {{k: {wanted}}}}}}}"
    )
    assert [sample[0].item() for sample in gpufeed.load(tmp_path / "p.yaml", "val").dataset] == [4.5, 6.5]


@pytest.mark.parametrize("zone", [None, "UTC", "Europe/Paris"])
@pytest.mark.parametrize(("wanted", "row"), [("2024-01-02", 4), ("2024-01-02T06:00", 5), ("2024-01-02 12:00:00", 6)])
def test_where_finds_a_timestamp_as_people_write_it(tmp_path, zone, wanted, row):
    FRAME.assign(at=pd.date_range("2024-01-01", periods=120, freq="6h", tz=zone)).to_parquet(tmp_path / "t.parquet")
    assert rows_of(tmp_path, {"val": {"where": {"at": wanted}}}, TABLE | {"path": "t.parquet"})["val"] == [row]


def test_where_on_train_leaves_other_rows_out_of_every_split(tmp_path):
    found = rows_of(tmp_path, {"train": {"where": {"part": "train"}}, "val": {"fraction": 0.25}})
    marked = FRAME.index[FRAME.part == "train"].tolist()
    assert (sorted(found["train"] + found["val"]), len(found["val"])) == (marked, round(len(marked) / 4))


def test_the_column_of_a_split_is_no_feature_if_it_is_text_and_statistics_come_from_train(tmp_path):
    FRAME.drop(columns="patient").to_csv(tmp_path / "t.csv", index=False)
    source = {"type": "table", "path": "t.csv", "target": "y"}
    path = write_pipeline(tmp_path, source, transforms=["standardize"], splits={"val": {"where": {"part": "val"}}})
    ((features, _),) = gpufeed.load(path, "val", batch_size=1000, device="cpu")
    train, val = (FRAME.loc[chosen, ["x", "year"]] for chosen in (FRAME.part != "val", FRAME.part == "val"))
    np.testing.assert_allclose(features, (val - train.mean()) / train.std(ddof=0), atol=1e-5)


def test_last_splits_follow_each_other_in_the_files_order(tmp_path):
    found = rows_of(tmp_path, {"val": {"fraction": 0.2, "last": True}, "test": {"fraction": 0.1, "last": True}})
    assert found == {"train": list(range(84)), "val": list(range(84, 108)), "test": list(range(108, 120))}


def test_groups_stay_whole_whatever_the_order_of_the_rows(tmp_path):
    splits = {name: {"fraction": 0.2, "group": "patient"} for name in ("val", "test")}
    found, backwards = rows_of(tmp_path, splits), rows_of(tmp_path, splits, frame=FRAME[::-1])
    patients = {name: set(FRAME.patient[rows]) for name, rows in found.items()}
    assert is_partition(found)
    assert [len(patients[name]) for name in found] == [18, 6, 6]
    assert patients == {name: set(FRAME.patient[::-1].iloc[rows]) for name, rows in backwards.items()}


def test_all_kinds_together_are_disjoint_and_of_their_sizes(tmp_path):
    splits = {
        "fold": {"fold": 1, "folds": 4},
        "random": {"fraction": 0.1},
        "late": {"fraction": 0.1, "last": True},
        "future": {"where": {"year": 2021}},
    }
    found = rows_of(tmp_path, splits)
    assert is_partition(found)
    assert (found["future"], found["late"]) == (list(range(80, 120)), list(range(72, 80)))
    assert (len(found["random"]), len(found["fold"])) == (8, 16)


@pytest.mark.parametrize("seed", range(10))
def test_folds_cover_every_row_once_and_are_stratified(seed):
    rng = np.random.default_rng(seed)
    labels, folds = rng.geometric(0.3, rng.integers(30, 300)), int(rng.integers(2, 8))
    found = {fold: members({"val": Holdout(fold=fold, folds=folds)}, "val", labels) for fold in range(folds)}
    assert is_partition(found, len(labels))
    counts = np.array([np.bincount(labels[rows], minlength=labels.max() + 1) for rows in found.values()])
    assert max(np.ptp(counts, axis=0).max(), np.ptp(counts.sum(axis=1))) <= 1


@pytest.mark.parametrize("seed", range(10))
def test_folds_of_groups_are_whole_even_and_stratified(seed):
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(200), rng.geometric(0.2, 200)))
    labels = rng.choice(3, 200, p=[0.7, 0.2, 0.1])[groups] if seed % 2 else rng.choice(3, len(groups))
    found = {fold: members({"val": Holdout(fold=fold, folds=5, group="g")}, "val", labels, groups) for fold in range(5)}
    assert is_partition(found, len(groups))
    assert sum(len(set(groups[rows])) for rows in found.values()) == 200
    for rows in found.values():
        np.testing.assert_allclose(len(rows), len(groups) / 5, rtol=0.05)
        np.testing.assert_allclose(np.bincount(labels[rows]), np.bincount(labels) / 5, atol=10)


def test_a_share_of_groups_is_met_where_every_class_has_only_two():
    groups = np.arange(1000) // 5
    val = members({"val": Holdout(0.2, group="g")}, "val", groups // 2, groups)
    assert abs(len(val) - 200) <= 5
    assert len(set(np.delete(groups // 2, val))) == 100


def test_the_members_of_folds_and_groups_never_change():
    """A failure here means that users' validation sets have changed. Mend the code, not the numbers."""
    labels, groups = np.arange(30) % 7 // 2, np.arange(30) * 7 % 11
    holdouts = Holdout(fold=2, folds=5), Holdout(0.2, group="g"), Holdout(fold=1, folds=4, group="g")
    assert [members({"val": holdout}, "val", labels, groups).tolist() for holdout in holdouts] == [
        [0, 1, 3, 6, 24, 25],
        [6, 8, 10, 17, 19, 21, 28],
        [0, 5, 10, 11, 16, 21, 22, 27],
    ]


def test_every_fold_gives_the_same_classes(tmp_path):
    FRAME.assign(y=["rare", *FRAME.y[1:]]).to_csv(tmp_path / "t.csv", index=False)
    path = write_pipeline(tmp_path, TABLE, splits={"val": {"fold": 0, "folds": 3}})
    with pytest.warns(UserWarning, match="All rows of the classes 'rare' are held out") as warned:
        classes = [gpufeed.load(path, "val", {"splits.val.fold": fold}).dataset.classes for fold in range(3)]
    assert (classes, len(warned)) == ([["ill", "rare", "well"]] * 3, 1)


@pytest.mark.parametrize("split", [{"fraction": 0.25, "last": True}, {"where": {"year": 2020}}])
@pytest.mark.parametrize("kind", ["table", "arrays"])
def test_no_window_crosses_a_split(tmp_path, kind, split):
    FRAME.to_csv(tmp_path / "t.csv", index=False)
    np.savez(tmp_path / "a.npz", x=FRAME[["x"]], year=FRAME.year)
    x, year = ({"path": "a.npz", "key": key} for key in ("x", "year"))
    source = {
        "table": {"path": "t.csv", "features": "x", "target": "x"},
        "arrays": {"fields": {"features": x, "target": {**x, "take": "after"}, "year": year}},
    }[kind] | {"type": kind, "window": 5, "horizon": 2}
    path = write_pipeline(tmp_path, source, output={"fields": ["features", "target", "index"]}, splits={"val": split})
    held = FRAME.year == 2020 if "where" in split else FRAME.index >= 90
    for name, own in ("train", ~held), ("val", held):
        starts = np.array([start for start in range(114) if np.asarray(own)[start : start + 7].all()])
        ((features, target, index),) = gpufeed.load(path, name, batch_size=1000, device="cpu")
        np.testing.assert_array_equal(features[..., 0], starts[:, None] + np.arange(5) + 0.5)
        assert (target[:, 0].tolist(), index.tolist()) == ((starts + 6.5).tolist(), starts.tolist())


def test_image_folders_take_last_and_folds_but_have_no_columns(tmp_path):
    datasets.classes(tmp_path / "photos", 12)
    source = {"type": "image_folder", "root": "photos"}
    found = rows_of(tmp_path, {"val": {"fold": 0, "folds": 3}, "test": {"fraction": 0.25, "last": True}}, source)
    assert (is_partition(found, 12), len(found["val"]), found["test"]) == (True, 3, [9, 10, 11])
    with pytest.raises(ConfigError, match="only tables and `arrays` have those"):
        rows_of(tmp_path, {"val": {"fraction": 0.2, "group": "patient"}}, source)


def test_tables_of_images_and_boxes_split_by_image(tmp_path):
    for name in "abcd":
        datasets.picture(tmp_path / f"{name}.jpg")
    frame = pd.DataFrame({"file": [f"{name}.jpg" for name in "abacd"], "site": list("xyxyz"), "class": list("uuvuv")})
    frame[["xmin", "ymin", "xmax", "ymax"]] = 1, 1, 9, 9
    boxes, images = ({"type": kind, "path": "t.csv"} for kind in ("detection_csv", "image_table"))
    assert rows_of(tmp_path, {"val": {"where": {"site": "y"}}}, boxes, frame) == {"train": [0, 3], "val": [1, 2]}
    with pytest.raises(DataError, match="row 4, column 'class': 'v' is not what the first row of its image has"):
        rows_of(tmp_path, {"val": {"where": {"class": "v"}}}, boxes, frame)
    with pytest.warns(UserWarning, match="both sides of the split. Give it `group: file`"):
        rows_of(tmp_path, {"val": {"where": {"class": "v"}}}, images, frame)
    found = rows_of(tmp_path, {"val": {"fraction": 0.4, "group": "file"}}, images, frame)
    assert (0 in found["val"]) == (2 in found["val"])


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"val": {"where": {"yaer": 2020}}}, r"pipeline.yaml:\d+: splits.val: `where`: .* Did you mean 'year'"),
        ({"val": {"where": {"part": "valid"}}}, "no sample has 'valid' in 'part'. Did you mean 'val'"),
        ({"val": {"where": {"year": 2019, "x": 100.5}}}, "no sample matches all"),
        ({"val": {"where": {"year": [2019, 2020, 2021]}}}, "leave none of the 120 samples"),
        ({"val": {"where": {"year": 2020}}, "test": {"where": {"part": "test"}}}, "match the `where` of 'val' too"),
        ({"val": {"where": "year == 2020"}}, "`where` cannot be"),
        ({"val": {"where": {"year": 2020}, "fraction": 0.1}}, "by `where` or by `fraction`"),
        ({"val": {"where": {"year": 2020}, "source": {"path": "t.csv"}}}, "Remove it, or the `source`"),
        ({"val": {"fraction": None}}, "holds nothing out"),
        ({"val": {"group": "patient"}}, "`group` needs a `fraction` or a `fold`"),
        ({"val": {"last": True}}, "`last` needs a `fraction`"),
        ({"val": {"fraction": 0.001, "last": True}}, "would be empty"),
        ({"val": {"fold": 5, "folds": 5}}, "count from 0, so the last is 4"),
        ({"val": {"fold": 0}}, "Add `folds`"),
        ({"val": {"folds": 5}}, "`folds` needs `fold`"),
        ({"train": {"fold": 0, "folds": 5}}, "`train` takes no `fold`"),
        ({"val": {"fold": 0, "folds": 5}, "test": {"fold": 1, "folds": 4}}, "would overlap"),
        ({"val": {"fold": 0, "folds": 5, "group": "year"}}, "3 different values here, too few for 5 parts"),
    ],
)
def test_a_wrong_split_is_named(tmp_path, splits, message):
    with pytest.raises(gpufeed.GpufeedError, match=message):
        rows_of(tmp_path, splits)


def test_doubtful_splits_are_not_passed_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="no sample has '2022' in 'year'"):
        rows_of(tmp_path, {"val": {"where": {"year": [2021, 2022]}}})
    with pytest.warns(UserWarning, match="has 40 samples and not 6, as groups stay whole"):
        rows_of(tmp_path, {"val": {"fraction": 0.05, "group": "year"}})
    with pytest.raises(DataError, match=r"have no 'patient'.*sample 7"):
        frame = FRAME.assign(patient=FRAME.patient.mask(FRAME.index == 7))
        rows_of(tmp_path, {"val": {"fraction": 0.2, "group": "patient"}}, frame=frame)
    with pytest.raises(ConfigError, match="Give the split a `fraction` with `last: true`"):
        rows_of(tmp_path, {"val": {"fold": 0, "folds": 3}}, TABLE | {"window": 3})


DEALT = [{"fraction": 0.2}, {"fold": 1, "folds": 4}, {"fraction": 0.2, "group": "patient"}]
DEALT += [{"fraction": 0.2, "last": True}]
GAPPY = FRAME.assign(y=FRAME.y.mask(FRAME.index % 7 == 3), z=FRAME.x.mask(FRAME.index % 5 == 1))


def indices(loader):
    return [sample[-1].item() for sample in loader.dataset]


@pytest.mark.parametrize("split", DEALT, ids=str)
@pytest.mark.parametrize("target", ["y", "z"])
def test_members_do_not_depend_on_whether_the_target_is_asked_for(tmp_path, split, target):
    GAPPY.to_csv(tmp_path / "t.csv", index=False)
    source = {"type": "table", "path": "t.csv", "features": "x", "missing": "drop"}
    keys = {"splits": {"val": split}, "output": {"fields": ["features", "index"]}}
    path = write_pipeline(tmp_path, source | {"target": target}, **keys)
    fitted = gpufeed.load(path).dataset.fitted
    released = {key: value for key, value in fitted.items() if key != "split_by"}
    expected = {name: indices(gpufeed.load(path, name)) for name in ("train", "val")}
    for name, fit_on in itertools.product(expected, (None, released)):
        loader = gpufeed.load(path, name, {"source.target": None}, fit_on=fit_on)
        assert (indices(loader), loader.dataset.classes) == (expected[name], [])
    assert indices(gpufeed.load(write_pipeline(tmp_path, source, **keys), "val", fit_on=fitted)) == expected["val"]


def test_nor_do_those_of_a_table_of_images(tmp_path):
    datasets.picture(tmp_path / "a.jpg")
    FRAME.assign(file="a.jpg").to_csv(tmp_path / "t.csv", index=False)
    source = {"type": "image_table", "path": "t.csv", "target": "y"}
    path = write_pipeline(tmp_path, source, splits={"val": DEALT[0]}, output={"fields": ["index"]})
    with pytest.warns(UserWarning, match="both sides"):
        assert indices(gpufeed.load(path, "val", {"source.target": None})) == indices(gpufeed.load(path, "val"))


def test_a_split_whose_classes_are_gone_is_refused(tmp_path):
    FRAME.to_csv(tmp_path / "t.csv", index=False)
    path = write_pipeline(tmp_path, TABLE, splits={"val": DEALT[0]})
    train = gpufeed.load(path).dataset
    FRAME.drop(columns="y").to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(ConfigError, match="would hold rows that were trained on"):
        gpufeed.load(path, "val", {"source.target": None}, fit_on=train)


def test_rows_that_a_where_holds_out_for_prediction_need_no_target(tmp_path):
    FRAME.assign(y=FRAME.y.mask(FRAME.part == "test")).to_csv(tmp_path / "t.csv", index=False)
    path = write_pipeline(tmp_path, TABLE | {"missing": "drop"}, splits={"val": DEALT[0]})
    overrides = {"source.target": None, "splits.test": {"where": {"part": "test"}}}
    loader = gpufeed.load(path, "test", overrides, fit_on=gpufeed.load(path).dataset)
    assert [sample[0].item() for sample in loader.dataset] == FRAME.x[FRAME.part == "test"].tolist()


@pytest.mark.parametrize("ids", [lambda n: n * 37 - 500, "u{}".format, "é{}".format, lambda n: n / 4], ids=range(4))
def test_groups_are_dealt_in_the_sorted_order_of_their_names(tmp_path, ids):
    """That order is part of what stored splits depend on, however the table declares or stores the names."""
    names = pd.Series(np.arange(120) * 7 % 31).map(ids)
    expected = members({"val": Holdout(0.2, group="g")}, "val", FRAME.y == "well", pd.factorize(names, sort=True)[0])
    declared = pd.Categorical(names, names.unique(), ordered=True)
    FRAME.assign(g=declared, y=pd.Categorical(FRAME.y, ["well", "ill"], True)).to_parquet(tmp_path / "t.parquet")
    for source in TABLE, TABLE | {"path": "t.parquet"}:
        found = rows_of(tmp_path, {"val": {"fraction": 0.2, "group": "g"}}, source, FRAME.assign(g=names))
        assert found["val"] == expected.tolist()


def test_arrays_without_the_labels_that_dealt_them_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=FRAME.x, label=FRAME.year % 3)
    x, label = ({"path": "a.npz", "key": key} for key in ("x", "label"))
    path = write_pipeline(tmp_path, {"type": "arrays", "fields": {"x": x, "label": label}}, splits={"val": DEALT[0]})
    train = gpufeed.load(path).dataset
    path = write_pipeline(tmp_path, {"type": "arrays", "fields": {"x": x}}, splits={"val": DEALT[0]})
    with pytest.raises(ConfigError, match="would hold rows that were trained on"):
        gpufeed.load(path, "val", fit_on=train)


@pytest.mark.parametrize(
    "source",
    [
        {"type": "image_folder"},
        {"type": "segmentation", "masks": "masks"},
        {"type": "yolo", "path": "frames"},
        {"type": "voc", "path": "frames"},
    ],
    ids=lambda source: source["type"],
)
def test_the_last_frames_are_those_with_the_highest_numbers(tmp_path, source):
    for number in 8, 9, 10, 11:
        datasets.picture(tmp_path / f"frames/{number}.png")
        (tmp_path / f"frames/{number}.txt").write_text("0 .5 .5 .2 .2")
        (tmp_path / f"frames/{number}.xml").write_text("<annotation/>")
    (tmp_path / "masks").symlink_to(tmp_path / "frames")
    source, splits = source | {"root": "frames"}, {"val": {"fraction": 0.5, "last": True}}
    val = gpufeed.load(write_pipeline(tmp_path, source, splits=splits, output={"fields": ["path"]}), "val").dataset
    assert [Path(path).stem for (path,) in val] == ["10", "11"]
