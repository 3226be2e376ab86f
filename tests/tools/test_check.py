"""`gpufeed check` fails just where a training run does, and names every fault."""

import json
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
    "too large midway": (cut, slice(0), [{"pad": 60_000}, *CROP], {}, True),
    "too large in a random step": (
        cut,
        slice(0),
        [{"random_apply": {"transforms": [{"pad": 60_000}, *CROP]}}, *CROP],
        {},
        True,
    ),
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
    (tmp_path / "val").mkdir()
    cut(datasets.classes(tmp_path / "data", 1))
    path = write_pipeline(tmp_path, FOLDER, splits={"val": {"source": {"root": "val"}}})
    assert [(name, kind) for name, kind, _ in findings(path)] == [("train", "unreadable"), ("val", "source")]
    assert run("check", path, "--set", "splits.val.source.root=nowhere").status == 2


def assert_findings(path, *expected):
    """Each is a split, a kind and some words. Outside `check`, the first fault still stops the loader."""
    found = findings(path)
    assert [one[:2] for one in found] == [one[:2] for one in expected]
    assert all(words in message for (*_, message), (*_, words) in zip(found, expected, strict=True)), found
    with pytest.raises(gpufeed.DataError, match=expected[0][2]):
        gpufeed.load(path, split=expected[0][0])


def test_bad_rows_hide_nothing_and_a_fraction_does_not_repeat_them(tmp_path):
    path = datasets.detection_csv(tmp_path / "boxes.csv", tmp_path / "data", 6)
    boxes = ["1,1,,9", "30,5,10,20", "5,30,20,10", "5,5,5,9", "70,0,80,10"]
    rows = [*path.read_text().splitlines(), *(f"boxes02.png,64,48,cat,{box}" for box in boxes)]
    path.write_text("\n".join([*rows, "boxes03.png,65,48,cat,1,1,9,9"]))
    (tmp_path / "data/boxes04.png").unlink()
    source = {"type": "detection_csv", "path": "boxes.csv", "root": "data"}
    assert_findings(
        write_pipeline(tmp_path, source, splits={"val": {"fraction": 0.2}}),
        ("train", "box", "row 8"),
        ("train", "declared_size", "row 13"),
        *(("train", "box", f"row {row}") for row in (9, 10, 11, 12)),
        ("val", "unreadable", "boxes04.png"),
    )


def test_bad_coco_entries_hide_nothing(tmp_path):
    path = tmp_path / "coco.json"
    datasets.coco(path, tmp_path / "data", 5)
    content = json.loads(path.read_text())
    for entry in content["annotations"]:
        entry["segmentation"] = [[1, 1, 9, 1, 9, 9]]
    changes = {"category_id": 99}, {"segmentation": [[1, 2, 3], ["x"]]}, {"bbox": [9, 9, -5, 5]}
    for entry, change in zip(content["annotations"], changes, strict=False):
        entry.update(change)
    path.write_text(json.dumps(content))
    cut([tmp_path / "data/data04.png"])
    assert_findings(
        write_pipeline(tmp_path, {"type": "coco", "path": "coco.json", "root": "data", "masks": True}),
        ("train", "annotation", "`category_id` is 99"),
        ("train", "annotation", "annotations[1]"),
        ("train", "box", "annotations[2]"),
        ("train", "unreadable", "data04.png"),
    )


def test_bad_voc_files_hide_nothing(tmp_path):
    datasets.voc(tmp_path / "xml", tmp_path / "data", 5)
    files, images = sorted((tmp_path / "xml").iterdir()), sorted((tmp_path / "data").iterdir())
    files[0].write_text("<annotation>")
    files[1].write_text(files[1].read_text().replace("<ymax>", "<ymax>x"))
    files[2].write_text(files[2].read_text().replace("<xmin>", "<xmin>9"))
    cut(images[:1])
    assert_findings(
        write_pipeline(tmp_path, {"type": "voc", "path": "xml", "root": "data"}),
        ("train", "annotation", "not well-formed"),
        ("train", "annotation", f"{files[1].name}, object 1: <ymax>"),
        ("train", "box", f"{files[2].name}, object 1"),
        ("train", "unreadable", images[0].name),
    )


def test_bad_yolo_lines_hide_nothing(tmp_path):
    datasets.yolo(tmp_path / "labels", tmp_path / "data", 3)
    write(tmp_path / "labels/i01.txt", "0 .5 .5\n7 .5 .5 .1 .1\n0 50 50 10 10\n0 .5 .5 -.1 .1\n1 .5 .5 .1 .1\n")
    cut([tmp_path / "data/i02.jpg"])
    assert_findings(
        write_pipeline(tmp_path, {"type": "yolo", "path": "labels", "root": "data", "classes": ["cat", "dog"]}),
        *(("train", kind, f"line {at}") for at, kind in enumerate(["annotation", "annotation", "box", "box"], 1)),
        ("train", "unreadable", "i02.jpg"),
    )


def test_images_without_masks_hide_nothing(tmp_path):
    datasets.segmentation(tmp_path / "data", tmp_path / "masks", 5)
    (tmp_path / "masks/i00.png").unlink()
    (tmp_path / "masks/i02.png").unlink()
    datasets.mask(tmp_path / "masks/i03.png", size=(60, 48))
    assert_findings(
        write_pipeline(tmp_path, {"type": "segmentation", "root": "data", "masks": "masks"}),
        ("train", "mask", "i00.png: it has no mask"),
        ("train", "mask", "i02.png: it has no mask"),
        ("train", "mask", "60×48"),
    )


@pytest.mark.parametrize("kind", ["image_folder", "detection_csv"])
def test_each_unknown_class_is_named_once_and_counted(tmp_path, kind):
    for folder, names in ("data", ["cat", "dog"]), ("val", ["cat", "bird", "eel"]):
        files = datasets.classes(tmp_path / folder, 6, names)
        rows = [f"{file},{file.parent.name},1,1,9,9\n" for file in files]
        write(tmp_path / f"{folder}.csv", "".join(["filename,class,xmin,ymin,xmax,ymax\n", *rows]))
    cut(files[:1])
    key, ending = ("root", "") if kind == "image_folder" else ("path", ".csv")
    splits = {"val": {"source": {key: f"val{ending}"}}}
    path = write_pipeline(tmp_path, {"type": kind, key: f"data{ending}"}, splits=splits)
    assert_findings(
        path, ("val", "annotation", "'bird'"), ("val", "annotation", "'eel'"), ("val", "unreadable", files[0].name)
    )
    assert run("check", path, "--json").json["splits"]["val"]["classes"] == {"cat": 2, "dog": 0, "bird": 2, "eel": 2}


def test_one_run_names_every_column_with_bad_cells(tmp_path):
    write(tmp_path / "t.csv", "a,b,c\n1.5,2,3\n?,2,3\n2.5,2,3\n-,2,x\n?,2,3\n" + "1,2,3\n" * 5)
    ((_, kind, message),) = findings(write_pipeline(tmp_path, {"type": "table", "path": "t.csv"}))
    first, second = message.splitlines()
    assert (kind, "row 3, column 'a'" in first, "row 5, column 'c'" in second) == ("source", True, True)
    assert first.endswith("In all, 3 of the column's cells cannot be read: '?', '-'.")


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
