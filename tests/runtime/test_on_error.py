import itertools
import os

import pytest
import torch

import gpufeed
from gpufeed import DataError
from tests.support.pipelines import COUNT, assert_same, indices_of, loader_for, write_folder

pytestmark = pytest.mark.filterwarnings("ignore:gpufeed. (skipped|replaced)")

DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:700]),
    "vanished": lambda path: path.unlink(),
    "text": lambda path: path.write_text("<html>404</html>"),
    # Its header and its end are sound, so only the decoder finds the fault.
    "no tables": lambda path: path.write_bytes(path.read_bytes().replace(b"\xff\xdb", b"\xff\xfe")),
}
FILE_WAYS = ["dali", "torch", "dali-cached", "partly-cached"]


def damaged_loader(way, root, bad, damage="empty", **arguments):
    paths = write_folder(root)
    loader = loader_for(way, root, seed=0, **arguments)
    for index in bad:
        DAMAGE[damage](paths[index])
    return loader


@pytest.mark.parametrize("way", FILE_WAYS)
@pytest.mark.parametrize("damage", DAMAGE)
def test_the_error_names_the_file_at_its_own_batch_and_the_pass_goes_on(tmp_path, way, damage):
    batches = iter(damaged_loader(way, tmp_path, [5], damage))
    assert indices_of([next(batches)]) == [0, 1, 2, 3]
    with pytest.raises(DataError, match=r"class0.005\.jpg: .*on_error"):
        next(batches)
    assert indices_of(batches) == list(range(8, COUNT))


@pytest.mark.parametrize("way", FILE_WAYS)
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("policy", ["skip", "replace"])
def test_the_other_samples_arrive_intact(tmp_path, way, damage, policy):
    loader = damaged_loader(way, tmp_path / "bad", [1, 2, 21], damage, on_error=policy)
    clean = damaged_loader(way, tmp_path / "clean", [])
    with pytest.warns(UserWarning, match=r"\d\d\.jpg"):
        epochs = [list(loader), list(loader)]
    for batches in epochs:
        assert [len(batch[0]) for batch in batches] == ([2, 4, 4, 4, 4, 1] if policy == "skip" else [4] * 5 + [2])
        assert all(batch[1].tolist() == (batch[2] * 3 // COUNT).tolist() for batch in batches)
        places = [(0, [0, 3]), (5, [0])]
        for (number, kept), whole in zip(places, list(clean)[::5], strict=True):
            found = batches[number] if policy == "skip" else [field[kept] for field in batches[number]]
            assert_same([found], [[field[kept] for field in whole]], levels=0.5)
    assert sorted(sample.index for sample in loader.bad_samples) == [1, 2, 21]
    assert all(f"{sample.index:03}.jpg" in sample.error for sample in loader.bad_samples)


@pytest.mark.parametrize("engine", ["torch", "workers"])
def test_a_batch_of_bad_samples_gets_one_stand_in_from_the_same_sampler(tmp_path, engine):
    loader = damaged_loader(
        "torch", tmp_path, [0, 1], on_error="skip", engine=engine, batch_size=2, sampler=[0, 1, 7, 9]
    )
    first, second = (batch[2].tolist() for batch in loader)
    assert first in ([7], [9])
    assert second == [7, 9]


@pytest.mark.parametrize("policy", ["skip", "replace"])
@pytest.mark.parametrize("arguments", [{}, {"num_workers": 1}])
def test_the_workers_engine_follows_the_policy(tmp_path, policy, arguments):
    loader = damaged_loader("torch", tmp_path, [1, 6], on_error=policy, engine="workers", **arguments)
    found = indices_of(loader)
    assert len(found) == COUNT - 2 * (policy == "skip") == loader.stats.samples
    assert set(found) == set(range(COUNT)) - {1, 6}
    assert sorted(sample.index for sample in loader.bad_samples) == [1, 6]


@pytest.mark.parametrize("policy", ["skip", "replace"])
def test_resuming_stays_exact(tmp_path, policy):
    loader = damaged_loader("dali", tmp_path, [0, 5, 9, 14, 20], on_error=policy, shuffle=True)
    resumed = loader_for("dali", tmp_path, seed=0, on_error=policy, shuffle=True)
    batches = iter(loader)
    list(itertools.islice(batches, 2))
    resumed.load_state_dict(loader.state_dict())
    assert_same(resumed, batches)


@pytest.mark.parametrize("engine", ["dali", "torch", "workers"])
@pytest.mark.parametrize("policy", ["skip", "replace"])
@pytest.mark.parametrize("bad", [range(COUNT), range(14)])
def test_a_mostly_unreadable_source_stops(tmp_path, engine, policy, bad):
    with pytest.raises(DataError, match=r"Most samples are unreadable.*\.jpg"):
        list(damaged_loader("torch", tmp_path, bad, on_error=policy, engine=engine))


def test_unequal_sizes_suggest_a_resize_whatever_the_policy(tmp_path):
    with pytest.raises(DataError, match=r"000\.jpg gives 60×44 and .*001\.jpg gives 56×47.*resize"):
        list(damaged_loader("dali", tmp_path, [], transforms=[], on_error="skip"))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a file whose reader blocks")
def test_a_stuck_read_ends_in_the_timeout(tmp_path):
    path = write_folder(tmp_path)[0]
    loader = loader_for("torch", tmp_path, num_workers=2, timeout=0.2)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(RuntimeError, match="timed out"):
        next(iter(loader))
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))


class Failing(torch.utils.data.Dataset):
    def __init__(self):
        self.broken = torch.ones((), dtype=torch.bool).share_memory_()

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 3 and self.broken:
            raise ZeroDivisionError("the user's own")
        return index


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_a_datasets_exception_keeps_its_type_and_traceback_and_the_next_epoch_works(arguments):
    loader = gpufeed.DataLoader(Failing(), 2, **arguments)
    with pytest.raises(ZeroDivisionError, match="the user's own") as caught:
        list(loader)
    assert "in __getitem__" in str(caught.getrepr(style="native"))
    loader.dataset.broken.fill_(False)
    assert torch.cat(list(loader)).tolist() == list(range(6))


def test_a_rank_whose_own_part_is_mostly_unreadable_stops(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(DataError, match="Most samples"):
        list(damaged_loader("torch", tmp_path, range(15), on_error="skip", shard="even"))


def test_a_samplers_error_comes_after_the_batches_before_it(tmp_path):
    def batches():
        yield from ([0], [1], [2], [3])
        raise KeyError("the sampler's own")

    found = iter(damaged_loader("torch", tmp_path, [], batch_size=1, batch_sampler=batches()))
    assert indices_of(itertools.islice(found, 4)) == [0, 1, 2, 3]
    with pytest.raises(KeyError, match="the sampler's own"):
        next(found)
