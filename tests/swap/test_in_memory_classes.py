"""Users' own classes over data in memory."""

import dataclasses
import functools
import io
import linecache
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms

import gpufeed
from gpufeed.swap import NotRecognised, recognise
from tests.support.swapping import assert_like_stock, skip_before_python_3_11

COUNT = 13


@dataclasses.dataclass
class Record:
    features: list
    label: int


class Base(data.Dataset):
    def __init__(self):
        rng = np.random.default_rng(0)
        self.x, self.y = torch.randn(40, 6), torch.arange(40)
        self.a, self.b = rng.normal(size=(40, 6)), rng.integers(0, 9, 40).astype(np.int32)
        self.images = rng.integers(0, 256, (40, 8, 10, 3), np.uint8)
        self.labels, self.names = [i % 3 for i in range(40)], [f"row {i}" for i in range(40)]
        self.pairs = list(zip(self.a, self.labels, strict=True))
        self.records = [{"features": row.tolist(), "label": label} for row, label in self.pairs]
        self.objects = [Record(**record) for record in self.records]
        self.window, self.train, self.transform = 5, True, None

    def __len__(self):
        return COUNT


class TwoTensors(Base):
    def __getitem__(self, i):
        """A docstring is no statement."""
        return self.x[i], self.y[i]


class Guarded(Base):
    def __getitem__(self, idx: int) -> dict:
        if torch.is_tensor(idx):
            idx = idx.tolist()
        if idx >= len(self):
            raise IndexError(idx)
        sample = {"x": self.x[idx, :-1], "last": self.x[idx][-1], "name": self.names[idx], "index": idx}
        if self.train and self.y is not None:
            sample["y"] = self.y[idx].item()
        if self.transform:
            sample = self.transform(sample)
        return sample


class Casts(Base):
    def __getitem__(self, i):
        features = torch.from_numpy(self.a[i]).float().unsqueeze(0)
        label = torch.tensor(self.b[i], dtype=torch.long)
        return features, label, self.a[i].astype(np.float32), int(self.b[i]), self.b[i], float(self.labels[i])


class Constructors(Base):
    def __getitem__(self, i):
        one = torch.tensor([self.labels[i]], dtype=torch.float32)
        typed = torch.FloatTensor(self.a[i]), torch.LongTensor([self.labels[i]]), torch.Tensor(self.a[i])
        return one, typed, torch.as_tensor(self.a[i]).to(torch.float16), np.array(self.labels[i]), 0, "tag"


class Shapes(Base):
    def __getitem__(self, i):
        grid = self.x[i].view(2, 3)
        channels = torch.tensor(self.images[i]).permute(2, 0, 1)
        first, second = grid
        return grid.T, grid.flatten().clone(), channels, np.expand_dims(self.a[i], -1).squeeze(), second, first[None]


class ListOfPairs(Base):
    def __getitem__(self, i):
        features, label = self.pairs[i]
        return torch.from_numpy(features).type(torch.FloatTensor), label


class ListOfRecords(Base):
    def __getitem__(self, i):
        record = self.records[i]
        return dict(x=torch.tensor(record["features"]), y=record["label"], z=self.objects[i].label)  # noqa: C408


class WholeRecords(Base):
    def __getitem__(self, i):
        return self.records[i]


class Windows(Base):
    def __getitem__(self, i):
        return self.x[i : i + self.window], self.y[i + self.window]


class StridedWindows(Base):
    def __getitem__(self, i):
        start = 2 * i + 1
        end = start + self.window
        return torch.tensor(self.a[start:end, :-1], dtype=torch.float32), self.a[end : end + 3, -1]


class TokenWindows(Base):
    def __getitem__(self, i):
        chunk = torch.tensor(self.labels[i : i + self.window + 1])
        return chunk[:-1], chunk[1:], self.x[i] if self.train else self.x[i] * 2


