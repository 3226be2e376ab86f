"""What holds for every detection source."""

import cv2
import numpy as np
import pandas as pd
import pytest

from gpufeed import DataError, sources
from tests.support.opened import opened, targets, write_image


def coco(folder, boxes, points=False, turn=0.0, **options):
    extra = {"keypoints": [5, 5, 2] if points else [], "attributes": {"occluded": False, "rotation": turn}}
    annotations = [{"image_id": 0, "category_id": 1, "bbox": [a, b, c - a, d - b], **extra} for a, b, c, d in boxes]
    content = {"images": [{"id": 0, "file_name": "a.png"}], "categories": [{"id": 1, "name": "cell"}]}
    return sources.Coco({**content, "annotations": annotations}, folder, **options)


def voc(folder, boxes, points=False, turn=0.0, **options):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    extra = "<keypoints><x1>5</x1></keypoints>" * points
    extra += f"<attributes><attribute><name>rotation</name><value>{turn}</value></attribute></attributes>"
    objects = (f"<object><name>cell</name>{extra}<bndbox>{corners.format(*box)}</bndbox></object>" for box in boxes)
    (folder / "a.xml").write_text(f"<annotation>{''.join(objects)}</annotation>")
    return sources.Voc(folder, folder, **options)


def yolo(folder, boxes, points=False, **options):
    extra = " .1 .1 2" * points
    lines = (f"0 {(a + c) / 80} {(b + d) / 60} {(c - a) / 40} {(d - b) / 30}{extra}\n" for a, b, c, d in boxes)
    (folder / "a.txt").write_text("".join(lines))
    return sources.Yolo(folder, folder, classes=["cell"], **options)


def csv(folder, boxes, points=False, **options):
    rows = "".join(f"a.png,cell,{','.join(map(str, box))},5\n" for box in boxes)
    (folder / "a.csv").write_text(f"file,class,xmin,ymin,xmax,ymax,{'keypoint_x' if points else 'score'}\n{rows}")
    return sources.DetectionCsv(folder / "a.csv", **options)


@pytest.fixture(params=[coco, voc, yolo, csv])
def read(request, tmp_path):
    write_image(tmp_path / "a.png")
    return lambda *boxes, **options: opened(request.param(tmp_path, boxes, **options))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("empty", [(5, 5, 5, 5), (5, 5, 9, 5), (20, 5, 20 + 1e-9, 9)])
def test_empty_boxes_are_refused_or_dropped(read, empty):
    with pytest.raises(DataError, match=r"is empty.*`drop_empty: true`"):
        read(empty, (2, 3, 10, 9))
    samples = read(empty, (2, 3, 10, 9), drop_empty=True)
    assert targets(samples) == [([[2, 3, 10, 9]], ["cell"])]
    assert "1 boxes without width or height are left out." in samples.notes
    assert targets(read(empty, drop_empty=True)) == [([], [])]


def test_dropping_empty_boxes_hides_no_other_fault(read):
    with pytest.raises(DataError, match="corners swapped"):
        read((9, 9, 5, 12), drop_empty=True)


def test_keypoints_that_are_left_out_are_mentioned(read):
    with pytest.warns(UserWarning, match="keypoints are left out"):
        samples = read((2, 3, 10, 9), points=True)
    assert targets(samples) == [([[2, 3, 10, 9]], ["cell"])]
    assert any("keypoints" in note for note in samples.notes)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("source", [coco, voc])
@pytest.mark.parametrize("turn", [32.5, 90, -20, 300, "45"])
def test_a_rotated_box_covers_its_object(source, turn, tmp_path):
    write_image(tmp_path / "a.png")
    corners = cv2.boxPoints(((20, 15), (20, 6), float(turn)))
    (((box,), _),) = targets(opened(source(tmp_path, [(10, 12, 30, 18)], turn=turn)))
    np.testing.assert_allclose(box, [*corners.min(axis=0), *corners.max(axis=0)], atol=1e-3)


@pytest.mark.parametrize("source", [coco, voc])
def test_a_rotation_changes_nothing_else(source, tmp_path):
    write_image(tmp_path / "a.png")
    for harmless in (0, 180.0, "upright", None):
        samples = opened(source(tmp_path, [(2, 3, 10, 9)], turn=harmless))
        assert (targets(samples)[0][0], samples.notes) == ([[2, 3, 10, 9]], ())
    with pytest.raises(DataError, match="corners swapped"):
        opened(source(tmp_path, [(10, 3, 2, 9)], turn=30))


@pytest.mark.parametrize(
    ("bbox", "segmentation"),
    [
        ([10, 12, 20, 6], [[10, 12, 30, 12, 30, 18, 10, 18]]),
        ([10, 12, 20, 6], [[17, 5, 23, 5, 23, 25, 17, 25]]),
        ([17, 5, 6, 20], {"size": [30, 40], "counts": [515, *[20, 10] * 5, 20, 515]}),
    ],
    ids=["the box again", "the turned outline", "a mask, from which the box was made"],
)
@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
def test_a_rotated_box_and_its_mask_agree(tmp_path, bbox, segmentation):
    write_image(tmp_path / "a.png")
    source = coco(tmp_path, [(0, 0, 1, 1)], turn=90, masks=True)
    source.path["annotations"][0].update(bbox=bbox, segmentation=segmentation)
    samples, expected = opened(source), np.zeros((30, 40))
    expected[5:25, 17:23] = 1
    assert targets(samples)[0][0] == [[17, 5, 23, 25]]
    np.testing.assert_array_equal(samples.columns["target"].mask(0, 30, 40), expected)
    source.path["annotations"][0]["bbox"] = [np.nan, *bbox[1:]]
    with pytest.raises(DataError, match="not four finite numbers"):
        opened(source)


def test_an_angle_in_a_table_is_refused_unless_it_is_zero(tmp_path):
    write_image(tmp_path / "a.png")
    frame = pd.DataFrame({"file": "a.png", "class": "u", "x1": 1, "y1": 1, "x2": 9, "y2": 5, "angle": [0, 0.5]})
    with pytest.raises(DataError, match=r"row 1 .*'angle': 0.5 may turn its box"):
        opened(sources.DetectionCsv(frame, tmp_path))
    assert targets(opened(sources.DetectionCsv(frame[:1], tmp_path))) == [([[1, 1, 9, 5]], ["u"])]
