"""`fit_on` refuses a pipeline that would give other numbers than the training data's."""

import json

import pandas as pd
import pytest
import torch

from gpufeed import ConfigError, Pipeline, sources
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
