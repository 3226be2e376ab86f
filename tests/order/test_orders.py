"""Orders of any length, stand-ins, samplers that fail or disagree, and balanced classes."""

import itertools
import json
import random
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils import data

from gpufeed import ConfigError, DataError, DataLoader, Pipeline, sources
from gpufeed.order import indices
from tests.support.pipelines import write_folder

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:gpufeed. (skipped|replaced)")


class Positions(data.Dataset):
    def __init__(self, count, bad=()):
        self.count, self.bad = count, bad

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("unreadable")
        return [index]


class Walks(data.Sampler):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def numbers(count):
    return data.TensorDataset(torch.arange(count))


def flat(batches, count=None):
    return [value for batch in itertools.islice(batches, count) for value in batch[-1].tolist()]


@pytest.fixture
def as_rank(monkeypatch):
    return lambda rank, world: (monkeypatch.setenv("RANK", str(rank)), monkeypatch.setenv("WORLD_SIZE", str(world)))


LONG = {
    "stored": lambda: (Positions(9 * 10**9), None),
    "longest": lambda: (Positions(sys.maxsize), None),
    "subset": lambda: (data.Subset(data.TensorDataset(torch.ones(1).expand(10**10)), range(5, 10**10)), None),
    "joined": lambda: ((ones := data.TensorDataset(torch.ones(1).expand(10**10))) + ones, None),
    "range": lambda: (Positions(10**13), range(10**12, 0, -7)),
    "replacement": lambda: (tokens := Positions(9 * 10**9), data.RandomSampler(tokens, True)),
    "beyond len": lambda: (rows := numbers(24), data.RandomSampler(rows, True, 10**100)),
    "permutations": lambda: (rows := numbers(5), data.RandomSampler(rows, False, 10**10)),
    "own generator": lambda: (rows := numbers(24), data.RandomSampler(rows, True, 10**30, torch.Generator())),
}


@pytest.mark.parametrize("name", LONG)
def test_what_torch_streams_gives_its_batches_in_little_memory_and_resumes(name):
    def make(kind=DataLoader, **arguments):
        torch.manual_seed(0)
        dataset, sampler = LONG[name]()
        return kind(dataset, 4, sampler=sampler, **arguments)

    tracemalloc.start()
    try:
        assert flat(make(), 20) == flat(make(data.DataLoader), 20)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    for arguments in ({}, {"seed": 1, "on_error": "skip", "shard": "even"}):
        loader, resumed = make(**arguments), make(**arguments)
        batches = iter(loader)
        assert len(flat(batches, 3)) == 12 and loader.explain()
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert flat(resumed, 3) == flat(batches, 3)


@pytest.mark.parametrize(("replacement", "count"), [(True, 140_001), (False, 140_001), (True, 7), (False, 7)])
@pytest.mark.parametrize("world", [1, 4])
def test_an_order_that_is_drawn_in_chunks_is_torchs_to_its_end(as_rank, replacement, count, world):
    rows = numbers(1000)
    sampler = data.RandomSampler(rows, replacement, count)
    torch.manual_seed(0)
    ours = flat(DataLoader(rows, 999, sampler=sampler))
    torch.manual_seed(0)
    assert ours == torch.cat(list(data.DataLoader(range(1000), 999, sampler=sampler))).tolist()
    whole = flat(DataLoader(rows, 999, sampler=sampler, seed=0))
    as_rank(world - 1, world)
    padded = whole + whole[: -count % world]
    assert flat(DataLoader(rows, 999, sampler=sampler, shard="even")) == padded[world - 1 :: world]


def test_weighted_draws_in_chunks_are_those_of_one_long_draw():
    weights = torch.arange(50.0, dtype=torch.float64)
    drawn = indices.weighted(weights, 150_000, True, torch.Generator().manual_seed(1), private=True)
    expected = torch.multinomial(weights, 150_000, True, generator=torch.Generator().manual_seed(1))
    assert drawn.take(np.arange(150_000)).tolist() == expected.tolist()
    endless = data.WeightedRandomSampler([0, 1, 1], 10**12)
    assert set(flat(DataLoader(numbers(3), 64, sampler=endless), 1)) == {1, 2}


def test_a_token_file_is_shuffled_without_a_list_and_resumes_near_its_end():
    loader = DataLoader(Positions(9 * 10**9), 1000, shuffle=True)
    first, second = flat(loader, 2), flat(loader, 2)
    assert len({*first, *second}) == 4000
    assert np.histogram(first, 4, (0, 9e9))[0].min() > 400
    state = loader.state_dict()
    state["pass"]["batches"] = len(loader) - 2
    loader.load_state_dict(state)
    assert len(set(flat(loader)) - set(second)) == 2000


@pytest.mark.parametrize("count", [1, 2, 5, 64, 1000, 4097])
def test_a_computed_permutation_has_each_index_once(monkeypatch, count):
    monkeypatch.setattr(indices, "TOO_MANY", 1)
    assert sorted(flat(DataLoader(numbers(count), 500, shuffle=True, seed=count))) == list(range(count))


