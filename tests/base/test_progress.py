"""The time that goes into compiling."""

import os
import threading
import time

import pytest

from gpufeed.base.progress import compiling, seconds_compiling


def test_work_under_way_counts_and_overlapping_work_counts_once():
    before, began = seconds_compiling(), time.perf_counter()
    with compiling(), compiling():
        time.sleep(0.02)
        assert seconds_compiling() - before >= 0.02
    assert 0.02 <= (counted := seconds_compiling() - before) <= time.perf_counter() - began
    assert seconds_compiling() - before == counted


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_does_not_go_on_counting_for_its_parents_threads():
    inside, done = threading.Event(), threading.Event()

    def work():
        with compiling():
            inside.set()
            done.wait()

    (thread := threading.Thread(target=work)).start()
    inside.wait()
    if not (child := os.fork()):
        os._exit(seconds_compiling() != seconds_compiling())
    done.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
