import errno
import multiprocessing
import os
import shutil
import signal
import sys
import time
import warnings

import numpy as np
import pytest

from gpufeed.io import blobs as module
from gpufeed.io.blobs import RECORD, Blob, Blobs
from gpufeed.io.cache_folder import digest, listed

pytestmark = pytest.mark.filterwarnings("error:gpufeed")


def opened(key=b"entry"):
    return Blobs("test", key, "values")


def value(number, version=0):
    return np.random.default_rng([number, version]).integers(0, 256, 200 + number % 7 * 100, np.uint8)


def blobs(numbers, version=0):
    return [Blob(digest(n, version), value(n, version), (n,) * 8, n + 1) for n in numbers]


def held(store, numbers, version=0):
    """Those that it gives, each of which must be right."""
    found = {number: store.get(digest(number, version)) for number in numbers}
    assert all(data is None or np.array_equal(data, value(number, version)) for number, data in found.items())
    return [number for number, data in found.items() if data is not None]


def test_two_users_see_each_others_values_and_store_each_once():
    first, second, rng = opened(), opened(), np.random.default_rng(0)
    added = set()
    for turn in range(60):
        numbers = rng.integers(0, 300, rng.integers(1, 20)).tolist()
        (first, second)[turn % 2].add(blobs(numbers))
        added.update(numbers)
    assert held(first, range(300)) == held(second, range(300)) == held(opened(), range(300)) == sorted(added)
    assert (first.path / "data").stat().st_size == sum(len(value(number)) for number in added)
    assert first.get(None) is None
    assert held(opened(b"another entry"), range(300)) == []


@pytest.mark.parametrize("name", ["data", "index"])
@pytest.mark.parametrize("is_open", [False, True])
def test_no_damage_gives_a_wrong_value_and_all_damage_is_mended(name, is_open):
    rng = np.random.default_rng(1)
    for trial in range(40):
        store = opened(digest(trial))
        store.add(blobs(range(12)))
        file = store.path / name
        data, at = bytearray(file.read_bytes()), int(rng.integers(file.stat().st_size))
        flipped = data[:at] + bytes([data[at] ^ 1 << trial % 8]) + data[at + 1 :]
        damage = [flipped, data[:at], data[at:], data[:at].ljust(len(data), b"\0"), rng.bytes(len(data)), None]
        file.unlink() if (bad := damage[trial % 6]) is None else file.write_bytes(bad)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "gpufeed: Some of the cache")
            store = store if is_open else opened(digest(trial))
            for _ in range(2):  # one that has the old records in memory only learns of the new ones by adding
                store.add(blobs(set(range(12)) - {*held(store, range(12))}))
        assert held(store, range(12)) == list(range(12))


def test_another_entrys_files_are_not_taken_for_its_own():
    ours, theirs = opened(), opened(b"other steps")
    theirs.add([Blob(digest(0, 0), value(5))])
    for name in ("data", "index"):
        shutil.copy(theirs.path / name, ours.path / name)
    with pytest.warns(UserWarning, match="damaged, and is made again"):
        assert held(ours, [0]) == []
    ours.add(blobs([0]))
    assert held(opened(), [0]) == [0]


def test_what_a_killed_writer_left_does_no_harm():
    (store := opened()).add(blobs(range(5)))
    for name in ("data", "index"):
        with open(store.path / name, "ab") as file:
            file.write(b"x" * (RECORD.itemsize // 2))
    opened().add(blobs(range(5, 9)))
    assert held(store, range(9)) == list(range(9))


def test_a_cleared_entry_is_filled_again_without_a_word(cache_dir):
    (store := opened()).add(blobs(range(5)))
    records, _ = store.find([digest(0, 0)])
    shutil.rmtree(cache_dir)
    assert store.read(records, np.empty(200, np.uint8)) == [False]
    store.add(blobs(range(3, 7)))
    assert held(store, range(7)) == [3, 4, 5, 6]
    assert [(entry.about, entry.users) for entry in listed(cache_dir)] == [("values", (os.getpid(),))]


def test_the_room_of_outdated_values_is_taken_back_under_a_reader():
    reader = opened()
    for version in range(3):
        reader.add(blobs(range(0, 20, 1 + bool(version)), version))
    records, _ = reader.find([digest(2, 2)])
    compacted = opened()
    assert (reader.path / "data").stat().st_size == sum(len(value(number)) for number in range(20))
    assert reader.read(records, np.empty(400, np.uint8)) == [False]
    for store in (reader, compacted):
        assert held(store, range(20), 2) == list(range(0, 20, 2))
        assert held(store, range(20), 0) == list(range(1, 20, 2))


def test_the_limit_holds_and_the_least_recently_used_entry_goes_first(cache_dir, monkeypatch):
    monkeypatch.setenv("GPUFEED_CACHE_LIMIT", "15kB")
    for age, key in enumerate([b"old", b"new"]):
        (store := opened(key)).add(blobs(range(10)))
        path = store.path
        del store
        for file in path.iterdir():
            os.utime(file, (age, age))
    (store := opened()).add(blobs(range(10)))
    assert len(listed(cache_dir)) == 2 and path.exists()
    with pytest.warns(UserWarning, match="limit of 14.6 KiB") as said:
        for start in range(10, 60, 10):
            store.add(blobs(range(start, start + 10)))
    assert len(said) == 1
    assert 14_000 < sum(entry.size for entry in listed(cache_dir)) <= 15_000
    assert len(held(store, range(60))) > 20


def test_a_full_disk_leaves_no_half_value(monkeypatch):
    class Filling:
        def __init__(self, file):
            self.file, self.tell, self.truncate = file, file.tell, file.truncate

        def write(self, data):
            if self.tell() >= 1000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return self.file.write(data[: 1000 - self.tell()])

    write, store = module._write, opened()
    monkeypatch.setattr(module, "_write", lambda file, data: write(Filling(file), data))
    with pytest.warns(UserWarning, match="No space left on device"):
        store.add(blobs(range(6)))
    assert held(store, range(6)) == [0, 1, 2]
    assert (store.path / "data").stat().st_size == 900


def churn(seed):
    """Reads, writes and opens anew until it is killed. A wrong value ends it with another status."""
    rng = np.random.default_rng(seed)
    while True:
        store = opened()
        for _ in range(20):
            numbers, version = rng.integers(0, 100, 8).tolist(), int(rng.integers(3))
            store.add(blobs(set(numbers) - {*held(store, numbers, version)}, version))


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_processes_that_are_killed_at_any_moment_while_the_entry_is_cleared_and_cut(cache_dir):
    warnings.simplefilter("ignore")  # of the damage, and of forking
    rng, context = np.random.default_rng(0), multiprocessing.get_context("fork")
    for turn in range(15):
        writers = [context.Process(target=churn, args=([turn, number],)) for number in range(3)]
        for writer in writers:
            writer.start()
        for writer in writers:
            time.sleep(rng.uniform(0.01, 0.06))
            if turn % 5 == 1:
                shutil.rmtree(cache_dir, ignore_errors=True)
            for file in cache_dir.glob("*/data") if turn % 5 == 2 else ():
                os.truncate(file, 3000)
            writer.kill()
        for writer in writers:
            writer.join()
        assert [writer.exitcode for writer in writers] == [-signal.SIGKILL] * 3
    store = opened()
    store.add(blobs(set(range(100)) - {*held(store, range(100))}))
    assert held(store, range(100)) == list(range(100))
