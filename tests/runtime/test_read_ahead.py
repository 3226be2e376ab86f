"""A loader over remote files: requests run ahead, faults are survived or named, and `cache` keeps the bytes."""

import itertools
import os
import threading
import time

import pytest
import torch

import gpufeed
from gpufeed import DataError, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.io import downloads
from gpufeed.io.locations import location
from gpufeed.io.one_file import read_file
from tests.support import datasets
from tests.support.pipelines import FIELDS, write_folder
from tests.support.servers import KEY, SECRET

COUNT = 24


@pytest.fixture
def photos(tmp_path):
    return write_folder(tmp_path / "photos", COUNT, (40, 48))


def pipeline(root, options=None, steps=None):
    steps = steps or [T.RandomCrop(32), T.RandomHorizontalFlip()]
    return Pipeline(sources.ImageFolder(f"{root}/photos", storage_options=options), steps, output=FIELDS)


def remote(server, steps=None):
    return pipeline(server.publish(), server.options, steps)


def loader(dataset, **arguments):
    settings = {"batch_size": 2, "shuffle": "sampler" not in arguments, "seed": 1, "device": "cpu"}
    return gpufeed.DataLoader(dataset, **settings | arguments)


def epochs(dataset, count=1, **arguments):
    with loader(dataset, **arguments) as one:
        return [batch for _ in range(count) for batch in one]


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def eventually(holds):
    deadline = time.monotonic() + 20
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_requests_run_far_ahead_of_small_batches_and_none_is_repeated(server, photos, tmp_path):
    dataset, together = remote(server), threading.Barrier(12, timeout=20)
    server.fault = lambda method, path: together.wait() < 0 or None  # replies wait for twelve requests
    with loader(dataset, batch_size=1) as one:
        batches = iter(one)
        found = [next(batches)]
        eventually(lambda: len(server.fetched(".jpg")) == COUNT)
        found += [next(batches) for _ in range(COUNT - 4)]  # the last ones would begin the next epoch
        assert len(server.fetched(".jpg")) == COUNT
    assert_equal(found, epochs(pipeline(tmp_path), batch_size=1)[: len(found)])


@pytest.mark.parametrize(
    "arguments",
    [{}, {"sampler": [3, 3, -1, 7, 3]}, {"cache": True}],
    ids=["shuffled", "repeats", "cached"],
)
def test_two_epochs_equal_the_local_ones(server, photos, tmp_path, arguments):
    assert_equal(epochs(remote(server), 2, **arguments), epochs(pipeline(tmp_path), 2, **arguments))


