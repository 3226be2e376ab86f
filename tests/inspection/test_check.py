"""`gpufeed check` fails just where a training run does, and names every fault."""

import shutil

import numpy as np
import pandas as pd
import pytest

import gpufeed
from tests.support import datasets
from tests.support.commands import run, write, write_pipeline
from tests.support.opened import damaged

pytestmark = pytest.mark.filterwarnings("ignore:gpufeed. (skipped|replaced)")

FOLDER = {"type": "image_folder", "root": "data"}


def training_fails(path):
    try:
        with gpufeed.load(path, seed=0) as loader:
            return not all(list(loader) for _ in range(6))
    except gpufeed.DataError:
        return True


def findings(path, *arguments):
    result = run("check", path, "--json", *arguments)
    assert result.status == (0 if result.json["ok"] else 1)
    return [
        (name, one["kind"], one["message"]) for name, own in result.json["splits"].items() for one in own["findings"]
    ]


def cut(files):
    for file in files:
        file.write_bytes(file.read_bytes()[:200])


def shrink(files):
    for file in files:
        datasets.picture(file, (40, 40))


CROP = [{"random_crop": 44}]
#: What is done to which files, the steps, the loader, and whether training then fails.
CASES = {
    "clean": (cut, slice(0), CROP, {}, False),
    "cut": (cut, slice(9, 10), [], {}, True),
    "cut, skipped": (cut, slice(3), [], {"on_error": "skip"}, False),
    "cut, replaced": (cut, slice(3), [], {"on_error": "replace"}, False),
    "mostly cut": (cut, slice(7), [], {"on_error": "skip"}, True),
    "cut, but dropped": (cut, slice(9, 10), [], {"drop_last": True}, False),
    "cut, and sometimes dropped": (cut, slice(9, 10), [], {"drop_last": True, "shuffle": True}, True),
    "unequal": (shrink, slice(9, 10), [], {}, True),
    "unequal, not skippable": (shrink, slice(9, 10), [], {"on_error": "skip"}, True),
    "unequal, one at a time": (shrink, slice(9, 10), [], {"batch_size": 1}, False),
    "unequal between batches": (shrink, slice(8, 10), [], {}, False),
    "unequal, shuffled": (shrink, slice(8, 10), [], {"shuffle": True}, True),
    "unequal by the shorter side": (shrink, slice(9, 10), [{"resize": 20}], {}, True),
    "unequal, resized": (shrink, slice(9, 10), [{"resize": [20, 20]}], {}, False),
    "unequal by the draw": (cut, slice(0), ["random_rotate90"], {}, True),
    "too small": (shrink, slice(9, 10), CROP, {}, True),
    "too small for some draws": (
        cut,
        slice(0),
        [{"scale_jitter": {"target_size": 64, "scale_range": [0.8, 2]}}, *CROP],
        {},
        True,
    ),
    "no full batch": (cut, slice(0), [], {"batch_size": 11, "drop_last": True}, True),
}


@pytest.mark.parametrize("case", CASES)
def test_it_fails_just_where_training_does(tmp_path, case):
    change, which, steps, loader, fails = CASES[case]
    change(sorted(datasets.classes(tmp_path / "data", 10))[which])
    path = write_pipeline(tmp_path, FOLDER, transforms=steps, loader={"batch_size": 4, **loader})
    assert training_fails(path) == fails
    assert run("check", path).status == int(fails)


def test_it_agrees_with_training_on_a_crop_that_on_error_might_cover(tmp_path):
    shrink(datasets.classes(tmp_path / "data", 10)[-1:])
    path = write_pipeline(tmp_path, FOLDER, transforms=CROP, loader={"batch_size": 4, "on_error": "skip"})
    assert run("check", path).status == int(training_fails(path))


@pytest.mark.parametrize("extension", ["jpg", "png"])
def test_it_lists_the_damaged_files_that_the_loader_skips(tmp_path, extension):
    clean = datasets.picture(tmp_path / f"clean.{extension}").read_bytes()
    datasets.classes(tmp_path / "data", 42)
    for number, data in enumerate(damaged(clean, 40)):
        (tmp_path / f"data/cat/{number}.{extension}").write_bytes(data)
    source = {**FOLDER, "max_pixels": 10**6}
    path = write_pipeline(
        tmp_path, source, transforms=[{"resize": [8, 8]}], loader={"batch_size": 8, "on_error": "skip"}
    )
    loader = gpufeed.load(path, engine="torch")
    list(loader)
    listed = run("check", path, "--json").json["splits"]["train"]["findings"]
    assert [one["index"] for one in listed] == sorted(bad.index for bad in loader.bad_samples) != []


def test_it_counts_classes_and_sizes_and_prints_names_as_plain_text(tmp_path):
    files = datasets.classes(tmp_path / "data", 5, ["[bold]cat", "dog"])
    datasets.picture(files[0], (100, 70))
    (tmp_path / "data/empty").mkdir()
    path = write_pipeline(tmp_path, FOLDER)
    report = run("check", path, "--json").json["splits"]["train"]
    assert report["classes"] == {"[bold]cat": 3, "dog": 2, "empty": 0}
    assert report["image_sizes"] == {"smallest": [64, 48], "median": [64, 48], "largest": [100, 70], "distinct": 2}
    result = run("check", path)
    assert result.status == 0
    assert "[bold]cat: 3" in result.out
    assert "never see 'empty'" in result.out


