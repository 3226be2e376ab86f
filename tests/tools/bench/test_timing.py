"""The timing method, on simulated loaders whose true speed is known. The clock is simulated too."""

import types

import pytest

from gpufeed import DataError
from gpufeed.base.devices import CPU
from gpufeed.tools.bench import timing
from gpufeed.tools.bench.race import race, time_needed
from gpufeed.tools.bench.timing import Contender, Manner


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, cpu=0.0, compiled=0.0, settling_s=100)
    clock.perf_counter = lambda: clock.now

    def settle(device):
        clock.now += clock.settling_s
        return clock.cpu

    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr(timing, "settle", settle)
    monkeypatch.setattr(timing, "seconds_compiling", lambda: clock.compiled)
    return clock


class Simulated:
    """Like torch's loader: the workers take batches in turn, and each has two on order."""

    def __init__(self, clock, workers, batch_s, length=10_000, start_s=0.0):
        self.clock, self.workers, self.batch_s, self.length, self.start_s = clock, workers, batch_s, length, start_s
        self.closed = False

    def __len__(self):
        return self.length

    def __iter__(self):
        self.clock.now += self.start_s
        ready = []

        def order():
            free = ready[-self.workers] if len(ready) >= self.workers else 0
            ready.append(max(free, self.clock.now) + self.batch_s)

        for _ in range(2 * self.workers):
            order()
        for number in range(self.length):
            self.clock.now = max(self.clock.now, ready[number]) + 1e-6
            self.clock.cpu += self.batch_s
            order()
            yield number

    def close(self):
        self.closed = True


def contender(name, loader, **more):
    manner = Manner(2 * loader.workers, loader.workers, f"{loader.workers} workers")
    return Contender(name, lambda: loader, 10, lambda loader: manner, **more)


@pytest.mark.parametrize("workers", [1, 3, 16])
@pytest.mark.parametrize("seconds", [0.01, 3])
def test_batches_made_during_another_contenders_turn_are_not_free(clock, workers, seconds):
    loaders = [contender("deep", Simulated(clock, workers, 0.2)), contender("other", Simulated(clock, 1, 0.05))]
    results = race(loaders, CPU, seconds).results
    assert results["deep"].rates == pytest.approx([10 * workers / 0.2] * len(results["deep"].rates), rel=0.01)
    assert results["other"].samples_per_s == pytest.approx(10 / 0.05, rel=0.01)
    assert results["deep"].first_batch_s == pytest.approx(0.2, rel=0.01)
    assert results["deep"].cpu_s_per_sample == pytest.approx(0.02)


def test_work_at_the_start_of_a_short_pass_counts_in_full(clock):
    loader = Simulated(clock, 1, 1e-4, length=100, start_s=0.09)
    result = race([contender("permuting", loader)], CPU, 0.01).results["permuting"]
    assert result.samples_per_s == pytest.approx(1000 / 0.1, rel=0.01)


@pytest.mark.parametrize("step_s", [0.001, 0.04, 0.06, 0.3, 5])
def test_with_a_model_the_slower_of_step_and_loader_sets_the_speed(clock, step_s):
    def step(batch):
        clock.now += step_s

    result = race([contender("stock", Simulated(clock, 4, 0.2))], CPU, 2, step).results["stock"]
    assert result.samples_per_s == pytest.approx(10 / max(step_s, 0.05), rel=0.02)


def test_the_fastest_variant_is_reported_and_all_are_closed(clock):
    loaders = [Simulated(clock, 1, 0.1), Simulated(clock, 2, 0.1), Simulated(clock, 4, 0.21), Simulated(clock, 8, 0.8)]
    results = race([contender("stock", loader) for loader in loaders], CPU, 1).results
    assert [result.detail for result in results.values()] == ["2 workers"]
    assert all(loader.closed for loader in loaders)


def lineup(clock, batch_s):
    """Two libraries at three worker counts, and three engines."""
    clock.settling_s = 0.04 + 2 * batch_s
    stock = [contender(name, Simulated(clock, count, batch_s)) for name in "ab" for count in (4, 3, 1)]
    return stock + [contender(name, Simulated(clock, 2, batch_s / 4), baseline=False) for name in "cde"]


@pytest.mark.parametrize("seconds", [0.1, 1, 8])
@pytest.mark.parametrize("batch_s", [0.01, 0.1, 0.5, 4])
def test_a_race_keeps_to_the_time_that_it_needs_and_its_figures_stay_true(clock, seconds, batch_s):
    contenders = lineup(clock, batch_s)
    limit_s = time_needed(contenders, seconds, batch_s)
    results = race(contenders, CPU, seconds, limit_s=limit_s).results
    assert clock.now <= 1.05 * limit_s
    assert [result.samples_per_s * batch_s for result in results.values()] == pytest.approx([40, 40, 80, 80, 80], 0.01)


def test_a_race_that_is_slower_than_expected_does_less_and_says_what(clock):
    outcome = race(lineup(clock, 0.5), CPU, 1, limit_s=25)
    assert clock.now <= 25
    assert {len(result.rates) for result in outcome.results.values()} == {1}
    assert outcome.notes[0].startswith("a may be faster: there was time for only 1 of its 3")
    assert outcome.notes[-1].startswith("There was time for only 1 turn each")


def test_a_variant_that_is_far_slower_is_given_up_after_one_batch(clock):
    clock.settling_s = 0.04
    contenders = [contender("stock", Simulated(clock, 1, batch_s)) for batch_s in (0.01, 4)]
    assert race(contenders, CPU, 1, limit_s=7).results["stock"].samples_per_s == pytest.approx(1000, rel=0.01)
    assert clock.now < 7


def test_compiling_is_in_no_figure_and_takes_no_time_from_the_race(clock):
    def build():
        clock.now, clock.compiled = clock.now + 60, 60
        return Simulated(clock, 1, 0.01)

    clock.settling_s = 0.04
    outcome = race([Contender("ours", build, 10, lambda loader: Manner(2))], CPU, 1, limit_s=3)
    assert outcome.results["ours"].first_batch_s == pytest.approx(0.01, rel=0.01)
    assert (len(outcome.results["ours"].rates), outcome.notes) == (3, [])


def test_a_failing_baseline_gets_a_note_but_a_failure_of_ours_is_raised(clock):
    def fail():
        raise DataError("no room")

    good = contender("stock", Simulated(clock, 1, 0.1))
    outcome = race([Contender("stock", fail, 1), good, Contender("peer", fail, 1)], CPU, 1)
    assert list(outcome.results) == ["stock"]
    assert outcome.notes == [
        "stock failed with 1 of its 2 settings (DataError: no room).",
        "peer is left out, as it failed (DataError: no room).",
    ]
    with pytest.raises(DataError, match="no room"):
        race([good, Contender("ours", fail, 1, baseline=False)], CPU, 1)
