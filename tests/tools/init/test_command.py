"""`gpufeed init` writes a pipeline that runs, for the layouts that people have."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import gpufeed
from tests.support import datasets as make
from tests.support.commands import run, write
from tests.support.torchvision_files import write_mnist


def frame(count):
    rng = np.random.default_rng(count)
    columns = {"PassengerId": range(count), "Survived": np.arange(count) % 2, "Name": make.stems(count, "Mr ")}
    ages = np.where(np.arange(count) % 7, rng.uniform(1, 80, count), np.nan)
    return pd.DataFrame({**columns, "Port": rng.choice(["C", "S"], count), "Age": ages})


def image_table(data):
    rows = [
        f"{make.picture(data / 'train' / f'{stem}.jpg').stem},{'ab'[at % 2]}" for at, stem in enumerate(make.stems(20))
    ]
    write(data / "labels.csv", "\n".join(["id,breed", *rows]))


def voc_with_sets(data):
    make.voc(data / "VOC2012/Annotations", data / "VOC2012/JPEGImages", 9)
    for name, part in {"train": slice(6), "val": slice(6, 9), "trainval": slice(9), "cat_val": slice(1)}.items():
        write(data / f"VOC2012/ImageSets/Main/{name}.txt", "\n".join(make.stems(9)[part]))


def cities(data):
    for split, city, count in (("train", "a", 3), ("train", "b", 3), ("val", "c", 2)):
        make.segmentation(data / "images" / split / city, data / "gtFine" / split / city, count, prefix=city)


def competition(data):
    frame(40).to_csv(data / "train.csv", index=False)
    frame(9).drop(columns="Survived").to_csv(data / "test.csv", index=False)
    frame(9)[["PassengerId", "Survived"]].to_csv(data / "sample_submission.csv", index=False)


def keras_archive(data):
    sizes = {"train": 8, "test": 4}
    arrays = {f"y_{name}": np.arange(count) % 2 for name, count in sizes.items()}
    np.savez(
        data / "set.npz", **arrays, **{f"x_{name}": np.ones((count, 9, 9), np.uint8) for name, count in sizes.items()}
    )


def each(function):
    return lambda data: [function(data, split, count) for split, count in (("train", 6), ("val", 2))]


SPLIT, HELD = {"train": 6, "val": 2}, {"train": 18, "val": 2}
#: What writes the data, the source's type, and the samples of each split.
LAYOUTS = {
    "classes": (lambda data: make.classes(data, 20), "image_folder", HELD),
    "classes with extras": (
        lambda data: (
            make.classes(data / "images", 20),
            write(data / "stats.csv", "a,b\n1,2"),
            make.picture(data / "a.png"),
        ),
        "image_folder",
        HELD,
    ),
    "a class called train": (lambda data: make.classes(data, 20, ["car", "train"]), "image_folder", HELD),
    "a class called mask": (
        lambda data: [
            make.picture(data / name / f"{stem}.png") for name in ("mask", "face") for stem in make.stems(10)
        ],
        "image_folder",
        HELD,
    ),
    "split classes": (each(lambda data, split, n: make.classes(data / split, n)), "image_folder", SPLIT),
    "split twice": (
        each(lambda data, split, n: make.classes(data / f"seg_{split}/seg_{split}", n)),
        "image_folder",
        SPLIT,
    ),
    "unlabelled val": (
        lambda data: (make.classes(data / "train", 20), make.picture(data / "val/a.png")),
        "image_folder",
        HELD,
    ),
    "one image a class": (lambda data: make.classes(data, 2), "image_folder", {"train": 2}),
    "captions": (
        lambda data: [write(file.with_suffix(".txt"), "2 cats") for file in make.classes(data, 20)],
        "image_folder",
        HELD,
    ),
    "image table": (image_table, "image_table", HELD),
    "boxes": (lambda data: make.detection_csv(data / "labels.csv", data / "images", 20), "detection_csv", HELD),
    "split boxes": (
        each(lambda data, split, n: make.detection_csv(data / f"{split}_labels.csv", data / "images", n)),
        "detection_csv",
        SPLIT,
    ),
    "coco": (
        each(
            lambda data, split, n: make.coco(data / f"annotations/instances_{split}2017.json", data / f"{split}2017", n)
        ),
        "coco",
        SPLIT,
    ),
    "coco beside its images": (
        each(lambda data, split, n: make.coco(data / split / "_annotations.coco.json", data / split, n)),
        "coco",
        SPLIT,
    ),
    "voc": (lambda data: make.voc(data / "xml", data / "images", 20), "voc", HELD),
    "voc in one folder": (lambda data: make.voc(data, data, 20), "voc", HELD),
    "voc with sets": (voc_with_sets, "voc", {"train": 6, "val": 3}),
    "yolo": (
        each(lambda data, split, n: make.yolo(data / "labels" / split, data / "images" / split, n)),
        "yolo",
        SPLIT,
    ),
    "yolo by split": (
        each(lambda data, split, n: make.yolo(data / split / "labels", data / split / "images", n)),
        "yolo",
        SPLIT,
    ),
    "masks": (lambda data: make.segmentation(data / "images", data / "masks", 20), "segmentation", HELD),
    "masks with a suffix": (lambda data: make.segmentation(data, data, 20, 255, "_mask"), "segmentation", HELD),
    "split masks": (
        each(lambda data, split, n: make.segmentation(data / split, data / f"{split}_labels", n, (9, 0, 0))),
        "segmentation",
        SPLIT,
    ),
    "cities": (cities, "segmentation", SPLIT),
    "shards": (
        each(lambda data, split, n: [make.shard(data / f"{split}-00{at}.tar", n // 2) for at in range(2)]),
        "webdataset",
        SPLIT,
    ),
    "mnist": (lambda data: write_mnist(data, train=6, test=2), "torchvision", SPLIT),
    "competition": (competition, "table", {"train": 36, "val": 4}),
    "split tables": (each(lambda data, split, n: frame(n).to_parquet(data / f"{split}.parquet")), "table", SPLIT),
    "no header": (lambda data: write(data / "t.csv", "1.5,2.5,a\n?,0.5,b\n3.5,4.5,a\n0.5,4.5,b\n" * 5), "table", HELD),
    "arrays": (
        each(lambda data, split, n: [np.save(data / f"{name}_{split}.npy", np.ones((n, 3), "f4")) for name in "Xy"]),
        "arrays",
        SPLIT,
    ),
    "archive": (keras_archive, "arrays", {"train": 7, "val": 1, "test": 4}),
}


@pytest.mark.filterwarnings("ignore:gpufeed")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_writes_a_commented_pipeline_that_runs(data, layout):
    fill, kind, samples = LAYOUTS[layout]
    fill(data)
    result = run("init", "data", "--json")
    assert (result.status, result.json.get("type"), result.json.get("samples")) == (0, kind, samples), result.err
    assert "  # " in (data.parent / "pipeline.yaml").read_text()
    moved = data.parent / "moved"
    moved.mkdir()
    for name in ("data", "pipeline.yaml"):
        shutil.move(name, moved)
    for split, count in samples.items():
        batches = list(gpufeed.load(moved / "pipeline.yaml", split, engine="torch"))
        assert (sum(len(batch[0]) for batch in batches), len(batches[0])) == (count, 2)


def test_a_tables_columns_get_their_roles(data):
    competition(data)
    run("init", "data")
    source = gpufeed.load("pipeline.yaml").dataset.source
    assert (source.target, source.target_type, source.missing) == ("Survived", "class", "median")
    assert (source.drop, source.categorical) == (("PassengerId", "Name"), ("Port",))


def test_odd_names_survive_the_file(data):
    names = ["it's: #1", "[x]", "no", "1.0", 'a\n"b"\\c', "\x1b[31m", "é {y}"]
    pd.DataFrame({**{name: list("uv") * 5 for name in names}, "target": np.arange(10) / 3}).to_parquet(
        data / "a #1.parquet"
    )
    result = run("init", data / "a #1.parquet")
    assert result.status == 0, result.err
    assert list(gpufeed.load("pipeline.yaml").dataset.source.categorical) == names


@pytest.mark.parametrize("value", [255, (0, 128, 0)])
def test_masks_in_white_or_in_colour_become_class_indices(data, value):
    make.segmentation(data / "images", data / "masks", 4, value)
    run("init", "data")
    assert gpufeed.load("pipeline.yaml", "val").dataset[0][1].unique().tolist() == [0, 1]


def test_pixels_in_arrays_are_recognised(data):
    np.save(data / "masks.npy", np.ones((4, 9, 10), np.uint8))
    np.save(data / "photos.npy", np.full((4, 9, 10, 3), 255, np.uint8))
    np.save(data / "mean.npy", np.ones(3))
    run("init", "data")
    image, mask = gpufeed.load("pipeline.yaml").dataset[0]
    assert torch.equal(image, torch.ones(3, 9, 10))
    assert (mask.shape, mask.dtype) == ((9, 10), torch.int64)


def test_an_annotation_file_finds_its_images(data):
    path = make.coco(data / "annotations/instances.json", data / "images", 3)
    assert run("init", path, "--json").json["type"] == "coco"


def test_it_never_overwrites(data):
    make.classes(data, 4)
    kept = write(data.parent / "pipeline.yaml", "mine")
    result = run("init", "data")
    assert (result.status, kept.read_text(), "--out" in result.err) == (2, "mine", True)
    assert run("init", "data", "--out", "other/p.yaml").status == 0
    assert len(gpufeed.load("other/p.yaml").dataset) == 3


def test_what_it_cannot_use_is_said(data):
    assert run("init", "nowhere").status == 2
    result = run("init", "data")
    assert (result.status, "no data was recognised" in result.err, (data.parent / "pipeline.yaml").exists()) == (
        1,
        True,
        False,
    )
    make.classes(data / "train", 4)
    make.classes(data / "val", 2, ["cat", "bird"])
    result = run("init", "data")
    assert (result.status, "does not run yet" in result.err, "'bird'" in result.err) == (1, True, True)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("photos", "image_folder"),
        ("raccoon", "detection_csv"),
        ("raccoon/voc", "voc"),
        ("coco", "coco"),
        ("penguins", "table"),
    ],
)
def test_real_data_is_recognised(real_data, data, name, kind):
    result = run("init", real_data / name, "--json")
    assert (result.status, result.json["type"]) == (0, kind)
