import io
import itertools
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

import gpufeed
from gpufeed import ConfigError, Pipeline, sources
from tests.support.pipelines import assert_same, indices_of, loader_for, write_folder

FIXTURES = Path(__file__).parents[1] / "fixtures"


def numbers(count=20, start=0):
    return Pipeline(sources.Arrays({"number": np.arange(start, start + count)}))


class ShufflesWithPython(data.Sampler):
    def __iter__(self):
        return iter(random.sample(range(20), 20))


class DrawsAsItGoes(data.Sampler):
    def __iter__(self):
        return (int(np.random.randint(20)) for _ in range(20))


class Forgetful(data.Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(20).tolist())


ORDERS = {
    "stored": lambda: {},
    "shuffled": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(random.getrandbits(30))},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1.0] * 20, 20)},
    "replacement": lambda: {"sampler": data.RandomSampler(range(20), True, generator=torch.Generator())},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(20), 1, 0)},
    "python": lambda: {"sampler": ShufflesWithPython()},
    "lazy": lambda: {"sampler": DrawsAsItGoes()},
}


def taken(loader, count):
    batches = iter(loader)
    list(itertools.islice(batches, count))
    return batches


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("arguments", [{}, {"seed": 5}, {"engine": "workers"}, {"engine": "workers", "num_workers": 1}])
def test_every_sampler_resumes_in_mid_epoch(order, arguments):
    loader = gpufeed.DataLoader(numbers(), 3, **ORDERS[order](), **arguments)
    loader.set_epoch(2)
    batches = taken(loader, 3)
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    rest = indices_of(batches)
    torch.manual_seed(random.getrandbits(30))
    resumed = gpufeed.DataLoader(numbers(), 3, **ORDERS[order](), **arguments)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert len(rest) == 11
    assert indices_of(resumed) == rest
    assert len(list(resumed)) == 7


def test_a_resumed_pass_can_be_saved_and_resumed_again():
    def make():
        return gpufeed.DataLoader(numbers(), 2, shuffle=True)

    loader = make()
    batches = taken(loader, 2)
    state, rest = loader.state_dict(), indices_of(batches)
    for done in (0, 3, 2):
        loader = make()
        loader.load_state_dict(state)
        assert indices_of(itertools.islice(loader, done)) == rest[: 2 * done]
        state, rest = loader.state_dict(), rest[2 * done :]
    copy = make()
    copy.load_state_dict(state)
    assert indices_of(pickle.loads(pickle.dumps(copy))) == rest


def test_after_a_nested_pass_the_state_is_the_enclosing_ones():
    loader, resumed = (gpufeed.DataLoader(numbers(), 4, shuffle=True, seed=0) for _ in range(2))
    outer = taken(loader, 2)
    list(loader)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert indices_of(resumed) == indices_of(outer)
    assert indices_of(resumed) == indices_of(loader)


def test_naming_the_saved_epoch_resumes_it_and_naming_another_starts_that():
    loader = gpufeed.DataLoader(numbers(), 4, shuffle=True, seed=0)
    epochs = [indices_of(loader) for _ in range(2)]
    for stop, named, expected in ((2, 0, epochs[0][8:]), (2, 1, epochs[1]), (5, 0, []), (5, 1, epochs[1])):
        loader.set_epoch(0)
        taken(loader, stop)
        resumed = gpufeed.DataLoader(numbers(), 4, shuffle=True, seed=0)
        resumed.load_state_dict(loader.state_dict())
        resumed.sampler.set_epoch(named)
        assert indices_of(resumed) == expected
        assert named or indices_of(resumed) == epochs[1]


def test_an_iterable_dataset_resumes_at_its_position():
    class Counting(data.IterableDataset):
        def __iter__(self):
            return iter(range(10))

    loader, resumed = gpufeed.DataLoader(Counting(), 3), gpufeed.DataLoader(Counting(), 3)
    taken(loader, 2)
    resumed.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in resumed] == [[6, 7, 8], [9]]


