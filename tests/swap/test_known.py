"""torch's and torchvision's own datasets, and datasets built to pass for them."""

import collections
import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets, transforms

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.swap import recognise
from gpufeed.swap.pure import containers
from tests.support.swapping import assert_like_stock, assert_same, epoch, write_photos
from tests.support.torchvision_files import write_cifar, write_mnist, write_svhn

LEVEL = 1 / 255
NORMALIZED = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.13,), (0.31,))])
SQUARE = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])


def table(count=22, width=3):
    return data.TensorDataset(torch.randn(count, width), torch.arange(count))


@pytest.fixture
def mnist(tmp_path):
    return datasets.MNIST(write_mnist(tmp_path, train=14), transform=NORMALIZED)


def test_tensors_keep_every_dtype():
    dtypes = torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float64, torch.complex64
    tensors = [(torch.rand(9, 2, 3) * 9).to(dtype) for dtype in dtypes]
    assert_like_stock(data.TensorDataset(*tensors, torch.rand(4, 9).T), fast=True)


def test_each_pass_sees_edits_even_through_numpy():
    dataset = table()
    loader = gpufeed.DataLoader(dataset, batch_size=5)
    list(loader)
    dataset.tensors[0].numpy()[:] += 1
    dataset.tensors = (dataset.tensors[0], -dataset.tensors[1])
    assert_same(list(loader), list(data.DataLoader(dataset, batch_size=5)))


@pytest.mark.parametrize("name", ["MNIST", "FashionMNIST", "QMNIST", "CIFAR10", "CIFAR100", "SVHN"])
def test_small_image_sets_are_bit_identical(name, tmp_path, monkeypatch):
    if "MNIST" in name:
        write_mnist(tmp_path, name)
    elif name == "SVHN":
        write_svhn(tmp_path, monkeypatch)
    else:
        write_cifar(tmp_path, monkeypatch, name)
    assert_like_stock(getattr(datasets, name)(tmp_path, transform=NORMALIZED), fast=True)


@pytest.mark.parametrize("engine", ["torch", "dali"])
def test_image_folder_ignores_exif_and_reads_odd_files_as_pillow_does(engine, tmp_path):
    if engine == "dali":
        pytest.importorskip("nvidia.dali")
    paths = write_photos(tmp_path)
    image, exif = Image.open(paths[0]), Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / "a" / "turned.jpg", exif=exif)
    for mode, name in [("CMYK", "c.jpg"), ("P", "p.png"), ("RGBA", "a.png"), ("L", "l.jpg"), ("RGB", "b.bmp")]:
        image.convert(mode).save(tmp_path / "a" / name)
    Image.fromarray(np.asarray(image)[:, :, 0].astype(np.uint16) * 2).save(tmp_path / "b" / "deep.png")
    assert_like_stock(datasets.ImageFolder(tmp_path, SQUARE), True, LEVEL, engine=engine)


def test_an_unchanged_image_folder_keeps_its_recipe(photo_folder):
    dataset = data.Subset(datasets.ImageFolder(photo_folder, SQUARE), [4, 1, 2])
    first = recognise(dataset, data.default_collate)
    assert recognise(dataset, data.default_collate, first) is first
    dataset.indices[0] = 3
    assert recognise(dataset, data.default_collate, first) is not first


@pytest.mark.parametrize("cache", [False, True])
def test_image_folder_follows_edits_between_epochs(photo_folder, cache):
    dataset = datasets.ImageFolder(photo_folder, SQUARE)
    ours, stock = gpufeed.DataLoader(dataset, 4, cache=cache), data.DataLoader(dataset, 4)
    edits = [
        lambda: None,
        dataset.samples.reverse,
        lambda: dataset.samples.__setitem__(0, (dataset.samples[0][0], 7)),
        lambda: setattr(dataset, "samples", [(path, float(label)) for path, label in dataset.samples]),
        lambda: setattr(dataset, "transform", transforms.Compose([transforms.CenterCrop(20), transforms.ToTensor()])),
        lambda: setattr(dataset.transform.transforms[0], "size", (24, 24)),
        dataset.samples.pop,
    ]
    for edit in edits:
        edit()
        assert ours.explain().engine != "workers"
        assert_same(list(ours), list(stock), LEVEL)


