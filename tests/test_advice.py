"""Make the common mistakes, and follow each fix that the message offers, to the letter.

The doctor's fixes are followed in tests/tools/doctor/test_workloads.py and in the first guide.
"""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from ruamel.yaml import YAML
from torchvision import transforms
from torchvision.datasets import ImageFolder

import gpufeed
from gpufeed import DataLoader, Pipeline, sources
from gpufeed import transforms as T
from tests.support import datasets
from tests.support.commands import run, write, write_pipeline

NAN, BOX = float("nan"), ["xmin", "ymin", "xmax", "ymax"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def advises(words):
    with pytest.raises(gpufeed.GpufeedError, match=re.escape(words)) as caught:
        yield caught


def batch(source, *steps, **arguments):
    (whole,) = DataLoader(Pipeline(source, steps), 100, device="cpu", **arguments)
    return whole


def setting(text):
    """Settings as the message tells you to type them."""
    return YAML(typ="safe").load(f"{{{text}}}")


@pytest.mark.parametrize(
    ("text", "words", "fix", "features"),
    [
        ("a,b\nx,1\ny,2", "in `categorical` to encode it", "categorical: a", [[1, 0, 1], [0, 1, 2]]),
        ("a,b\nx,1\ny,2", "in `drop` to leave it out", "drop: a", [[1], [2]]),
        ("a,b\n1,5\n,6\n3,7", "Set `missing` to drop", "missing: drop", [[1, 5], [3, 7]]),
        ("a,b\n1,5\n,6\n3,7", "mean, median", "missing: mean", [[1, 5], [2, 6], [3, 7]]),
        ("a,b\n1,5\n,6\n3,7", "keep or a number", "missing: keep", [[1, 5], [NAN, 6], [3, 7]]),
        ("a,b\n1,5\n,6\n3,7", "keep or a number", "missing: -1", [[1, 5], [-1, 6], [3, 7]]),
        ("1.5,1\n2,0", "Set `header` to false", "header: false", [[1.5, 1], [2, 0]]),
        ("1.5,1\n2,0", "or to a list of names", "header: [a, b]", [[1.5, 1], [2, 0]]),
        ("1.5,1\n2,0", "set it to true", "header: true", [[2, 0]]),
        ('a,b\n"1,250",1\n"2,500",0', "',' if the comma starts a fraction", "decimal: ','", [[1.25, 1], [2.5, 0]]),
        ('a,b\n"1,250",1\n"2,500",0', "'.' if it groups thousands", "decimal: '.'", [[1250, 1], [2500, 0]]),
        ("площадь,цена\n1,2", "Set `encoding` to the file's own", "encoding: cp1251", [[1, 2]]),
    ],
)
def test_a_table_is_read_with_the_setting_that_its_error_names(text, words, fix, features):
    Path("t.csv").write_text(text, "cp1251")
    with advises(words):
        batch(sources.Table("t.csv"))
    np.testing.assert_array_equal(batch(sources.Table("t.csv", **setting(fix)))[0], features)


def test_each_error_of_a_messy_table_leads_on_to_the_next_fix():
    write(Path("t.csv"), "region,age,sold\nNA,30,1\nEU,?,0\nEU,50,1\n")
    fixes = {
        "Did you mean 'sold'?": "target: sold",
        "Name the column in `categorical`": "categorical: region",
        "add it to `na_values`": "na_values: '?'",
        "Set `target_type` to class": "target_type: class",
        "set `keep_default_na` to false": "keep_default_na: false",
        "Set `missing` to drop, mean": "missing: mean",
    }
    settings = {"target": "solt"}
    while fixes:
        with advises("t.csv") as caught:
            batch(sources.Table("t.csv", **settings))
        settings |= setting(fixes.pop(next(words for words in fixes if words in str(caught.value))))
    features, target = batch(sources.Table("t.csv", **settings))
    assert (features.tolist(), target.tolist()) == ([[0, 1, 30], [1, 0, 40], [1, 0, 50]], [1, 0, 1])


@pytest.mark.parametrize(
    ("box", "words", "fix", "boxes"),
    [
        (
            "30,20,10,10",
            f"set `box_format` to xywh and `box` to {BOX}",
            f"box_format: xywh, box: {BOX}",
            [[30, 20, 40, 30]],
        ),
        (".25,.25,.5,.5", "Set `relative` to true", "relative: true", [[16, 12, 32, 24]]),
        ("10,10,10,20", "set `drop_empty: true`", "drop_empty: true", []),
    ],
)
def test_boxes_are_read_with_the_setting_that_their_error_names(box, words, fix, boxes):
    datasets.picture(Path("a.png"))
    write(Path("t.csv"), f"filename,class,xmin,ymin,xmax,ymax\na.png,cat,{box}")
    with advises(words):
        batch(sources.DetectionCsv("t.csv"))
    assert batch(sources.DetectionCsv("t.csv", **setting(fix)))[1][0]["boxes"].tolist() == boxes


@pytest.mark.parametrize(
    ("value", "suffix", "quoted", "key"),
    [(1, "_mask", r"set `suffix: (.*?)`", "suffix"), ((128, 64, 0), "", r"`colors`. This file has (.*?)\.", "colors")],
)
def test_masks_are_read_with_the_value_that_their_error_quotes(value, suffix, quoted, key):
    datasets.segmentation(Path("images"), Path("masks"), 2, value, suffix)
    with advises(key) as caught:
        batch(sources.Segmentation("images", "masks"))
    fix = setting(f"{key}: {re.search(quoted, str(caught.value))[1]}")
    assert batch(sources.Segmentation("images", "masks", **fix))[1].sum((1, 2)).tolist() == [24 * 24] * 2


@pytest.mark.parametrize(
    ("words", "fix", "values"),
    [("make it the `ignore_index`", "ignore_index: 255", [0, 255]), ("in `colors`", "colors: [0, 255]", [0, 1])],
)
def test_black_and_white_masks_are_read_either_way(words, fix, values):
    datasets.segmentation(Path("images"), Path("masks"), 2, 255)
    with advises(words):
        batch(sources.Segmentation("images", "masks", classes=["no", "yes"]))
    _, masks = batch(sources.Segmentation("images", "masks", classes=["no", "yes"], **setting(fix)))
    assert masks.unique().tolist() == values


@pytest.fixture
def photos():
    datasets.classes(Path("photos"), 6)
    return sources.ImageFolder("photos")


def test_the_quoted_resize_makes_sizes_equal(photos):
    datasets.picture(Path("photos/cat/large.png"), (80, 60))
    with advises("Add a step that fixes the size") as caught:
        batch(photos)
    step = setting(re.search("`(resize.*?)`", str(caught.value))[1])
    path = write_pipeline(Path(), {"type": "image_folder", "root": "photos"}, transforms=[step])
    assert next(iter(gpufeed.load(path, batch_size=7)))[0].shape == (7, 3, 224, 224)


@pytest.mark.parametrize("steps", [[T.Resize(56), T.RandomCrop(56)], [T.RandomCrop(56, pad_if_needed=True)]])
def test_a_crop_that_is_too_large(photos, steps):
    with advises("Resize first, or set `pad_if_needed`"):
        batch(photos, T.RandomCrop(56))
    assert batch(photos, *steps)[0].shape == (6, 3, 56, 56)


@pytest.mark.filterwarnings("ignore:gpufeed")
def test_an_unreadable_file_is_skipped(photos):
    Path("photos/cat/bad.jpg").write_bytes(b"<html>")
    with advises("set on_error='skip'"):
        batch(photos)
    assert len(batch(photos, on_error="skip")[0]) == 6


@pytest.mark.parametrize(
    ("given", "words", "fix"),
    [
        ({"engine": "resident"}, "Use engine='auto'", {"engine": "auto"}),
        ({"engine": "resident"}, "only resident with cache=True", {"cache": True}),
        ({"device": "cuda:99"}, "device='auto'", {"device": "auto"}),
    ],
)
def test_a_loader_runs_with_the_argument_that_its_error_names(photos, given, words, fix):
    with advises(words):
        list(DataLoader(Pipeline(photos), 2, **given))
    assert len(list(DataLoader(Pipeline(photos), 2, **given | fix))) == 3


def test_a_source_needs_a_pipeline(photos):
    with advises("DataLoader(Pipeline(source))"):
        DataLoader(photos)
    assert len(list(DataLoader(Pipeline(photos)))) == 6


def test_arrays_follow_a_crop_once_they_have_a_kind_and_a_layout():
    field = {"data": np.zeros((2, 16, 4, 16), np.float32)}
    for words, fix in ("give the field a `kind`", {"kind": "map"}), ("Set its `layout` to NCHW", {"layout": "NCHW"}):
        with advises(words):
            batch(sources.Arrays({"x": field}), T.RandomCrop(4))
        field |= fix
    assert batch(sources.Arrays({"x": field}), T.RandomCrop(4))[0].shape == (2, 16, 4, 4)


def test_a_pipeline_file_is_mended_line_by_line(photos):
    text = """
        version: 1
        source: {type: image_folder, root: photos}
        transforms:
          - random_flip
          - to_tensor
        batch_size: 4
        splits: {val: {fraction: 0.4}}
    """
    fixes = [
        ("Did you mean 'random_horizontal_flip'?", "random_flip", "random_horizontal_flip"),
        ("'to_tensor'. Remove it", "- to_tensor", ""),
        ("Put it under `loader`", "batch_size: 4", "loader: {batch_size: 4}"),
        ("Give the split its own `transforms`", "0.4", "0.4, transforms: []"),
    ]
    for words, old, new in fixes:
        assert words in " ".join(run("check", write(Path("pipeline.yaml"), text)).err.split())
        text = text.replace(old, new)
    assert run("check", write(Path("pipeline.yaml"), text)).status == 0


def test_windows_are_split_at_the_end():
    write(Path("t.csv"), "\n".join(["a", *(f"{row}.5" for row in range(10))]))
    path = write_pipeline(Path(), {"type": "table", "path": "t.csv", "window": 3}, splits={"val": {"fraction": 0.3}})
    with advises("a `fraction` with `last: true`"):
        gpufeed.load(path, "val")
    ((features,),) = gpufeed.load(path, "val", {"splits.val.last": True})
    assert features.flatten().tolist() == [7.5, 8.5, 9.5]


def test_init_names_a_command_that_passes(photos):
    (command,) = re.findall(r"run `gpufeed (.*)`", run("init", "photos").out)
    assert run(*command.split()).status == 0


def test_with_the_cache_that_explain_offers_each_file_is_read_once(photos):
    assert "cache=True would decode each only once" in str(DataLoader(Pipeline(photos)).explain())
    loader = DataLoader(Pipeline(photos), 6, cache=True)
    first = list(loader)
    Path("photos").rename("gone")
    torch.testing.assert_close(list(loader), first)


def test_the_resize_that_explain_offers_makes_the_images_fit(photos):
    assert "A leading resize shrinks that" in str(DataLoader(Pipeline(photos), memory_budget=10_000).explain())
    assert "all images are kept" in str(
        DataLoader(Pipeline(photos, [T.Resize(8)]), memory_budget=10_000, cache=True).explain()
    )


def test_a_lambda_anywhere_is_taken_over_and_needs_no_advice(photos):
    own, resize = transforms.Lambda(lambda image: image.rotate(3)), transforms.Resize((8, 8))
    for steps in ([own, resize], [resize, own]):
        plan = DataLoader(ImageFolder("photos", transforms.Compose([*steps, transforms.ToTensor()]))).explain()
        assert ("transforms" in plan.accelerated, plan.reasons) == (True, ()) and "resize" in str(plan)


def test_a_class_in_memory_is_gathered_or_cached_as_explain_says():
    class Squares(torch.utils.data.Dataset):
        x = np.arange(12.0).reshape(4, 3)

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return np.square(self.x[index])

    class Prepared(Squares):
        def __init__(self):
            self.x = np.square(self.x)

        def __getitem__(self, index):
            return self.x[index]

    plan = DataLoader(Squares(), 4).explain()
    assert not plan.accelerated and "`__init__`" in str(plan) and "cache=True" in str(plan)
    for loader, taken in (DataLoader(Prepared(), 4), "gather"), (DataLoader(Squares(), 4, cache=True), "cache"):
        torch.testing.assert_close(list(loader), list(torch.utils.data.DataLoader(Squares(), 4)))
        assert taken in loader.explain().accelerated


def test_explain_names_the_keys_that_a_batch_has(photos):
    loader = DataLoader(Pipeline(photos, output={"rename": {"image": "pixel_values"}}), 2)
    assert re.findall(r"(\w+) +(?:float32|int64) \[", str(loader.explain())) == list(next(iter(loader)))
