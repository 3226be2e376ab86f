"""Data in memory that is gathered through a table, a frame, a tokenizer's result or Hugging Face's datasets."""

import collections
import pathlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms

import gpufeed
from gpufeed import sources
from gpufeed import transforms as T
from gpufeed.runtime.collating import Collator
from gpufeed.swap.pure import lists
from tests.support.swapping import assert_like_stock, assert_same, epoch, write_photos

pd = pytest.importorskip("pandas")
GATHER = ("gather",)


class Base(data.Dataset):
    def __init__(self):
        rng = np.random.default_rng(0)
        self.x, self.names = torch.arange(90.0).view(30, 3), [f"row {number}" for number in range(30)]
        self.images = rng.integers(0, 256, (30, 6, 7, 3), np.uint8)
        self.order, self.pairs = rng.integers(0, 20, 9), [(number, 29 - number) for number in range(9)]
        self.kinds, self.label_of = list("abcabcabc"), {"a": 0, "b": 1, "c": 5}
        self.frame = pd.DataFrame({"a": rng.random(30), "b": np.arange(30, dtype=np.int32), "c": rng.random(30, "f")})
        self.mixed, self.inputs = self.frame.assign(name=self.names), ["c", "b"]
        self.transform = transforms.Compose([transforms.CenterCrop(4), transforms.ToTensor()])

    def __len__(self):
        return 9


class Table(Base):
    def __getitem__(self, i):
        at = int(self.order[i])
        return self.transform(Image.fromarray(self.images[at])), self.x[at : at + 4], self.names[at], self.x[i], at


class TwoTables(Base):
    def __getitem__(self, i):
        first, second = self.pairs[i]
        return self.x[first], self.x[second, 1:], self.x[self.order[first] + 1], self.label_of[self.kinds[i]]


class FrameRows(Base):
    def __getitem__(self, i):
        row = self.frame.iloc[i]
        return row.values, row[self.inputs].to_numpy(np.float32), row["b"], int(row.b), self.frame.iloc[i, 1]


class FrameColumns(Base):
    def __getitem__(self, i):
        by_column = self.mixed["b"].iloc[i], self.mixed.a.values[i], self.mixed[self.inputs].iloc[i].values
        return by_column, self.frame.iloc[i, 1:].values, self.mixed.iloc[i, 2], self.frame.iloc[self.order[i]].c


class FrameWindows(Base):
    def __getitem__(self, i):
        window = self.frame.iloc[i : i + 5]
        return window.values, window["b"].values, self.frame.iloc[i : i + 3, 1].to_numpy(), self.frame.a.iloc[i + 5]


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("kind", [Table, TwoTables, FrameRows, FrameColumns, FrameWindows])
def test_they_are_gathered_to_the_bit(kind):
    assert "gather" in gpufeed.DataLoader(kind()).explain().accelerated
    assert_like_stock(kind(), fast=True)
    assert_like_stock(data.Subset(kind(), [8, 0, 3]), fast=True)


@pytest.mark.parametrize("cache", [False, True])
def test_a_table_that_is_shuffled_between_passes(cache):
    loader = gpufeed.DataLoader(dataset := TwoTables(), 4, cache=cache)
    for _ in range(2):
        assert_same(list(loader), list(data.DataLoader(dataset, 4)))
        dataset.order[:] = dataset.order[::-1].copy()


@pytest.mark.parametrize("entry", [-1, 29])
def test_a_table_that_reaches_past_either_end_means_what_it_does_in_python(entry):
    dataset = Table()
    dataset.order[3] = entry
    with pytest.raises(RuntimeError, match="equal size"):
        list(gpufeed.DataLoader(dataset, 9))


def test_a_list_stores_a_repeated_item_once(monkeypatch):
    monkeypatch.setattr(lists, "MOST_BYTES", 1000)
    assert_like_stock([(torch.full((50,), number), number) for number in range(2)] * 20, GATHER)


class OverHub(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, i):
        row = self.inner[i]
        return row["grid"].float(), row["name"]


