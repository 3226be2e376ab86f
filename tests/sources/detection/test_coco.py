import copy
import json

import numpy as np
import pytest
from pycocotools import mask as reference_masks
from pycocotools.coco import COCO

from gpufeed import DataError, GpufeedError
from gpufeed.sources import Coco
from gpufeed.sources.detection.coco_masks import InstanceMasks
from tests.support.opened import damaged, opened, targets, write_image

# pycocotools' compiled part predates NumPy 2's `copy` argument.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

CLEAN = {
    "images": [
        {"id": 9, "file_name": "x/a.png", "width": 40, "height": 30},
        {"id": 4, "file_name": "b.png", "width": 40, "height": 30},
        {"id": 5, "file_name": "b.png"},
    ],
    "categories": [{"id": 7, "name": "ant"}, {"id": 2, "name": "zèbre"}, {"id": 3, "name": "unused"}],
    "annotations": [
        {"id": 1, "image_id": 4, "category_id": 7, "bbox": [1, 2, 10, 20], "segmentation": [[1, 2, 11, 2, 11, 22]]},
        {
            "id": 2,
            "image_id": 9,
            "category_id": 2,
            "bbox": [30, 5, 15.5, 5],
            "area": 12.5,
            "iscrowd": 1,
            "segmentation": {"size": [30, 40], "counts": [900, 30, 270]},
        },
    ],
}
EXPECTED = [([[30, 5, 40, 10]], ["zèbre"]), ([[1, 2, 11, 22]], ["ant"]), ([], [])]


@pytest.fixture
def coco(tmp_path):
    write_image(tmp_path / "x/a.png")
    write_image(tmp_path / "b.png")

    def read(content=CLEAN, fitted=None, **options):
        (tmp_path / "c.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return opened(Coco(tmp_path / "c.json", tmp_path, **options), fitted)

    return read


def edited(section, position, **changes):
    content = copy.deepcopy(CLEAN)
    content[section][position].update(changes)
    return content


def read_everything(samples):
    objects = samples.columns["target"]
    return targets(samples), [objects.mask(box, 30, 40) for box in range(len(objects.labels))]


def drawn(segmentation, height, width):
    masks = InstanceMasks(str)
    masks.append(segmentation)
    return masks(0, height, width)


def test_real_annotations_agree_with_pycocotools(real_data):
    reference = COCO(real_data / "coco/instances.json")
    samples = opened(Coco(real_data / "coco/instances.json", real_data / "coco/images", masks=True))
    objects = samples.columns["target"]
    assert objects.image_id.tolist() == reference.getImgIds()
    for row, (boxes, names) in enumerate(targets(samples)):
        image = reference.imgs[objects.image_id[row]]
        annotations = reference.imgToAnns[image["id"]]
        assert boxes == [[x, y, x + w, y + h] for x, y, w, h in (one["bbox"] for one in annotations)]
        assert names == [reference.cats[one["category_id"]]["name"] for one in annotations]
        for box, one in enumerate(annotations, objects.starts[row]):
            assert (objects.area[box], objects.iscrowd[box]) == (one["area"], one.get("iscrowd", 0))
            np.testing.assert_array_equal(objects.mask(box, image["height"], image["width"]), reference.annToMask(one))


def test_polygons_are_drawn_to_pycocotools_pixels():
    rng = np.random.default_rng(0)
    for _ in range(400):
        height, width = rng.integers(1, 60, 2).tolist()
        polygons = [
            (rng.uniform(-0.3, 1.3, (rng.integers(3, 9), 2)) * [width, height]).round(rng.integers(3)).ravel().tolist()
            for _ in range(rng.integers(1, 4))
        ]
        polygons[0] += polygons[0][-2:]
        expected = reference_masks.decode(reference_masks.merge(reference_masks.frPyObjects(polygons, height, width)))
        np.testing.assert_array_equal(drawn(polygons, height, width), expected, strict=True)


def test_a_line_among_the_polygons_is_not_taken_for_a_box():
    line, square = [1, 1, 8, 8], [2, 2, 6, 2, 6, 6, 2, 6]
    assert [drawn(polygons, 10, 12).sum() for polygons in ([line], [line, square], [square, []])] == [0, 16, 16]


@pytest.mark.parametrize("density", [0, 0.001, 0.05, 0.5, 1])
def test_run_lengths_that_pycocotools_wrote_are_read_back(density):
    mask = (np.random.default_rng(0).random((150, 210)) < density).astype(np.uint8)
    np.testing.assert_array_equal(drawn(reference_masks.encode(np.asfortranarray(mask)), 150, 210), mask)


def test_labels_follow_the_ids_order_and_everything_stays_with_its_box(coco):
    samples = coco(masks=True)
    objects = samples.columns["target"]
    found, masks = read_everything(samples)
    assert (found, samples.classes) == (EXPECTED, ("__background__", "zèbre", "unused", "ant"))
    assert (objects.area.tolist(), objects.iscrowd.tolist()) == ([12.5, 200], [1, 0])
    assert objects.image_id.tolist() == [9, 4, 5]
    assert np.flatnonzero(masks[0].all(axis=0)).tolist() == [30]
    assert objects.place(0).endswith("c.json, annotations[1] (id 2)")
    assert coco().columns["target"].mask is None


def test_original_ids_are_labels_on_request(coco):
    samples = coco(original_ids=True)
    assert samples.columns["target"].labels.tolist() == [2, 7]
    assert targets(samples) == EXPECTED
    with pytest.raises(DataError, match="0 is the background"):
        coco(json.dumps(CLEAN).replace('id": 7', 'id": 0').encode(), original_ids=True)


def test_validation_matches_classes_by_name(coco):
    renumbered = json.dumps(CLEAN).replace('id": 7', 'id": 0').encode()
    assert coco(renumbered, coco().fitted).columns["target"].labels.tolist() == [1, 3]
    with pytest.raises(DataError, match=r"annotations\[0\] \(id 1\): the class 'bee' does not occur"):
        coco(edited("categories", 0, name="bee"), coco().fitted)
    with pytest.raises(DataError, match="has the id 2 here, but the label 1"):
        coco(CLEAN, coco().fitted, original_ids=True)


def test_categories_with_one_name_stay_apart(coco):
    assert coco(edited("categories", 1, name="ant")).classes == ("__background__", "ant (2)", "unused", "ant (7)")


def test_a_dictionary_is_read_like_its_file(coco, tmp_path):
    assert targets(opened(Coco(CLEAN, tmp_path))) == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        *(json.dumps(CLEAN, ensure_ascii=False).encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")),
        edited("annotations", 0, image_id="4", category_id=7.0, bbox=["1", "2", "10", "20"], area=None, iscrowd=False),
        edited("categories", 1, name=" ze\u0300bre "),
        edited("images", 0, file_name="x\\a.png", width="40", height=30.0),
        json.dumps(CLEAN).replace('id": 9', 'id": "first"').encode(),
    ],
    ids=["bom", "utf-16", "utf-32", "numbers", "spelling", "backslash", "text id"],
)
def test_files_are_read_as_people_save_them(coco, content):
    assert targets(coco(content)) == EXPECTED


