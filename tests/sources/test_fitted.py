"""`fit_on` refuses a pipeline that would give other numbers than the training data's."""

import json

import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from gpufeed import ConfigError, DataLoader, Pipeline, sources
from gpufeed import transforms as T
from tests.sources.detection.test_detection import voc
from tests.support.opened import write_image

FRAME = pd.DataFrame({"a": [1.5, None, 3.5, 4], "c": list("uvuv"), "y": [0, 1, 1, 0], "z": [1, 1, 0, 0]})
TRAIN = {"features": ["a", "c"], "categorical": "c", "missing": "mean", "target": ["y", "z"], "target_type": "float"}


def table(steps=(), fit_on=None, **changes):
    fit_on = fit_on and json.loads(json.dumps(fit_on.fitted))
    return Pipeline(sources.Table(FRAME, **TRAIN | changes), steps, fit_on=fit_on)


@pytest.mark.parametrize(
    ("train", "val", "words"),
    [
        ({"steps": [T.Standardize()]}, {}, "Add `standardize`"),
        ({}, {"categorical": {"c": "codes"}}, "`categorical` is .*codes.* here"),
        ({}, {"missing": 0}, "fills 'a' with 3"),
        ({"missing": -1}, {"missing": 0}, "fills 'a' with -1"),
        ({}, {"missing": "keep"}, "the same `missing`"),
        ({}, {"target": ["z", "y"]}, "in the same order"),
        ({}, {"target": "y"}, "the same columns"),
        ({"target_type": "multi_label"}, {"target_type": "multi_label", "target": ["z", "y"]}, "in the same order"),
        ({"target": "y"}, {"target": "y", "target_type": "class"}, "`target_type` is class here, but float"),
        ({"window": 2}, {"window": 2, "horizon": 2}, "`horizon` is 2 here, but 1"),
    ],
)
def test_a_table_that_does_not_match_is_refused(train, val, words):
    trained = table(**train)
    with pytest.raises(ConfigError, match=words):
        table(fit_on=trained, **val)
    again = table(fit_on=trained, **train)
    assert again.fitted == trained.fitted
    assert all(map(torch.equal, again[1], trained[1]))


def test_new_data_may_lack_the_target_and_drop_its_gaps():
    train = table([T.Standardize()])
    new = table([T.Standardize()], train, target=None, target_type=None, missing="drop")
    assert torch.equal(new[1][0], train[2][0])


@pytest.mark.parametrize("given", [{"fitted": {}, "model": 1}, {"classes": "cat"}, {"standardize": {"mean": {}}}])
def test_what_was_never_fitted_is_refused(given):
    with pytest.raises(ConfigError, match=r"`fit_on` .* Give the training Pipeline"):
        Pipeline(sources.Table(FRAME, **TRAIN), fit_on=given)


def test_a_table_says_when_it_has_to_fit_itself():
    with pytest.warns(UserWarning, match="`fit_on` is not from a table"):
        Pipeline(sources.Table(FRAME, **TRAIN), fit_on={})


def test_classes_that_cannot_be_numbered_again_must_agree(tmp_path):
    write_image(tmp_path / "a.png")
    files = [tmp_path / "a.png"]
    with pytest.raises(ConfigError, match="'road' has the label 0 here, but 1"):
        Pipeline(sources.Segmentation(files, files, classes=["road", "sky"]), fit_on={"classes": ["sky", "road"]})
    with pytest.raises(ConfigError, match="not a detection source's"):
        Pipeline(voc(tmp_path, [(1, 1, 5, 5)]), fit_on={"classes": ["cell"]})


def animals(folder, names, steps=(), **options):
    for name in names:
        write_image(folder / name / "0.png")
    return Pipeline(sources.ImageFolder(folder), steps, **options)


@pytest.mark.parametrize(
    "join",
    [
        lambda one, two: one + two,
        lambda one, two: Subset(ConcatDataset([Subset(one, [0]), ConcatDataset([two])]), [0, 1]),
        lambda one, two: one + Pipeline(two.source, [T.RandomHorizontalFlip()]),
        lambda one, two: ConcatDataset([[one[0]], one, two]),
    ],
    ids=["plain", "nested", "other steps", "beside a list"],
)
@pytest.mark.parametrize("names", [["ant"], ["dog"], ["ant", "cat", "dog"]])
def test_joined_pipelines_with_other_classes_are_refused(tmp_path, join, names):
    joined = join(animals(tmp_path / "one", ["cat", "dog"]), animals(tmp_path / "two", names))
    for batch_size in 2, None:
        with pytest.raises(ConfigError, match=r"label 0 is .* in one and .* in another.*`fit_on`"):
            list(DataLoader(joined, batch_size))


def test_fit_on_is_the_way_to_join_them(tmp_path):
    fit_on = {"classes": ["ant", "cat"]}
    joined = animals(tmp_path / "1", ["cat"], fit_on=fit_on) + animals(tmp_path / "2", ["ant"], fit_on=fit_on)
    ((_, labels),) = DataLoader(joined + animals(tmp_path / "3", ["ant"]), 3, device="cpu")
    assert labels.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("frame", "words"),
    [(FRAME.assign(c=list("vwvw")), "'c' category 0 is 'u' in one and 'v'"), (FRAME.iloc[:, ::-1], "feature 0 is 'a'")],
)
def test_joined_tables_must_agree_on_their_categories_and_columns(frame, words):
    one, two = (sources.Table(own, categorical={"c": "embedding"}, missing=0) for own in (FRAME, frame))
    with pytest.raises(ConfigError, match=words):
        list(DataLoader(Pipeline(one) + Pipeline(two), 2))
    assert len(list(DataLoader(Pipeline(one) + Pipeline(two, fit_on=Pipeline(one)), 2))) == 4