class ColumnWindows(Base):
    def __init__(self):
        self.signal = torch.randn(3, 40)

    def __getitem__(self, i):
        return self.signal[:, i : i + 4], self.signal[:, i + 4]


class ScaledImages(Base):
    def __getitem__(self, i):
        first = torch.from_numpy(self.images[i]).permute(2, 0, 1).float() / 255
        return first, (self.images[i] / 255.0).astype(np.float32).transpose(2, 0, 1)


class TransformedImages(Base):
    def __init__(self):
        super().__init__()
        self.transform = transforms.Compose([transforms.CenterCrop(6), transforms.ToTensor()])

    def __getitem__(self, i):
        return self.transform(Image.fromarray(self.images[i])), self.labels[i]


class ImagesWithComputedLabels(TransformedImages):
    def __getitem__(self, i):
        return self.transform(Image.fromarray(self.images[i])), self.names[i].upper(), self.y[i] % 2


class WithHelper(Base):
    def row(self, at, shift=1):
        return self.x[at + shift]

    def __getitem__(self, i):
        return self.row(i), self.row(i, shift=2)


class UnsignedTokens(Base):
    short, wide = np.arange(65_500, 65_535, dtype=np.uint16), np.arange(2**32 - 40, 2**32, dtype=np.uint32)

    def __getitem__(self, i):
        window = torch.from_numpy(self.short[i : i + 9].astype(np.int64))
        return window[:-1], window[1:], self.wide[i : i + 2], int(self.wide[i]), self.short[i]


class TupleOfFields(Base):
    def __getitem__(self, i):
        field = self.y[i]
        return tuple(field[i] for field in (self.x, self.a)), [part[i + 1] for part in [self.b, self.names]], field


class DictOfFields(TransformedImages):
    def __init__(self):
        super().__init__()
        self.encodings = {"ids": self.b.reshape(20, 2).tolist(), "mask": np.ones((20, 2), bool)}

    def __getitem__(self, i):
        item = {key: torch.tensor(values[i]) for key, values in self.encodings.items()}
        item["labels"] = torch.tensor(self.labels[i])
        return item


class FieldsBesideUsersCode(DictOfFields):
    def __getitem__(self, i):
        item = {key: self.x[i] if key == "ids" else self.y[i] for key in self.encodings}
        item["image"], item["name"] = self.transform(Image.fromarray(self.images[i])), self.names[i].upper()
        return item


class OverAnother(data.Dataset):
    def __init__(self):
        self.inner = TwoTensors()

    def __len__(self):
        return COUNT

    def __getitem__(self, i):
        x, y = self.inner[i]
        return x, y, i


def passing(function):
    @functools.wraps(function)
    def wrapper(self, i):
        return function(self, i)[::-1]

    return wrapper


class Decorated(Base):
    @passing
    def __getitem__(self, i):
        return self.x[i], self.y[i]


class AsLists(Base):
    def __getitem__(self, i):
        return (
            self.x[i].tolist(),
            self.b[i].tolist(),
            torch.tensor(self.x[i].tolist()),
            self.images[i, :2, :2, 0].tolist(),
        )


class ComputedIndices(Base):
    def __getitem__(self, i):
        row, column = divmod(i, 6)
        for offset in range(2):
            row += offset
        return self.x[row, column], self.x[row][column], self.x[len(self) - 1 - i], self.labels[i] - 1