def test_hugging_faces_numbers():
    hub = pytest.importorskip("datasets")
    columns = {
        "grid": np.arange(36, dtype=np.int16).reshape(6, 2, 3),
        "flag": [True, False] * 3,
        "name": list("abcdef"),
    }
    whole = hub.Dataset.from_dict(columns | {"gap": [1, None] * 3, "ragged": [[1], [1, 2]] * 3})
    dataset = whole.with_format("torch", list(columns))
    for one in (dataset, dataset.select([4, 1, 1]), data.Subset(dataset, [5, 0]), OverHub(dataset)):
        assert_like_stock(one, GATHER)
    dataset.set_format("torch", ["flag"])
    assert_like_stock(dataset, GATHER)
    for name, fix in (("gap", "missing values"), ("ragged", "Pad them")):
        assert fix in assert_like_stock(whole.with_format("torch", [name]), False, stock={"batch_size": 1})


class Casts(data.Dataset):
    def __init__(self, values, form):
        self.values, self.form = values, form

    def __len__(self):
        return len(self.values)

    def __getitem__(self, i):
        if self.form == "int":
            return int(self.values[i])
        if self.form == "numpy":
            return np.array(self.values[i], np.uint8)
        if self.form == "half":
            return np.array(self.values[i], np.float16)
        return torch.tensor(self.values[i], dtype=torch.int16)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("form", ["int", "numpy", "half", "torch"])
@pytest.mark.parametrize(
    "values", [[1, 2], [1, 70_000], [1, -1], [0.5, 2.7], [1.0, np.nan], [1.0, np.inf], [1e30, 1.0], [2049.00001, 1.0]]
)
@pytest.mark.parametrize("stored", [list, np.array])
def test_a_cast_raises_wraps_and_rounds_as_the_users_own(form, values, stored):
    def outcome(kind):
        try:
            return str(next(iter(kind(Casts(stored(values), form), 2))).tolist())
        except Exception as error:
            return type(error)

    assert outcome(gpufeed.DataLoader) == outcome(data.DataLoader)


class WithIndex(Base):
    def __getitem__(self, i):
        return self.x[i], i


@pytest.mark.filterwarnings("ignore:gpufeed. Several batches")
@pytest.mark.parametrize("indices", [np.arange(6, dtype=np.int32), torch.arange(6, dtype=torch.int32), np.arange(6)])
def test_an_index_that_reaches_the_sample_keeps_its_dtype(indices):
    for dataset, sampler in ((data.Subset(WithIndex(), indices), None), (WithIndex(), collections.deque(indices))):
        assert_same(*(list(kind(dataset, 4, sampler=sampler)) for kind in (gpufeed.DataLoader, data.DataLoader)))


class Doubles(data.Subset):
    def __init__(self, dataset, indices):
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, i):
        return 2 * self.dataset[self.indices[i]]


class PassesOn(data.Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __getitem__(self, i):
        return -self.inner[i]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    "make", [Doubles, lambda *given: PassesOn(data.Subset(*given))], ids=["inherited", "passed on"]
)
def test_a_getitem_that_torch_skips_is_skipped_with_a_warning_whose_fix_works(make, on_error, monkeypatch):
    dataset = make(torch.arange(9), [1, 2])
    with pytest.warns(UserWarning, match="never runs.*`__getitems__ = None`"):
        assert next(iter(gpufeed.DataLoader(dataset, 2, on_error=on_error))).tolist() == [1, 2]
    monkeypatch.setattr(type(dataset), "__getitems__", None, raising=False)
    assert next(iter(gpufeed.DataLoader(dataset, 2))).tolist() == [dataset[0], dataset[1]]


def described(value):
    if isinstance(value, dict | list | tuple):
        return type(value), [described(part) for part in (value.items() if isinstance(value, dict) else value)]
    return type(value), str(getattr(value, "dtype", "")), np.asarray(value).tolist()


class EveryType(Table):
    def __getitem__(self, i):
        image = self.transform(Image.fromarray(self.images[i]))
        return [image, self.images[i]], {"at": self.order[i], "name": self.names[i]}, self.pairs[i], np.array(i), 0.5


@pytest.mark.parametrize("dataset", [EveryType(), FrameRows(), data.TensorDataset(torch.rand(9, 2), torch.arange(9))])
def test_a_collate_fn_gets_gathered_samples_of_the_datasets_own_types(dataset):
    loader = gpufeed.DataLoader(dataset, 4, collate_fn=described)
    assert "gather" in loader.explain().accelerated
    assert list(loader) == list(data.DataLoader(dataset, 4, collate_fn=described))


def draws_in_its_worker(samples):
    return described(samples), torch.rand(1).item(), data.get_worker_info().id