def test_a_damaged_file_raises_what_pillow_raises_and_the_pass_goes_on(tmp_path):
    write_photos(tmp_path)
    dataset = datasets.ImageFolder(tmp_path, SQUARE)
    with open(dataset.samples[1][0], "wb") as file:
        file.write(b"not a picture")
    batches = iter(gpufeed.DataLoader(dataset, 4))
    with pytest.raises(Image.UnidentifiedImageError):
        next(batches)
    assert [len(labels) for _, labels in batches] == [4, 2]
    skipping = gpufeed.DataLoader(dataset, 4, on_error="skip")
    with pytest.warns(UserWarning, match="skipped"):
        assert [len(labels) for _, labels in skipping] == [3, 4, 2]


def test_images_of_unequal_size_raise_the_stock_error(photo_folder):
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        next(iter(gpufeed.DataLoader(datasets.ImageFolder(photo_folder, transforms.ToTensor()), 4)))


@pytest.mark.parametrize("copied", [2**29, 0], ids=["copied", "gathered"])
def test_subsets_and_concatenations(copied, monkeypatch, mnist, photo_folder):
    monkeypatch.setattr(containers, "_MOST_COPIED_BYTES", copied)
    first, second = data.random_split(table(), [15, 7])
    folders = [datasets.ImageFolder(photo_folder, SQUARE) for _ in range(2)]
    for dataset in (
        data.Subset(first, torch.tensor([3, 3, 0])),
        data.Subset(first, np.arange(5)),
        second + first,
        data.Subset(data.ConcatDataset([first, table(5), second + table(3)]), range(2, 30, 2)),
        data.Subset(mnist, [5, 2]) + mnist,
        folders[0] + data.Subset(folders[1], [7, 0]),
    ):
        assert_like_stock(dataset, True, LEVEL)


def test_pipelines_in_subsets_and_concatenations(photo_folder):
    def pipeline():
        output = {"fields": ["image", "label", "path", "index"], "dict": True}
        return Pipeline(sources.ImageFolder(photo_folder), [T.Resize((16, 16))], output=output)

    assert_like_stock(data.Subset(pipeline(), [4, 2, 9]) + pipeline(), True, LEVEL)


def test_concatenated_parts_that_differ_run_as_they_are(mnist, tmp_path):
    assert_like_stock(table() + data.TensorDataset(torch.rand(4, 3).double(), torch.arange(4)), fast=False)
    plain = datasets.MNIST(tmp_path, transform=transforms.ToTensor())
    assert_like_stock(mnist + plain, ("transforms",))


def test_plain_lists_and_arrays():
    Pair = collections.namedtuple("Pair", "x y")
    for make in (
        lambda i: (torch.full((2,), i), i),
        lambda i: [np.full((2, 2), i, np.float32), np.int16(i), i / 3, i % 2 == 0, f"row {i}"],
        lambda i: {"x": torch.tensor(i), "more": {"name": str(i), "pair": Pair(i, [1.5, i * 1.0])}},
        lambda i: i,
    ):
        assert_like_stock([make(i) for i in range(10)], fast=True)
    assert_like_stock(torch.rand(9, 2), fast=True)
    assert_like_stock(np.random.default_rng(0).random(9), fast=True)
    assert_like_stock([1, 2.5, 3, 4, 5], fast=False, stock={"shuffle": False})
    assert_like_stock([torch.zeros(i) for i in range(5)], fast=False, stock={"batch_size": 1})


def test_a_negative_index_means_what_the_dataset_makes_of_it():
    class Short(data.TensorDataset):
        def __len__(self):
            return 5

    dataset = Short(torch.arange(9))
    assert_like_stock(dataset, fast=True, stock={"sampler": [-1, 0, 7], "shuffle": False})
    assert_like_stock(data.Subset(dataset, [-1]), fast=False)


def test_nothing_keeps_a_dataset_alive(photo_folder):
    folder = datasets.ImageFolder(photo_folder, SQUARE)
    dataset, alive = data.Subset(folder, [0, 1]) + folder, weakref.ref(folder)
    with gpufeed.DataLoader(dataset, 4, cache=True, engine="torch") as loader:
        list(loader)
    del folder, dataset, loader
    gc.collect()
    assert alive() is None


class Noisy(datasets.MNIST):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image + torch.randn_like(image), label


