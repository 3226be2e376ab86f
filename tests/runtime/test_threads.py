"""Loaders and their iterators on several threads, and at the end of a script."""

import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import data

from gpufeed import DataLoader, GpufeedError, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.runtime.iterator import EpochIterator
from tests.support.pipelines import loader_for, write_folder
from tests.support.scripts import ENVIRONMENT

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def flat(batches):
    return [value for batch in batches for value in batch[-1].tolist()]


def on_threads(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def numbers(count):
    return data.TensorDataset(torch.arange(count))


@pytest.mark.parametrize(
    ("count", "arguments"),
    [
        (20_000, {}),
        (4000, {"engine": "torch"}),
        (800, {"engine": "workers"}),
        (80, {"engine": "workers", "num_workers": 2}),
    ],
)
def test_threads_that_share_an_iterator_get_each_batch_once(count, arguments):
    loader = DataLoader(numbers(count), 4, shuffle=True, **arguments)
    parts = on_threads(flat, [iter(loader)] * 3)
    assert sorted(value for part in parts for value in part) == list(range(count))
    assert loader.stats.batches == loader.state_dict()["pass"]["batches"] == count // 4


@pytest.mark.parametrize("way", ["resident", "torch-cached", "workers", "workers-pipeline"])
def test_passes_on_separate_threads_are_the_epochs_that_one_thread_would_get(tmp_path, way):
    def sums(loader):
        return [(batch[-1].tolist(), round(batch[0].sum().item())) for batch in loader]

    write_folder(tmp_path)
    loader, reference = (loader_for(way, tmp_path, shuffle=True, seed=0) for _ in range(2))
    assert sorted(on_threads(sums, [loader] * 3)) == sorted(sums(reference) for _ in range(3))


def test_seeded_datasets_on_separate_threads_keep_their_draws_and_leave_ours():
    class Noise(data.Dataset):
        def __len__(self):
            return 200

        def __getitem__(self, index):
            return [random.random() + torch.rand(1).item()]

    before = random.getstate()
    together = on_threads(flat, [DataLoader(Noise(), 2, seed=seed) for seed in range(3)])
    assert together == [flat(DataLoader(Noise(), 2, seed=seed)) for seed in range(3)]
    assert random.getstate() == before


class Stuck(data.Dataset):
    def __init__(self):
        # Setting an Event would hang if the worker that waits for it had been killed.
        self.entered, self.released = multiprocessing.Event(), multiprocessing.RawValue("b")

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 1:
            self.entered.set()
            deadline = time.monotonic() + 60
            while not self.released.value and time.monotonic() < deadline:
                time.sleep(0.01)
        return [index]


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
def test_close_ends_a_loop_that_waits_for_a_dataset(arguments):
    children = set(multiprocessing.active_children())
    loader = DataLoader(dataset := Stuck(), **arguments)
    batches = iter(loader)
    next(batches)
    with ThreadPoolExecutor(2) as pool:
        loop = pool.submit(next, batches)
        assert dataset.entered.wait(60)
        closing = pool.submit(loader.close)
        (loop if arguments else closing).exception(30)  # code on the loop's own thread cannot be interrupted
        dataset.released.value = 1
        with pytest.raises(GpufeedError, match="closed"):
            loop.result()
        closing.result()
    assert set(multiprocessing.active_children()) <= children
    with loader:
        assert flat(loader) == list(range(8))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a file whose reader blocks")
def test_close_ends_a_loop_that_waits_for_a_file(tmp_path):
    path = write_folder(tmp_path)[0]
    loader = loader_for("torch", tmp_path)
    path.unlink()
    os.mkfifo(path)
    with ThreadPoolExecutor(1) as pool:
        loop = pool.submit(list, loader)
        with path.open("wb"):  # which returns once the loader has opened it
            loader.close()
            with pytest.raises(GpufeedError, match="closed"):
                loop.result(30)


@pytest.mark.parametrize("way", ["resident", "streamed", "partly-cached", "workers-pipeline"])
def test_close_at_any_moment_gives_our_error_or_none(tmp_path, way):
    write_folder(tmp_path)
    loader, pick = loader_for(way, tmp_path, seed=0), random.Random(0)
    for _ in range(12):
        closing = threading.Timer(pick.uniform(0, 0.04), loader.close)
        closing.start()
        try:
            assert flat(loader) == list(range(22))
        except GpufeedError as error:
            assert "closed" in str(error)
        closing.join()


ENDS = """
import atexit, itertools, sys, threading
atexit.register(lambda: print(len(list(late))))
from pathlib import Path
from tests.support.pipelines import loader_for

def loaders(**arguments):
    ways = ("resident", "streamed", "torch", "workers", "workers-pipeline")
    return [loader_for(way, Path(sys.argv[1]), **arguments) for way in ways]

def for_ever(batches):
    for number, _ in enumerate(batches):
        if number == 3:
            running.release()

late = loaders(seed=0)[2]
list(late)
kept, running = [iter(loader) for loader in loaders()], threading.Semaphore(0)
for batches in kept:
    next(batches)
kept.append(iter(late))
for loader in loaders(sampler=itertools.cycle(range(9)))[:4]:
    threading.Thread(target=for_ever, args=[loader], daemon=True).start()
for _ in range(4):
    running.acquire()
"""


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="these start no thread in an exit handler")
def test_a_script_that_ends_with_passes_under_way_prints_nothing_of_ours(tmp_path):
    write_folder(tmp_path)
    done = subprocess.run([sys.executable, "-c", ENDS, tmp_path], capture_output=True, text=True, env=ENVIRONMENT)
    assert (done.returncode, done.stdout, done.stderr) == (0, "6\n", "")


@pytest.mark.parametrize("cores", [1, 3])
def test_threads_share_small_images_as_torchs_own_would(cores, monkeypatch):
    monkeypatch.setattr("gpufeed.planning.sizing.cores_per_rank", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    images = torch.randint(256, (900, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    source = sources.Arrays({"image": {"data": images, "kind": "image"}})
    before = set(threading.enumerate())
    with DataLoader(Pipeline(source, [T.Normalize([0.5] * 3, [0.25] * 3)]), 100, device="cpu") as loader:
        found = torch.cat([batch[0] for batch in loader])
        started = set(threading.enumerate()) - before
        assert (loader.explain().backend, len(started)) == ("native", cores - 1)
    torch.testing.assert_close(found, (images / 255 - 0.5) / 0.25)
    assert not any(thread.is_alive() for thread in started)


@pytest.mark.parametrize("arguments", [{}, {"engine": "torch"}, {"engine": "workers"}])
def test_a_pass_goes_on_when_another_thread_takes_all_that_was_just_made_ready(monkeypatch, arguments):
    take, by_the_other = EpochIterator._take, []

    def take_and_be_overtaken(batches):
        took = take(batches)
        if not by_the_other:
            by_the_other.extend(next(batches) for _ in list(batches._ready))
        return took

    monkeypatch.setattr(EpochIterator, "_take", take_and_be_overtaken)
    own = flat(DataLoader(numbers(4000), 4, **arguments))
    assert by_the_other and own
    assert flat(by_the_other) + own == list(range(4000))
