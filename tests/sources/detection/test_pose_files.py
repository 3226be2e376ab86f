"""Keypoints in COCO's and YOLO's files, and in the columns of a table."""

import pandas as pd
import pytest
import torch
from pycocotools.coco import COCO

from gpufeed import ConfigError, DataError, DataLoader, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.sources.flip_pairs import mirror_order
from tests.support.poses import picture, write_poses

MIRROR = [T.RandomHorizontalFlip(1)]


@pytest.fixture
def coco(tmp_path):
    return write_poses(tmp_path, 3)


def from_coco(coco, root, steps=(), **options):
    return Pipeline(sources.Coco(coco, root / "images", keypoints=True, **options), steps)


def from_yolo(root, steps=(), **options):
    return Pipeline(sources.Yolo(root / "labels", root / "images", keypoints=True, **options), steps)


@pytest.mark.filterwarnings("error:gpufeed")
def test_all_formats_give_what_pycocotools_reads(coco, tmp_path):
    table = sources.ImageTable(tmp_path / "landmarks.csv", keypoints=True)
    for number, entry in COCO(tmp_path / "poses.json").anns.items():
        assert from_coco(coco, tmp_path)[number][1]["keypoints"].flatten().tolist() == entry["keypoints"]
        mirrored = from_coco(coco, tmp_path, MIRROR)[number][1]["keypoints"]
        torch.testing.assert_close(from_yolo(tmp_path, MIRROR)[number][1]["keypoints"], mirrored)
        torch.testing.assert_close(Pipeline(table, MIRROR)[number][1][:, :2], mirrored[0, :, :2])


def test_points_stay_with_their_boxes_in_any_order(coco, tmp_path):
    first, second, third = coco["annotations"]
    del third["keypoints"]
    coco["annotations"] = [third, second | {"bbox": [1, 1, 0, 5]}, second, first]
    pipeline = from_coco(coco, tmp_path, drop_empty=True)
    found = [target["keypoints"].flatten().tolist() for _, target in pipeline]
    assert found == [first["keypoints"], second["keypoints"], [0] * 9]


@pytest.mark.parametrize(
    ("names", "order"),
    [
        ("nose left_eye right_eye left_ear right_ear", [0, 2, 1, 4, 3]),
        ("RShoulder Neck LShoulder", [2, 1, 0]),
        ("r_ankle l_ankle pelvis", [1, 0, 2]),
        ("eyeL eyeR leftWrist rightWrist Lip", [1, 0, 3, 2, 4]),
        ("0 1 2", None),
        ("head tail", None),
        ("left_eye nose", None),
    ],
)
def test_pairs_follow_from_names_that_show_them(names, order):
    found = mirror_order(None, len(names.split()), names.split())
    assert (found if found is None else found.tolist()) == order


def test_flip_pairs_stand_in_for_names_and_for_flip_idx(coco, tmp_path):
    expected = from_coco(coco, tmp_path, MIRROR)[0][1]["keypoints"]
    (tmp_path / "data.yaml").unlink()
    for category in coco["categories"]:
        category["keypoints"] = ["a", "b", "c"]
    for read in (
        (lambda **given: from_coco(coco, tmp_path, MIRROR, **given)),
        lambda **given: from_yolo(tmp_path, MIRROR, **given),
    ):
        with pytest.raises(ConfigError, match="`flip_pairs`"):
            read()
        torch.testing.assert_close(read(flip_pairs=[[2, 1]])[0][1]["keypoints"], expected)
        torch.testing.assert_close(read(flip_pairs=[])[0][1]["keypoints"], expected[:, [0, 2, 1]])
        for pairs, cause in ([[1, 3]], "no keypoint 3"), ([[0, 1], [1, 2]], "1 twice"):
            with pytest.raises(ConfigError, match=cause):
                read(flip_pairs=pairs)
    assert torch.equal(from_coco(coco, tmp_path, MIRROR, flip_pairs=[["b", "c"]])[0][1]["keypoints"], expected)


