"""`last` holds out the latest rows, and a window is one stretch of time of one series and one group."""

import numpy as np
import pandas as pd
import pytest

import gpufeed
from gpufeed import ConfigError, DataError
from gpufeed.sources import Table
from tests.support import datasets
from tests.support.commands import write_pipeline
from tests.support.opened import opened

DAYS = pd.date_range("2023-12-20", periods=24, freq="2D")
X = pd.DataFrame({"x": np.arange(24)})
LAST = {"val": {"fraction": 0.25, "last": True}}
LATEST = list(range(18, 24))

pytestmark = pytest.mark.filterwarnings("error")


def values(folder, split="val", splits=LAST, path="t", **source):
    file = write_pipeline(folder, {"type": "table", "path": path, "features": "x", **source}, splits=splits)
    return [sample[0].squeeze(-1).tolist() for sample in gpufeed.load(file, split).dataset]


def windows(frame, **options):
    samples = opened(Table(frame, features="x", window=3, **options))
    return samples.columns["features"].data[samples.rows_of(np.arange(len(samples))), :, 0].tolist()


def runs(*starts):
    return [[start, start + 1, start + 2] for own in starts for start in own]


@pytest.mark.parametrize(
    "keys",
    [
        {"month": X.x + 1},
        {"year": 2023 + X.x // 12, "month": X.x % 12 + 1},
        {"month": pd.date_range("2024-01-01", periods=12, freq="MS").strftime("%b").repeat(2)},
        {"lag": X.x - 12},
        {"at": X.x / 4},
        {"date": [f"{day.year}-{day.month}-{day.day}" for day in DAYS]},
    ],
    ids=" ".join,
)
def test_partitions_sort_as_numbers(tmp_path, keys):
    X.assign(**keys).to_parquet(tmp_path / "t", partition_cols=list(keys))
    assert values(tmp_path) == values(tmp_path, path="t/**/*.parquet") == LATEST


def test_numbered_files_do_too_but_braces_keep_their_order_and_other_splits_their_members(tmp_path):
    for folder in "old", "new":
        (tmp_path / folder).mkdir()
        for number in range(12):
            X[number + 12 * (folder == "new") :][:1].to_csv(tmp_path / folder / f"part-{number}.csv", index=False)
    assert values(tmp_path, path="{old,new}/*.csv") == LATEST
    assert windows(tmp_path / "old") == runs(range(10))
    pd.concat(map(pd.read_csv, sorted((tmp_path / "old").iterdir()))).to_csv(tmp_path / "t", index=False)
    random = {"val": {"fraction": 0.3}}
    assert values(tmp_path, splits=random, path="old") == values(tmp_path, splits=random)


def test_folders_that_are_not_in_time_order_are_refused_with_the_way_on(tmp_path):
    X.assign(store=X.x % 2, month=X.x // 2 + 1).to_parquet(tmp_path / "t", partition_cols=["store", "month"])
    with pytest.raises(DataError, match=r"would not hold out the latest rows.*`time: month`"):
        values(tmp_path)
    assert sorted(values(tmp_path, time="month")) == LATEST


def write_dated(folder, days, form):
    for row, day in enumerate(days):
        path = folder / f"{day.strftime(form).format(q=day.quarter, m=day.month)}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        X[row:][:1].to_csv(path, index=False)


@pytest.mark.parametrize(
    ("step", "form"),
    [
        *(("MS", form) for form in ("%Y-%b", "sales_%B_%Y", "%b%Y", "%Y/%b", "%b/%Y/a", "%m-%Y", "01-%m-%Y", "%Y%m")),
        *(("MS", form) for form in ("m={m}/y=%Y/a", "month=%m/year=%Y/a", "year=%Y/month=%b/a", "%Y-%m-01_%Y-%m-28")),
        *(("QS", form) for form in ("quarter=Q{q}-%Y/a", "q{q}_%Y", "%YQ{q}", "Q{q}/%Y")),
        *(("9D", form) for form in ("%d-%m-%Y", "%m_%d_%Y", "%d%b%Y", "%b-%d-%Y", "%Y-%b-%d", "d=%d/m=%m/y=%Y/a")),
    ],
)
def test_dates_in_names_sort_by_time_however_they_are_written(tmp_path, step, form):
    write_dated(tmp_path / "t", pd.date_range("2019-10-01", periods=24, freq=step), form)
    assert values(tmp_path) == values(tmp_path, path="t/**/*.csv") == LATEST
    assert windows(tmp_path / "t") == runs(range(22))


@pytest.mark.parametrize(
    ("days", "form", "listed"),
    [
        (["2020-01-01", "2020-01-02", "2020-02-01"], "%d-%m-%Y", "{01-01,02-01,01-02}-2020"),
        (["2019-11-01", "2019-12-01", "2020-01-01"], "%b", "{Nov,Dec,Jan}"),
    ],
)
def test_names_that_leave_their_order_in_doubt_are_refused(tmp_path, days, form, listed):
    write_dated(tmp_path / "t", pd.to_datetime(days), form)
    with pytest.raises(ConfigError, match=r"their order in time is not known\. List the files"):
        windows(tmp_path / "t")
    assert windows(tmp_path / f"t/{listed}.csv") == windows(tmp_path / "t", time="x") == runs([0])


TIMES = {
    "date": DAYS.strftime("%Y-%m-%d"),
    "Date": DAYS.strftime("%m/%d/%Y"),
    "day": DAYS.strftime("%d/%m/%Y"),
    "Date Time": DAYS.strftime("%d.%m.%Y %H:%M:%S"),
    "closed on": DAYS.strftime("%b %d, %Y"),
    "time": DAYS.strftime("%Y/%m/%d %H:%M:%S.%f UTC"),
    "seen": DAYS.tz_localize("Europe/Paris"),
    "timestamp": 1_700_000_000 + X.x,
    "year": 2000 + X.x,
    "t": X.x / 2,
}


@pytest.mark.parametrize("name", TIMES)
def test_a_time_that_descends_is_refused_and_then_followed(tmp_path, name):
    frame = X.assign(**{name: TIMES[name]})
    frame.to_csv(tmp_path / "t", index=False)
    assert (values(tmp_path), windows(tmp_path / "t")) == (LATEST, runs(range(22)))
    frame[::-1].to_csv(tmp_path / "t", index=False)
    for read in lambda: values(tmp_path), lambda: windows(tmp_path / "t"):
        with pytest.raises(DataError, match=rf"t, row \d+: by '{name}', this row is earlier .* Set `time: {name}`"):
            read()
    assert values(tmp_path, time=False) == [5, 4, 3, 2, 1, 0]
    assert (sorted(values(tmp_path, time=name)), windows(tmp_path / "t", time=name)) == (LATEST, runs(range(22)))
    assert values(tmp_path, time=name, window=3) == runs(range(18, 22))


@pytest.mark.parametrize(
    ("name", "times"),
    [
        *((name, 1_600_000_000 + X.x) for name in ("open_time", "time_idx", "createdAt", "Time (s)", "unix", "year")),
        *(("when", DAYS.strftime(form)) for form in ("%b %d %Y", "%a, %d %b %Y %H:%M:%S GMT")),
        ("when", pd.period_range("2019Q3", periods=24, freq="Q").astype(str)),
    ],
)
def test_so_is_a_time_of_another_name_or_spelling(name, times):
    frame = X.assign(t=np.sin(X.x), **{name: times})
    assert windows(frame) == windows(frame[::-1], time=name) == runs(range(22))
    with pytest.raises(DataError, match="would not be stretches of time"):
        windows(frame[::-1])


@pytest.mark.parametrize("columns", [{"time_to_failure": -X.x}, {"time": X.x, "T": -X.x}, {"date": DAYS, "t": -X.x}])
def test_what_counts_down_or_cools_is_no_time(columns):
    assert windows(X.assign(**columns)) == runs(range(22))


@pytest.mark.parametrize(
    "index", [DAYS, DAYS.to_period("D"), DAYS.date, DAYS.rename("when"), DAYS - DAYS[0]], ids=range(5)
)
def test_so_is_the_index_of_a_frame(tmp_path, index):
    frame = X.set_axis(index)
    frame[::-1].to_parquet(tmp_path / "t")
    assert windows(frame) == windows(frame[::-1], time=frame.index.name or "__index_level_0__") == runs(range(22))
    for source in frame[::-1], tmp_path / "t":
        with pytest.raises(DataError, match="would not be stretches of time"):
            windows(source)


def test_dates_in_no_order_are_refused_unless_they_are_not_the_rows_time(tmp_path):
    mixed = np.random.default_rng(0).permutation(DAYS)
    numbers = pd.Series(mixed.astype(int) % 97)
    codes = {"year": numbers, "version": numbers.map("1.2.{}".format), "part": numbers.map("{0}-{0}-20".format)}
    for others in {"birth_date": mixed}, {"ordered": DAYS, "shipped": mixed}, codes:
        X.assign(**others).to_csv(tmp_path / "t", index=False)
        assert (values(tmp_path), windows(tmp_path / "t")) == (LATEST, runs(range(22)))
    X.assign(ordered=DAYS).sample(frac=1, random_state=0).to_csv(tmp_path / "t", index=False)
    with pytest.raises(DataError, match="`time: ordered`"):
        values(tmp_path)
    assert sorted(values(tmp_path, time="ordered")) == LATEST


def test_series_that_follow_each_other_are_not_one_stretch_of_time(tmp_path):
    X.assign(date=[*DAYS[:12]] * 2, store=X.x // 12).to_csv(tmp_path / "t", index=False)
    with pytest.warns(UserWarning, match="Time goes back 1 times, first at .*row 14"):
        assert windows(tmp_path / "t") == runs(range(10), range(12, 22))
    with pytest.raises(DataError, match="set `series`"):
        values(tmp_path, window=3)
    assert values(tmp_path, window=3, series="store") == runs([9, 21])


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["01/02/2024", "02/01/2024", "03/01/2024"], "may start with its day or its month"),
        (["2024-01-01", "soon", "2024-01-03"], r"row 1 .*'soon' is no number, and no date"),
        ([1, None, 3], "Every row must have its time"),
    ],
)
def test_a_time_that_gives_no_order_is_named(cells, words):
    with pytest.raises(DataError, match=words):
        windows(X[:3].assign(at=cells), time="at")