@pytest.mark.parametrize("way", ["dali", "torch"])
def test_skipped_samples_are_not_read(tmp_path, way):
    paths = write_folder(tmp_path)
    loader, resumed = (loader_for(way, tmp_path, shuffle=True, seed=1) for _ in range(2))
    batches = iter(loader)
    done = indices_of(itertools.islice(batches, 3))
    resumed.load_state_dict(loader.state_dict())
    rest = list(batches)
    for index in done:
        paths[index].unlink()
    assert_same(resumed, rest)


def test_a_sampler_that_cannot_be_replayed_is_reported():
    loader, resumed = (gpufeed.DataLoader(numbers(), 8, sampler=Forgetful()) for _ in range(2))
    taken(loader, 1)
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="another order"):
        assert len(indices_of(resumed)) == 12


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"dataset": numbers(21)}, "number of samples was 20 and is 21"),
        ({"dataset": numbers(start=5)}, "another dataset"),
        ({"batch_size": 5}, "`batch_size` was 4 and is 5"),
        ({"shuffle": False}, "sampler"),
        ({"seed": 1}, "`seed`"),
    ],
)
def test_another_loaders_state_is_refused(other, message):
    arguments = {"dataset": numbers(), "batch_size": 4, "shuffle": True}
    with pytest.raises(ConfigError, match=message):
        gpufeed.DataLoader(**arguments | other).load_state_dict(gpufeed.DataLoader(**arguments).state_dict())


@pytest.mark.parametrize(
    ("state", "message"), [({"version": 99}, "Upgrade"), ({"version": 1}, "damaged"), ([], "Pass")]
)
def test_a_foreign_state_is_refused(state, message):
    with pytest.raises(ConfigError, match=message):
        gpufeed.DataLoader(numbers()).load_state_dict(state)


@pytest.mark.parametrize(
    "case", json.loads((FIXTURES / "loader_state_v1.json").read_text()), ids=lambda case: case["name"]
)
def test_version_1_states_resume_as_they_did_when_saved(case):
    images = np.arange(20 * 16).astype(np.uint8).reshape(20, 1, 4, 4)
    source = sources.Arrays({"image": {"path": images, "kind": "image", "layout": "NCHW"}})
    pipeline = Pipeline(source, [gpufeed.transforms.RandomCrop(1)], output={"dtype": "uint8"})
    loader = gpufeed.DataLoader(pipeline, 4, shuffle=True, seed=case["seed"], device="cpu")
    loader.load_state_dict(case["state"])
    assert torch.cat([batch[0] for batch in loader]).flatten().tolist() == case["rest"]


def test_a_batch_that_failed_is_not_counted_as_delivered(tmp_path):
    path = write_folder(tmp_path)[5]
    loader, resumed = (loader_for("torch", tmp_path) for _ in range(2))
    path.rename(tmp_path / "away")
    batches = taken(loader, 1)
    with pytest.raises(gpufeed.DataError):
        next(batches)
    (tmp_path / "away").rename(path)
    resumed.load_state_dict(loader.state_dict())
    assert indices_of(resumed) == list(range(4, 22))


@pytest.mark.parametrize("named", ["before saving", "before loading", "after loading"])
def test_a_distributed_sampler_gives_the_next_epochs_order_whenever_that_was_named(named):
    loader, resumed = (gpufeed.DataLoader(numbers(), 4, **ORDERS["distributed"]()) for _ in range(2))
    loader.sampler.set_epoch(np.int64(4))
    list(loader)
    if named == "before saving":
        loader.sampler.set_epoch(5)
    state = json.loads(json.dumps(loader.state_dict()))
    if named == "before loading":
        resumed.sampler.set_epoch(5)
    resumed.load_state_dict(state)
    if named == "after loading":
        resumed.sampler.set_epoch(5)
    loader.sampler.set_epoch(5)
    assert (state["pass"]["epoch"], indices_of(resumed)) == (4, list(loader.sampler))


def test_with_shard_a_peek_leaves_the_state_as_it_was():
    loader = gpufeed.DataLoader(numbers(), 4, shuffle=True, shard="even")
    list(loader)
    state = loader.state_dict()
    next(iter(loader))
    assert loader.state_dict() == state