def test_empty_boxes_are_dropped_only_on_request(coco):
    content = edited("annotations", 0, bbox=[1, 2, 3, 0])
    with pytest.raises(DataError, match="`drop_empty: true`"):
        coco(content)
    samples = coco(content, drop_empty=True, masks=True)
    assert targets(samples) == [EXPECTED[0], ([], []), ([], [])]
    assert samples.columns["target"].mask(0, 30, 40).sum() == 30
    assert "1 boxes" in samples.notes[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bbox": [9, 2, -3, 4]}, "corners swapped"),
        ({"bbox": [40, 2, 3, 4]}, r"wholly outside .*a\.png"),
        ({"bbox": [1, 2, 3]}, r"`bbox` is \[1, 2, 3\]"),
        ({"bbox": "1234"}, "`bbox` is '1234'"),
        ({"bbox": [1, 2, 3, float("nan")]}, "finite"),
        ({"image_id": 77}, "nothing in `images` has that id"),
        ({"category_id": 77}, "nothing in `categories` has that id"),
        ({"area": "big"}, "`area` is 'big'"),
        ({"segmentation": []}, "no `segmentation`"),
        ({"segmentation": [[1, 2, 3, 4, 5]]}, "neither lists of x, y pairs"),
        ({"segmentation": [[1, 2, 3, 4, 5, 1e30]]}, "far outside"),
        ({"segmentation": {"size": [40, 30], "counts": [1200]}}, "is for 30×40 pixels"),
        ({"segmentation": {"size": [30, 40], "counts": [10**12]}}, "do not add up"),
        ({"segmentation": {"size": [30, 40], "counts": [600, 599]}}, "do not add up"),
        ({"segmentation": {"size": [30, 40], "counts": "34"}}, "do not add up"),
        ({"segmentation": {"size": [30, 40], "counts": "~"}}, "damaged `counts`"),
        ({"segmentation": {"size": [30, 40], "counts": "3o"}}, "damaged `counts`"),
        ({"segmentation": [[0, 0, 9e5, 0, 9e5, 9e5]]}, "longer than the limit"),
    ],
)
def test_bad_annotations_are_named(coco, changes, message):
    with pytest.raises(DataError, match=rf"c\.json, annotations\[1\] \(id 2\): .*{message}"):
        read_everything(coco(edited("annotations", 1, **changes), masks=True))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (edited("images", 1, id=9), r"images\[1\] \(id 9\): images\[0\] has the same id"),
        (edited("images", 0, width=80), r"images\[0\] \(id 9\): the annotation is for 80×30"),
        ({**CLEAN, "images": [{"id": key, "file_name": "gone.png"} for key in (4, 9)]}, "holds none"),
        (json.dumps(CLEAN).replace("annotations", "Annotations").encode(), "no list called `annotations`"),
        (CLEAN["annotations"], "a detector's results"),
        (b'{\n"images": [', "line 2, column 12: not valid JSON"),
        (b"[" * 200_000, "nest too deeply"),
    ],
    ids=lambda value: "",
)
def test_bad_files_are_named(coco, content, message):
    with pytest.raises(DataError, match=message):
        targets(coco(content))


@pytest.mark.filterwarnings("ignore:gpufeed")
def test_damage_gives_a_result_or_our_error(coco):
    odd = [
        None,
        True,
        -1,
        1.5,
        1e308,
        10**400,
        float("inf"),
        "",
        "x\0",
        "\ud800",
        [],
        [[]],
        [[[1, 2]]],
        {},
        {"size": 1},
    ]
    contents = list(damaged(json.dumps(CLEAN).encode(), 200))
    contents += [{**CLEAN, section: value} for section in CLEAN for value in odd]
    contents += [edited(section, 1, **{key: value}) for section in CLEAN for key in CLEAN[section][1] for value in odd]
    refused = 0
    for content in contents:
        try:
            read_everything(coco(content, masks=True))
        except GpufeedError:
            refused += 1
    assert 100 < refused < len(contents)
