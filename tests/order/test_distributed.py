import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch.utils import data

import gpufeed
from tests.support.forked import TORCHRUN, forked_python
from tests.support.pipelines import COUNT, write_folder

SCRIPTS = Path(__file__).parent / "scripts"


def test_two_ranks_of_lightnings_launcher_share_the_data_alone_and_under_each_framework(tmp_path):
    for path in write_folder(tmp_path / "damaged")[:6:2]:
        path.write_bytes(b"")
    forked_python(SCRIPTS / "ranks.py", tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))

    def epochs(name):
        return [mine + theirs for mine, theirs in zip(first[name]["epochs"], second[name]["epochs"], strict=True)]

    assert (first["place"], second["place"]) == ([0, 2, 0, 2], [1, 2, 1, 2])
    assert first["length before the group"] == second["length before the group"]
    assert [sorted(epoch) for epoch in epochs("exact")] == [list(range(21))] * 2
    assert [(len(epoch), len(set(epoch))) for epoch in epochs("even")] == [(22, 21)] * 2
    assert set(first["exact"]["epochs"][0]) != set(first["exact"]["epochs"][1])
    lengths = [
        (rank[shard]["length"], rank[shard]["batches"]) for shard in ("exact", "even") for rank in (first, second)
    ]
    assert lengths == [(3, 3), (2, 2), (3, 3), (3, 3)]
    assert sorted(first["weighted"] + second["weighted"]) == list(range(10, 21))
    assert first["draws"] != second["draws"]
    assert first["skipping"] == second["skipping"] == 11
    assert first["resumes"] and second["resumes"]
    for name in ("lightning", "lightning-shard", "fabric"):
        assert [sorted(epoch) for epoch in epochs(name)] == [list(range(COUNT))] * 2, name
        assert epochs(name)[0] != epochs(name)[1]
        assert first[name]["engine"] == "resident"
    for name in ("predict", "accelerate", "accelerate-shard"):
        assert sorted(first[name] + second[name]) == list(range(COUNT)), name


def test_two_machines_of_torchrun_keep_fixed_shares_and_resume_from_rank_0s_state(tmp_path):
    write_folder(tmp_path / "images", 20, size=(8, 8))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]

    def run_machine(node, ranks):
        forked_python(*torchrun, f"--node-rank={node}", f"--nproc-per-node={ranks}", SCRIPTS / "machines.py", tmp_path)

    with ThreadPoolExecutor() as pool:
        list(pool.map(run_machine, (0, 1), (2, 1)))
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    assert [seen["place"] for seen in ranks] == [[0, 3, 0, 2], [1, 3, 1, 2], [2, 3, 0, 1]]
    for rank, seen in enumerate(ranks):
        first, second = seen["epochs"]
        assert set(first) == set(second) == set(range(rank, 20, 3))
        assert len(first) == len(second) == 7 and first != second
        assert seen["resumed"] == seen["uninterrupted"] != []


class Custom(data.Sampler):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)

    def __len__(self):
        return len(self.items)


@pytest.mark.parametrize("count", [1, 2, 7, 9])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("custom", [False, True])
def test_even_shards_are_distributed_samplers(monkeypatch, count, drop_last, custom):
    monkeypatch.setenv("WORLD_SIZE", "3")
    dataset = list(range(count))
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        ours = gpufeed.DataLoader(
            dataset, 2, sampler=Custom(dataset) if custom else None, drop_last=drop_last, shard="even"
        )
        sampler = data.DistributedSampler(dataset, 3, rank, shuffle=False)
        theirs = data.DataLoader(dataset, 2, sampler=sampler, drop_last=drop_last)
        assert (len(ours), repr(list(ours))) == (len(theirs), repr(list(theirs)))
        assert list(ours.sampler) == dataset


def test_a_batch_sampler_is_sharded_by_batch(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    for shard, expected in (("exact", [[2]]), ("even", [[2], [0, 1]])):
        loader = gpufeed.DataLoader(list(range(5)), batch_sampler=Custom([[0, 1], [2], [3, 4]]), shard=shard)
        assert [batch.tolist() for batch in loader] == expected
        assert len(loader) == len(expected)


def test_sharding_twice_is_refused_with_the_fix():
    with pytest.raises(gpufeed.ConfigError, match="use_distributed_sampler=False"):
        gpufeed.DataLoader([1, 2], sampler=data.DistributedSampler([1, 2], 2, 0), shard="even")
