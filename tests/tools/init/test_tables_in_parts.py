"""`gpufeed init` on sharded tables, the hub's layout and columns of splits. The other commands take what it writes."""

import uuid

import numpy as np
import pandas as pd
import pytest

import gpufeed
from tests.support import datasets as make
from tests.support import hub
from tests.support.commands import run, write

pytestmark = pytest.mark.filterwarnings("ignore:gpufeed")


def rows(count, **more):
    return pd.DataFrame({"a": np.arange(count) + 0.5, "label": list("uv" * count)[:count], **more})


def proposed(*arguments, status=0):
    result = run("init", "data", "--json", *arguments)
    assert result.status == status, result.out + result.err
    return result.json


@pytest.mark.parametrize(
    ("name", "glob"),
    [
        ("part-{}.parquet", "part-*.parquet"),
        ("train-{:05}.csv", "train-*.csv"),
        ("part-{:05}-{}-c000.snappy.parquet", "part-*.snappy.parquet"),
        ("sales_2024-{:02}.csv", "sales_*.csv"),
        ("day={}/{}-0.parquet", "day=*/*.parquet"),
    ],
)
def test_parts_are_read_as_one_table(data, name, glob):
    for number in range(15):
        (path := data / name.format(number, uuid.uuid5(uuid.NAMESPACE_OID, str(number)))).parent.mkdir(exist_ok=True)
        rows(4).to_csv(path) if name.endswith("csv") else rows(4).to_parquet(path)
    found = proposed()
    assert (found["samples"], found["left_out"]) == ({"train": 54, "val": 6}, [])
    assert f"path: 'data/{glob}'  # 15 files" in found["guessed"][0]


def test_data_may_be_a_glob(data):
    for name in "a/train-x.csv", "b/train-y.csv", "b/other.csv":
        write(data / name, rows(10).to_csv())
    result = run("init", "data/*/train-*.csv", "--json")
    assert (result.status, result.json["samples"]) == (0, {"train": 18, "val": 2})
    assert "gives no tables" in run("init", "data/*.csv", "--out", "none.yaml").err


def test_shards_on_a_server(data, web):
    hub.write_shards(hub.write_shards(data, hub.dataset(12)), hub.dataset(4, 12), "validation", 2)
    result = run("init", f"{web.publish()}/data", "--json")
    assert (result.status, result.json["samples"], result.json["left_out"]) == (0, {"train": 12, "val": 4}, [])
    assert run("check", "pipeline.yaml").status == 0


def test_partitions_that_name_splits_are_splits(data):
    table = rows(24, split=["train"] * 16 + ["val"] * 8, year=[1, 1, 2, 2] * 6)
    table.to_parquet(data, partition_cols=["split", "year"])
    assert proposed()["samples"] == {"train": 16, "val": 8}


def test_a_download_from_the_hub_runs_through_every_command(data):
    write(data / "README.md", "# A data set")
    hub.write_shards(data / "data", hub.dataset(24, image_id=range(24)).rename_column("label", "breed"))
    hub.write_shards(
        data / "data", hub.dataset(6, 50, image_id=range(6)).rename_column("label", "breed"), "validation", 1
    )
    withheld = hub.dataset(4, 70).map(lambda _: {"label": -1}, input_columns="label")
    hub.write_shards(data / "data", withheld.rename_column("label", "breed"), "test", 2)
    found = proposed()
    assert (found["type"], found["samples"]) == ("image_table", {"train": 24, "val": 6})
    assert [one["what"] for one in found["left_out"]] == [
        "the column 'image_id'",
        "the test split, data/data/test-*.parquet",
    ]
    assert gpufeed.load("pipeline.yaml").dataset.classes == hub.NAMES
    checked = run("check", "pipeline.yaml", "--json")
    assert (checked.status, [split["samples"] for split in checked.json["splits"].values()]) == (0, [24, 6])
    assert run("preview", "pipeline.yaml").status == 0


def test_masks_inside_a_table_are_not_passed_over(data):
    images = [hub.encoded(seed) for seed in range(20)]
    pd.DataFrame({"image": images, "label": images}).to_parquet(data / "train.parquet")
    assert "the column 'label': masks and boxes" in proposed(status=1)["error"]


@pytest.mark.parametrize(
    ("parts", "sizes"),
    [
        (["train", "train", "valid", "test"], {"train": 20, "val": 10, "test": 10}),
        (["Training", None, "PublicTest", "PrivateTest"], {"train": 18, "val": 2, "test": 20}),
    ],
)
def test_a_column_of_splits_is_followed(data, parts, sizes):
    rows(40, **{"the: part": np.repeat(parts, 10)}).to_csv(data / "t.csv", index=False)
    assert proposed()["samples"] == sizes


def test_a_column_of_splits_is_followed_for_boxes(data):
    boxes = pd.read_csv(make.detection_csv(data / "t.csv", data / "images", 8))
    boxes.assign(split=["train"] * 6 + ["val"] * 2).to_csv(data / "t.csv", index=False)
    assert proposed()["samples"] == {"train": 6, "val": 2}


def test_an_identifier_that_repeats_is_offered_as_a_group(data):
    rows(20, patient_id=np.arange(20) // 4).to_csv(data / "t.csv", index=False)
    assert "`group: patient_id`" in proposed()["left_out"][0]["why"]
