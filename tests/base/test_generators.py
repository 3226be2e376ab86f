import dataclasses
import functools
import random
import threading

import numpy as np
import pytest
import torch

from gpufeed.base import generators, randomness
from gpufeed.base.randomness import PrivateRandomness

UNSEEDED = [np.random.default_rng, np.random.RandomState, random.Random, torch.Generator]
AT_THE_TOP = random.Random(1)


def draw(generator):
    return torch.rand(1, generator=generator).item() if isinstance(generator, torch.Generator) else generator.random()


@pytest.mark.parametrize("make", UNSEEDED)
def test_a_generator_without_a_seed_is_told_from_one_with(make):
    assert generators.is_unseeded(make())
    for seed in (0, 42, 2**32 - 1):
        assert not generators.is_unseeded(make().manual_seed(seed) if make is torch.Generator else make(seed))


@pytest.mark.parametrize("seed", ["run 7", 2**200, 0.5, b"bytes"])
def test_any_seed_of_pythons_generator_counts(seed):
    assert not generators.is_unseeded(random.Random(seed))


@pytest.mark.parametrize(
    "make",
    [*UNSEEDED, *(functools.partial(np.random.Generator, kind()) for kind in (np.random.Philox, np.random.SFC64))],
)
def test_seeding_and_stored_states_reproduce_the_draws(make):
    one = make()
    generators.seed(one, 2**63 + 5)
    text, first = randomness.dumped([one]), draw(one)
    generators.seed(one, 2**63 + 5)
    assert draw(one) == first != draw(one)
    randomness.load([one], text)
    assert draw(one) == first


def test_generators_are_found_wherever_users_keep_them():
    kept = [random.Random(number) for number in range(7)]
    enclosed = kept[0]

    @dataclasses.dataclass(slots=True)
    class Slotted:
        generator: object

    class Dataset:
        for_all = kept[1]

        def __init__(self):
            self.steps = [{"a": Slotted(kept[2])}, functools.partial(print, end=kept[3]), kept[4].random]
            self.module, self.me, self.shared = torch.nn.Sequential(torch.nn.Identity()), self, random.shuffle
            self.module[0].generator = kept[5]
            self.samples = [(str(row), row) for row in range(100_000)]
            self.last = kept[6]

        def __getitem__(self, index):
            return enclosed.random(), [AT_THE_TOP.random() for _ in range(index)]

        def __getattr__(self, name):
            raise AssertionError("no code of the user's may run")

    assert set(generators.held_by(Dataset())) == {*kept, AT_THE_TOP}


def test_a_thread_that_cannot_get_its_turn_goes_on_with_a_warning(monkeypatch):
    monkeypatch.setattr(randomness, "_PATIENCE_S", 0.01)
    before = random.getstate()

    def inner():
        with PrivateRandomness.seeded(1):
            random.random()

    with pytest.warns(UserWarning, match="two threads"), PrivateRandomness.seeded(0):
        (thread := threading.Thread(target=inner)).start()
        thread.join()
    assert random.getstate() == before


def test_the_search_does_not_wander_through_a_librarys_classes():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1, 2]})
    assert len(generators.reachable(frame)) < 200
