import re
import warnings

import numpy as np
import pandas as pd
import pytest

from gpufeed import DataError, GpufeedError
from gpufeed.sources import DetectionCsv
from tests.support.opened import damaged, opened, targets, write_image

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
SIZED = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
ROWS = "b.png,dog,2,3,12,9\na.png,,,,,\nb.png,cat,10,0,30,15\n"
EXPECTED = [([[2, 3, 12, 9], [10, 0, 30, 15]], ["dog", "cat"]), ([], [])]


@pytest.fixture
def table(tmp_path):
    for name in "a.png", "b.png":
        write_image(tmp_path / name, height=30, width=40)

    def table(text, **options):
        (tmp_path / "boxes.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return DetectionCsv(tmp_path / "boxes.csv", **options)

    return table


def test_raccoon_matches_pandas(real_data):
    samples = opened(DetectionCsv(real_data / "raccoon/labels.csv", real_data / "raccoon/images"))
    groups = list(pd.read_csv(real_data / "raccoon/labels.csv").groupby("filename", sort=False))
    assert samples.classes == ("__background__", "raccoon") and len(samples) == len(groups) == 80
    for row, ((name, group), (boxes, _)) in enumerate(zip(groups, targets(samples), strict=True)):
        assert samples.columns["image"].files.name(row).endswith(name)
        assert boxes == group[["xmin", "ymin", "xmax", "ymax"]].to_numpy().tolist()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (HEADER + ROWS, {}),
        (HEADER + ROWS.replace("a.png,,", "a.png,No finding,").replace("b.png,cat", ".\\b.png,cat"), {}),
        ("Image;Label;X_Min;Y_Min;X_Max;Y_Max\n" + ROWS.replace(",", ";").replace(";12;", ";12,0;"), {}),
        ("f,c,l,t,r,b\n" + ROWS, {"file": "f", "label": "c", "box": ["l", "t", "r", "b"]}),
        ("file,class,x,y,width,height\nb.png,dog,2,3,10,6\na.png,,,,,\nb.png,cat,10,0,20,15\n", {"box_format": "xywh"}),
        ("file,class,cx,cy,w,h\nb.png,dog,7,6,10,6\na.png,,,,,\nb.png,cat,20,7.5,20,15\n", {"box_format": "cxcywh"}),
        (HEADER + "b.png,dog,.05,.1,.3,.3\na.png,,,,,\nb.png,cat,.25,0,.75,.5\n", {"relative": True}),
        ('id,class,bbox\nb,dog,"[2, 3, 12, 9]"\na,,[]\nb,cat,10 0 30 15\n', {"box": "bbox"}),
        (SIZED + "b.png,40,30,dog,2,3,12,9\na.png,,,,,,,\nb.png,40,30,cat,10,0,30,15\n", {}),
        (SIZED + "b.png,10,6,dog,2,3,12,9\na.png,,,,,,,\nb.png,20,15,cat,10,0,30,15\n", {}),
        (SIZED + "b.png,1,1,dog,2,3,12,9\na.png,,,,,,,\nb.png,1,1,cat,10,0,30,15\n", {"size": False}),
    ],
)
def test_each_way_of_writing_boxes_gives_the_same(table, text, options):
    samples = opened(table(text, **options))
    assert targets(samples) == EXPECTED
    assert samples.classes == ("__background__", "cat", "dog")


def test_a_frame_may_hold_each_box_as_a_list(table, tmp_path):
    boxes = [[2, 3, 12, 9], None, [10, 0, 30, 15]]
    frame = pd.DataFrame({"file": ["b.png", "a.png", "b.png"], "class": ["dog", None, "cat"], "bbox": boxes})
    assert targets(opened(DetectionCsv(frame, tmp_path, box="bbox"))) == EXPECTED


def test_a_bare_file_name_is_an_image_without_objects(table):
    with pytest.warns(UserWarning, match="end early.*row 3"):
        assert targets(opened(table(HEADER + ROWS.replace(",,,,,", "")))) == EXPECTED