class Series(Base):
    """Windows of several series that differ in length."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.groups = [
            {"x": rng.random((size, 3)), "y": torch.rand(size), "ids": list(range(size))} for size in (9, 14)
        ]
        self.by_name, self.cube = {"a": self.groups[1], "b": self.groups[0]}, torch.rand(2, 14, 3)
        self.index = [(group, start, start + 4) for group, count in enumerate((4, 9)) for start in range(count)]
        self.names = ["ba"[group] for group, _, _ in self.index]

    def __getitem__(self, i):
        group, start, stop = self.index[i]
        series, named = self.groups[group], self.by_name[self.names[i]]
        windows = (
            torch.from_numpy(series["x"][start:stop, 1:]),
            named["y"][start : start + 2],
            self.cube[group, start:stop],
        )
        return windows, series["y"][stop], torch.tensor(series["ids"][start:stop]), named["ids"][stop]


@pytest.mark.parametrize(
    "kind",
    [
        *(Decorated, AsLists, ComputedIndices, Series),
        *(TwoTensors, Guarded, Casts, Constructors, Shapes, ListOfPairs, ListOfRecords, WholeRecords, Windows),
        *(StridedWindows, TokenWindows, ColumnWindows, ScaledImages, TransformedImages, ImagesWithComputedLabels),
        *(WithHelper, OverAnother, UnsignedTokens, TupleOfFields, DictOfFields, FieldsBesideUsersCode),
    ],
)
def test_recognised_classes_are_bit_identical_and_untouched(kind):
    dataset = kind()
    before = dict(vars(dataset))
    assert_like_stock(dataset, fast=True)
    assert vars(dataset).keys() == before.keys()
    assert all(vars(dataset)[name] is value for name, value in before.items())


def test_windows_are_not_stored():
    dataset = Windows()
    column = recognise(dataset, data.default_collate).columns["sample[0]"]
    assert column.data.data_ptr() == dataset.x.data_ptr()


def test_edited_lists_and_settings_are_seen_by_the_next_pass():
    dataset = Guarded()
    loader = gpufeed.DataLoader(dataset, COUNT)
    assert "y" in next(iter(loader))
    dataset.train, dataset.names[0] = False, "new"
    batch = next(iter(loader))
    assert "y" not in batch
    assert batch["name"][0] == "new"


def test_lists_are_stacked_once_if_they_are_declared_constant():
    dataset = ListOfPairs()
    first, second = (
        recognise(dataset, data.default_collate, declared_constant=True).columns["sample[0]"] for _ in range(2)
    )
    assert first.data.data_ptr() == second.data.data_ptr()


class AddsNoise(Base):
    def __getitem__(self, i):
        return self.x[i] + torch.randn(6), self.y[i]


class ComputedProperty(Base):
    @property
    def features(self):
        return self.x * torch.rand(1)

    def __getitem__(self, i):
        return self.features[i], self.y[i]


class Forwarding(Base):
    def __getattr__(self, name):
        if name != "z":
            raise AttributeError(name)
        return self.x + torch.rand(1)

    def __getitem__(self, i):
        return self.z[i]


class WindowsRunShort(Base):
    def __getitem__(self, i):
        return self.x[i + 24 : i + 32]


class LooksBack(Base):
    def __getitem__(self, i):
        return self.x[i - 1], self.y[i]


class BranchesOnSample(Base):
    def __getitem__(self, i):
        if i < 5:
            return self.x[i], 0
        return self.x[i], 1


class CastsTwice(Base):
    def __getitem__(self, i):
        return self.x[i].long().float()


class ShadowsTorch(Base):
    def __getitem__(self, i):
        torch = np
        return torch.flip(self.a[i]).copy()


class FiltersFields(Base):
    def __getitem__(self, i):
        return [field[i] for field in (self.y, self.b) if field[i] % 2] or [self.y[0]]


class NoisyFields(Base):
    def __getitem__(self, i):
        return tuple(field[i] + torch.rand(1) for field in (self.x, self.y))


class ShadowsTuple(Base):
    def __getitem__(self, i):
        tuple = sum
        return tuple(field[i] for field in (self.x, self.y))


class AsksForNone(Base):
    gaps = (None, 1) * 20

    def __getitem__(self, i):
        return self.x[i] if self.gaps[i] is None else self.x[i + 1]


class CatchesErrors(Base):
    def __getitem__(self, i):
        try:
            return self.x[i] * 2
        except Exception:
            return self.x[i]


def counting():
    calls = 0

    def count():
        nonlocal calls
        calls += 1

    return count


class CountsInAClosure(Base):
    count = staticmethod(counting())

    def __getitem__(self, i):
        self.count()
        return self.x[i]


class Matches(Base):
    def __getitem__(self, i):
        match self.pairs[i]:
            case (_, label):
                return label
        return self.y[i]


class SeriesRunShort(Series):
    def __getitem__(self, i):
        group, start, _ = self.index[i]
        return self.groups[group]["x"][start : start + 7]


class ChangesItsTable(Base):
    def __getitem__(self, i):
        start = self.y[i]
        start += 0
        return self.x[start]


class SqueezesALongAxis(Base):
    def __getitem__(self, i):
        return self.a[i].squeeze(0)


class MixedLabels(Base):
    def __getitem__(self, i):
        return self.x[i], self.mixed[i]

    mixed = [1, 0.5] * 20


@pytest.mark.parametrize(
    "kind",
    [
        *(AsksForNone, CatchesErrors, CountsInAClosure, Matches, SeriesRunShort, ChangesItsTable),
        *(AddsNoise, ComputedProperty, Forwarding, WindowsRunShort, LooksBack, BranchesOnSample),
        *(CastsTwice, ShadowsTorch, MixedLabels, FiltersFields, NoisyFields, ShadowsTuple),
    ],
)
def test_near_misses_run_as_they_are(kind):
    assert_like_stock(kind(), fast=False, stock={"batch_size": 1})


class ScalesItsData(Base):
    def __getitem__(self, i):
        row = self.x[i].float()
        row /= 2
        return row


def test_tracing_leaves_the_data_alone_where_the_code_would_change_it():
    before = (dataset := ScalesItsData()).x.clone()
    with pytest.raises(NotRecognised, match="changes something"):
        recognise(dataset, data.default_collate)
    assert torch.equal(dataset.x, before)


class ReadsOn(Base):
    def __init__(self):
        self.lines = io.StringIO("".join(f"{number}\n" for number in range(COUNT)))

    def __getitem__(self, i):
        return int(self.lines.readline())


def test_tracing_reads_nothing_from_an_open_file():
    assert torch.cat(list(gpufeed.DataLoader(ReadsOn(), 4))).tolist() == list(range(COUNT))


def test_explain_names_the_line():
    skip_before_python_3_11()
    line = AddsNoise.__getitem__.__code__.co_firstlineno + 1
    assert f"{__file__}:{line}: `torch.randn(6)`" in str(gpufeed.DataLoader(AddsNoise()).explain())


CELL = """
import torch

