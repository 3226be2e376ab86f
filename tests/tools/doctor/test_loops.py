"""The ways in which loops are written. One script holds them all, as each start of torch takes seconds."""

from pathlib import Path

import pytest

from gpufeed.tools.doctor.report import Report
from tests.support.doctor import lines_of, marked, watched

SCRIPT = Path(__file__).parent / "workloads" / "many_loops.py"


@pytest.fixture(scope="module")
def run():
    return watched(SCRIPT)[0]


def loops_at(run, mark):
    return [loop for loop in run.recording.loops if loop.place.line in marked(SCRIPT, mark) and loop.steps.count]


def test_the_scripts_own_assertions_hold(run):
    assert run.ending.how == "finished"


def test_every_sync_is_counted_once_and_nothing_else_is(run):
    (loop,) = loops_at(run, "calls")
    syncs = [(call.place.line, tally.count) for call, tally in loop.later.calls.items() if call.kind == "host_sync"]
    assert sorted(syncs) == [(line, loop.later.count) for line in marked(SCRIPT, "sync")]


def test_only_dropped_results_of_tensors_are_found(run):
    assert lines_of(Report(run).as_json(), "discarded_to") == marked(SCRIPT, "dropped")


@pytest.mark.parametrize("mark", ["subclass", "ours", "iterable", "accelerate", "compiled"])
def test_each_kind_of_loader_is_one_loop(run, mark):
    (loop,) = loops_at(run, mark)
    assert (loop.batches, loop.batch_size, loop.source.passes) == (5, 4, 1)


def test_zipped_loaders_share_their_steps(run):
    (loop,) = loops_at(run, "zipped")
    assert loop.training and len(loop.later.waits) == 2 and not loop.later.nested


def test_a_pass_for_each_batch_is_a_loop(run):
    (loop,) = loops_at(run, "peeks")
    assert loop.training and loop.later.count >= 3 and loop.source.passes == 5


def test_phases_on_one_line_are_two_loops_and_no_rebuilt_loader(run):
    phases = [(loop.training is not None, loop.source.loaders, loop.batches) for loop in loops_at(run, "phases")]
    assert phases == [(True, 1, 10), (False, 1, 10)]


def test_only_a_pass_in_mid_epoch_is_nested(run):
    nested = {
        inner.stack[1].line: tally.count for loop in run.recording.loops for inner, tally in loop.later.nested.items()
    }
    assert nested == {marked(SCRIPT, "nested")[0]: 4}


def test_a_loader_in_another_thread_is_mentioned(run):
    assert any("outside the main thread" in note for note in Report(run).as_json()["notes"])