@pytest.mark.parametrize("policy", ["skip", "replace"])
@pytest.mark.parametrize("engine", ["files", "files with threads ahead", "loop", "workers"])
def test_stand_ins_are_the_same_under_every_kind_of_sampler(tmp_path, policy, engine):
    bad, order = range(9), range(31)
    for path in write_folder(tmp_path, 40, (8, 8))[:9]:
        path.write_bytes(b"")
    files = Pipeline(sources.ImageFolder(tmp_path), output={"fields": ["image", "index"]})
    dataset = files if engine.startswith("files") else Positions(40, bad)
    arguments = {"on_error": policy, "num_workers": int(engine not in ("files", "loop"))}

    def found(**sampling):
        torch.manual_seed(0)
        return flat(DataLoader(dataset, **sampling, **arguments))

    expected = found(batch_size=2, sampler=order, drop_last=True)
    assert set(expected) <= set(order) - set(bad)
    assert found(batch_size=2, sampler=Walks(order), drop_last=True) == expected
    batches = Walks(list(data.BatchSampler(order, 2, False)))
    assert found(batch_sampler=batches) == found(batch_size=2, sampler=data.SequentialSampler(order))


def test_a_custom_sampler_is_not_read_ahead_until_a_stand_in_is_needed():
    sampler = itertools.count()
    batches = iter(DataLoader(Positions(10**6, {4}), 2, sampler=sampler, on_error="replace"))
    assert (flat(batches, 2), next(sampler)) == ([0, 1, 2, 3], 4)
    assert flat(DataLoader(Positions(10**6, {0}), 2, sampler=itertools.count(), on_error="replace"), 2)[1:] == [1, 2, 3]


def test_a_pass_that_is_mostly_unreadable_stops_under_a_custom_sampler_too():
    sampler = type("Sized", (Walks,), {"__len__": lambda self: 20})(range(20))
    with pytest.raises(DataError, match="Most samples"):
        list(DataLoader(Positions(100, range(15)), 4, sampler=sampler, on_error="skip"))


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 2}, {"engine": "workers"}, {"engine": "workers", "num_workers": 2}]
)
def test_a_samplers_error_comes_after_every_batch_before_it(arguments, seed):
    def order():
        yield from range(22)
        raise KeyError("the sampler's own")

    batches = iter(DataLoader(numbers(100), 4, sampler=order(), seed=seed, **arguments))
    assert flat(batches, 5) == list(range(20))
    with pytest.raises(KeyError, match="the sampler's own"):
        next(batches)
    assert list(batches) == []


class Shuffles(data.Sampler):
    def __init__(self, make, kept):
        self.make, self.kept = make, make() if kept else None

    def __iter__(self):
        order = list(range(40))
        (self.kept or self.make()).shuffle(order)
        return iter(order)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_ranks_agree_on_the_order_of_a_sampler_with_its_own_generator_or_refuse(as_rank, make):
    for generator, kept in ((make, True), (lambda: make(1), True), (lambda: make(1), False)):
        seen = []
        for rank in range(2):
            as_rank(rank, 2)
            seen += flat(DataLoader(numbers(40), 5, sampler=Shuffles(generator, kept), shard="exact"))
        assert sorted(seen) == list(range(40))
    with pytest.raises(ConfigError, match=r"Shuffles gives another one.*set_epoch"):
        iter(DataLoader(numbers(40), 5, sampler=Shuffles(make, False), shard="exact"))


class WithTargets(data.Dataset):
    def __init__(self, targets):
        self.targets = targets

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return np.zeros((2, 2, 3), np.uint8), self.targets[index]


LABELS = np.repeat([0, 1], [900, 100])
LABELLED = {
    "pipeline": lambda: Pipeline(sources.Arrays({"label": LABELS})),
    "subset": lambda: data.Subset(LABELLED["pipeline"](), range(999, 400, -1)),
    "tensors": lambda: data.TensorDataset(torch.zeros(1000, 2), torch.from_numpy(LABELS)),
    "targets": lambda: WithTargets(LABELS.tolist()),
    "joined": lambda: WithTargets([0] * 900) + WithTargets([1] * 100),
    "pipeline over targets": lambda: Pipeline(WithTargets(LABELS.tolist())),
}


@pytest.mark.parametrize("name", LABELLED)
def test_balanced_draws_each_class_equally_often(name):
    dataset = LABELLED[name]()
    labels = flat(DataLoader(dataset, 250, shuffle=True, sampler="balanced", seed=0))
    assert len(labels) == len(dataset)
    assert 0.43 < np.mean(labels) < 0.57


@pytest.mark.parametrize(
    ("dataset", "name", "message"),
    [
        (numbers(4), "balance", "Give 'balanced'"),
        (Positions(10**10), "balanced", "at most 16,777,216"),
        (Positions(4), "balanced", "this Positions does not have"),
        (data.TensorDataset(torch.rand(4)), "balanced", "one class for each sample"),
    ],
)
def test_a_named_sampler_that_cannot_work_is_refused(dataset, name, message):
    with pytest.raises(ConfigError, match=message):
        DataLoader(dataset, sampler=name)