class Hidden(data.TensorDataset):
    def __init__(self):
        self.stored = torch.rand(10, 2)

    def __len__(self):
        return 10

    @property
    def tensors(self):
        return (self.stored + torch.rand(1),)


class Batched(data.TensorDataset):
    def __getitems__(self, indices):
        return [(self.tensors[0][index] * 2,) for index in indices]


class Doubling(torch.Tensor):
    def __getitem__(self, index):
        return self.as_subclass(torch.Tensor)[index] * 2


class Backwards(transforms.ToTensor):
    def __call__(self, image):
        return 1 - super().__call__(image)


def with_attributes(dataset, **attributes):
    vars(dataset).update(attributes)
    return dataset


def hooked():
    step = transforms.Normalize(0, 1)
    step.register_forward_hook(lambda module, given, result: result + 1)
    return transforms.Compose([transforms.ToTensor(), step])


def patched():
    step = transforms.CenterCrop(8)
    step.forward = lambda image: image.rotate(90)
    return transforms.Compose([step, transforms.ToTensor()])


FOOLING = {
    "subclass that adds noise": lambda mnist: with_attributes(Noisy.__new__(Noisy), **vars(mnist)),
    "property": lambda mnist: Hidden(),
    "__getitems__": lambda mnist: data.Subset(Batched(torch.rand(9)), range(6)),
    "tensor subclass": lambda mnist: data.TensorDataset(torch.rand(9, 2).as_subclass(Doubling)),
    "requires grad": lambda mnist: data.TensorDataset(torch.rand(9, 2, requires_grad=True)),
    "target_transform": lambda mnist: with_attributes(mnist, target_transform=lambda label: label % 2),
    "patched instance": lambda mnist: with_attributes(mnist, __getitem__=lambda index: 0),
    "float labels": lambda mnist: with_attributes(mnist, targets=mnist.targets + 0.5),
    "transform subclass": lambda mnist: with_attributes(mnist, transform=Backwards()),
    "hook": lambda mnist: with_attributes(mnist, transform=hooked()),
    "patched transform": lambda mnist: with_attributes(mnist, transform=patched()),
    "lambda": lambda mnist: with_attributes(
        mnist, transform=transforms.Compose([transforms.ToTensor(), transforms.Lambda(lambda x: x.flatten())])
    ),
}


@pytest.mark.parametrize("name", FOOLING)
def test_lookalikes_give_what_the_stock_loader_gives(name, mnist):
    has_images = name not in list(FOOLING)[:5]
    assert_like_stock(FOOLING[name](mnist), ("transforms",) * has_images)


def test_a_patched_class_is_noticed(mnist, monkeypatch):
    original = datasets.MNIST.__getitem__
    wrapper = functools.wraps(original)(lambda self, index: original(self, index)[::-1])
    monkeypatch.setattr(datasets.MNIST, "__getitem__", wrapper)
    assert_like_stock(mnist, fast=True)


def test_a_custom_loader_runs(photo_folder):
    dataset = datasets.ImageFolder(photo_folder, SQUARE, loader=lambda path: Image.open(path).convert("L"))
    assert_like_stock(dataset, ("decode", "transforms"), LEVEL)


def test_a_transform_replaced_between_epochs_changes_the_engine(mnist):
    ours, stock = gpufeed.DataLoader(mnist, 4, shuffle=True), data.DataLoader(mnist, 4, shuffle=True)
    for transform, engine in [(NORMALIZED, "resident"), (Backwards(), "torch"), (transforms.ToTensor(), "resident")]:
        mnist.transform = transform
        assert ours.explain().engine == engine
        assert_same(epoch(ours), epoch(stock))


@pytest.mark.parametrize(
    ("kind", "shape", "labels"), [("USPS", (9, 16, 16), "targets"), ("STL10", (9, 3, 8, 8), "labels")]
)
def test_usps_and_stl10_as_torchvision_holds_them_in_memory(kind, shape, labels):
    dataset = object.__new__(getattr(datasets, kind))
    stored = {"data": np.random.default_rng(0).integers(0, 256, shape, np.uint8), labels: np.arange(9, dtype=np.uint8)}
    assert_like_stock(with_attributes(dataset, transform=NORMALIZED, target_transform=None, **stored), fast=True)
