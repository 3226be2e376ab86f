"""`sampler="by_length"`."""

import numpy as np
import pytest
import torch
from torch.utils import data

import gpufeed
from tests.support.pipelines import assert_same, indices_of
from tests.support.sounds import epochs, sound_pipeline, write_sounds

COUNT = 203


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    root = tmp_path_factory.mktemp("lengths")
    write_sounds(root, np.random.default_rng(0).uniform(1, 20, COUNT), rate=50)
    return sound_pipeline(root)


def padding(batches):
    return 1 - sum(batch[2].sum() for batch in batches) / sum(batch[0].numel() for batch in batches)


@pytest.mark.parametrize("seed", [None, 1])
def test_batches_are_shuffled_and_under_a_tenth_is_padding(pipeline, seed):
    batches = epochs(pipeline, 2, 16, sampler="by_length", seed=seed)
    first, second = batches[:13], batches[13:]
    assert sorted(indices_of(first)) == sorted(indices_of(second)) == list(range(COUNT))
    assert padding(batches) < 0.1 < 0.4 < padding(epochs(pipeline, 1, 16, shuffle=True))
    longest = [batch[0].shape[-1] for batch in first[:-1]]
    assert sorted(longest) != longest != sorted(longest, reverse=True)
    assert {frozenset(indices_of([one])) for one in first} != {frozenset(indices_of([one])) for one in second}


def test_drop_last_drops_other_samples_each_time(pipeline):
    assert len(set(indices_of(epochs(pipeline, 4, 16, sampler="by_length", drop_last=True)))) == COUNT


@pytest.mark.parametrize("shard", ["exact", "even", "fixed"])
def test_ranks_share_the_samples_out(pipeline, monkeypatch, shard):
    monkeypatch.setenv("WORLD_SIZE", "3")
    ranks = []
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        ranks.append(epochs(pipeline, 1, 4, sampler="by_length", shard=shard))
    indices = [index for batches in ranks for index in indices_of(batches)]
    assert set(indices) == set(range(COUNT)) and len(indices) == COUNT + (shard != "exact")
    assert len(set(map(len, ranks))) == 1 and max(map(padding, ranks)) < 0.1


@pytest.mark.parametrize("arguments", [{}, {"seed": 4}, {"generator": torch.Generator()}], ids=list("abc"))
def test_it_resumes(pipeline, arguments):
    first, second = (gpufeed.DataLoader(pipeline, 32, sampler="by_length", **arguments) for _ in range(2))
    with first, second:
        next(batches := iter(first))
        second.load_state_dict(first.state_dict())
        assert_same(second, batches)


def test_the_stock_loader_can_use_the_sampler_of_a_subset(pipeline):
    subset = data.Subset(pipeline, range(100, 0, -1))
    sampler = gpufeed.DataLoader(subset, 4, sampler="by_length").sampler
    assert padding(list(data.DataLoader(subset, 4, sampler=sampler, collate_fn=pipeline.collate))) < 0.1


def test_it_needs_sound():
    with pytest.raises(gpufeed.ConfigError, match="needs a Pipeline of sound"):
        gpufeed.DataLoader([1, 2], sampler="by_length")
