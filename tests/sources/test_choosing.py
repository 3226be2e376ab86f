"""A YOLO source over some of its folder's images."""

import pytest

from gpufeed import DataError, Pipeline, sources
from tests.support.commands import write
from tests.support.datasets import picture


@pytest.fixture
def sites(tmp_path):
    for code, site in enumerate("abc"):
        picture(tmp_path / site / "images/0.jpg")
        write(tmp_path / site / "labels/0.txt", f"{code} 0.5 0.5 0.2 0.2")
    return tmp_path


def labels(root, **choice):
    return [target["labels"].item() for _, target in Pipeline(sources.Yolo(root, root, **choice))]


def test_images_of_one_name_keep_their_own_labels(sites):
    assert labels(sites, folders=["a/images", "c"]) == [1, 3]
    assert labels(sites, image_set=write(sites / "set.lst", "C:\\data\\c\\images\\0.jpg\n\n./b/images/0.jpg")) == [3, 2]


def test_what_is_not_there_is_named(sites):
    with pytest.raises(DataError, match="d holds no images"):
        labels(sites, folders=["a", "d"])
    with pytest.raises(DataError, match="line 2"):
        labels(sites, image_set=write(sites / "set.lst", "a/images/0.jpg\na/images/1.jpg"))
