"""Notice that a dataset's code draws random numbers."""

from __future__ import annotations

import sys
from typing import Any

from gpufeed.base import generators, randomness
from gpufeed.swap.inspecting import is_installed
from gpufeed.swap.translate import library_of

#: Compiled functions that seed a new generator, or that draw from one which cannot be seen.
_ENTROPY = {"urandom", "getrandom", "seed", "randn", "randu"}
#: Names in code that gives a generator a seed, which may or may not be the same in the next epoch.
_SEEDING = {"default_rng", "RandomState", "Random", "Generator", "manual_seed", "fork_rng"}


class DrawWatch:
    """It compares the states of all generators, and inside `with` also sees the code make a new one."""

    def __init__(self, dataset: Any) -> None:
        idle = {id(thing.py_random) for thing in generators.reachable(dataset) if _only_tests_its_p(thing)}
        self._generators = [one for one in (*generators.shared(), *generators.held_by(dataset)) if id(one) not in idle]
        self._dataset, self._held = dataset, len(generators.held_by(dataset))
        #: Whether the user's code may draw from a generator that it makes and drops.
        self.seeds = False
        self._before, self._made_one = randomness.dumped(self._generators), False

    @property
    def drew(self) -> bool:
        """A dataset may also make a generator at its first sample, and keep that."""
        moved = self._made_one or randomness.dumped(self._generators) != self._before
        return moved or len(generators.held_by(self._dataset)) > self._held

    def __enter__(self) -> None:
        if sys.getprofile() is None:
            sys.setprofile(self._see)

    def __exit__(self, *error: object) -> None:
        if sys.getprofile() == self._see:
            sys.setprofile(None)

    def _see(self, frame: Any, event: str, function: Any) -> None:
        if event == "call" and not _SEEDING.isdisjoint(frame.f_code.co_names):
            self.seeds |= not is_installed(frame.f_code.co_filename) and not _is_ours(frame)
        elif event == "c_call" and getattr(function, "__name__", "") in _ENTROPY:
            while frame.f_back and (package := frame.f_globals.get("__name__", "").partition(".")[0]) in _PASSING:
                frame = frame.f_back
            # A network client draws too, for its requests.
            self._made_one |= package == "albumentations" or not is_installed(frame.f_code.co_filename)


def _is_ours(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").startswith("gpufeed.")


_PASSING = {"random", "secrets", "uuid"}


def _only_tests_its_p(thing: Any) -> bool:
    """albumentations' Compose draws even for p=1. By default no step shares its generator."""
    if library_of(thing) != "albumentations" or type(thing).__name__ not in ("Compose", "Sequential") or thing.p < 1:
        return False
    return all(getattr(step, "py_random", None) is not thing.py_random for step in thing.transforms)
