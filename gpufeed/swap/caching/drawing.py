"""Notice that a dataset's code draws random numbers."""

from __future__ import annotations

import re
import sys
import types
from typing import Any

import torch

from gpufeed.base import generators, randomness
from gpufeed.order.requests import BatchRequest
from gpufeed.recipes.fetcher import Fetcher
from gpufeed.sources.fetching import Fetched, Known
from gpufeed.swap.inspecting import is_installed
from gpufeed.swap.translate import library_of

#: Compiled functions that seed a new generator, or that draw from one which cannot be seen.
_ENTROPY = {"urandom", "getrandom", "seed", "randn", "randu"}
#: Names in code that gives a generator a seed, which may or may not be the same in the next epoch.
_SEEDING = {"default_rng", "RandomState", "Random", "Generator", "manual_seed", "fork_rng"}
#: Names of functions and of transforms that tend to draw.
_RANDOM = re.compile(
    "rand|rng|choice|shuffle|uniform|normal_?$|bernoulli|multinomial|poisson|permutation|seed|^sample$|secrets|uuid|"
    "jitter|augm|noise|blur|drop|rotat|affine|elastic|flip|perspective|distribution|exponential_|gauss",
    re.IGNORECASE,
)


def may_draw(dataset: Any) -> bool:
    """Whether its generators, or the names in its code or of its classes, suggest that it draws.

    No sample is read to find out.
    """
    held = generators.held_by(dataset)
    for thing in generators.reachable(dataset):
        if issubclass(type(thing), generators.Generator):
            if not held.get(thing):  # each step of albumentations has some, whether it draws or not
                return True
        elif issubclass(type(thing), type):
            if any(_RANDOM.search(base.__name__) for base in thing.__mro__):
                return True
        elif library_of(thing):
            if _RANDOM.search(type(thing).__name__) or getattr(thing, "p", 1) not in (0, 1):
                return True
        elif type(thing) is types.FunctionType and thing.__name__ != "__init__":
            codes = [] if is_installed(thing.__code__.co_filename) else [thing.__code__]
            for code in codes:
                codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
                if any(map(_RANDOM.search, code.co_names)):
                    return True
    return False


class DrawFlags:
    """Notes whether a dataset has drawn random numbers in the batches that were watched.

    Workers share it with the loop's process.
    """

    def __init__(self) -> None:
        self._seen = torch.zeros(2, dtype=torch.bool, device="cpu")

    @property
    def drew(self) -> bool | None:
        """Whether a watched batch has drawn, or None until one has been watched."""
        watched, drew = self._seen.tolist()
        return drew if watched else None

    def watching(self, fetcher: Fetcher, dataset: Any, in_workers: bool) -> Any:
        """The same fetcher, whose first batch in each process is watched."""
        return _Watched(fetcher, dataset, self._seen.share_memory_() if in_workers else self._seen)


class _Watched:
    """Wraps a fetcher, and notes in `seen` whether its first batch draws random numbers."""

    def __init__(self, fetcher: Fetcher, dataset: Any, seen: torch.Tensor) -> None:
        self._fetcher, self._dataset, self._seen, self._is_first = fetcher, dataset, seen, True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle asks before there is a fetcher
            raise AttributeError(name)
        return getattr(self._fetcher, name)

    def fetch(self, request: BatchRequest, known: Known | None) -> Fetched:
        """Fetch as the wrapped fetcher does, the first time under a DrawWatch."""
        if not self._is_first:
            return self._fetcher.fetch(request, known)
        self._is_first, watch = False, DrawWatch(self._dataset)
        try:
            with watch:
                return self._fetcher.fetch(request, known)
        finally:
            self._seen[: 2 if watch.drew else 1].numpy().fill(True)  # the flags are: was watched, has drawn


class DrawWatch:
    """Tells whether a dataset's code has drawn random numbers since this was made.

    It compares the states of all generators, and inside `with` it also sees the code make a new one.
    """

    def __init__(self, dataset: Any) -> None:
        idle = {id(thing.py_random) for thing in generators.reachable(dataset) if _only_tests_its_p(thing)}
        self._generators = [one for one in (*generators.shared(), *generators.held_by(dataset)) if id(one) not in idle]
        self._dataset, self._held = dataset, len(generators.held_by(dataset))
        #: Whether the user's code may draw from a generator that it makes and drops.
        self.seeds = False
        self._before, self._made_one = randomness.dumped(self._generators), False

    @property
    def drew(self) -> bool:
        """Whether a generator has moved on, or the dataset has made one, as some do at their first sample."""
        moved = self._made_one or randomness.dumped(self._generators) != self._before
        return moved or len(generators.held_by(self._dataset)) > self._held

    def __enter__(self) -> None:
        if sys.getprofile() is None:
            sys.setprofile(self._see)

    def __exit__(self, *error: object) -> None:
        if sys.getprofile() == self._see:
            sys.setprofile(None)

    def _see(self, frame: Any, event: str, function: Any) -> None:
        """The profile function: it notices calls that seed a generator, or that ask the system for entropy."""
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
    """Whether it is a Compose of albumentations whose own draws decide nothing.

    Such a Compose draws even for p=1. By default no step shares its generator.
    """
    if library_of(thing) != "albumentations" or type(thing).__name__ not in ("Compose", "Sequential") or thing.p < 1:
        return False
    return all(getattr(step, "py_random", None) is not thing.py_random for step in thing.transforms)
