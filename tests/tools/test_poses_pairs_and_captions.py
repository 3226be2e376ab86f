"""`init`, `check` and `preview` on keypoints, mosaics, pairs of pictures and captions."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.tools.preview import drawing, pictures
from tests.support import datasets
from tests.support.commands import run, write, write_pipeline
from tests.support.poses import write_pairs, write_poses


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "data"


def initialised(*options):
    """What `init` reports, and the first batch of its pipeline."""
    result = run("init", "data", "--json", *options)
    assert result.status == 0, result.out + result.err
    return result.json, next(iter(gpufeed.load("pipeline.yaml", device="cpu")))


def keep_only(data, *names):
    for path in data.iterdir():
        if path.name not in ("images", *names):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize(
    ("kind", "names", "flips"),
    [("coco", ["poses.json"], True), ("yolo", ["labels", "data.yaml"], True), ("yolo", ["labels"], False)],
)
def test_init_reads_poses_and_flips_only_where_it_can(data, kind, names, flips):
    write_poses(data)
    keep_only(data, *names)
    report, (_, targets) = initialised()
    assert report["type"] == kind and targets[0]["keypoints"].shape == (1, 3, 3)
    assert bool(gpufeed.load("pipeline.yaml").dataset.transforms) == flips
    assert "keypoints are left out" not in str(report) and ("flip_pairs" in str(report)) != flips


def test_init_reads_landmarks(data):
    write_poses(data)
    keep_only(data, "landmarks.csv")
    report, (_, points) = initialised()
    assert (report["type"], points.shape[1:], report["left_out"]) == ("image_table", (3, 3), [])


@pytest.mark.parametrize("form", ["files", "lines"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_init_reads_captions(data, form, encoding):
    for split in "train", "test":
        lines = [{"file_name": f"{number}.jpg", "text": f"café {number}"} for number in range(4)]
        for line in lines:
            datasets.picture(image := data / split / line["file_name"])
            if form == "files":
                image.with_suffix(".txt").write_text(line["text"], encoding)
        if form == "lines":
            text = "\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
            (data / split / "metadata.jsonl").write_text(text, encoding)
    report, (_, captions) = initialised(*["--encoding", encoding] * (encoding != "utf-8"))
    assert report["samples"]["test"] == 4 and report["left_out"] == []
    assert all(caption.startswith("café ") for caption in captions)


def test_init_reads_classes_from_json_lines(data):
    lines = [{"file_name": f"{number}.jpg", "label": "ab"[number % 2]} for number in range(4)]
    for line in lines:
        datasets.picture(data / line["file_name"])
    write(data / "metadata.jsonl", "\n".join(map(json.dumps, lines)))
    assert initialised()[0]["type"] == "image_table" and gpufeed.load("pipeline.yaml").dataset.classes == ["a", "b"]


def test_init_names_the_option_for_text_that_is_not_utf8(data):
    write(data / "t.csv", "").write_text("size,label\n" + "1.5,café\n2.5,thé\n" * 10, "cp1252")
    refused = run("init", "data")
    assert refused.status == 1 and "give --encoding cp1252" in refused.err
    assert "--encoding cannot be 'latin9x'" in run("init", "data", "--encoding", "latin9x").err
    initialised("--encoding", "cp1252")
    assert gpufeed.load("pipeline.yaml").dataset.classes == ["café", "thé"]


def test_init_takes_the_encoding_for_annotations(data):
    coco = write_poses(data, 1)
    (data / "images" / "0.png").rename(data / "images" / "é.png")
    coco["images"][0]["file_name"] = "é.png"
    keep_only(data)
    (data / "a.json").write_text(json.dumps(coco, ensure_ascii=False), "cp1252")
    assert initialised("--encoding", "cp1252")[0]["type"] == "coco"


def test_init_does_not_reduce_deep_pairs_to_8_bits(data):
    _, depth = write_pairs(data, 4, 1, names=("rgb/{}.png", "high/{}.png"))
    for file in depth.iterdir():
        Image.fromarray(np.arange(24 * 32, dtype=np.uint16).reshape(24, 32) * 50).save(file)
    assert "more than 8 bits" in run("init", "data").err


def findings(file):
    result = run("check", file, "--json")
    return result.status, [(one["kind"], one["message"]) for one in result.json["splits"]["train"]["findings"]]


def test_check_lists_every_bad_pair(data):
    low, high = write_pairs(data, 9)
    file = write_pipeline(
        data, {"type": "image_pairs", "root": "high", "targets": "low"}, transforms=[{"random_crop": {"size": 24}}]
    )
    assert findings(file) == (0, [])
    (low / "1.png").unlink(), (high / "2.png").unlink(), Image.new("RGB", (30, 24)).save(low / "3.png")
    status, found = findings(file)
    assert status == 1 and len(found) == 3
    assert all(
        cause in str(found) for cause in ("1.png: it has no target", "2.png: it has no image", "3.png has 30×24")
    )


def test_check_lists_every_bad_caption_and_pose(data):
    coco = write_poses(data)
    for number in range(4):
        write(data / "images" / f"{number}.txt", "A face.")
    status, found = findings(
        write_pipeline(data, {"type": "image_folder", "root": "images", "captions": True}, loader={"batch_size": 1})
    )
    assert (status, [kind for kind, _ in found]) == (1, ["caption"] * 2)
    source = {"type": "coco", "path": "poses.json", "root": "images", "keypoints": True}
    file = write_pipeline(data, source, transforms=[{"mosaic": {"size": 64}}], output={"padded": True})
    assert findings(file) == (0, [])
    for entry in coco["annotations"][:2]:
        entry["keypoints"].pop()
    write(data / "poses.json", json.dumps(coco))
    assert [kind for kind, _ in findings(file)[1]].count("annotation") == 2


@pytest.fixture
def cells(monkeypatch):
    rows = []
    monkeypatch.setattr(pictures, "grid", lambda *given: rows.extend(given[1]) or drawing.grid(*given))
    return rows


def test_preview_draws_keypoints_on_mosaics_whatever_the_output(data, cells):
    source = sources.Coco(write_poses(data), data / "images", keypoints=True)
    gpufeed.preview(
        Pipeline(source, [T.Mosaic(224)], output={"padded": True, "box_format": "cxcywh", "relative": True})
    )
    gpufeed.preview(Pipeline(sources.ImageTable(data / "landmarks.csv", keypoints=True), [T.CenterCrop(224)]))
    for cell, count in (cells[0][1], 4), (cells[-1][1], 1):
        assert len(cell.keypoints) == count
        x, y, _ = next(points[2] for points in reversed(cell.keypoints) if points[2, 2])
        assert cell.painted().getpixel((int(x), int(y))) == drawing.colour(2)


def test_preview_shows_both_of_a_pair_in_their_own_colours(data, cells):
    gpufeed.preview(Pipeline(sources.ImagePairs(*write_pairs(data)), [T.Normalize([0.5], [0.2])]))
    assert [row[1].caption for row in cells[:2]] == ["image, 32x24", "target, 64x48"]
    assert all(np.array_equal(original.pixels, delivered.pixels) for original, delivered in cells)