def test_numbered_classes_start_at_one_in_numeric_order(table):
    samples = opened(table(HEADER + "a.png,10,1,1,5,5\na.png,0,1,1,5,5\na.png,9,1,1,5,5\n"))
    assert samples.columns["target"].labels.tolist() == [3, 1, 2]


def test_boxes_need_no_class_column(table):
    assert targets(opened(table("file,x1,y1,x2,y2\na.png,1,2,3,4\n", label=False))) == [([[1, 2, 3, 4]], ["object"])]


def test_a_box_that_overhangs_is_clipped(table):
    assert targets(opened(table(SIZED + "a.png,40,30,cat,-5,2,50,31\n")))[0][0] == [[0, 2, 40, 30]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            HEADER + ROWS + "\na.png,cat,9,1,3,5\n",
            "row 6: the box with the corners [9, 1, 3, 5] has its corners swapped",
        ),
        (HEADER + ROWS + "a.png,cat,50,1,60,5\n", "row 5: the box [50.0, 1.0, 60.0, 5.0] lies wholly outside"),
        (HEADER + "a.png,cat,1,1,,5\n", "row 2, column 'xmax': the value is missing, so the box is incomplete"),
        (HEADER + "a.png,,1,1,5,5\n", "row 2, column 'class': the value is missing"),
        (HEADER + ",cat,1,1,5,5\n", "row 2, column 'filename': the value is missing"),
        (HEADER + "a.png,cat,.1,.1,.5,.5\n", "Set `relative` to true"),
        (SIZED + "a.png,80,60,cat,1,1,5,5\n", "row 2: the annotation is for 80×60 pixels"),
        (
            SIZED + "a.png,40,30,cat,1,1,5,5\na.png,41,30,cat,1,1,5,5\n",
            "row 3, column 'width': '41' differs from the 40",
        ),
        ("file,class,x,y,w,h\na.png,cat,1,1,5,5\n", "`box_format` to xyxy, xywh or cxcywh"),
    ],
)
def test_bad_rows_are_named(table, text, words):
    with pytest.raises(GpufeedError, match=re.escape(words)) as caught:
        targets(opened(table(text)))
    assert "boxes.csv" in str(caught.value)


def test_declared_sizes_show_a_stray_box_before_any_image_is_read(table):
    with pytest.raises(DataError, match=r"row 2: .* wholly outside"):
        opened(table(SIZED + "a.png,40,30,cat,45,1,50,5\n"))


def test_validation_has_the_labels_of_training(table):
    fitted = opened(table(HEADER + ROWS)).fitted
    assert opened(table(HEADER + "a.png,dog,1,1,5,5\n"), fitted).columns["target"].labels.tolist() == [2]
    with pytest.raises(DataError, match=r"boxes\.csv, row 3, column 'class': the class 'dogs' .* Did you mean 'dog'"):
        opened(table(HEADER + "a.png,dog,1,1,5,5\na.png,dogs,1,1,5,5\n"), fitted)


def test_a_fraction_goes_by_image(table):
    samples = opened(table(HEADER + ROWS), split=lambda length, classes: np.arange(length)[1:])
    assert (samples.length, samples.rows.tolist()) == (2, [1])


@pytest.mark.filterwarnings("error")
def test_random_damage_gives_boxes_or_our_error(table):
    original, refused = (SIZED + "a.png,40,30,dog,2,3,12,9\nb.png,40,30,cat,10,0,30,15\n" * 3).encode(), 0
    for data in damaged(original, 250):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "gpufeed")
                found = targets(opened(table(data)))
        except GpufeedError:
            refused += 1
        else:
            assert all(0 <= x1 < x2 <= 40 and 0 <= y1 < y2 <= 30 for boxes, _ in found for x1, y1, x2, y2 in boxes)
    assert 0 < refused < 250
