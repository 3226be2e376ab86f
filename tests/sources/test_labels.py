import json

import numpy as np
import pytest
import torch

from gpufeed import ConfigError, DataError
from gpufeed.sources import ImageFolder, WebDataset
from gpufeed.tools.check.values import class_counts
from tests.sources.images.test_webdataset import tar
from tests.support.opened import opened


@pytest.fixture
def shard(tmp_path):
    def read(texts, fitted=None, member="cls", **options):
        pairs = [[(f"{at}.jpg", b"x"), (f"{at}.{member}", str(text).encode())] for at, text in enumerate(texts)]
        (tmp_path / "s.tar").write_bytes(tar([part for pair in pairs for part in pair]))
        return opened(WebDataset(tmp_path / "s.tar", **{"label": member, **options}), fitted)

    return read


@pytest.fixture(params=["shard", "list"])
def read(request, shard):
    def listed(labels, fitted=None):
        return opened(ImageFolder(["a.jpg"] * len(labels), labels=labels), fitted)

    return shard if request.param == "shard" else listed


def labels(samples):
    return samples.columns["label"].data


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ([-1, 0, 5], "int64"),
        ([-2, -1], "int64"),
        ([1.0, 2.0, 10.0], "int64"),
        ([7, 10**12], "int64"),
        ([0.5, -2, 1e-3], "float32"),
    ],
    ids=str,
)
def test_numbers_stay_those_numbers(read, given, dtype):
    train = read(given)
    np.testing.assert_array_equal(labels(train), np.array(given, dtype), strict=True)
    val = read(given[1:2], json.loads(json.dumps(train.fitted)))
    np.testing.assert_array_equal(labels(val), np.array(given[1:2], dtype), strict=True)
    assert sum(class_counts(train, {})[1].values()) <= len(given)


def test_a_number_beyond_the_training_classes_is_refused(read):
    with pytest.raises(DataError, match="the class 9 does not occur"):
        read([9], read([0, 1]).fitted)


def test_numbers_that_were_fitted_as_names_keep_their_labels(read):
    assert labels(read([5, -1], {"classes": [-1, 0, 5]})).tolist() == [2, 0]


def test_a_row_of_numbers_for_each_file():
    hot = torch.tensor([[0, 1, 1], [1, 0, 0]])
    assert labels(opened(ImageFolder(["a.jpg", "b.jpg"], labels=hot))).tolist() == hot.tolist()
    for wrong in [["a"], ["b", "c"]], [1, None]:
        with pytest.raises(ConfigError, match="Each of the `labels`"):
            opened(ImageFolder(["a.jpg", "b.jpg"], labels=wrong))


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (lambda label: label, {}),
        (lambda label: {"caption": "x" * 5000, "Label": label}, {}),
        (lambda label: {"digit": label}, {}),
        (lambda label: {"label": 9, "meta": {"kind": label}}, {"label_key": "meta.kind"}),
        (lambda label: {"a.b": bool(label), "c": 0}, {"label_key": "a.b", "label": None}),
        (lambda label: {"class": ["cat", "dog"][label], "id": 4}, {}),
    ],
)
def test_a_json_label_is_found_by_its_key(shard, form, options):
    texts = [json.dumps(form(label), indent=1) for label in (1, 0, 1)]
    assert labels(shard(texts, member="json", **options)).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (['{"a": 1, "b": 2}'], r"has the keys \['a', 'b'\]. Set `label_key`"),
        (['{"label": 1}', '{"class": 1}'], r"1\.cls has no key 'label'"),
        (['{"label": null}'], "not one number or name"),
        (["[1, 2]"], "not one number or name"),
        (['{"label": '], "not valid JSON"),
    ],
)
def test_json_without_one_label_is_refused(shard, texts, words):
    with pytest.raises(DataError, match=words):
        shard(texts)
