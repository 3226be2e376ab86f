import gc
import shutil
import weakref

import pytest
from PIL import Image

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.io.files import Paths
from gpufeed.memory.cache import SampleCache
from tests.support.pipelines import COUNT, assert_same, loader_for, write_folder


@pytest.fixture
def reads(monkeypatch):
    """The row of each file that is read."""
    rows, read = [], Paths.read_batch
    monkeypatch.setattr(
        Paths, "read_batch", lambda self, own, *more: (rows.extend(own.tolist()), read(self, own, *more))[1]
    )
    return rows


def cache_of(loader):
    (cache,) = (held for held in loader._resources.holdings._held.values() if isinstance(held, SampleCache))
    return cache


@pytest.mark.parametrize("engine", ["dali", "torch", "resident"])
@pytest.mark.parametrize("size", [None, (48, 48)])
def test_later_epochs_touch_no_file(tmp_path, engine, size):
    write_folder(tmp_path / "data", size=size)
    uncached = loader_for("torch", tmp_path / "data", shuffle=True, seed=0)
    expected = [list(uncached) for _ in range(3)]
    loader = loader_for("torch", tmp_path / "data", shuffle=True, seed=0, engine=engine, cache=True)
    assert_same(loader, expected[0], levels=1)
    shutil.rmtree(tmp_path / "data")
    assert_same(loader, expected[1], levels=1)
    assert_same(loader, expected[2], levels=1)


def test_the_cache_holds_uint8_after_the_leading_steps_and_stays_within_the_budget(tmp_path, reads):
    write_folder(tmp_path)
    steps = [T.Resize(24), T.CenterCrop(20), T.RandomHorizontalFlip(), T.Normalize([0.5], [0.5])]
    loader = loader_for("torch", tmp_path, steps, shuffle=True, cache=True, memory_budget=12_500)
    assert "47% are kept" in str(loader.explain())
    list(loader)
    assert sum(slab.nbytes for slab in cache_of(loader)._slabs) <= 12_500
    reads.clear()
    list(loader)
    assert len(reads) == COUNT - 12_500 // (20 * 20 * 3)


def test_the_cache_stays_with_the_data_and_close_frees_it(tmp_path, reads):
    write_folder(tmp_path)
    pipeline = Pipeline(sources.ImageFolder(tmp_path), [T.Resize((8, 8))])
    for _ in range(2):
        list(gpufeed.DataLoader(pipeline, 4, shuffle=True, cache=True, engine="torch"))
    assert sorted(reads) == list(range(COUNT))
    first, second = (gpufeed.DataLoader(pipeline, 4, cache=True, engine="torch") for _ in range(2))
    assert_same(first, second)
    slab = weakref.ref(cache_of(first)._slabs[0])
    first.close()
    assert slab() is not None
    second.close()
    assert slab() is None


def test_dropping_the_pipeline_frees_the_cache_and_its_share_of_the_budget(tmp_path):
    write_folder(tmp_path)
    gc.collect()
    loader = loader_for("torch-cached", tmp_path)
    budget = loader._resources.holdings.budget(loader.explain().device)
    before = budget.used
    list(loader)
    assert budget.used > before
    del loader
    assert budget.used == before


def test_explain_suggests_the_cache_only_when_it_would_fit(tmp_path):
    write_folder(tmp_path)
    steps = [T.Resize((32, 32))]
    assert "about 66.0 KiB decoded" in (text := str(loader_for("torch", tmp_path, steps).explain()))
    assert "cache=True" in text
    assert "cache=True" not in str(loader_for("torch", tmp_path, steps, memory_budget="1KiB").explain())


@pytest.mark.parametrize("way", ["dali", "torch"])
@pytest.mark.parametrize("arguments", [{"seed": 0, "shuffle": True}, {"transforms": [T.Resize((8, 8))]}])
def test_prefetching_runs_on_into_a_known_epoch_and_no_file_is_read_twice(tmp_path, reads, way, arguments):
    write_folder(tmp_path)
    loader = loader_for(way, tmp_path, **arguments)
    for epoch in (1, 2):
        list(loader)
        for job in loader._resources._threads.ahead:
            job.future.result()
        assert len(reads) == (epoch + 1) * COUNT  # its batches are so small that one request has them all


def test_a_file_that_changes_between_epochs_is_not_served_from_the_prefetch(tmp_path):
    paths = write_folder(tmp_path)
    loader = loader_for("torch", tmp_path, [T.Resize((8, 8))])
    list(loader)
    for job in loader._resources._threads.ahead:
        job.future.result()
    Image.new("RGB", (9, 9)).save(paths[1])
    assert next(iter(loader))[0][1].max() == 0
