"""What is made ahead of the loop: none of it is thrown away, and it grows with the batch."""

import pytest

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.base.process import process
from gpufeed.runtime.prefetch import Prefetcher
from tests.support.pipelines import write_folder


@pytest.fixture
def begun(monkeypatch):
    """The jobs that have been submitted so far."""
    jobs, submit = [], Prefetcher._submit
    monkeypatch.setattr(Prefetcher, "_submit", lambda self, job: jobs.append(job) or submit(self, job))
    return jobs


@pytest.mark.parametrize(
    ("crop", "arguments", "runs_ahead"),
    [
        (T.CenterCrop, {}, True),
        (T.CenterCrop, {"on_error": "skip"}, False),
        (T.RandomCrop, {}, False),
        (T.RandomCrop, {"sampler": [3, 1, 2] * 4}, False),
        (T.RandomCrop, {"shuffle": True}, False),
        (T.RandomCrop, {"shuffle": True, "seed": 0, "on_error": "skip"}, True),
    ],
)
def test_each_batch_is_begun_once(tmp_path, begun, crop, arguments, runs_ahead):
    write_folder(tmp_path)
    pipeline = Pipeline(sources.ImageFolder(tmp_path), [crop(8)])
    with gpufeed.DataLoader(pipeline, 2, device="cpu", **arguments) as loader:
        for _ in range(3):
            before_the_last = len(begun)
            list(loader)
    for_a_fourth = [job for job in begun[before_the_last:] if job.early]
    assert bool(for_a_fourth) == runs_ahead
    assert sum(len(job.request.sizes) for job in begun if job not in for_a_fourth) == 3 * len(loader)


@pytest.mark.parametrize(("batch_size", "block"), [(1, 64), (8, 8), (32, 4), (64, 4), (128, 2), (256, 1)])
def test_a_small_batch_from_a_cache_does_not_take_the_memory_of_a_large_one(tmp_path, batch_size, block):
    write_folder(tmp_path)
    pipeline = Pipeline(sources.ImageFolder(tmp_path), [T.RandomResizedCrop(8)])
    with gpufeed.DataLoader(pipeline, batch_size, device="cpu", cache=True) as loader:
        assert loader.explain().block == block


def test_a_pass_in_an_exit_handler_leaves_no_work_behind(tmp_path, monkeypatch, begun):
    write_folder(tmp_path)
    monkeypatch.setattr(process, "exiting", True)
    pipeline = Pipeline(sources.ImageFolder(tmp_path), [T.CenterCrop(8)])
    with gpufeed.DataLoader(pipeline, 2, device="cpu", seed=0) as loader:
        assert len(list(loader)) == sum(len(job.request.sizes) for job in begun)
