"""What a pass shows of the edits that its loop makes to the dataset, compared with the stock loader."""

import os

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets, transforms

import gpufeed
from gpufeed.sources.fetching import StockBatches
from tests.support.swapping import assert_same, write_photos

pd = pytest.importorskip("pandas")
COUNT, LEVEL = 12, 1 / 255
SETTINGS = {"shift": 0}


class Mixed(data.Dataset):
    """It holds its data in every way that gpufeed reads."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.x, self.a = torch.from_numpy(rng.random((20, 3))).clone(), rng.random((20, 2))
        self.order, self.labels, self.names = np.arange(COUNT), list(range(20)), [str(n) for n in range(20)]
        self.records = [{"ids": [n, n], "row": np.full(2, n), "tensor": torch.tensor([n])} for n in range(COUNT)]
        self.frame = pd.DataFrame({"u": rng.random(20), "v": rng.random(20)})
        self.series, self.starts = [np.arange(9.0), np.arange(11.0)], [(n % 2, n // 2) for n in range(COUNT)]
        self.number_of, self.flag = dict.fromkeys(self.names, 0), True
        SETTINGS["shift"] = 0

    def __len__(self):
        return COUNT

    def __getitem__(self, i):
        record, (series, start) = self.records[i], self.starts[i]
        from_lists = self.labels[i], self.names[i], torch.tensor(self.labels[i : i + 3]), self.number_of[self.names[i]]
        nested = torch.tensor(record["ids"]), record["row"], record["tensor"], self.series[series][start : start + 2]
        rows = self.x[i + SETTINGS["shift"]], self.a[self.order[i]], self.frame.iloc[i].values.copy()
        return rows if self.flag else rows[::-1], from_lists, nested


def assign(owner, key, value):
    owner[key] = value


EDITS = {
    "tensor": lambda one: one.x.add_(1),
    "tensor through NumPy": lambda one: np.negative(np.from_dlpack(one.x), out=np.from_dlpack(one.x)),
    "tensor's data": lambda one: setattr(one.x, "data", one.x + 1),
    "array": lambda one: one.a.fill(7),
    "attribute": lambda one: setattr(one, "a", one.a + 1),
    "flag": lambda one: setattr(one, "flag", False),
    "global": lambda one: SETTINGS.update(shift=2),
    "table": lambda one: assign(one.order, slice(None), one.order[::-1].copy()),
    "label": lambda one: assign(one.labels, 9, -1),
    "window of labels": lambda one: assign(one.labels, 13, -1),
    "name": lambda one: assign(one.names, 9, "0"),
    "dict": lambda one: one.number_of.update({"9": 5}),
    "records": lambda one: one.records.reverse(),
    "inner list": lambda one: assign(one.records[9]["ids"], 1, -1),
    "inner array": lambda one: one.records[9]["row"].fill(-1),
    "inner tensor": lambda one: one.records[9]["tensor"].neg_(),
    "series": lambda one: one.series[1].fill(3),
    "start": lambda one: assign(one.starts, 9, (0, 0)),
    "cell": lambda one: assign(one.frame.iloc, (9, 1), -1.0),
    "column": lambda one: assign(one.frame, "u", 2.0),
}


def assert_edits_show_as_under_torch(make, edit, tolerance=0.0, **arguments):
    """`make` gives the dataset, and what `edit` gets. The loop edits once, after the first batch."""

    def passes(kind):
        dataset, edited = make()
        loader, seen = kind(dataset, 2, **arguments), []
        assert kind is data.DataLoader or not loader.explain().in_workers
        for batch in loader:
            seen.append(batch)
            if len(seen) == 1:
                edit(edited)
        return seen, list(loader)

    assert_same(passes(gpufeed.DataLoader), passes(data.DataLoader), tolerance)


@pytest.mark.skipif(not pd.__version__.startswith("2."), reason="only pandas 2 can write to a table in place")
def test_a_table_that_pandas_edits_in_place_is_read_by_its_own_code():
    with pd.option_context("mode.copy_on_write", False):
        dataset = Mixed()
        loader = gpufeed.DataLoader(dataset, 2)
        assert "copy_on_write = True" in " ".join(str(loader.explain()).split())
        next(batches := iter(loader))
        EDITS["cell"](dataset)
        assert_same(list(batches), list(data.DataLoader(dataset, 2))[1:])
        assert not gpufeed.DataLoader(dataset, 2, cache=True).explain().in_workers


def alone():
    return (one := Mixed()), one


@pytest.mark.parametrize("edit", EDITS)
def test_without_workers_a_batch_has_the_data_as_it_is_when_the_loop_asks(edit):
    assert_edits_show_as_under_torch(alone, EDITS[edit])


def test_a_getitem_that_is_replaced_during_a_pass():
    def make():
        return (kind := type("Replaced", (Mixed,), {}))(), kind

    assert_edits_show_as_under_torch(make, lambda kind: setattr(kind, "__getitem__", lambda self, i: i))


def test_without_an_edit_the_datasets_own_code_makes_no_batch(photo_folder, monkeypatch):
    monkeypatch.delattr(StockBatches, "fetch")
    square = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    files = [kind(photo_folder, square) for kind in (datasets.ImageFolder, Files)]
    for dataset in (
        Mixed(),
        Pictures(6),
        Pictures(110),
        *files,
        pairs() + pairs(),
        files[0] + datasets.ImageFolder(photo_folder, square),
    ):
        for one in (dataset, data.Subset(dataset, [9, 2, 2, 4, 2])):
            assert len(list(gpufeed.DataLoader(one, 2, True))) == (len(one) + 1) // 2


@pytest.mark.parametrize("edit", EDITS)
def test_with_workers_a_pass_has_the_data_as_of_iter(edit):
    dataset = Mixed()
    before, loader = list(data.DataLoader(dataset, 2)), gpufeed.DataLoader(dataset, 2, num_workers=1)
    first = iter(loader)
    EDITS[edit](dataset)
    second = iter(loader)
    assert_same((list(second), list(first)), (list(data.DataLoader(dataset, 2)), before))


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_passes_shows_in_the_next(edit):
    loader = gpufeed.DataLoader(dataset := Mixed(), 2)
    list(loader)
    EDITS[edit](dataset)
    assert_same(list(loader), list(data.DataLoader(dataset, 2)))


@pytest.mark.parametrize(
    "edit",
    [
        lambda records: records[1].update(more=1),
        lambda records: [record.update(y=(float(record["y"][0]),)) for record in records],
        lambda records: [record["ids"].append(5) for record in records],
        lambda records: records.append(records[0]),
    ],
)
def test_samples_that_change_their_form_between_passes(edit):
    loader = gpufeed.DataLoader(records := [{"y": (n,), "ids": [n, n]} for n in range(200)], sampler=range(3))
    list(loader)
    edit(records)
    assert_same(list(loader), list(data.DataLoader(records, sampler=range(3))))


@pytest.mark.parametrize(
    "edit",
    [torch.Tensor.t_, torch.Tensor.requires_grad_, lambda values: values.resize_(2, 2)],
    ids=["turned", "grad", "cut"],
)
def test_a_tensor_that_changes_its_form_between_passes(edit):
    loader = gpufeed.DataLoader(dataset := data.TensorDataset(torch.rand(4, 4)), 2)
    assert list(loader) and loader.explain().recipe is loader.explain().recipe
    edit(dataset.tensors[0])
    assert [(x.tolist(), x.requires_grad) for (x,) in loader] == [
        (x.tolist(), x.requires_grad) for (x,) in data.DataLoader(dataset, 2)
    ]


@pytest.mark.parametrize("arguments", [{"engine": "workers"}, {"memory_budget": 8}], ids=["as it is", "no room"])
def test_worker_processes_start_at_iter(arguments):
    loader = gpufeed.DataLoader(values := torch.zeros(4), 4, num_workers=1, **arguments)
    first = iter(loader)
    values += 1
    assert [batch.tolist() for batches in (iter(loader), first) for batch in batches] == [[1] * 4, [0] * 4]


@pytest.mark.parametrize("seed", [None, 0])
def test_an_epoch_can_still_be_named_after_iter_has_started_the_workers(seed):
    def order(named_after_iter, **arguments):
        numbers = torch.arange(8)
        sampler = None if seed is not None else data.DistributedSampler(numbers, 1, 0)
        loader = gpufeed.DataLoader(numbers, 8, sampler is None, sampler, seed=seed, **arguments)
        batches = iter(loader) if named_after_iter else loader
        loader.sampler.set_epoch(3)
        return next(iter(batches)).tolist()

    assert order(True, engine="workers", num_workers=1) == order(False)


def pairs():
    return data.TensorDataset(torch.arange(6.0), torch.arange(6))


@pytest.mark.parametrize(
    "edit",
    [
        lambda subset: subset.indices.reverse(),
        lambda subset: subset.dataset.datasets.reverse(),
        lambda subset: subset.dataset.datasets[1].tensors[0].neg_(),
        lambda subset: setattr(subset.dataset.datasets[0], "tensors", (torch.ones(6), torch.ones(6, dtype=torch.long))),
    ],
)
def test_edits_inside_subsets_and_concatenations(edit):
    def make():
        (second := pairs()).tensors[1].add_(10)
        return (subset := data.Subset(pairs() + second, [11, 0, 7, 2, 3, 9, 4])), subset

    assert_edits_show_as_under_torch(make, edit)


class Pictures(data.Dataset):
    def __init__(self, side):
        self.images = np.random.default_rng(0).integers(0, 256, (COUNT, side, side, 3), np.uint8)
        self.transform = transforms.Compose([transforms.CenterCrop(4), transforms.ToTensor()])
        self.labels = list(range(COUNT))

    def __len__(self):
        return COUNT

    def __getitem__(self, i):
        return self.transform(Image.fromarray(self.images[i])), self.labels[i]


@pytest.mark.parametrize("side", [7, 110, 160], ids=["in blocks", "on threads", "too large to compare"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda one: one.images[5].fill(9),
        lambda one: assign(one.labels, 5, -1),
        lambda one: setattr(one.transform.transforms[0], "size", (2, 2)),
        lambda one: one.transform.transforms.append(transforms.Normalize(1, 2)),
    ],
)
def test_stored_images_that_were_made_ahead(edit, side):
    assert_edits_show_as_under_torch(lambda: ((one := Pictures(side)), one), edit)


class Files(datasets.ImageFolder):
    def __getitem__(self, index):
        return *super().__getitem__(index), self.targets[index] + 1


@pytest.mark.parametrize("kind", [datasets.ImageFolder, Files])
@pytest.mark.parametrize(
    "edit",
    [
        lambda one: setattr(one, "transform", transforms.Compose([transforms.Resize((4, 4)), transforms.ToTensor()])),
        lambda one: one.samples.reverse(),
        lambda one: one.targets.reverse(),
        lambda one: Image.new("RGB", (9, 9), "red").save(one.samples[2][0]),
    ],
)
def test_files_that_were_read_ahead(kind, edit, tmp_path):
    def make():
        write_photos(tmp_path, 6)
        one = kind(tmp_path, transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()]))
        return one, one

    assert_edits_show_as_under_torch(make, edit, LEVEL)


def test_each_epoch_reads_its_files_as_they_are(tmp_path):
    def write(value):
        (tmp_path / "a").mkdir(exist_ok=True)
        Image.new("RGB", (8, 8), (value,) * 3).save(tmp_path / "a" / "0.bmp")
        os.utime(tmp_path / "a" / "0.bmp", (1e9, 1e9))

    write(0)
    loader = gpufeed.DataLoader(datasets.ImageFolder(tmp_path, transforms.PILToTensor()))
    list(loader)
    assert not loader.explain().runs_into_next_epoch
    write(200)
    assert next(iter(loader))[0].max() == 200


def test_a_tensor_can_still_be_resized():
    values, seen = torch.arange(6), []
    for batch in gpufeed.DataLoader(gpufeed.Pipeline(gpufeed.sources.Arrays({"x": values})), 2, device="cpu"):
        seen += batch[0].tolist()
        values.resize_(1000 * len(seen))
    assert seen == list(range(6))


def test_an_error_of_the_datasets_own_code_costs_one_batch():
    dataset = Mixed()
    loader = gpufeed.DataLoader(dataset, 2)
    batches = iter(loader)
    next(batches)
    del dataset.records[3]["ids"]
    with pytest.raises(KeyError):
        next(batches)
    assert loader.state_dict()["pass"]["batches"] == 1
    assert [batch[1][0].tolist() for batch in batches] == [[4, 5], [6, 7], [8, 9], [10, 11]]
