import threading
import time

import pytest

from gpufeed.base import threads
from gpufeed.base.threads import ThreadPool


@pytest.fixture
def pool():
    pool = ThreadPool(2, "work", most=6)
    yield pool
    pool.stop()
    pool.join()
    assert not [thread for thread in threading.enumerate() if thread in pool._spare._threads]


def test_items_that_wait_get_spare_threads_and_keep_their_order(pool, monkeypatch):
    monkeypatch.setattr(pool, "_cores", 1000)  # whatever else this process is doing
    together = threading.Barrier(6, timeout=30)

    def item(number):
        time.sleep(0.02) if number < 2 else together.wait()
        return pool.map(lambda value: -value, [number])[0]

    assert pool.map(item, range(14)) == [-number for number in range(14)]


def test_items_that_compute_get_none(pool):
    def item(_):
        until = time.thread_time() + threads._LONG_S
        while time.thread_time() < until:
            pass
        return threading.current_thread().name

    assert set(pool.map(item, range(12))) == {"gpufeed-work"}


def test_a_spare_threads_error_reaches_the_caller(pool, monkeypatch):
    monkeypatch.setattr(pool, "_cores", 1000)

    def item(_):
        if threading.current_thread().name == "gpufeed-spare":
            raise KeyError("spare")
        time.sleep(0.02)

    with pytest.raises(KeyError, match="spare"):
        pool.map(item, range(200))
