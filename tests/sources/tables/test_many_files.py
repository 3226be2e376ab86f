"""Tables in folders, globs, lists and Hive partitions, on disk and on servers."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import gpufeed
from gpufeed import ConfigError, DataError, Pipeline
from gpufeed.sources import DetectionCsv, ImageTable, Table
from tests.support import datasets
from tests.support.commands import write, write_pipeline
from tests.support.opened import opened, targets
from tests.support.servers import SECRET


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    numbers = {"x": rng.normal(size=60).round(3), "n": rng.integers(100, size=60)}
    return pd.DataFrame(numbers | {"site": rng.choice(["a b", "c/d"], 60), "year": [2023, 2024] * 30}).assign(
        y=rng.choice(["no", "yes"], 60)
    )


def write_parts(folder, frame, ending="parquet", count=3):
    folder.mkdir(parents=True, exist_ok=True)
    for number, rows in enumerate(np.array_split(np.arange(len(frame)), count)):
        part, path = frame.iloc[rows], folder / f"part-{number}.{ending}"
        part.to_parquet(path) if ending == "parquet" else part.to_csv(path, index=False)
    return folder


def read(path, **settings):
    samples = opened(Table(path, **{"target": "y", "categorical": "site", **settings}))
    features = samples.columns["features"]
    return features.names, features.data.tolist(), samples.columns["target"].data.tolist(), samples.classes


@pytest.mark.parametrize("ending", ["parquet", "csv", "csv.gz"])
@pytest.mark.parametrize("form", ["", "part-*", "**/*", "part-{0..2}.%", ["part-0.%", "part-[12].%"]], ids=str)
def test_the_parts_are_the_whole(tmp_path, frame, ending, form):
    folder = write_parts(tmp_path / "t [1]", frame, ending)
    for clutter in "_SUCCESS", ".part-0.crc", f"_temporary/part-0.{ending}":
        write(folder / clutter, "")
    paths = [folder / one.replace("%", ending) for one in (form if isinstance(form, list) else [form])]
    assert read(paths if paths[1:] else paths[0]) == read(frame)


def test_a_list_keeps_its_order_in_a_pipeline_file(tmp_path, frame):
    write_parts(tmp_path / "t", frame)
    source = {"type": "table", "path": ["t/part-2.parquet", "t/part-0.parquet"], "features": "n"}
    ((features,),) = gpufeed.load(write_pipeline(tmp_path, source), batch_size=60, device="cpu")
    assert features[:, 0].tolist() == [*frame.n[40:], *frame.n[:20]]


@pytest.mark.parametrize("form", ["", "*/*/*.parquet"])
def test_hive_partitions_are_columns_as_in_pandas(tmp_path, frame, form):
    frame.to_parquet(tmp_path / "k=v/t", partition_cols=["year", "site"])
    assert read(tmp_path / "k=v/t" / form) == read(pd.read_parquet(tmp_path / "k=v/t"))


def test_a_split_by_partition_and_a_stored_fraction_have_the_members_of_one_file(tmp_path, frame):
    frame.to_parquet(tmp_path / "t", partition_cols=["year"])
    (joined := pd.read_parquet(tmp_path / "t")).to_parquet(tmp_path / "one.parquet")

    def members(path, split):
        source = {"type": "table", "path": path, "target": "y", "drop": "site"}
        file = write_pipeline(tmp_path, source, splits={"val": split}, output={"fields": ["index"]})
        return next(iter(gpufeed.load(file, "val", batch_size=60, device="cpu")))[0].tolist()

    assert members("t", {"fraction": 0.2}) == members("one.parquet", {"fraction": 0.2})
    assert members("t", {"where": {"year": 2024}}) == np.flatnonzero(joined.year == 2024).tolist()


def test_parts_may_differ_as_writers_make_them(tmp_path, frame):
    folder = write_parts(tmp_path / "t", frame)
    frame.loc[20:39, "x"], frame.loc[45, "n"] = np.nan, np.nan
    frame[20:40].assign(x=None, n=frame.n[20:40].astype("int8")).to_parquet(folder / "part-1.parquet")
    frame[40:].iloc[:, ::-1].astype({"site": "category"}).to_parquet(folder / "part-2.parquet")
    frame[:0].to_parquet(folder / "part-3.parquet")
    assert read(folder, missing="mean") == read(frame, missing="mean")


def test_csv_parts_may_differ_in_encoding_and_line_ends(tmp_path, frame):
    folder = write_parts(tmp_path / "t", frame, "csv")
    frame[20:40].to_csv(folder / "part-1.csv", index=False, encoding="utf-16", lineterminator="\r\n")
    frame[:0].to_csv(folder / "part-3.csv", index=False)
    assert read(folder) == read(frame)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda part: part.drop(columns="n"), r"part-1.parquet: its columns differ .*part-0.parquet. It lacks 'n'"),
        (lambda part: part.assign(z=1), r"part-1.parquet: its columns differ .* also has 'z'"),
        (lambda part: part.astype({"n": str}), r"part-1.parquet, column 'n': it holds .*string, but in .*part-0"),
        (lambda part: part.assign(x=[np.inf] + [1] * 19), r"part-1.parquet, row 0 \(counted from 0\), column 'x'"),
    ],
)
def test_a_part_that_differs_is_named(tmp_path, frame, change, message):
    change(frame[20:40]).to_parquet(write_parts(tmp_path, frame) / "part-1.parquet")
    with pytest.raises(DataError, match=message):
        read(tmp_path)


def test_a_bad_cell_is_named_by_its_own_file_and_row(tmp_path, frame):
    frame = frame.astype({"n": str})
    frame.loc[41, "n"] = "?"
    with pytest.raises(DataError, match=r"part-2.csv, row 3, column 'n'"):
        read(write_parts(tmp_path, frame, "csv"))


@pytest.mark.parametrize(
    ("more", "path", "message"),
    [
        ("", "*.pq", "gives no tables"),
        ("", ["part-0.parquet", "*.parquet"], "part-0.parquet twice"),
        ("", ["part-0.parquet", "part-7.parquet"], "part-7.parquet does not exist"),
        ("", ["part-0.parquet", ""], "twice"),
        ("notes.csv", "", "has both part-0.parquet and notes.csv"),
        ("_delta_log/0.json", "", "Delta table"),
        ("empty/a.txt", "empty", "holds no Parquet or CSV"),
    ],
)
def test_a_path_that_gives_no_one_table_is_refused(tmp_path, frame, more, path, message):
    write_parts(tmp_path, frame)
    if more:
        write(tmp_path / more, "a\n1\n")
    with pytest.raises(ConfigError, match=message):
        read([tmp_path / one for one in path] if isinstance(path, list) else tmp_path / path)


@pytest.mark.parametrize("size", [0, 3, 500])
def test_a_part_that_is_cut_short_is_named(tmp_path, frame, size):
    path = write_parts(tmp_path, frame) / "part-1.parquet"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(DataError, match=r"part-1\.parquet"):
        read(tmp_path)


def test_remote_tables_equal_local_ones(tmp_path, frame, server):
    frame.to_parquet(tmp_path / "hive", partition_cols=["year", "site"])
    write_parts(tmp_path / "csv", frame, "csv")
    url, failures = server.publish(), iter([503, "cut", 503])
    server.fault = lambda method, path: next(failures, None) if method == "GET" and path.endswith("csv") else None
    for path in "hive", "csv", "csv/part-1.csv", "csv/*.csv":
        assert read(f"{url}/{path}", storage_options=server.options) == read(tmp_path / path)
    listed = Table([f"{url}/csv/part-{at}.csv" for at in range(3)], features="x", storage_options=server.options)
    assert all(one.options == (server.options or {}) for one in listed.path) and SECRET not in repr(listed)
    assert len(pickle.loads(pickle.dumps(Pipeline(listed)))) == 60


def test_remote_tables_find_their_images_beside_them(tmp_path, server):
    datasets.detection_csv(tmp_path / "set/boxes.csv", tmp_path / "set/images", 4)
    url, options = server.publish(), {"storage_options": server.options}
    boxes = opened(DetectionCsv(f"{url}/set/boxes.csv", f"{url}/set/images", **options))
    assert targets(boxes) == targets(opened(DetectionCsv(tmp_path / "set/boxes.csv", tmp_path / "set/images")))
    local = Pipeline(ImageTable(tmp_path / "set/boxes.csv", tmp_path / "set/images", target="class"))
    frame = pd.read_csv(tmp_path / "set/boxes.csv")
    frame.assign(filename="images/" + frame.filename).to_csv(tmp_path / "set/paths.csv")
    server.publish()
    for path in f"{url}/set/paths.csv", frame.assign(filename=f"{url}/set/images/" + frame.filename):
        assert torch.equal(Pipeline(ImageTable(path, target="class", **options))[3][0], local[3][0])


def test_a_missing_or_denied_table_is_named_without_the_credentials(tmp_path, frame, server):
    write_parts(tmp_path / "t", frame)
    url = server.publish()
    with pytest.raises(DataError, match=r"t/part-7\.parquet: it is not there"):
        read(f"{url}/t/part-7.parquet", storage_options=server.options)
    server.fault = lambda method, path: 403 if path.endswith("part-1.parquet") else None
    with pytest.raises(DataError, match=r"t/part-1\.parquet: access is denied") as caught:
        read(f"{url}/t", storage_options=server.options)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("pattern", ["*.parquet", "**/*.parquet"])
def test_a_glob_takes_the_folders_that_spark_names_like_files(tmp_path, server, pattern):
    (tmp_path / "a.parquet").mkdir()
    for value, name in enumerate(["a.parquet/part-0.parquet", "a.parquet/part-1.parquet", "b.parquet"]):
        pd.DataFrame({"x": [value]}).to_parquet(tmp_path / name)
    expected = pd.concat(pd.read_parquet(tmp_path / name) for name in ("a.parquet", "b.parquet")).values.tolist()
    for source in Table(tmp_path / pattern), Table(f"{server.publish()}/{pattern}", storage_options=server.options):
        assert opened(source).columns["features"].data.tolist() == expected


def test_a_part_in_another_compression_is_not_passed_over(tmp_path):
    for name in "0.csv", "1.csv.bz2":
        pd.DataFrame({"x": [0.5]}).to_csv(tmp_path / name, index=False)
    with pytest.raises(DataError, match=r"1\.csv\.bz2: this is a bzip2 archive.*Unpack it"):
        opened(Table(tmp_path))


def test_parquet_parts_without_an_extension_are_read(tmp_path, frame):
    folder = write_parts(tmp_path / "t", frame)
    whole = read(folder)
    write(folder / "LICENSE", "All may use it.")
    (folder / "part-1.parquet").rename(folder / "part-1")
    assert read(folder) == whole
    for number, part in enumerate(sorted(folder.glob("part-*"))):  # as Athena names them
        part.rename(folder / f"20240131_101500_00007_ab3de_{number}f2c-41d0")
    assert read(folder) == whole