def test_forked_workers_make_connections_of_their_own(server, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFEED_BACKEND", "torch")  # each worker would load the native kernels
    arguments = {"num_workers": 1, "engine": "workers", "sampler": range(4)}
    assert_equal(epochs(remote(server), **arguments), epochs(pipeline(tmp_path), **arguments))


def test_a_samplers_own_order_is_read_ahead_and_its_wrong_index_is_named(web, photos):
    with loader(remote(web), sampler=iter([*range(20), COUNT, 0]), shuffle=False, num_workers=2) as one:
        batches = iter(one)
        assert [next(batches)[2].tolist() for _ in range(10)] == [[at, at + 1] for at in range(0, 20, 2)]
        with pytest.raises(IndexError, match="not all indices below 24"):
            next(batches)


def test_views_share_one_request(web, photos):
    views = T.Views([[T.RandomCrop(8)], [T.RandomCrop(16)]])
    assert len(epochs(remote(web, [views]), sampler=iter(range(COUNT)))) == COUNT // 2
    assert len(web.fetched(".jpg")) == COUNT


def test_a_subset_fetches_its_own_files_alone(web, photos, tmp_path):
    ours, theirs = (epochs(torch.utils.data.Subset(one, [9, 2, 20])) for one in (remote(web), pipeline(tmp_path)))
    assert_equal(ours, theirs)
    assert {path[-7:-4] for path in web.fetched(".jpg")} == {"002", "009", "020"}


def test_shards_resume_as_the_local_ones_though_every_third_request_fails(server, tmp_path):
    for number in range(3):
        datasets.shard(tmp_path / f"shards/{number}.tar", 4)
    faults = itertools.cycle([503, None, None, "cut", None, None])
    server.fault = lambda method, path: next(faults)
    steps = [T.RandomCrop(8)]
    ours = Pipeline(sources.WebDataset(f"{server.publish()}/shards", storage_options=server.options), steps)
    with loader(Pipeline(sources.WebDataset(tmp_path / "shards"), steps)) as local, loader(ours) as resumed:
        next(batches := iter(local))
        resumed.load_state_dict(local.state_dict())
        assert_equal(list(resumed), list(batches))


def test_a_run_resumes_on_either_side_without_fetching_what_it_has_had(server, photos, tmp_path):
    whole = epochs(pipeline(tmp_path))
    for first, second in (remote(server), pipeline(tmp_path)), (pipeline(tmp_path), remote(server)):
        with loader(first) as one:
            batches = iter(one)
            before, state = [next(batches) for _ in range(5)], one.state_dict()
        eventually(lambda: not any(thread.name == "gpufeed-request" for thread in threading.enumerate()))
        server.requests.clear()
        with loader(second) as one:
            one.load_state_dict(state)
            batches = iter(one)
            after = [next(batches)]
            asked = {int(path[-7:-4]) for path in server.fetched(".jpg")}
            assert_equal(before + after + list(batches), whole)
    assert asked and not asked & {index for batch in before for index in batch[2].tolist()}


def test_over_a_thousand_objects_in_one_folder_all_arrive(s3, tmp_path):
    data = write_folder(tmp_path / "photos", 1, (8, 8))[0].read_bytes()
    for number in range(1003):
        s3.put(f"photos/a/{number:04}.jpg", data)
    dataset = Pipeline(sources.ImageFolder(f"{s3.url}/photos", storage_options=s3.options), output={"fields": ["path"]})
    assert [path for (paths,) in epochs(dataset, sampler=[0, 1002]) for path in paths] == [
        f"{s3.url}/photos/a/{number:04}.jpg" for number in (0, 1002)
    ]
    assert len(dataset) == 1003


@pytest.mark.parametrize("fault", [503, "cut"])
def test_passing_faults_change_nothing(server, photos, tmp_path, fault):
    dataset = remote(server)
    server.fault = lambda method, path: fault if server.fetched().count(path) == 1 else None
    assert_equal(epochs(dataset), epochs(pipeline(tmp_path)))
    assert len(server.fetched(".jpg")) >= 2 * COUNT


@pytest.mark.filterwarnings("ignore:gpufeed. (skipped|replaced)")
@pytest.mark.parametrize(("status", "cause"), [(404, "it is not there"), (403, "access is denied")])
def test_on_error_covers_one_object(server, photos, tmp_path, status, cause):
    dataset, local = remote(server), pipeline(tmp_path)
    server.fault = lambda method, path: status if path.endswith("005.jpg") else None
    photos[5].unlink()
    with pytest.raises(DataError, match=rf"{server.url}/photos/class0/005\.jpg: {cause}.*on_error"):
        epochs(dataset)
    assert_equal(epochs(dataset, on_error="replace"), epochs(local, on_error="replace"))


def test_a_batch_with_a_bad_sample_is_not_fetched_again(web, photos):
    photos[5].write_bytes(b"no image")
    with pytest.warns(UserWarning, match="skipped"):
        epochs(remote(web), sampler=iter(range(COUNT)), batch_size=8, on_error="skip")
    assert len(web.fetched(".jpg")) == COUNT


def test_a_server_that_goes_away_is_no_samples_fault(server, photos, monkeypatch):
    monkeypatch.setenv("GPUFEED_RETRY_SECONDS", "0.2")
    with loader(remote(server), on_error="skip") as one:
        list(one)
        server.stop()
        with pytest.raises(DataError, match=r"\.jpg: the server does not answer") as caught:
            list(one)
        assert not one.bad_samples and "on_error" not in str(caught.value)


def test_a_pass_goes_on_when_the_server_is_back(web, photos, monkeypatch):
    monkeypatch.setenv("GPUFEED_RETRY_SECONDS", "0.2")
    used, want = set(), downloads.Downloads.want
    monkeypatch.setattr(downloads.Downloads, "want", lambda self, files: used.add(self) or want(self, files))
    with loader(remote(web)) as one:
        web.fault, batches, arrived = lambda method, path: 503, iter(one), 0
        with pytest.raises(DataError, match=r"does not answer \(HTTP status 503"):
            next(batches)
        eventually(lambda: not any(each._running for each in used))  # no refusal is still on its way
        web.fault = lambda method, path: None
        for _ in range(COUNT // 2 - 1):
            try:
                arrived += len(next(batches)[0])
            except DataError:  # the batches that were under way
                continue
    assert arrived >= COUNT - 6


def test_a_server_that_is_back_just_as_patience_ends_costs_no_sample(web, photos, monkeypatch):
    monkeypatch.setenv("GPUFEED_RETRY_SECONDS", "0")
    first, second = (location(f"{web.url}/{path.relative_to(web.folder)}") for path in photos[:2])
    read_file(first)
    faults = iter([503])
    web.fault = lambda method, path: next(faults, None)
    assert read_file(second) == photos[1].read_bytes()


def test_large_files_are_not_all_held_at_once(web, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "HELD_BYTES", 3 * photos[0].stat().st_size)
    monkeypatch.setattr(downloads, "_FIRST_REQUESTS", 2)
    with loader(remote(web), batch_size=4) as one:
        batches = iter(one)
        found = [next(batches)]
        time.sleep(0.3)
        assert len(web.fetched(".jpg")) < COUNT
        found += [next(batches) for _ in range(2)]
        assert len(set(web.fetched(".jpg"))) == len(web.fetched(".jpg"))
        assert_equal(found + list(batches), epochs(pipeline(tmp_path), batch_size=4))


def test_with_cache_a_later_run_fetches_only_what_has_changed(server, photos, tmp_path, cache_dir):
    epochs(remote(server), sampler=iter(range(COUNT)))
    assert not cache_dir.exists()
    server.requests.clear()
    epochs(remote(server), 2, cache=True, memory_budget=10_000)  # for one image
    assert len(set(server.fetched(".jpg"))) == COUNT and len(server.fetched(".jpg")) < COUNT + 7
    photos[3].write_bytes(photos[4].read_bytes())
    os.utime(photos[3], (1, 1))
    server.requests.clear()
    assert_equal(epochs(remote(server), cache=True), epochs(pipeline(tmp_path), cache=True))
    assert {path[-7:] for path in server.fetched(".jpg")} == {"003.jpg"}
    if server.options:  # a listing tells the versions
        assert "HEAD" not in {method for method, _, _ in server.requests}
    stored = b"".join(bytes(file) + file.read_bytes() for file in cache_dir.glob("*/*"))
    assert server.url.encode() in stored and KEY.encode() not in stored and SECRET.encode() not in stored


def test_damaged_bytes_are_fetched_again(web, photos, tmp_path, cache_dir):
    epochs(remote(web), cache=True)
    (data,) = cache_dir.glob("files-*/data")
    data.write_bytes(data.read_bytes()[::-1])
    with pytest.warns(UserWarning, match="damaged"):
        assert_equal(epochs(remote(web), cache=True), epochs(pipeline(tmp_path), cache=True))
    web.requests.clear()
    epochs(remote(web), cache=True)
    assert not web.fetched(".jpg")


def test_a_full_cache_folder_warns_and_changes_no_batch(web, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFEED_CACHE_LIMIT", "5kB")
    with pytest.warns(UserWarning, match="goes on without keeping more"):
        assert_equal(epochs(remote(web), cache=True), epochs(pipeline(tmp_path), cache=True))
