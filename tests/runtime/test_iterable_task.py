"""An IterableDataset resumes exactly from any position, or the loader refuses."""

import functools
import io
import itertools
import json
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import datapipes

from gpufeed import ConfigError, DataLoader, Pipeline

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

FIXTURES = Path(__file__).parents[1] / "fixtures"
WORKERS = {"none": {}, "two": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}


def share():
    """Uneven, so that one worker ends first, and with a short last batch for the other."""
    info = data.get_worker_info()
    return list(range(8)) if info is None else [[0, 1], [2, 3, 4, 5, 6], []][info.id]


class Shuffled(data.IterableDataset):
    """It draws from every kind of generator, at its start and as it goes."""

    def __init__(self):
        self.own, self.unseeded = random.Random(5), np.random.default_rng()

    def __iter__(self):
        items, info = share(), data.get_worker_info()
        self.own.shuffle(items)
        for item in items:
            draws = torch.rand(1).item(), random.random(), np.random.rand(), self.unseeded.random(), self.own.random()
            yield item + (sum(draws) + (info.seed % 97 if info else 0)) % 1


class Counts(data.IterableDataset):
    """A generator that keeps its place and its epoch in the dataset. `reads` counts the samples of all processes."""

    def __init__(self):
        self.place, self.epoch, self.resumes = 0, 0, False
        self.reads = torch.zeros(3, dtype=torch.int64).share_memory_()

    def __iter__(self):
        self.place, self.resumes, info = self.place * self.resumes, False, data.get_worker_info()
        for item in share()[self.place :]:
            self.place += 1
            self.reads[info.id if info else 0] += 1
            yield item + 100 * self.epoch
        self.epoch += 1

    def state_dict(self):
        return {"place": self.place, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.place, self.epoch, self.resumes = state["place"], state["epoch"], True


class Cursor:
    def __init__(self):
        self.items, self.state = share(), {"place": 0}

    def __next__(self):
        if self.state["place"] == len(self.items):
            raise StopIteration
        self.state["place"] += 1
        return self.items[self.state["place"] - 1]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class HasCursor(data.IterableDataset):
    def __iter__(self):
        return Cursor()


class IsCursor(Cursor, data.IterableDataset):
    def __iter__(self):
        self.items, self.state = share(), {"place": 0}
        return self


class Plain(data.IterableDataset):
    def __iter__(self):
        return iter(share())


class OtherProtocol(Plain):
    def state_dict(self, samples_so_far):
        return {}

    def load_state_dict(self, state):
        raise AssertionError


class StateWithoutPlace(Plain):
    def state_dict(self):
        return {"name": "constant"}

    def load_state_dict(self, state):
        assert state == {"name": "constant"}


class Forgetful(data.IterableDataset):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(1000).tolist())


def listed(batches):
    return [batch.tolist() for batch in batches]