def test_it_finds_identical_files_in_two_splits(tmp_path):
    train, val = datasets.classes(tmp_path / "data", 6), datasets.classes(tmp_path / "val", 4)
    shutil.copy(train[2], val[1])
    path = write_pipeline(tmp_path, FOLDER, splits={"train": {}, "val": {"source": {"root": "val"}}})
    assert findings(path) == [("val", "duplicate", f"{val[1]} is identical to {train[2]} in train.")]
    assert findings(path, "--split", "val") == []
    assert run("check", path).status == 0


def test_it_names_every_bad_box_and_size_in_one_run(tmp_path):
    path = datasets.detection_csv(tmp_path / "boxes.csv", tmp_path / "data", 6)
    rows = path.read_text().splitlines()
    rows[2] = rows[2].replace("64,48", "48,64")
    rows[3] = rows[3].replace("64,48", ",")
    rows += ["boxes02.png,,,cat,70,0,80,10", "boxes02.png,,,cat,0,50,10,60", "boxes02.png,,,cat,60,40,99,99"]
    path.write_text("\n".join(rows))
    (tmp_path / "data/boxes04.png").unlink()
    found = findings(write_pipeline(tmp_path, {"type": "detection_csv", "path": "boxes.csv", "root": "data"}))
    assert [kind for _, kind, _ in found] == ["declared_size", "box", "box", "unreadable"]
    for (_, _, message), place in zip(found, ["row 3", "row 8", "row 9", "boxes04.png"], strict=True):
        assert place in message


def test_a_fault_that_keeps_a_split_from_opening_is_a_finding(tmp_path):
    datasets.classes(tmp_path / "data", 4)
    datasets.classes(tmp_path / "val", 2, ["cat", "bird"])
    cut(datasets.classes(tmp_path / "data", 1))
    path = write_pipeline(tmp_path, FOLDER, splits={"val": {"source": {"root": "val"}}})
    assert [(name, kind) for name, kind, _ in findings(path)] == [("train", "unreadable"), ("val", "source")]
    assert run("check", path, "--set", "splits.val.source.root=nowhere").status == 2


def test_it_finds_bad_masks_and_counts_pixels(tmp_path):
    datasets.segmentation(tmp_path / "data", tmp_path / "masks", 5)
    wrong = [datasets.mask(tmp_path / "masks/i01.png", size=(60, 48)), datasets.mask(tmp_path / "masks/i03.png", 7)]
    path = write_pipeline(
        tmp_path, {"type": "segmentation", "root": "data", "masks": "masks", "classes": ["sky", "box"]}
    )
    found = findings(path)
    assert [(kind, str(file) in message) for (_, kind, message), file in zip(found, wrong, strict=True)] == [
        ("mask", True)
    ] * 2
    assert run("check", path, "--json").json["splits"]["train"]["classes"] == {"sky": 3 * (3072 - 576), "box": 3 * 576}


def test_non_finite_values_fail_unless_they_were_asked_for(tmp_path):
    values = np.ones((9, 2, 4, 4), np.float32)
    values[3, 1, 2, 2], values[7, 0, 0, 0] = np.nan, np.inf
    np.save(tmp_path / "x.npy", values)
    path = write_pipeline(
        tmp_path, {"type": "arrays", "fields": {"x": {"path": "x.npy", "kind": "map", "layout": "NCHW"}}}
    )
    assert run("check", path).status == 1
    assert "'x' has NaN or infinity, in 2 of its rows (3, 7)" in findings(path)[0][2]

    write(tmp_path / "t.csv", "a,b\n1.5,2.5\n2.5,NA\n")
    result = run("check", write_pipeline(tmp_path, {"type": "table", "path": "t.csv", "missing": "keep"}))
    assert (result.status, "NaN or infinity in 'b'" in result.out) == (0, True)


def test_it_says_when_two_splits_are_the_same_table(tmp_path):
    write(tmp_path / "t.csv", "a,y\n1.5,u\n2.5,v\n")
    path = write_pipeline(tmp_path, {"type": "table", "path": "t.csv", "target": "y"}, splits={"val": {}})
    assert [(name, kind) for name, kind, _ in findings(path)] == [("val", "duplicate")]


def test_its_counts_of_real_boxes_are_those_of_pandas(real_data, tmp_path):
    labels, images = real_data / "raccoon/labels.csv", real_data / "raccoon/images"
    result = run(
        "check", write_pipeline(tmp_path, {"type": "detection_csv", "path": str(labels), "root": str(images)}), "--json"
    )
    frame, report = pd.read_csv(labels), result.json["splits"]["train"]
    assert (result.status, report["samples"], report["classes"]) == (
        0,
        frame.filename.nunique(),
        {"raccoon": len(frame)},
    )
    assert report["image_sizes"]["distinct"] == len(frame.groupby(["width", "height"]))
