import threading
import time

import pytest
import torch

from gpufeed.base.threads import Stopped, ThreadPool
from gpufeed.base.workspace import Workspace
from gpufeed.errors import DataError


@pytest.fixture
def pool():
    pool = ThreadPool(3, "work")
    yield pool
    pool.stop()
    pool.join()
    assert not any(thread.is_alive() for thread in pool._threads)


def test_the_caller_and_all_threads_work_side_by_side_and_keep_the_order(pool):
    together = threading.Barrier(4, timeout=30)

    def item(number):
        together.wait()
        return pool.map(lambda value: -value, [number, 0])[0]

    assert pool.map(item, range(12)) == [-number for number in range(12)]


def test_a_caller_does_not_wait_for_threads_that_are_busy_elsewhere(pool):
    release = threading.Event()
    busy = [pool.submit(release.wait) for _ in range(3)]
    assert set(pool.map(lambda _: threading.current_thread(), range(9))) == {threading.current_thread()}
    assert not any(job.done() for job in busy)
    release.set()


def test_another_threads_error_reaches_the_caller(pool):
    def item(_):
        if threading.current_thread().name == "gpufeed-work":
            raise KeyError("elsewhere")
        time.sleep(0.002)

    with pytest.raises(KeyError, match="elsewhere"):
        pool.map(item, range(200))


def test_a_stopped_pool_takes_no_work(pool):
    pool.stop()
    with pytest.raises(Stopped):
        pool.map(abs, [1, 2])


def test_reading_stops_where_the_sizes_say_whichever_thread_is_first(pool):
    def read(place):
        time.sleep(0.02 if place == 2 else 0)
        if place == 4:
            raise DataError("four")
        return 40

    values, failures, stop = Workspace(threads=pool, piece_bytes=100).read_within(read, range(0, 100, 2), int)
    assert (stop, failures) == (8, {4: "four"})
    assert {0, 2, 6} <= values.keys() and len(values) < 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_each_batch_of_a_block_has_a_storage_of_its_own(dtype, layout):
    block = torch.arange(120).view(5, 3, 4, 2).to(dtype, memory_format=layout)
    for part, view in zip(Workspace().split(block, [2, 2, 1]), block.split(2), strict=True):
        assert torch.equal(part, view) and part.is_contiguous(memory_format=layout)
        assert part.untyped_storage().nbytes() == view.nbytes
