"""Users' code sees its own objects, and a seed reaches its generators."""

import copy
import io
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

from gpufeed import ConfigError, DataLoader, Pipeline

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:gpufeed. (skipped|replaced)")


def flat(batches):
    return [value for batch in batches for value in (batch[-1] if type(batch) is list else batch).tolist()]


class Configured(data.Dataset):
    offset = 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 1 and self.offset:
            raise OSError("unreadable")
        return np.zeros((4, 4, 3), np.uint8), index + self.offset


def configure(worker):
    dataset = data.get_worker_info().dataset
    dataset = dataset.source if type(dataset) is Pipeline else dataset
    assert type(dataset) is Configured
    dataset.offset = 100


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Pipeline], ids=["plain", "pipeline"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"sampler": [0, 2, 3, 4]},
        {"sampler": [0, 2, 3, 4], "seed": 0, "persistent_workers": True},
        {"on_error": "skip"},
        {"on_error": "replace"},
        {"on_error": "replace", "sampler": "one by one"},
    ],
)
def test_every_sample_comes_from_the_dataset_that_worker_init_fn_was_shown(wrap, arguments):
    arguments = arguments | {"sampler": iter([1, 0] * 9)} if arguments.get("sampler") == "one by one" else arguments
    found = flat(DataLoader(wrap(Configured()), 2, num_workers=1, worker_init_fn=configure, **arguments))
    assert found and set(found) <= {100, 102, 103, 104, 105}


def test_so_it_does_in_a_spawned_worker():
    arguments = {"num_workers": 1, "worker_init_fn": configure, "multiprocessing_context": "spawn"}
    assert flat(DataLoader(Configured(), 6, on_error="skip", seed=0, persistent_workers=True, **arguments))[0] == 100


def test_a_stream_finds_itself_in_the_workers_info():
    class Stream(data.IterableDataset):
        def __iter__(self):
            yield data.get_worker_info().dataset is self

    assert flat(DataLoader(Stream(), num_workers=1)) == [True]


def test_a_worker_init_fn_that_changes_the_dataset_keeps_it_in_workers():
    def double(worker):
        data.get_worker_info().dataset.tensors[0].mul_(2)

    def seeds(worker):
        np.random.seed(data.get_worker_info().seed % 2**32)

    dataset = data.TensorDataset(torch.arange(4))
    loader = DataLoader(dataset, 4, num_workers=1, worker_init_fn=double)
    assert flat(loader) == [0, 2, 4, 6]
    assert "worker_init_fn" in str(loader.explain())
    assert DataLoader(dataset, 4, num_workers=1, worker_init_fn=seeds).explain().engine == "resident"


class Draws(data.Dataset):
    def __init__(self):
        albumentations = pytest.importorskip("albumentations")
        self.augment = albumentations.Compose([albumentations.RandomBrightnessContrast(p=1)])
        self.generators = np.random.default_rng(), np.random.RandomState(), random.Random()
        self.torch = torch.Generator()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        image = self.augment(image=np.full((1, 1, 1), 0.5, np.float32))["image"]
        draws = [one.random() for one in (*self.generators, random, np.random)]
        return torch.tensor([image.item(), *draws, *(torch.rand(1, generator=one) for one in (None, self.torch))])


class StreamOfDraws(data.IterableDataset):
    def __init__(self):
        self.draws = Draws()

    def __iter__(self):
        return (self.draws[0] for _ in range(1 if data.get_worker_info() else 2))


@pytest.mark.parametrize("kind", [Draws, StreamOfDraws])
@pytest.mark.parametrize("workers", [0, 2])
def test_each_generator_follows_from_the_seed_the_epoch_and_the_worker(kind, workers):
    loader = DataLoader(kind(), num_workers=workers, persistent_workers=bool(workers), seed=0)
    draws = torch.cat([*loader, *loader, *DataLoader(kind(), num_workers=workers, seed=1)])
    assert [len(column.unique()) for column in draws.T] == [6] * 8
    fresh = DataLoader(kind(), num_workers=workers, seed=0)
    fresh.set_epoch(1)
    assert torch.equal(torch.cat(list(fresh)), draws[2:4])


def test_a_seed_leaves_the_generators_of_the_loops_own_process_as_they_were():
    dataset = Draws()
    expected = copy.deepcopy(dataset)[0][:4]
    list(DataLoader(dataset, seed=0))
    assert torch.equal(dataset[0][:4], expected)


