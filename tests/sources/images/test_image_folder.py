import os

import pytest
from torchvision import datasets

from gpufeed import ConfigError, DataError
from gpufeed.sources import ImageFolder
from tests.support.opened import opened, write_image

NAMES = [
    "b/2.png",
    "b/10.PNG",
    "b/deep/1.jpg",
    "b/deep-er/0.bmp",
    "b/deep/er/0.png",
    "Z/é x.jpeg",
    "10/a.png",
    "9/a.png",
]


def listed(samples):
    files = samples.columns["image"].files
    return [(files.name(row), label) for row, label in enumerate(samples.columns["label"].data.tolist())]


@pytest.fixture
def root(tmp_path):
    for name in NAMES:
        write_image(tmp_path / "train" / name)
    return tmp_path / "train"


def test_classes_and_order_are_torchvisions(root):
    reference, samples = datasets.ImageFolder(root), opened(ImageFolder(root))
    assert listed(samples) == reference.samples
    assert list(samples.classes) == reference.classes


def test_real_photos_are_listed_as_torchvision_lists_them(real_data):
    assert listed(opened(ImageFolder(real_data / "photos"))) == datasets.ImageFolder(real_data / "photos").samples


@pytest.mark.filterwarnings("error")
def test_clutter_is_neither_sample_nor_class(root):
    reference = datasets.ImageFolder(root)
    for name in ("__MACOSX/b/._2.png", ".ipynb_checkpoints/a.png", "b/._2.png", "b/.ipynb_checkpoints/2.png"):
        write_image(root / name)
    for name in (".DS_Store", "b/Thumbs.db", "b/notes.txt"):
        (root / name).write_text("x")
    samples = opened(ImageFolder(root))
    assert (listed(samples), list(samples.classes)) == (reference.samples, reference.classes)
    assert samples.notes == ("1 files without an image's extension are left out.",)


def test_a_flat_folder_gives_images_alone(root):
    assert opened(ImageFolder(root / "9")).fields == ("image",)


def test_images_without_a_class_are_not_dropped_in_silence(root):
    write_image(root / "stray.png")
    with pytest.warns(UserWarning, match=r"stray\.png"):
        assert len(opened(ImageFolder(root))) == len(NAMES)


def test_validation_takes_the_training_labels(root, tmp_path):
    trained = opened(ImageFolder(root))
    write_image(tmp_path / "val/b/1.png")
    assert listed(opened(ImageFolder(tmp_path / "val"), trained.fitted))[0][1] == trained.classes.index("b")
    write_image(tmp_path / "val/c/1.png")
    with pytest.raises(DataError, match="the class 'c' does not occur in the training data"):
        opened(ImageFolder(tmp_path / "val"), trained.fitted)


def test_lists_of_files_take_names_or_numbers(root):
    files = [root / "9/a.png", root / "10/a.png"]
    assert [label for _, label in listed(opened(ImageFolder(files, labels=["dog", "cat"])))] == [1, 0]
    assert [label for _, label in listed(opened(ImageFolder([(files[0], 4), (files[1], 2)])))] == [4, 2]


def test_a_wrong_or_empty_folder_is_named(root, tmp_path):
    with pytest.raises(ConfigError, match="Did you mean 'train'"):
        opened(ImageFolder(tmp_path / "trian"))
    (tmp_path / "empty").mkdir()
    with pytest.raises(DataError, match="empty holds no images"):
        opened(ImageFolder(tmp_path / "empty"))


@pytest.mark.skipif(os.name == "nt", reason="links need privileges on Windows")
def test_a_loop_of_links_is_refused(root):
    (root / "b/loop").symlink_to(root / "b")
    with pytest.raises(DataError, match="leads back"):
        opened(ImageFolder(root))
