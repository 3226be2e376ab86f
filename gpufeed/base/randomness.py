"""Run somebody else's random code from a known state, and store such a state as plain data."""

from __future__ import annotations

import base64
import contextlib
import json
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from gpufeed.base import generators
from gpufeed.base.generators import Generator
from gpufeed.base.process import process
from gpufeed.base.rng import derive
from gpufeed.errors import warn_once

_PATIENCE_S = 10


def encode(state: torch.Tensor | np.ndarray) -> str:
    return base64.b64encode(np.asarray(state).tobytes()).decode()


def decode(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text, validate=True)), dtype=torch.uint8)


def dumped(some: Iterable[Generator]) -> str:
    """The generators' states as text."""
    states = json.dumps([generators.state_of(one) for one in some], default=lambda array: array.tolist())
    return base64.b64encode(zlib.compress(states.encode(), 1)).decode()


def load(some: Sequence[Generator], text: str) -> None:
    """Put back what `dumped` took. Generators that are not those of then stay as they are."""
    states = json.loads(zlib.decompress(base64.b64decode(text)))
    for generator, state in zip(some, states if len(states) == len(some) else (), strict=False):
        with contextlib.suppress(TypeError, ValueError, KeyError, RuntimeError):
            generators.set_state(generator, state)


def seed_all(key: int, own: Iterable[Generator], shared: bool = True) -> None:
    """Seed the generators that a user's objects hold, each differently, and with `shared` the global ones."""
    for generator in generators.shared() if shared else ():
        generators.seed(generator, key)
    for number, generator in enumerate(own):
        generators.seed(generator, derive(key, number))


class PrivateRandomness:
    """Inside `with`, the global generators and those in `own` run on this state and not on the caller's.

    It starts as a copy of theirs. There is one set of global generators, so threads take turns.
    """

    def __init__(self, own: Iterable[Generator] = ()) -> None:
        self._generators = [*generators.shared(), *own]
        self._states = [generators.state_of(one) for one in self._generators]
        self._turn: Any = None

    @classmethod
    def seeded(cls, key: int, own: Sequence[Generator] = ()) -> PrivateRandomness:
        randomness = cls(own)
        with randomness:
            seed_all(key, own)
        return randomness

    @classmethod
    def decoded(cls, texts: dict[str, str]) -> PrivateRandomness:
        python, numpy = (decode(texts[name]).numpy().view("<u4") for name in ("python", "numpy"))
        randomness = cls()
        randomness._states = [decode(texts["torch"]), (3, python.tolist(), None), ("MT19937", numpy[:-1], numpy[-1])]
        return randomness

    def encoded(self) -> dict[str, str]:
        """The states of the global generators."""
        torch_state, python, numpy = self._states[:3]
        words = {"python": python[1], "numpy": np.append(numpy["state"]["key"], numpy["state"]["pos"])}
        return {"torch": encode(torch_state), **{name: encode(np.array(words[name], "<u4")) for name in words}}

    def __enter__(self) -> None:
        # The thread whose turn it is may be waiting for this one, as a stream that reads a queue does.
        self._turn = process.drawing if process.drawing.acquire(timeout=_PATIENCE_S) else None
        self._swap()
        if self._turn is None:
            warn_once(
                "Datasets on two threads use the global random generators at once, so `seed` does not fix their draws. "
                "Give their loaders num_workers=1 or more."
            )

    def __exit__(self, *error: object) -> None:
        turn = self._turn
        try:
            self._swap()
        finally:
            if turn is not None:
                turn.release()

    def _swap(self) -> None:
        states, self._states = self._states, [generators.state_of(one) for one in self._generators]
        for generator, state in zip(self._generators, states, strict=True):
            generators.set_state(generator, state)