def test_spacer_rows_have_no_time_and_are_no_samples(tmp_path):
    (tmp_path / "t").write_text("day,x\n3,2\n,\n2,1\n1,0\n")
    with pytest.warns(UserWarning, match="Blank rows are left out"):
        assert windows(tmp_path / "t", time="day", missing="keep") == [[0, 1, 2]]


@pytest.mark.parametrize("more", [{}, {"series": "ward"}, {"target": "x", "target_type": "float"}], ids=str)
def test_no_window_spans_two_groups(tmp_path, more):
    X.assign(patient=X.x // 4, ward=X.x // 12, date=[*DAYS[:4]] * 6).to_csv(tmp_path / "t", index=False)
    splits = {"val": {"fraction": 0.34, "group": "patient"}}
    found = [window for name in ("train", "val") for window in values(tmp_path, name, splits, window=3, **more)]
    assert sorted(found) == sorted(runs(range(0, 24, 4), [] if "target" in more else range(1, 24, 4)))


@pytest.mark.parametrize("kind", ["image_table", "detection_csv"])
def test_tables_of_images_follow_their_time_too(tmp_path, kind):
    frame = pd.DataFrame({"file": [f"{name}.jpg" for name in "abcd"], "date": DAYS[:4][::-1], "class": "u"})
    frame.assign(xmin=1, ymin=1, xmax=5, ymax=5).to_csv(tmp_path / "t.csv", index=False)
    datasets.picture(tmp_path / "a.jpg")
    datasets.picture(tmp_path / "b.jpg")
    path = write_pipeline(tmp_path, {"type": kind, "path": "t.csv"}, splits=LAST, output={"fields": ["index"]})
    with pytest.raises(DataError, match="`time: date`"):
        gpufeed.load(path, "val")
    assert [sample[0].item() for sample in gpufeed.load(path, "val", {"source.time": "date"}).dataset] == [0]
