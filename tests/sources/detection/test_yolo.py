import numpy as np
import pytest
import torch
from torchvision.ops import box_convert

from gpufeed import DataError, GpufeedError
from gpufeed.sources import Yolo
from tests.support.opened import damaged, opened, targets, write_image

CLEAN = "2 0.5 0.5 0.25 0.2\n0 0.25 0.75 0.1 0.3\n"


@pytest.fixture
def yolo(tmp_path):
    write_image(tmp_path / "set/images/train/a.png")
    write_image(tmp_path / "set/images/train/b.png")
    (tmp_path / "set/labels/train").mkdir(parents=True)

    def read(text=CLEAN, fitted=None, **options):
        (tmp_path / "set/labels/train/a.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return opened(Yolo(tmp_path / "set/labels/train", tmp_path / "set/images/train", **options), fitted)

    return read


def test_boxes_are_torchvisions_conversion_and_labels_count_from_one(yolo):
    samples = yolo()
    shares = torch.from_numpy(np.loadtxt(CLEAN.splitlines())[:, 1:])
    (boxes, names), unlabelled = targets(samples)
    np.testing.assert_allclose(boxes, box_convert(shares, "cxcywh", "xyxy").numpy() * [40, 30, 40, 30], atol=1e-4)
    assert (names, samples.columns["target"].labels.tolist()) == (["2", "0"], [3, 1])
    assert unlabelled == ([], [])
    assert "b.png" in samples.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", " \r\n\r\n").replace(" ", "\t"),
        "# by a script\n" + CLEAN.replace("2 0.5", "2.0 5e-1").rstrip(),
    ],
    ids=["bom", "utf-16", "whitespace", "numbers"],
)
def test_files_are_read_as_people_save_them(yolo, text):
    assert targets(yolo(text)) == targets(yolo())


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("labels/train/classes.txt", "no\r\nb\r\ntraffic light\r\n\r\n"),
        ("data.yaml", "nc: 3\nnames: [no, b, traffic light]"),
        ("data.yaml", "names:\n  2: traffic light\n  0: no\n  1: b"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_class_names_are_found_where_exports_put_them(yolo, tmp_path, file, text):
    (tmp_path / "set" / file).write_bytes(text.encode())
    assert yolo().classes == ("__background__", "no", "b", "traffic light")
    assert yolo(classes=["x", "y", "x"]).classes == ("__background__", "x (0)", "y", "x (2)")


def test_a_named_file_of_classes_must_have_some(yolo, tmp_path):
    levels = "".join(f"a{level + 1}: &a{level + 1} [{f'*a{level}, ' * 9}]\n" for level in range(30))
    (tmp_path / "names.yaml").write_text(f"a0: &a0 x\n{levels}names: *a30")
    with pytest.raises(DataError, match="names no classes"):
        yolo(classes_file=tmp_path / "names.yaml")


def test_folders_with_the_same_names_are_not_mixed_up(tmp_path):
    for name in ("one/0.png", "two/0.png"):
        write_image(tmp_path / name)
    (tmp_path / "two/0.txt").write_text(CLEAN)
    assert [len(boxes) for boxes, _ in targets(opened(Yolo(tmp_path, tmp_path)))] == [0, 2]


def test_a_label_in_another_images_folder_is_not_borrowed(tmp_path):
    for name in ("one/0.png", "two/1.png"):
        write_image(tmp_path / name)
    for name in ("two/0.txt", "two/1.txt"):
        (tmp_path / name).write_text(CLEAN)
    with pytest.warns(UserWarning, match="have no image"):
        assert [len(boxes) for boxes, _ in targets(opened(Yolo(tmp_path, tmp_path)))] == [0, 2]


def test_labels_without_an_image_are_not_dropped_in_silence(yolo, tmp_path):
    (tmp_path / "set/labels/train/lost.txt").write_text(CLEAN)
    with pytest.warns(UserWarning, match=r"lost\.txt"):
        yolo()
    (tmp_path / "set/images/train/a.png").unlink()
    with pytest.raises(DataError, match="No image has a label file"):
        yolo()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 20 15 40 30", "not shares"),
        ("0 0.5 nan 0.1 0.1", "not shares"),
        ("0 0.5 0.5 -0.1 0.1", "corners swapped"),
        ("0 0.5 0.5 0 0.1", "is empty"),
        ("0 1.5 0.5 0.1 0.1", "wholly outside"),
        ("0 0.5 0.5 0.1 0.1 0.93", "Remove the score"),
        ("0 0.1 0.1 0.5 0.1 0.5 0.5 0.93", "not a polygon's pairs"),
        ("0 0.1 0.1 0.5 0.1 nan 0.5", "not shares"),
        ("0 10 10 50 10 50 50", "not shares"),
        ("0 0,5 0,5 0,1 0,1", "not five numbers"),
        ("-1 0.5 0.5 0.1 0.1", "the class -1"),
        ("3 0.5 0.5 0.1 0.1", "the class 3 is not a whole number from 0 to 2"),
    ],
)
def test_bad_lines_are_named(yolo, line, message):
    with pytest.raises(DataError, match=rf"a\.txt, line 4: .*{message}"):
        yolo(f"{CLEAN}\n{line}", classes=["a", "b", "c"])