class Cell:
    x = torch.rand(9, 2)
    def __len__(self):
        return 9
    def __getitem__(self, i):
        return torch.as_tensor(self.x[i])
"""


def from_cell(monkeypatch, listed):
    """Run each statement alone and leave `listed` in the line cache, as IPython does."""
    name, scope = f"<cell-{random.random()}>", {}
    if listed:
        monkeypatch.setitem(linecache.cache, name, (len(listed), None, listed.splitlines(keepends=True), name))
    exec(compile("import torch", name, "exec"), scope)
    exec(compile(CELL.replace("import torch", ""), name, "exec"), scope)
    return scope["Cell"]()


def test_a_class_from_a_notebook_cell_is_recognised(monkeypatch):
    assert_like_stock(from_cell(monkeypatch, CELL), fast=True)


@pytest.mark.parametrize("listed", [None, CELL.replace("x[i]", "x[i, 0]")], ids=["missing", "edited"])
def test_the_code_that_runs_counts_and_not_its_source(monkeypatch, listed):
    assert_like_stock(from_cell(monkeypatch, listed), fast=True)


def test_numpys_refusal_to_squeeze_reaches_the_loop():
    with pytest.raises(ValueError, match="squeeze"):
        list(gpufeed.DataLoader(SqueezesALongAxis(), 4))
