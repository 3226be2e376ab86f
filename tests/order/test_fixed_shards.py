import itertools

import pytest
import torch
from torch.utils import data

import gpufeed
from gpufeed import ConfigError, DataLoader
from gpufeed import transforms as T
from tests.support.pipelines import assert_same, indices_of, loader_for, write_folder


@pytest.fixture
def ranks(monkeypatch):
    def each(world):
        monkeypatch.setenv("WORLD_SIZE", str(world))
        for rank in range(world):
            monkeypatch.setenv("RANK", str(rank))
            yield rank

    return each


def numbers(count):
    return data.TensorDataset(torch.arange(count))


@pytest.mark.parametrize("count", [2, 30, 31])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("order", ["stored", "shuffled", "subset", "listed"])
def test_each_rank_keeps_its_share_with_equal_batch_counts(ranks, count, drop_last, order):
    chosen = list(range(count)) if order in ("stored", "shuffled") else list(range(2 * count, 0, -2))
    sampler = {"subset": data.SubsetRandomSampler(chosen), "listed": chosen}.get(order)
    dataset, lengths = numbers(count if sampler is None else 99), set()
    for rank in ranks(3):
        loader = DataLoader(dataset, 4, order == "shuffled", sampler, drop_last=drop_last, shard="fixed")
        epochs, own = [list(loader) for _ in range(3)], set(chosen[rank % count :: 3])
        lengths |= {len(loader), *map(len, epochs)}
        assert all(set(indices_of(epoch)) <= own if drop_last else set(indices_of(epoch)) == own for epoch in epochs)
        assert (indices_of(epochs[0]) != indices_of(epochs[1])) == (order in ("shuffled", "subset") and count > 2)
    assert len(lengths) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: data.RandomSampler(range(31), True, 100),
        lambda: data.RandomSampler(range(31), False, 100, torch.Generator()),
        lambda: data.WeightedRandomSampler([0, 0, 0] + [1] * 28, 100),
        lambda: data.WeightedRandomSampler([1] * 31, 31, replacement=False),
        lambda: "balanced",
    ],
)
def test_samplers_that_draw_keep_to_the_share_and_ranks_draw_differently(ranks, make):
    places = set()
    for rank in ranks(3):
        loader = DataLoader(numbers(31), 5, sampler=make(), shard="fixed")
        found = indices_of(loader)
        assert len(found) == -(-len(loader.sampler) // 3)
        assert {index % 3 for index in found} == {rank}
        assert all(getattr(loader.sampler, "weights", torch.ones(31))[found])
        places.add(tuple(index // 3 for index in found))
    assert len(places) == 3


def test_a_custom_sampler_and_a_share_without_weight_are_refused(ranks):
    with pytest.raises(ConfigError, match="shard='even'"):
        DataLoader(numbers(4), sampler=iter(range(4)), shard="fixed")
    next(ranks(2))
    with pytest.raises(ConfigError, match="weight 0"):
        list(DataLoader(numbers(4), sampler=data.WeightedRandomSampler([0, 1, 0, 1], 4), shard="fixed"))


def test_a_cache_that_fits_only_a_share_holds_all_of_it_and_explain_says_so(tmp_path, ranks):
    paths, image = write_folder(tmp_path, 24), 32 * 32 * 3
    arguments = {"transforms": [T.Resize((32, 32))], "shuffle": True, "shard": "fixed"}
    for rank in ranks(4):
        small, roomy = (
            loader_for("torch-cached", tmp_path, memory_budget=room, **arguments) for room in (7 * image, 2**30)
        )
        text = str(small.explain())
        assert f"fixed shard {rank} of 4, the same 6 samples in every epoch" in text
        assert "for this rank's share" in text and "all images are kept" in text
        assert_same(small, roomy)
        assert 6 * image <= roomy._resources.holdings.budget(torch.device("cpu")).used < 7 * image
        assert "6 so far" in str(small.explain())
        for path in paths[rank::4]:
            path.write_bytes(b"")
        assert sorted(indices_of(small)) == list(range(rank, 24, 4))


def test_rank_0s_state_resumes_every_rank_of_a_pipeline_file(tmp_path, ranks):
    write_folder(tmp_path / "images", size=(8, 8))
    (path := tmp_path / "pipeline.yaml").write_text(
        "version: 1\nsource: {type: image_folder, root: images}\nloader: {batch_size: 2, shuffle: true, shard: fixed}\n"
    )
    states = []
    for _ in ranks(2):
        loader, resumed = gpufeed.load(path), gpufeed.load(path)
        batches = iter(loader)
        list(itertools.islice(batches, 3))
        states.append(loader.state_dict())
        resumed.load_state_dict(states[0])
        assert_same(resumed, batches)