def stored(state):
    file = io.BytesIO()
    torch.save(json.loads(json.dumps(state)), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def stopped(loader, count):
    """The state after `count` batches, and the rest of them."""
    batches = iter(loader)
    list(itertools.islice(batches, count))
    return stored(loader.state_dict()), listed(batches)


def resumed(make, state):
    loader = make()
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(("kind", "seed"), [(Shuffled, None), (Shuffled, 3), (Counts, None)])
def test_every_position_of_a_later_epoch_resumes_exactly(kind, seed, workers):
    def make():
        return DataLoader(kind(), 2, seed=seed, **WORKERS[workers])

    loader, states, epochs = make(), [], [[], [], []]
    for number, epoch in enumerate(epochs):
        for batch in loader:
            epoch.append(batch.tolist())
            states += [(stored(loader.state_dict()), len(epoch))] * (number == 1)
        states += [(stored(loader.state_dict()), len(epoch))] * (number == 1)
    # Without a seed, a later epoch draws from torch's generator, unless workers live on.
    knows_next = seed is not None or kind is Counts or workers == "persistent"
    for state, done in states:
        again = resumed(make, state)
        assert stored(again.state_dict()) == state
        if done < len(epochs[1]):
            assert listed(again) == epochs[1][done:], done
        following = listed(again)
        assert following == epochs[2] if knows_next else len(following) == len(epochs[2]), done


@pytest.mark.parametrize("kind", [HasCursor, IsCursor, OtherProtocol, StateWithoutPlace])
@pytest.mark.parametrize(("workers", "size", "drop_last"), [(0, None, False), (0, 3, True), (3, 1, False)])
def test_a_resumed_stream_can_be_saved_and_resumed_again(kind, workers, size, drop_last):
    arguments = {"num_workers": workers, "drop_last": drop_last, "collate_fn": torch.tensor}
    make = functools.partial(DataLoader, kind(), size, **arguments)
    whole = listed(data.DataLoader(kind(), size, **arguments))
    state, rest = stopped(make(), 1)
    assert rest == whole[1:]
    state, rest = stopped(resumed(make, state), len(whole) // 3)
    assert listed(resumed(make, state)) == rest == whole[1 + len(whole) // 3 :]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_with_a_state_reads_nothing_twice(workers):
    state, rest = stopped(DataLoader(Counts(), 1, num_workers=workers), 3)
    loader = resumed(lambda: DataLoader(Counts(), 1, num_workers=workers), state)
    assert listed(loader) == rest
    assert loader.dataset.reads.sum() == len(rest)


def test_a_state_that_is_slow_to_save_is_saved_less_often_and_still_resumes():
    class Heavy(Counts):
        saves = 0

        def state_dict(self):
            self.saves, end = self.saves + 1, time.thread_time() + 0.05
            while time.thread_time() < end:
                pass
            return super().state_dict()

    loader = DataLoader(Heavy())
    state, rest = stopped(loader, 5)
    assert loader.dataset.saves < 8
    assert listed(resumed(lambda: DataLoader(Heavy()), state)) == rest == [[5], [6], [7]]


def test_out_of_order_workers_resume_with_each_sample_once():
    def make():
        return DataLoader(Plain(), 1, num_workers=2, in_order=False)

    state, rest = stopped(make(), 3)
    assert sorted(listed(resumed(make, state))) == sorted(rest)


def test_a_batch_that_raised_is_not_met_again():
    def collate(samples):
        return torch.tensor(1 // (samples[0] - 1) * 0 + samples[0])

    make = functools.partial(DataLoader, Plain(), collate_fn=collate)
    batches = iter(loader := make())
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    next(batches)
    assert listed(resumed(make, loader.state_dict())) == [3, 4, 5, 6, 7]


@pytest.mark.parametrize(("before", "after"), [(0, 1), (2, 1), (1, 0)])
def test_another_number_of_workers_is_refused_unless_the_epoch_has_ended(before, after):
    loader, other = (DataLoader(Forgetful(), 500, num_workers=count) for count in (before, after))
    state, _ = stopped(loader, 1)
    with pytest.raises(ConfigError, match=f"use num_workers={before}"):
        other.load_state_dict(state)
    other.load_state_dict(state | {"pass": None})
    other.load_state_dict(loader.state_dict())
    assert len(list(other)) == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_cannot_be_replayed_is_refused_and_both_ways_on_work(workers):
    def make():
        return DataLoader(Forgetful(), 100, num_workers=workers, seed=0)

    state, _ = stopped(make(), 3)
    batches = iter(resumed(make, state))
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"Forgetful gave other batches.*`state_dict`"):
            next(batches)
    assert len(list(resumed(make, state | {"pass": None}))) == 10
    state["pass"]["workers"] = None
    assert len(list(resumed(make, state))) == 7


def test_a_stream_that_shares_the_loops_generator_is_refused_without_a_seed_and_exact_with_one():
    for seed in (None, 0):
        make = functools.partial(lambda seed: DataLoader(Shuffled(), 2, seed=seed), seed)
        batches = iter(loader := make())
        for _ in range(2):
            next(batches), torch.rand(1)
        again = resumed(make, loader.state_dict())
        if seed is None:
            with pytest.raises(ConfigError, match="`seed`"):
                list(again)
        else:
            assert listed(again) == listed(batches)


def test_a_state_can_be_loaded_after_iter_and_into_running_workers():
    loader = DataLoader(Shuffled(), 2, **WORKERS["persistent"])
    state, rest = stopped(loader, 1)
    batches = iter(loader)
    loader.load_state_dict(state)
    assert listed(batches) == rest


def test_naming_the_epoch_of_a_stream_with_nothing_left_gives_nothing():
    state, _ = stopped(DataLoader(Plain(), 4), 2)
    loader = resumed(lambda: DataLoader(Plain(), 4), state)
    loader.set_epoch(0)
    assert (listed(loader), len(list(loader))) == ([], 2)


def test_another_ranks_state_gives_this_rank_its_own_rest(monkeypatch):
    class ByRank(Counts):
        def __init__(self, rank):
            super().__init__()
            self.epoch = rank

    monkeypatch.setenv("WORLD_SIZE", "2")
    found = []
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        found.append(stopped(DataLoader(ByRank(rank), 2, seed=0), 2))
    assert listed(resumed(lambda: DataLoader(ByRank(1), 2, seed=0), found[0][0])) == found[1][1]
    state = stopped(DataLoader(Plain(), 2), 2)[0]
    monkeypatch.setenv("RANK", "0")
    with pytest.warns(UserWarning, match="rank 1's state.*`seed`"):
        assert listed(resumed(lambda: DataLoader(Plain(), 2), state)) == [[4, 5], [6, 7]]


@pytest.mark.parametrize("workers", WORKERS)
def test_a_hugging_face_stream_resumes_and_its_next_epoch_is_whole(workers):
    datasets = pytest.importorskip("datasets")

    def make():
        stream = datasets.Dataset.from_dict({"x": list(range(20))}).to_iterable_dataset(4)
        return DataLoader(stream, 3, collate_fn=lambda rows: torch.tensor([row["x"] for row in rows]), **arguments)

    arguments = WORKERS[workers]
    whole = listed(loader := make())
    assert listed(resumed(make, stored(loader.state_dict()))) == whole
    state, _ = stopped(make(), 1)
    state, rest = stopped(resumed(make, state), 2)
    loader = resumed(make, state)
    assert (listed(loader), listed(loader)) == (rest, whole)
    assert rest == whole[3:]


@pytest.mark.parametrize(("shuffled", "workers", "stop"), [(True, 0, 3), (True, 2, 3), (False, 2, 1)])
def test_a_hugging_face_stream_loses_neither_its_shuffle_buffer_nor_its_epoch(shuffled, workers, stop):
    datasets = pytest.importorskip("datasets")

    def collate(rows):
        return torch.tensor([row["x"] for row in rows])

    def make():
        stream = datasets.Dataset.from_dict({"x": list(range(40))}).to_iterable_dataset(4)
        stream = stream.shuffle(0, buffer_size=5) if shuffled else stream
        stream.set_epoch(3)
        return DataLoader(stream, 2, num_workers=workers, collate_fn=collate)

    state, rest = stopped(make(), stop)
    assert listed(again := resumed(make, state)) == rest
    assert again.dataset.epoch == 3


@pytest.mark.parametrize("workers", WORKERS)
def test_a_datapipe_is_sharded_and_shuffled_as_by_the_stock_loader(workers):
    def batches(kind, **arguments):
        torch.manual_seed(0)
        pipe = datapipes.iter.IterableWrapper(range(12)).shuffle().sharding_filter()
        return kind(pipe, 2, shuffle=True, **WORKERS[workers], **arguments)

    ours, theirs = ([listed(loader), listed(loader)] for loader in map(batches, (DataLoader, data.DataLoader)))
    assert ours == theirs
    state, rest = stopped(batches(DataLoader, seed=1), 2)
    assert listed(resumed(lambda: batches(DataLoader, seed=1), state)) == rest


class Noisy(data.Dataset):
    def __init__(self):
        self.generator = random.Random(0)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return np.full((4, 4, 3), self.generator.randrange(256), np.uint8), index

    def state_dict(self):
        return {"generator": self.generator.getstate()}

    def load_state_dict(self, state):
        self.generator.setstate(state["generator"])


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(("wrap", "seed"), [(lambda dataset: dataset, None), (Pipeline, 1)], ids=["plain", "pipeline"])
def test_a_map_style_datasets_state_is_kept_for_each_worker(wrap, seed, workers):
    def make(**other):
        return DataLoader(wrap(Noisy()), 1, seed=seed, device="cpu", **other or WORKERS[workers])

    def values(batches):
        return [batch[0].flatten()[0].item() for batch in batches]

    list(loader := make())
    batches = iter(loader)
    next(batches)
    state, rest, end = loader.state_dict(), values(batches), loader.state_dict()
    assert values(resumed(make, state)) == rest
    assert values(resumed(make, end)) == values(loader)
    with pytest.raises(ConfigError, match="num_workers"):
        make(num_workers=1).load_state_dict(state)


class Permuted(data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(12).tolist())


@pytest.mark.parametrize(
    "case", json.loads((FIXTURES / "loader_state_v1_streams.json").read_text()), ids=lambda case: case["name"]
)
def test_stored_states_of_streams_resume(case):
    dataset = {"Permuted": Permuted, "Counts": Counts}[case["dataset"]]()
    assert listed(resumed(lambda: DataLoader(dataset, 2, **case["arguments"]), case["state"])) == case["rest"]