@pytest.mark.parametrize("how", ["own generator", "worker_init_fn"])
def test_workers_that_agree_on_an_order_by_their_own_seed_still_do(how):
    class Split(data.IterableDataset):
        def __init__(self):
            self.generator = random.Random(7) if how == "own generator" else random

        def __iter__(self):
            return iter(self.generator.sample(range(20), 20)[data.get_worker_info().id :: 2])

    init = (lambda worker: random.seed(7)) if how == "worker_init_fn" else None
    loader = DataLoader(Split(), 5, num_workers=2, persistent_workers=True, worker_init_fn=init, seed=0)
    assert [sorted(flat(loader)) for _ in range(2)] == [list(range(20))] * 2


NAMES = ["device", "engine", "seed", "cache", "memory_budget", "on_error", "shard", "stats", "bad_samples"]
NAMES += ["_epochs", "_passes", "_samplers"]


@pytest.mark.parametrize("way", ["before", "after", "class", "property"])
def test_a_subclass_keeps_its_attributes_and_we_keep_our_options(way):
    class Mine(DataLoader):
        def __init__(self, *arguments, **keywords):
            for name in NAMES if way == "before" else ():
                setattr(self, name, "mine")
            super().__init__(*arguments, **keywords)
            for name in NAMES if way == "after" else ():
                setattr(self, name, "mine")

    for name in NAMES if way in ("class", "property") else ():
        setattr(Mine, name, "mine" if way == "class" else property(lambda self: "mine"))
    dataset = data.TensorDataset(torch.arange(8))
    for loader in (Mine(dataset, 4, True, seed=1), copy.copy(Mine(dataset, 4, True, seed=1))):
        assert flat(loader) == flat(DataLoader(dataset, 4, True, seed=1))
        assert [getattr(loader, name) for name in NAMES] == ["mine"] * len(NAMES)
        assert (len(loader), loader.explain().engine, loader.state_dict()["loader"]["seed"]) == (2, "resident", 1)


def test_our_own_class_still_refuses_a_change_that_would_have_no_effect():
    loader = pickle.loads(pickle.dumps(DataLoader([1], seed=2)))
    with pytest.raises(ConfigError, match="cannot be changed"):
        loader.seed = 3
    assert loader.seed == 2


def test_a_subclass_that_keeps_one_endless_iterator_gets_ours():
    class Repeats:
        def __init__(self, batches):
            self.batches = batches

        def __iter__(self):
            while True:
                yield from self.batches

    class Endless(DataLoader):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            object.__setattr__(self, "batch_sampler", Repeats(self.batch_sampler))
            self.iterator = self._get_iterator()

        def __iter__(self):
            return (next(self.iterator) for _ in range(2))

    loader = Endless(data.TensorDataset(torch.arange(4)), 2)
    assert (flat(loader), flat(loader), loader.stats.batches) == ([0, 1, 2, 3], [0, 1, 2, 3], 4)


def test_a_samplers_epoch_stays_a_number_that_a_checkpoint_can_hold():
    sampler = data.DistributedSampler(range(4), 1, 0)
    attributes, loader = set(vars(sampler)), DataLoader(range(4), sampler=sampler)
    sampler.set_epoch(3)
    list(loader)
    torch.save(sampler.epoch, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == 3
    assert (type(sampler.epoch), set(vars(sampler))) == (int, attributes)
    sampler.set_epoch(3)
    list(loader)
    assert loader.state_dict()["pass"]["epoch"] == 3


class Unsplit(data.IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize(
    ("dataset", "arguments", "count"),
    [
        (Unsplit(), {"num_workers": 1}, 0),
        (Unsplit(), {"num_workers": 2}, 3),
        (Unsplit(), {"num_workers": 2, "persistent_workers": True, "batch_size": None}, 3),
        (Unsplit(), {"pin_memory": True, "pin_memory_device": "cuda"}, None),
        (data.TensorDataset(torch.arange(3)), {"pin_memory": True, "pin_memory_device": "cuda"}, None),
    ],
)
def test_what_torch_warns_about_is_warned_about(dataset, arguments, count):
    def warned(kind):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            warnings.filterwarnings("ignore", "This DataLoader will create")
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # Python's own, at a fork
            loader = kind(dataset, **arguments)
            len(loader), list(loader)
        return [(one.category, str(one.message)[:45]) for one in seen]

    ours = warned(DataLoader)
    assert ours == warned(data.DataLoader)
    assert ours if count is None else len(ours) == count
