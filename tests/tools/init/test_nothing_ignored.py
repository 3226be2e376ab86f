"""`gpufeed init` reads all the data, or names what it leaves out. If training would miss that, the status is 1."""

import gzip
import io
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest

import gpufeed
from tests.support import datasets as make
from tests.support.commands import run, write

pytestmark = pytest.mark.filterwarnings("ignore:gpufeed")

SPLIT, HELD, THREE = {"train": 6, "val": 2}, {"train": 18, "val": 2}, {"train": 6, "val": 2, "test": 3}


def photos(folder, count=20, prefix="i"):
    return [make.picture(folder / f"{stem}.jpg") for stem in make.stems(count, prefix)]


def lines(path, rows):
    return write(path, "".join(f"{row}\n" for row in rows))


def rows(count, start=0):
    return pd.DataFrame(
        {"a": np.arange(count) + start + 0.5, "b": np.arange(count) % 7 / 2, "label": list("uv" * count)[:count]}
    )


def save(data, **arrays):
    for name, array in arrays.items():
        (data / name).parent.mkdir(exist_ok=True)
        np.save(data / f"{name}.npy", array)


def shard(path, count, **parts):
    image = make.picture(path.parent.parent / "sample.png").read_bytes()
    with tarfile.open(path, "w") as archive:
        for at in range(count):
            for extension, content in {"png": image, **{key: text(at).encode() for key, text in parts.items()}}.items():
                member = tarfile.TarInfo(f"{at}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def yolo_sites(data, description, name="data.yaml"):
    for site, count in (("a", 6), ("b", 2), ("c", 3)):
        make.yolo(data / "labels" / site, data / "images" / site, count)
    write(data / name, description + "\nnames: {0: bat}")


def roboflow_yolo(data):
    for split, count in (("train", 6), ("valid", 2), ("test", 3)):
        make.yolo(data / split / "labels", data / split / "images", count, split)
    write(
        data / "data.yaml", "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 1\nnames: ['bat']"
    )
    write(data / "README.roboflow.txt", "exported")


def roboflow_tables(data, name, header, cells):
    for split, count in (("train", 6), ("valid", 2), ("test", 3)):
        files = photos(data / split, count, split)
        lines(data / split / name, [*header, *(f"{file.name},{cells(at)}" for at, file in enumerate(files))])


def darknet(data):
    make.yolo(data / "obj", data / "obj", 9)
    for name, part in {"train": slice(6), "valid": slice(6, 8)}.items():
        lines(data / f"{name}.txt", [f"build/data/obj/{stem}.jpg" for stem in make.stems(9)[part]])


def polygons(data):
    for file in photos(data / "images"):
        write(data / "labels" / f"{file.stem}.txt", "0 0.1 0.2 0.5 0.2 0.5 0.8 0.1 0.8\n")


def voc_year(folder, **sets):
    make.voc(folder / "Annotations", folder / "JPEGImages", 20)
    for name, part in sets.items():
        lines(folder / f"ImageSets/Main/{name}.txt", make.stems(20)[part])


def empty_box(data):
    make.voc(data / "xml", data / "images", 20)
    write(data / "xml/i03.xml", (data / "xml/i03.xml").read_text().replace("<xmax>32", "<xmax>8"))


def kaggle_images(data):
    train, test = photos(data / "train_images"), photos(data / "test_images", 5, "t")
    lines(data / "train.csv", ["id_code,diagnosis", *(f"{file.stem},{at % 2}" for at, file in enumerate(train))])
    lines(data / "test.csv", ["id_code", *(file.stem for file in test)])
    lines(data / "sample_submission.csv", ["id_code,diagnosis", *(f"{file.stem},0" for file in test)])


def listed_classes(data, text, name="labels.csv", count=20, prefix="i"):
    lines(data / name, [text(file, "ab"[at % 2]) for at, file in enumerate(photos(data / "images", count, prefix))])


def indexed_classes(data):
    files = [(split, file) for split, count in SPLIT.items() for file in make.classes(data / split, count)]
    lines(
        data / "birds.csv",
        ["filepaths,labels,data set", *(f"{f.relative_to(data)},{f.parent.name},{s}" for s, f in files)],
    )


def renamed_masks(images, masks, image, mask):
    for at in range(6):
        make.picture(images / image.format(at))
        make.mask(masks / mask.format(at))


def moved_coco(data):
    path = make.coco(data / "result.json", data / "images", 6)
    write(path, path.read_text().replace('"file_name": "', '"file_name": "upload/4/'))


def mushrooms(data):
    lines(data / "agaricus.data", [f"{'pe'[at % 2]},{'xbs'[at % 3]},{'ny'[at // 3 % 2]}" for at in range(20)])


def each(function, splits=SPLIT):
    return lambda data: [function(data, split, count) for split, count in splits.items()]


def both(*functions):
    return lambda data: [function(data) for function in functions]


#: What writes the data, the source's type, the samples of each split, and words that the output must have.
READ = {
    "roboflow yolo": (roboflow_yolo, "yolo", THREE, "bat"),
    "ultralytics sites": (
        lambda data: yolo_sites(
            data, "path: ../datasets/data\ntrain: images/a\nval: images/b\ntest: images/c", "bats.yaml"
        ),
        "yolo",
        THREE,
        "bat",
    ),
    "ultralytics on another machine": (
        lambda data: yolo_sites(data, "train: C:\\sets\\images\\a\nval: /content/x/images/b\ntest:"),
        "yolo",
        SPLIT,
        "images/c",
    ),
    "ultralytics with train as val": (
        lambda data: yolo_sites(data, "train: images/a\nval: images/a"),
        "yolo",
        {"train": 5, "val": 1},
        "training data again",
    ),
    "ultralytics without its test": (
        both(roboflow_yolo, lambda data: shutil.rmtree(data / "test")),
        "yolo",
        SPLIT,
        "not there",
    ),
    "ultralytics with an unlabelled test": (
        both(roboflow_yolo, lambda data: shutil.rmtree(data / "test/labels")),
        "yolo",
        SPLIT,
        "no labels",
    ),
    "ultralytics with several folders": (
        lambda data: yolo_sites(data, "train: [images/a, images/c]\nval: [images/b]"),
        "yolo",
        {"train": 9, "val": 2},
        "bat",
    ),
    "ultralytics with lists": (
        both(darknet, lambda data: write(data / "data.yaml", "train: train.txt\nval: valid.txt\nnames: [bat]")),
        "yolo",
        SPLIT,
        "bat",
    ),
    "darknet": (darknet, "yolo", SPLIT, "i08.jpg"),
    "yolo polygons": (polygons, "yolo", HELD, "upright"),
    "one label folder for two splits": (
        each(lambda data, split, n: make.yolo(data / "labels", data / "images" / split, n, split)),
        "yolo",
        SPLIT,
        "",
    ),
    "roboflow csv": (
        lambda data: roboflow_tables(
            data, "_annotations.csv", ["filename,class,xmin,ymin,xmax,ymax"], lambda at: "cat,1,2,8,9"
        ),
        "detection_csv",
        THREE,
        "xyxy",
    ),
    "roboflow retinanet": (
        lambda data: roboflow_tables(data, "_annotations.csv", [], lambda at: "1,2,8,9,cat"),
        "detection_csv",
        THREE,
        "cat",
    ),
    "roboflow multi-label": (
        lambda data: roboflow_tables(data, "_classes.csv", ["filename, a, b"], lambda at: f" {at % 2}, 1"),
        "image_table",
        THREE,
        "multi_label",
    ),
    "voc with trainval": (
        lambda data: voc_year(data, trainval=slice(10), test=slice(10, 13)),
        "voc",
        {"train": 9, "val": 1, "test": 3},
        "own lists",
    ),
    "voc with an empty box": (empty_box, "voc", HELD, "drop_empty"),
    "coco with captions": (
        both(
            lambda data: make.coco(data / "instances.json", data / "images", 20),
            lambda data: shutil.copy(data / "instances.json", data / "keypoints.json"),
        ),
        "coco",
        HELD,
        "keypoints.json",
    ),
    "kaggle images": (kaggle_images, "image_table", HELD, "sample_submission.csv"),
    "no header": (
        lambda data: listed_classes(data, lambda file, name: f"{file.name},{name}"),
        "image_table",
        HELD,
        "header",
    ),
    "no header or extension": (
        lambda data: listed_classes(data, lambda file, name: f"{file.stem};{name}"),
        "image_table",
        HELD,
        "header",
    ),
    "caffe lists": (
        each(
            lambda data, split, n: listed_classes(
                data, lambda file, name: f"images/{file.name} {ord(name) % 2}", f"{split}.txt", n, split
            )
        ),
        "image_table",
        SPLIT,
        "delimiter",
    ),
    "an index of class folders": (indexed_classes, "image_folder", SPLIT, "birds.csv"),
    "test images in one folder": (
        both(each(lambda data, split, n: make.classes(data / split, n)), lambda data: photos(data / "test/unknown", 3)),
        "image_folder",
        SPLIT,
        "test",
    ),
    "images to predict": (
        lambda data: (make.classes(data / "train", 20), photos(data / "other", 5)),
        "image_folder",
        HELD,
        "5 images in data/other",
    ),
    "unpacked twice": (
        both(
            each(lambda data, split, n: make.classes(data / split, n)),
            lambda data: shutil.copytree(data / "train", data / "copy/train"),
        ),
        "image_folder",
        SPLIT,
        "copies",
    ),
    "camvid": (
        each(lambda data, split, n: make.segmentation(data / split, data / f"{split}_labels", n, suffix="_L")),
        "segmentation",
        SPLIT,
        "",
    ),
    "mmsegmentation": (
        each(lambda data, split, n: make.segmentation(data / "img_dir" / split, data / "ann_dir" / split, n)),
        "segmentation",
        SPLIT,
        "",
    ),
    "masks in a folder of any name": (
        lambda data: make.segmentation(data / "x", data / "y", 20),
        "segmentation",
        HELD,
        "",
    ),
    "masks beside a table": (
        lambda data: (
            make.segmentation(data / "images", data / "masks", 20),
            lines(data / "depths.csv", ["id,z", *(f"{stem},5" for stem in make.stems(20))]),
        ),
        "segmentation",
        HELD,
        "depths.csv",
    ),
    "shards in several folders": (
        lambda data: [make.shard(data / part / "0.tar", 10) for part in "ab"],
        "webdataset",
        HELD,
        "",
    ),
    "shards of splits in several folders": (
        each(lambda data, split, n: [make.shard(data / part / f"{split}.tar", n // 2) for part in "ab"]),
        "webdataset",
        SPLIT,
        "",
    ),
    "shards with another label": (
        lambda data: shard(data / "0.tar", 20, label=lambda at: "ab"[at % 2], txt=str),
        "webdataset",
        HELD,
        ".txt",
    ),
    "words without a header": (mushrooms, "table", HELD, "header"),
    "a gap in the first row": (
        lambda data: lines(data / "t.csv", [f"{at}.5,{at or '?'},{at % 2}" for at in range(20)]),
        "table",
        HELD,
        "header",
    ),
    "years for names": (
        lambda data: lines(data / "t.csv", ["kind,2019,2020", *(f"{'ab'[at % 2]},{at}.5,{at}.25" for at in range(20))]),
        "table",
        HELD,
        "'2020'",
    ),
    "a constant last column": (
        lambda data: listed_classes(data, lambda file, name: f"{file.name},{name},checked"),
        "image_table",
        HELD,
        "'a', 'b'",
    ),
    "spaces": (
        lambda data: lines(data / "t.data", [f" {at}.5   {at}.25 {at % 2}" for at in range(20)]),
        "table",
        HELD,
        "delimiter",
    ),
    "classes that are mostly numbers": (
        lambda data: lines(data / "t.csv", ["x,rank", *(f"{at}.5,{'234K'[at % 4]}" for at in range(20))]),
        "table",
        HELD,
        "'K'",
    ),
    "splits beside their whole": (
        each(lambda data, split, n: rows(n).to_csv(data / f"{split}.csv"), {**SPLIT, "all": 8}),
        "table",
        SPLIT,
        "all.csv",
    ),
    "arrays beside their mean": (
        lambda data: save(data, x=np.ones((20, 3)), y=np.ones(20), mean=np.ones(3)),
        "arrays",
        HELD,
        "mean.npy",
    ),
}


@pytest.mark.parametrize("layout", READ)
def test_it_is_read_whole(data, layout):
    fill, kind, samples, words = READ[layout]
    fill(data)
    result = run("init", "data")
    assert result.status == 0, result.out + result.err
    assert f"the type {kind}," in result.out and words in result.out
    assert all(f"{split} with {count} sample" in result.out for split, count in samples.items()), result.out
    assert result.out.splitlines()[0].count(" with ") == len(samples)
    assert len(gpufeed.load("pipeline.yaml").dataset[0]) == 2


def classes_and_lists(data):
    files = make.classes(data / "images", 20)
    for split, part in {"train": files[:14], "test": files[14:]}.items():
        lines(data / f"meta/{split}.txt", [f"{file.parent.name}/{file.stem}" for file in part])


def compressed_shard(data):
    make.shard(data / "0.tar", 20)
    (data / "1.tar.gz").write_bytes(gzip.compress((data / "0.tar").read_bytes()))


def sidecars(data, extension, text):
    for file in photos(data / "images"):
        write(file.with_suffix(extension), text)


def unknown_test_class(data):
    make.classes(data / "train", 6)
    make.classes(data / "test", 2, ["cat", "owl"])


#: What writes the data, and words that the error must have.
MISSED = {
    "a second coco file": (lambda data: [make.coco(data / f"{part}.json", data / part, 6) for part in "ab"], "b.json"),
    "coco with other folders": (moved_coco, "holds none of the annotated images"),
    "a damaged data.yaml": (lambda data: yolo_sites(data, "train: images/a\n\tval: images/b"), "not valid YAML"),
    "a damaged table of labels": (lambda data: listed_classes(data, lambda file, name: f"{file.name},{name}\0"), "NUL"),
    "a word in a first row of numbers": (
        lambda data: lines(data / "t.csv", [f"{at or 'about 0'}.5,{at}.25,{'ab'[at % 2]}" for at in range(20)]),
        "'about 0.5'",
    ),
    "labelme": (lambda data: sidecars(data, ".json", '{"shapes": []}'), "20 .json files"),
    "boxes in pixels with names": (lambda data: sidecars(data, ".txt", "Car 0 0 1.5 8 12 32 36"), "20 .txt files"),
    "matlab labels": (
        lambda data: (photos(data / "jpg"), write(data / "imagelabels.mat", "MATLAB")),
        "imagelabels.mat",
    ),
    "run lengths": (
        lambda data: lines(
            data / "t.csv",
            ["ImageId,EncodedPixels", *(f"{file.name},{at} 3 90 4" for at, file in enumerate(photos(data / "images")))],
        ),
        "EncodedPixels",
    ),
    "boxes under other names": (
        lambda data: lines(
            data / "t.csv",
            ["file,p,q,r,s", *(f"{file.name},{at},2,30,40" for file in photos(data / "images") for at in (1, 2))],
        ),
        "may be boxes",
    ),
    "a second table of boxes": (
        lambda data: [make.detection_csv(data / f"{part}.csv", data / "images", 6) for part in "ab"],
        "b.csv",
    ),
    "a table with other folders": (
        lambda data: listed_classes(data, lambda file, name: f"/content/{file.name},{name}"),
        "remove the folders",
    ),
    "two years of voc": (
        lambda data: [voc_year(data / year, train=slice(6), val=slice(6, 8)) for year in ("VOC2007", "VOC2012")],
        "VOC2007",
    ),
    "lists beside class folders": (classes_and_lists, "train.txt"),
    "splits within classes": (
        each(lambda data, split, n: [photos(data / name / split, n) for name in ("cat", "dog")]),
        "train and val",
    ),
    "further class folders": (
        both(each(lambda data, split, n: make.classes(data / split, n)), lambda data: make.classes(data / "extra", 6)),
        "data/extra",
    ),
    "a labelled test that fails": (unknown_test_class, "'owl'"),
    "figures beside a table": (
        lambda data: (make.classes(data / "plots", 4), rows(20).to_csv(data / "train.csv")),
        "train.csv",
    ),
    "cityscapes": (
        each(
            lambda data, split, n: renamed_masks(
                data / "leftImg8bit" / split / "ulm",
                data / "gtFine" / split / "ulm",
                "ulm_{}_leftImg8bit.png",
                "ulm_{}_gtFine_labelIds.png",
            )
        ),
        "looks like a mask",
    ),
    "masks with a prefix": (lambda data: renamed_masks(data, data, "img_{}.png", "mask_{}.png"), "looks like a mask"),
    "a folder for each case": (
        lambda data: renamed_masks(data, data, "case{}/image.png", "case{}/mask.png"),
        "looks like a mask",
    ),
    "a compressed shard": (compressed_shard, "1.tar.gz"),
    "shards with unknown parts": (lambda data: shard(data / "0.tar", 20, breed=lambda at: "ab"[at % 2]), "--target"),
    "table parts without numbers": (lambda data: [rows(20).to_csv(data / f"{at}.csv") for at in "ab"], "b.csv"),
    "versions of a table": (lambda data: [rows(20).to_csv(data / f"t_v{at}.csv") for at in range(14)], "t_v9"),
    "table parts that differ": (
        lambda data: [rows(20).iloc[:, at:].to_parquet(data / f"part-{at}.parquet") for at in range(2)],
        "part-1.parquet: its columns differ",
    ),
    "targets in their own table": (
        lambda data: (
            rows(20)[["a", "b"]].to_csv(data / "X_train.csv"),
            rows(20)["label"].to_csv(data / "y_train.csv"),
        ),
        "y_train.csv",
    ),
    "a typing error among numbers": (lambda data: rows(20).assign(a=[*range(19), "1O"]).to_csv(data / "t.csv"), "'1O'"),
    "array parts in folders": (
        lambda data: save(data, **{"a/x": np.ones((20, 3)), "b/x": np.ones((20, 3))}),
        "b/x.npy",
    ),
    "numbered array parts": (lambda data: save(data, x_0=np.ones((20, 3)), x_1=np.ones((20, 3))), "x_1.npy"),
    "a shorter array part": (lambda data: save(data, x=np.ones((20, 3)), more=np.ones((9, 3))), "more.npy"),
    "labels as strings": (lambda data: save(data, x=np.ones((20, 3)), y=np.array(list("ab" * 10))), "y.npy"),
    "labels beside an array": (
        lambda data: (save(data, x=np.ones((20, 3))), rows(20).to_csv(data / "labels.csv")),
        "labels.csv",
    ),
}


@pytest.mark.parametrize("layout", MISSED)
def test_what_training_would_miss_is_an_error(data, layout):
    fill, words = MISSED[layout]
    fill(data)
    result = run("init", "data")
    assert result.status == 1 and words in result.err, result.out + result.err


def test_it_says_what_it_used_guessed_and_left_out(data):
    table = rows(20).assign(RowId=range(20))
    table.to_csv(data / "train.csv", index=False)
    table.drop(columns="label").to_csv(data / "test.csv", index=False)
    text, found = run("init", "data").out, run("init", "data", "--json", "--out", "again.yaml").json
    assert found["used"] == ["train: data/train.csv", "val: 10% of train, held out", "classes: 'u', 'v'"]
    assert found["guessed"][0].startswith("target: label  # a guess")
    assert [(one["what"], one["serious"]) for one in found["left_out"]] == [
        ("the column 'RowId'", False),
        ("the test split, data/test.csv", False),
    ]
    assert all(line in text for line in (*found["used"], *found["guessed"], "test.csv: it has no labels."))
    assert "# Left out: the column 'RowId'" in (data.parent / "pipeline.yaml").read_text()


@pytest.mark.parametrize(
    ("fill", "target", "expected"),
    [
        (lambda data: rows(20).to_csv(data / "t.csv"), ["A"], [0.5]),
        (lambda data: rows(20).to_csv(data / "t.csv"), ["a", "b"], [0.5, 0]),
        (lambda data: save(data, a=np.arange(20) + 7, b=np.ones((20, 3))), ["a"], 7),
        (lambda data: shard(data / "0.tar", 20, breed=lambda at: "ba"[at % 2]), ["breed"], 1),
        (
            lambda data: lines(
                data / "t.csv",
                ["file,age,label", *(f"{file.name},{at}.5,a" for at, file in enumerate(photos(data / "x")))],
            ),
            ["age"],
            [0.5],
        ),
    ],
)
def test_the_target_can_be_named(data, fill, target, expected):
    fill(data)
    result = run("init", "data", *(word for name in target for word in ("--target", name)))
    assert result.status == 0 and "target:" not in result.out.partition("Guessed")[2], result.out + result.err
    assert expected in [gpufeed.load("pipeline.yaml", split).dataset[0][-1].tolist() for split in ("train", "val")]


@pytest.mark.parametrize(
    ("fill", "words"),
    [
        (lambda data: rows(20).to_csv(data / "t.csv"), "Did you mean 'label'?"),
        (lambda data: save(data, x=np.ones(9), label=np.ones(9)), "Did you mean 'label'?"),
        (lambda data: shard(data / "0.tar", 4, label=str), "Did you mean 'label'?"),
        (lambda data: make.classes(data, 4), "Remove it"),
    ],
)
def test_a_wrong_target_is_refused_before_anything_is_written(data, fill, words):
    fill(data)
    result = run("init", "data", "--target", "lable")
    assert (result.status, words in result.err, (data.parent / "pipeline.yaml").exists()) == (2, True, False)


def test_another_annotation_can_be_chosen_as_the_output_says(data):
    make.voc(data / "Annotations", data / "JPEGImages", 20)
    for stem in make.stems(20):
        make.mask(data / "SegmentationClass" / f"{stem}.png")
    assert "give their folder as DATA" in run("init", "data").out
    found = run("init", "data/SegmentationClass", "--out", "masks.yaml", "--json").json
    assert (found["type"], found["samples"], found["error"]) == ("segmentation", HELD, None)