@pytest.mark.parametrize(("kind", "device"), [(EveryType, None), (FrameRows, "meta")])
def test_with_workers_the_samples_are_gathered_and_collated_in_them(kind, device):
    arguments = {"collate_fn": draws_in_its_worker, "num_workers": 2, "sampler": [3, 1, 8, -1, 0, 2], "batch_size": 2}
    loader = gpufeed.DataLoader(kind(), device=device, **arguments)
    assert "gather" in loader.explain().accelerated
    assert epoch(loader) == epoch(data.DataLoader(kind(), **arguments))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("steps", [[], [T.Resize((8, 8)), T.OnBatch(len)]], ids=["ragged", "resized"])
@pytest.mark.parametrize("kind", ["classes", "masks", "boxes"])
def test_a_collate_fn_gets_a_pipelines_own_samples(kind, steps, workers, tmp_path):
    paths = write_photos(tmp_path / "images", 4)
    for path in map(pathlib.Path, paths):
        for folder in ("masks", "labels"):
            (tmp_path / folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        name = path.relative_to(tmp_path / "images")
        Image.open(path).convert("L").point(lambda level: level // 99).save(
            (tmp_path / "masks" / name).with_suffix(".png")
        )
        (tmp_path / "labels" / name).with_suffix(".txt").write_text("0 0.5 0.5 0.4 0.2")
    source = {
        "classes": sources.ImageFolder(tmp_path / "images"),
        "masks": sources.Segmentation(tmp_path / "images", tmp_path / "masks"),
        "boxes": sources.Yolo(tmp_path / "labels", tmp_path / "images", classes=("thing",)),
    }[kind]
    pipeline = gpufeed.Pipeline(source, steps, output={"dict": kind == "classes"})
    loader = gpufeed.DataLoader(pipeline, 4, collate_fn=list, num_workers=workers, device="cpu")
    assert "decode" in loader.explain().accelerated
    assert_same(list(loader), [[pipeline[index] for index in range(4)]])


def test_a_collate_fn_gets_host_tensors_only_if_it_cannot_take_the_devices():
    class Elsewhere(torch.Tensor):
        is_cpu = False

        def to(self, device, non_blocking):
            return self.as_subclass(torch.Tensor)

    def edits_and_fails(samples):
        seen.append(type(samples[0]))
        samples[0] += 1
        if type(samples[0]) is Elsewhere:
            raise TypeError("can't convert it to NumPy")
        return torch.stack(samples)

    seen, collator = [], Collator(edits_and_fails, workers=False)
    for _ in range(2):
        assert collator([torch.zeros(()).as_subclass(Elsewhere) for _ in range(2)], 0).tolist() == [1, 0]
    assert seen == [Elsewhere, torch.Tensor, torch.Tensor]
    loader = gpufeed.DataLoader(Casts([1, 2], "torch"), 4, collate_fn=lambda samples: samples[0].device, device="meta")
    assert next(iter(loader)).type == "meta"


class Splits(data.Dataset):
    def __init__(self, paths):
        self.rows, self.settings = [(path, 0) for path in paths * 8], {"shift": 0}

    def __len__(self):
        return len(self.rows)

    def shifted(self, label):
        return label + self.settings["shift"] + SHIFTS[0]

    def __getitem__(self, i):
        path, label = self.rows[i]
        if label >= 0:
            label = self.shifted(label)
        return transforms.functional.to_tensor(Image.open(path).convert("RGB").resize((4, 4))), label


SHIFTS = [0]


@pytest.mark.parametrize(
    "edit",
    [
        lambda dataset: setattr(dataset, "rows", [(path, 1) for path, _ in dataset.rows]),
        lambda dataset: dataset.rows.__setitem__(slice(None), [(path, 1) for path, _ in dataset.rows]),
        lambda dataset: dataset.settings.update(shift=1),
        lambda dataset: SHIFTS.__setitem__(0, 1),
    ],
    ids=["attribute", "list", "dict", "global"],
)
def test_a_pass_does_not_see_what_the_loop_changes_meanwhile(edit, photo_paths):
    SHIFTS[0] = 0
    loader = gpufeed.DataLoader(dataset := Splits(photo_paths), 4, num_workers=2)
    assert not loader.explain().in_workers
    for _, labels in loader:
        assert not labels.any()
        edit(dataset)
    assert next(iter(loader))[1].all()
