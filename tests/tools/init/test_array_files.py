"""`init` recognises array files, and the other commands take what it writes."""

import hashlib
import os

import h5py
import numpy as np
import pytest

import gpufeed
from tests.support import datasets
from tests.support.array_files import assert_fields, delivered, numbers, write_samples
from tests.support.commands import run, write_pipeline

pytestmark = pytest.mark.filterwarnings("ignore:gpufeed")

X, MASKS = numbers((10, 6, 16, 20)), numbers((10, 16, 20), "uint8") % 3
MAP_AND_MASK = ["map", "mask"], [X, MASKS.astype(np.int64)]


def two(first, second, form="npy"):
    def fill(data):
        for name, stack in (first, X), (second, MASKS):
            for row, values in enumerate(stack):
                path = data / name.format(
                    row, hashlib.md5(bytes([row])).hexdigest().translate({48 + at: 103 + at for at in range(10)})
                )
                write_samples(path.parent, [values], form, path.name)

    return fill


def archives(data):
    for row in range(10):
        np.savez(data / f"{row}.npz", mask=MASKS[row], bands=X[row].transpose(1, 2, 0))


def with_labels(data):
    write_samples(data / "x", X)
    np.save(data / "labels.npy", np.arange(10) % 2)


def hdf5(data):
    with h5py.File(data / "set.h5", "w") as file:
        file.create_dataset("train/masks", data=MASKS, compression="gzip")
        file["train/inputs"] = X


def netcdf(data):
    with h5py.File(data / "weather.nc", "w") as file:
        file["t2m"] = X[:, 0]
        for axis, name in enumerate(("time", "lat", "lon")):
            file.create_dataset(name, data=np.arange(file["t2m"].shape[axis])).make_scale()
            file["t2m"].dims[axis].attach_scale(file[name])


LAYOUTS = {
    "folders": (two("inputs/{}", "masks/{}"), *MAP_AND_MASK),
    "folders with prefixes": (two("a/image_{}", "masks/mask_{}"), *MAP_AND_MASK),
    "endings": (two("tile{}", "tile{}_mask"), *MAP_AND_MASK),
    "a folder a sample": (two("{}/bands", "{}/mask"), *MAP_AND_MASK),
    "words": (two("inputs/{1}", "masks/{1}"), ["map", "mask"], None),
    "TIFFs": (two("images/{}", "masks/{}", "tiff"), *MAP_AND_MASK),
    "an HDF5 file a sample": (two("img/image_{}", "mask/mask_{}", "hdf5"), *MAP_AND_MASK),
    "archives": (archives, *MAP_AND_MASK),
    "labels beside": (with_labels, ["map", None], [X, np.arange(10) % 2]),
    "HDF5": (hdf5, *MAP_AND_MASK),
    "NetCDF": (netcdf, ["map"], [X[:, 0]]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_writes_a_pipeline_that_gives_the_values(data, layout):
    fill, kinds, expected = LAYOUTS[layout]
    fill(data)
    result = run("init", "data", "--json")
    assert (result.status, result.json["samples"], result.json["left_out"]) == (0, {"train": 9, "val": 1}, [])
    source = gpufeed.load("pipeline.yaml").dataset.source
    assert [field.get("kind") for field in source.fields.values()] == kinds
    if expected:
        assert_fields(delivered(source), expected)
    assert (run("check", "pipeline.yaml").status, run("preview", "pipeline.yaml").status) == (0, 0)


def test_splits_come_from_folders_here_and_on_a_server(data, web):
    for split, rows in ("train", slice(8)), ("val", slice(8, 10)):
        write_samples(data / split / "x", X[rows])
        write_samples(data / split / "y", MASKS[rows])
    for place in "data", f"{web.url}/data":
        result = run("init", place, "--json")
        assert (result.status, result.json["samples"]) == (0, {"train": 8, "val": 2})
        assert_fields(
            delivered(gpufeed.load("pipeline.yaml", "val", device="cpu")), [X[8:], MASKS[8:].astype(np.int64)]
        )
        os.remove("pipeline.yaml")


def test_files_that_would_be_missed_are_an_error(data):
    write_samples(data / "cats", X, name="1{}")
    write_samples(data / "dogs", X[:5], name="2{}")
    result = run("init", "data")
    assert (result.status, "dogs" in result.err and "no partners" in result.err) == (1, True)


def test_parts_of_many_samples_and_tiffs_that_are_images_are_not_taken_for_samples(data):
    write_samples(data / "parts", [X] * 5)
    assert "further part" in run("init", "data/parts").err
    for name in "ab":
        for number in range(5):
            datasets.picture(data / "photos" / name / f"{name}{number}.tif")
    os.remove("pipeline.yaml")
    assert run("init", "data/photos", "--json").json["type"] == "image_folder"


@pytest.mark.parametrize("kind", ["map", "value"])
def test_check_names_every_bad_file(data, kind):
    x = X.copy()
    x[7, 0, 0, 0] = np.nan
    os.truncate(write_samples(data / "x", x) / "001.npy", 500)
    np.save(data / "x/002.npy", X[2, :, :8])
    os.remove(write_samples(data / "y", MASKS) / "003.npy")
    file = write_pipeline(data, {"type": "arrays", "fields": {"x": {"path": "x", "kind": kind}, "y": "y"}})
    result = run("check", file, "--json")
    found = [(one["kind"], one["index"]) for one in result.json["splits"]["train"]["findings"]]
    assert (result.status, found) == (
        1,
        [("unreadable", 1), ("unreadable", 2), ("unreadable", 3), ("non_finite", None)],
    )
    assert all(f"00{row}.npy" in result.out for row in (1, 2, 3, 7))


def test_preview_prints_values_that_are_no_pixels(data):
    write_samples(data / "x", np.arange(20.0).reshape(10, 2))
    result = run("preview", write_pipeline(data, {"type": "arrays", "fields": {"x": "x"}}), "--json")
    assert [(column["name"], column["mean"]) for column in result.json["columns"]] == [("x[0]", 9), ("x[1]", 10)]


def test_bench_compares_with_the_stock_loader_on_the_same_files(data):
    fields = {
        "x": {"path": str(write_samples(data / "x", X)), "kind": "map"},
        "mask": {"path": str(write_samples(data / "mask", MASKS, "tiff")), "kind": "mask"},
        "vector": str(write_samples(data / "vector", X[:, 0, 0])),
    }
    steps = [{"random_crop": 8}, {"normalize": {"field": "x"}}]
    file = write_pipeline(data, {"type": "arrays", "fields": fields}, transforms=steps, loader={"batch_size": 2})
    result = run("bench", file, "--seconds", 0.05, "--device", "cpu")
    assert result.status == 0, result.err
    assert all(name in result.out for name in ("DataLoader + torchvision", "gpufeed torch", "gpufeed cached"))