def test_yolo_points_without_flags(coco, tmp_path):
    (tmp_path / "data.yaml").unlink()
    for file in (tmp_path / "labels").iterdir():
        file.write_text("0 .5 .5 .5 .5 .25 .5 0 0 1 .75\n")
    expected = torch.tensor([[[16, 24, 1], [0, 0, 0], [64, 36, 1.0]]])
    torch.testing.assert_close(from_yolo(tmp_path)[0][1]["keypoints"], expected)


@pytest.mark.parametrize("is_stated", [True, False])
def test_a_wrong_number_of_points_names_its_place_and_on_error_covers_it(coco, tmp_path, is_stated):
    if not is_stated:
        (tmp_path / "data.yaml").unlink()
        coco["categories"] = [{"id": one["id"], "name": one["name"]} for one in coco["categories"]]
    points = [entry["keypoints"] for entry in coco["annotations"]]
    coco["annotations"][0]["keypoints"] = [1, 2, 2]
    with open(tmp_path / "labels" / "1.txt", "a") as file:
        file.write("0 .5 .5 .5 .5 .4 .4 2 .6 .6 2\n")
    for read, bad, cause in (
        (
            lambda: from_coco(coco, tmp_path),
            0,
            r"annotations\[0\] \(id 0\): its `keypoints` has 3 numbers.* 3 keypoints",
        ),
        (lambda: from_yolo(tmp_path), 1, r"1\.txt, line 2: 6 numbers follow the box.* 3 keypoints of 3"),
    ):
        with pytest.warns(UserWarning, match=cause):
            pipeline = read()
        with pytest.raises(DataError, match=cause):
            list(DataLoader(pipeline, 3))
        with pytest.warns(UserWarning, match="skipped"):
            [(_, targets)] = DataLoader(pipeline, 3, on_error="skip")
        others = points[:bad] + points[bad + 1 :]
        assert [target["keypoints"].flatten().round().tolist() for target in targets] == others


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("data.yaml", "kpt_shape: [3, 4]", "data.yaml: `kpt_shape` must"),
        ("data.yaml", "kpt_shape: [3, 3]\nflip_idx: [1, 2, 0]", "data.yaml: `flip_idx` must"),
        ("data.yaml", "kpt_shape: [4, 3]", r"0\.txt, line 1: 9 numbers follow the box"),
        ("labels/1.txt", "0 .5 .5 .5 .5 30 20 2 0 0 0 0 0 0", "line 1: its keypoints are not shares"),
    ],
)
def test_bad_pose_files(coco, tmp_path, file, text, cause):
    (tmp_path / file).write_text(text)
    with pytest.raises(DataError, match=cause):
        list(from_yolo(tmp_path))


def test_a_file_without_points_is_refused(coco, tmp_path):
    for entry in *coco["categories"], *coco["annotations"]:
        del entry["keypoints"]
    with pytest.raises(DataError, match="has no keypoints"):
        from_coco(coco, tmp_path)


def test_another_table_gives_its_landmarks_in_the_training_order(coco, tmp_path):
    pd.read_csv(tmp_path / "landmarks.csv").iloc[:, ::-1].to_csv(tmp_path / "val.csv", index=False)
    train = Pipeline(sources.ImageTable(tmp_path / "landmarks.csv", keypoints=True))
    val = Pipeline(sources.ImageTable(tmp_path / "val.csv", keypoints=True), fit_on=train.fitted)
    assert val[1][1][:, :2].tolist() == picture(1, 51, 62)[2][:, :2].tolist()


def test_landmarks_beside_a_label_with_gaps_flags_and_shares(coco, tmp_path):
    (file := tmp_path / "t.csv").write_text(
        "file,kind,x0,y0,v0,a,b\nimages/0.png,cat,.5,.5,2,.25,\nimages/0.png,dog,1,0,0,.25,.5"
    )
    options = {"target": "kind", "keypoints": ["x0", "y0", "a", "b"]}
    with pytest.raises(ConfigError, match="Set `relative`"):
        Pipeline(sources.ImageTable(file, **options))
    first, second = Pipeline(sources.ImageTable(file, relative=True, **options))
    assert first[0].shape[1:] == picture(0)[0].shape[:2] and (first[1], second[1]) == (0, 1)
    assert (first[2].tolist(), second[2].tolist()) == ([[32, 24, 2], [0, 0, 0]], [[0, 0, 0], [16, 24, 1]])
