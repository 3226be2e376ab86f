import shutil

import numpy as np
import pytest
import torch
from torchvision import datasets
from torchvision.transforms import PILToTensor

from gpufeed import ConfigError, DataError
from gpufeed.sources import Torchvision
from tests.support.opened import opened
from tests.support.torchvision_files import write_cifar, write_mnist, write_svhn


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("name", ["MNIST", "FashionMNIST", "KMNIST", "QMNIST", "EMNIST", "CIFAR10", "CIFAR100", "SVHN"])
def test_samples_are_torchvisions(tmp_path, monkeypatch, name, train):
    theirs, ours = {"train": train}, {}
    if name == "SVHN":
        write_svhn(tmp_path, monkeypatch)
        theirs = {"split": "train" if train else "test"}
    elif name.startswith("CIFAR"):
        write_cifar(tmp_path, monkeypatch, name)
    else:
        write_mnist(tmp_path, name)
    if name == "EMNIST":
        theirs["split"] = ours["subset"] = "digits"
    reference = getattr(datasets, name)(tmp_path, transform=PILToTensor(), **theirs)
    samples = opened(Torchvision(name, tmp_path, train=train, **ours))
    images, labels = zip(*reference, strict=True)
    np.testing.assert_array_equal(samples.columns["image"].data, torch.stack(images).numpy(), strict=True)
    np.testing.assert_array_equal(samples.columns["label"].data, np.array(labels, np.int64), strict=True)
    assert list(samples.classes) == getattr(reference, "classes", list("0123456789"))


def test_names_are_read_as_people_write_them():
    assert [Torchvision(name, ".").name for name in ("cifar-10", "fashion_mnist")] == ["CIFAR10", "FashionMNIST"]
    with pytest.raises(ConfigError, match="Did you mean 'MNIST'"):
        Torchvision("MINST", ".")
    with pytest.raises(ConfigError, match="needs a `subset`"):
        Torchvision("EMNIST", ".")


def test_missing_files_point_to_download(tmp_path):
    with pytest.raises(ConfigError, match=r"does not exist.*`download: true`"):
        opened(Torchvision("MNIST", tmp_path / "nowhere"))
    with pytest.raises(DataError, match=r"holds cifar-10-batches-py.*`download: true`"):
        opened(Torchvision("CIFAR10", tmp_path))


def test_damaged_files_are_refused(tmp_path):
    raw = write_mnist(tmp_path) / "MNIST" / "raw"
    shutil.copy(raw / "t10k-labels-idx1-ubyte", raw / "train-labels-idx1-ubyte")
    with pytest.raises(DataError, match="60 images but 20 labels"):
        opened(Torchvision("MNIST", tmp_path))
    (raw / "train-images-idx3-ubyte").write_bytes((raw / "train-images-idx3-ubyte").read_bytes()[:999])
    with pytest.raises(DataError, match="damaged or cut short"):
        opened(Torchvision("MNIST", tmp_path))


def test_pickles_without_a_checksum_are_not_loaded(tmp_path):
    processed = write_mnist(tmp_path) / "MNIST" / "processed"
    processed.mkdir()
    for name in ("training.pt", "test.pt"):
        torch.save((torch.zeros(1, 28, 28, dtype=torch.uint8), torch.zeros(1)), processed / name)
    assert len(opened(Torchvision("MNIST", tmp_path))) == 60
