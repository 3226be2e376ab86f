"""Files of several splits, or of several versions of a table, are never read as one."""

import pandas as pd
import pytest

import gpufeed
from gpufeed import ConfigError
from gpufeed.sources import Table
from tests.support.commands import write, write_pipeline
from tests.support.opened import opened

MARKS = {
    "Delta": "_delta_log/00000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-4f2a.gz.metadata.json",
}


def write_files(folder, names):
    for number, name in enumerate(names):
        (path := folder / f"{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"x": [number + 0.5]}).to_parquet(path)
    return folder


def count(path, **options):
    return len(opened(Table(path, features="x", **options)))


@pytest.mark.parametrize(
    "names",
    [
        *(["train-00000-of-00001", f"{other}-00000-of-00001"] for other in ("dev", "eval", "test", "unsupervised")),
        ["en/train/0000", "en/validation_matched/0000"],
        ["bloodTrain", "bloodTest"],
        ["blood_test_train", "blood_test_test"],
        ["data", "test"],
        ["trainset", "testset"],
        ["train", "devtest"],
        ["train", "testa"],
        ["split=train/0", "split=test/0"],
    ],
    ids=" ".join,
)
def test_a_folder_of_several_splits_is_refused_unless_each_is_named(tmp_path, names):
    write_files(tmp_path / "set", names)
    for path in "set", "set/**/*.parquet", "{set,set/}/**/*":
        with pytest.raises(ConfigError, match="named like different splits"):
            count(tmp_path / path)
    assert count([tmp_path / f"set/{name}.parquet" for name in names]) == 2
    assert count(tmp_path / f"set/{{{','.join(names)}}}.parquet") == 2


@pytest.mark.parametrize(
    "names",
    [
        ["test-00000-of-00002", "test-00001-of-00002"],
        ["test/a", "test/b"],
        ["dev_1", "gateway_1"],
        ["mode=train/0", "mode=bus/0"],
        ["constraints", "latest", "interval"],
    ],
    ids=" ".join,
)
def test_such_words_alone_make_no_splits(tmp_path, names):
    assert count(write_files(tmp_path, names)) == len(names)


def test_partitions_by_split_serve_a_where(tmp_path):
    write_files(tmp_path / "t", ["split=train/0", "split=test/0"])
    path = write_pipeline(tmp_path, {"type": "table", "path": "t"}, splits={"test": {"where": {"split": "test"}}})
    assert [[one[0].item() for one in gpufeed.load(path, name).dataset] for name in ("train", "test")] == [[0.5], [1.5]]


@pytest.mark.parametrize("kind", MARKS)
def test_a_table_that_keeps_old_rows_is_refused_however_it_is_named(tmp_path, kind):
    write_files(tmp_path / "lake/t", ["data/year=1/old", "data/year=1/new"])
    write(tmp_path / "lake/t" / MARKS[kind], "{}")
    (tmp_path / "link").symlink_to(tmp_path / "lake/t/data")
    one = "lake/t/data/year=1/new.parquet"
    for path in "lake", "lake/t", "lake/t/data", "lake/t/data/year=1", "lake/**/*.parquet", one, [one], "link":
        with pytest.raises(ConfigError, match=f"lake.t is an? {kind} table.*Export it"):
            count([tmp_path / own for own in path] if isinstance(path, list) else tmp_path / path)


def test_also_on_a_server(tmp_path, server):
    for kind, mark in MARKS.items():
        write(write_files(tmp_path / kind, ["data/old", "data/new"]) / mark, "{}")
    url = server.publish()
    for kind in MARKS:
        with pytest.raises(ConfigError, match=f"{kind} table"):
            count(f"{url}/{kind}/data/*.parquet", storage_options=server.options)


def test_a_folder_called_metadata_is_not_iceberg(tmp_path):
    write(write_files(tmp_path, ["data/0"]) / "metadata/about.json", "{}")
    assert count(tmp_path / "data") == 1
