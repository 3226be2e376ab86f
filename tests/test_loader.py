"""Both loaders get the same arguments and the same calls, and must give the same batches and generator states."""

import gc
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import gpufeed
from gpufeed import Pipeline, sources

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Opaque(data.Dataset):
    """It draws, so that its numbers show the state of the worker's or the loop's generator."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"index": int(index), "noise": torch.rand(2), "name": f"sample {int(index)}"}


class Stream(data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(torch.randperm(self.count).tolist())


class DrawsAsItGoes(data.Sampler):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __iter__(self):
        return (int(torch.randint(self.count, ())) for _ in range(self.count))


class DrawsAtOnce(data.Sampler):
    """A batch sampler with uneven batches and no length."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter([part.tolist() for part in torch.randperm(self.count).tensor_split(min(3, self.count))])


def make_dataset(kind, count):
    features, labels = torch.arange(count * 3.0).view(count, 3), torch.arange(count)
    if kind == "pipeline":
        return Pipeline(sources.Arrays({"features": features, "number": labels}))
    return {"tensors": data.TensorDataset(features, labels), "opaque": Opaque(count), "stream": Stream(count)}[kind]


def make_arguments(seed, dataset, workers):
    pick, count = random.Random(seed), len(dataset)
    generator = pick.choice([None, None, torch.Generator().manual_seed(seed), torch.default_generator])
    own = pick.choice([None, generator])
    arguments = {"generator": generator, "batch_size": pick.choice([1, 2, 3, 4, 50]), "drop_last": pick.random() < 0.3}
    orders = [
        {},
        {"shuffle": True},
        {"shuffle": True},
        {"shuffle": True, "batch_size": None, "drop_last": False},
        {"sampler": data.RandomSampler(dataset, generator=own)},
        {"sampler": data.RandomSampler(dataset, True, 40, generator=own)},
        {"sampler": data.RandomSampler(dataset, False, count + 3, generator=own)},
        {"sampler": data.SubsetRandomSampler(range(0, count, 2), generator=own)},
        {"sampler": data.WeightedRandomSampler(np.arange(count) + 1.0, 9, generator=own)},
        {"sampler": data.DistributedSampler(dataset, 2, 1, seed=seed)},
        {"sampler": [count - 1, 0, 0, -1]},
        {"sampler": DrawsAsItGoes(count)},
        {"batch_sampler": DrawsAtOnce(count), "batch_size": 1, "drop_last": False},
        {"batch_sampler": data.BatchSampler(data.RandomSampler(dataset), 3, True), "batch_size": 1, "drop_last": False},
    ]
    arguments |= {} if isinstance(dataset, Stream) else pick.choice(orders)
    if workers:
        arguments |= {"num_workers": pick.choice([1, 2]), "prefetch_factor": pick.choice([None, 1, 3])}
        arguments["persistent_workers"] = pick.random() < 0.4
    return arguments


def play(loader_class, seed, kind, workers):
    """A log of all that a script could observe."""
    pick, log = random.Random(seed), []
    dataset = make_dataset(kind, pick.choice([1, 8, 12, 13]))
    arguments = make_arguments(seed, dataset, workers)
    loader = loader_class(dataset, **arguments)
    torch.manual_seed(seed)

    def note(batch):
        own = arguments["generator"]
        log.append((repr(batch), torch.rand(1).item(), own and own.get_state().sum().item()))

    # With persistent workers torch's nested passes cut the outer one short, and what its workers draw after a
    # broken pass depends on timing.
    moves = ["all", "len"] if arguments.get("persistent_workers") else ["all", "break", "nest", "len", "unused"]
    for number in range(3 if workers else 5):
        if hasattr(arguments.get("sampler"), "set_epoch") and pick.random() < 0.5:
            loader.sampler.set_epoch(number)
        move = pick.choice(moves)
        if move == "len":
            note(len(loader) if not isinstance(loader.batch_sampler, DrawsAtOnce) else None)
        elif move == "unused":
            iter(loader)
        else:
            for step, batch in enumerate(itertools.islice(loader, pick.randrange(1, 5) if move == "break" else None)):
                note(batch)
                for inner in loader if move == "nest" and step == 1 else ():
                    note(inner)
        note(move)
    return log


@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.parametrize("kind", ["tensors", "pipeline", "opaque", "stream"])
@pytest.mark.parametrize(("workers", "seeds"), [(False, range(120)), (True, range(200, 212))])
def test_no_sequence_of_calls_tells_the_loaders_apart(kind, workers, seeds):
    for seed in seeds:
        assert play(gpufeed.DataLoader, seed, kind, workers) == play(data.DataLoader, seed, kind, workers), seed


def test_training_on_a_table_ends_with_the_same_bits_dropout_included():
    def train(loader_class):
        torch.manual_seed(0)
        dataset = data.TensorDataset(torch.randn(700, 8), torch.randn(700, 1))
        model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 1))
        optimizer, loader = torch.optim.SGD(model.parameters(), 0.05), loader_class(dataset, 32, shuffle=True)
        for _ in range(3):
            for features, target in loader:
                optimizer.zero_grad()
                (model(features) - target).square().mean().backward()
                optimizer.step()
        return [*model.parameters(), torch.get_rng_state()]

    assert all(map(torch.equal, train(gpufeed.DataLoader), train(data.DataLoader)))


@pytest.mark.parametrize(
    "arguments",
    [
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_sampler": [[0]], "shuffle": True},
        {"batch_sampler": [[0]], "drop_last": True},
        {"batch_size": None, "drop_last": True},
        {"batch_size": 0},
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"prefetch_factor": 0, "num_workers": 1},
        {"persistent_workers": True},
        {"multiprocessing_context": "spawn"},
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # torch's half-built iterator
def test_what_torch_refuses_is_refused_with_the_same_type(arguments):
    dataset = make_dataset("tensors", 4)
    with pytest.raises((ValueError, AssertionError)) as theirs:
        iter(data.DataLoader(dataset, **arguments))
    with pytest.raises(theirs.type):
        iter(gpufeed.DataLoader(dataset, **arguments))
    del theirs
    gc.collect(1)


@pytest.mark.parametrize("kind", ["tensors", "pipeline"])
def test_an_index_out_of_range_fails_its_own_batch_only(kind):
    batches = iter(gpufeed.DataLoader(make_dataset(kind, 4), 2, sampler=[0, 1, 2, 9, 3, 0]))
    assert next(batches)[1].tolist() == [0, 1]
    with pytest.raises(IndexError):
        next(batches)
    assert next(batches)[1].tolist() == [3, 0]


def test_an_endless_sampler_works_and_has_no_length():
    loader = gpufeed.DataLoader(make_dataset("pipeline", 3), 2, sampler=itertools.cycle([2, 0, 1]), seed=0)
    assert [batch[1].tolist() for batch in itertools.islice(loader, 3)] == [[2, 0], [1, 2], [0, 1]]
    with pytest.raises(TypeError):
        len(loader)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"engine": "dalli"}, "Did you mean 'dali'"),
        ({"device": "gpu"}, "'cuda'"),
        ({"device": "cuda:99"}, "device='auto'"),
        ({"seed": 1.5}, "`seed`"),
        ({"memory_budget": "lots"}, "`memory_budget`"),
        ({"on_error": "ignore"}, "'skip'"),
        ({"shard": True}, "'even'"),
    ],
)
def test_wrong_settings_are_refused_at_once(arguments, message):
    with pytest.raises(gpufeed.ConfigError, match=message):
        gpufeed.DataLoader(make_dataset("tensors", 4), **arguments)