def test_an_unknown_class_in_validation_is_named(yolo):
    with pytest.raises(DataError, match=r"a\.txt, line 1: the class '5' does not occur"):
        yolo("5 0.5 0.5 0.1 0.1", yolo().fitted)


def test_damage_gives_a_result_or_our_error(yolo):
    refused = 0
    for data in damaged(CLEAN.encode(), 300):
        try:
            targets(yolo(data))
        except GpufeedError:
            refused += 1
    assert 50 < refused < 300


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "boxes"),
    [
        ("0 .1 .2 .5 .2 .3 .8", [[4, 6, 20, 24]]),
        ("0 .5 .5 .6 .4 .7 .5 .6 .6", [[20, 12, 28, 18]]),
        (
            "0 .5 .5 .6 .5 .6 .6\n0 .5 .5 .5 .5\n0 0 0 1 0 1 .5 1 1 0 1",
            [[20, 15, 24, 18], [10, 7.5, 30, 22.5], [0, 0, 40, 30]],
        ),
    ],
    ids=["triangle", "oriented box", "mixed"],
)
def test_polygons_give_their_upright_boxes(yolo, text, boxes):
    samples = yolo(text)
    assert targets(samples)[0][0] == boxes
    assert "upright boxes" in samples.notes[-1]


def test_keypoints_are_not_taken_for_a_polygon(yolo, tmp_path):
    box, flagged, bare = [[10, 7.5, 30, 22.5]], "0 .5 .5 .5 .5 .4 .4 2 0 0 0", "0 .5 .5 .5 .5 .4 .4 .6 .7 0 0"
    with pytest.warns(UserWarning, match=r"a\.txt, line 1: keypoints are left out"):
        assert targets(yolo(flagged))[0][0] == box
    with pytest.raises(GpufeedError, match="Set `long_lines`"):
        yolo(bare)
    assert targets(yolo(bare, long_lines="keypoints"))[0][0] == box
    assert targets(yolo(bare, long_lines="polygons"))[0][0] == [[0, 0, 24, 21]]
    (tmp_path / "set/data.yaml").write_text("names: [hand]\nkpt_shape: [3, 2]\n")
    with pytest.warns(UserWarning, match="keypoints are left out"):
        assert targets(yolo(bare))[0][0] == box


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("names:\n\t0: a", "not valid YAML on line 2"),
        ("names: {0: a, 2: c}", "without a gap"),
        ("names: [a, '', c]", "without a gap"),
    ],
)
def test_a_broken_yaml_file_is_not_passed_over_in_silence(yolo, tmp_path, text, words):
    (tmp_path / "set/data.yaml").write_text(text)
    with pytest.warns(UserWarning, match=words):
        assert yolo().classes[1:] == ("0", "1", "2")
    with pytest.raises(DataError, match=words):
        yolo(classes_file=tmp_path / "set/data.yaml")
