"""Run somebody else's random code from a known state, and store such a state as plain data."""

from __future__ import annotations

import base64
import random
from typing import Any

import numpy as np
import torch


def encode(state: torch.Tensor | np.ndarray) -> str:
    return base64.b64encode(np.asarray(state).tobytes()).decode()


def decode(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text, validate=True)), dtype=torch.uint8)


class PrivateRandomness:
    """Inside `with`, the global generators of torch, Python and NumPy run on this state and not on the caller's."""

    def __init__(self, states: tuple[Any, Any, Any] | None = None) -> None:
        self._states = states or _current()

    @classmethod
    def seeded(cls, key: int) -> PrivateRandomness:
        torch_state = torch.Generator().manual_seed(key).get_state()
        return cls((torch_state, random.Random(key).getstate(), np.random.RandomState(key % 2**32).get_state()))

    @classmethod
    def decoded(cls, texts: dict[str, str]) -> PrivateRandomness:
        python, numpy = (decode(texts[name]).numpy().view("<u4") for name in ("python", "numpy"))
        return cls((decode(texts["torch"]), (3, tuple(python.tolist()), None), ("MT19937", numpy[:-1], int(numpy[-1]))))

    def encoded(self) -> dict[str, str]:
        torch_state, python, numpy = self._states
        words = {"python": python[1], "numpy": np.append(numpy[1], numpy[2])}
        return {"torch": encode(torch_state), **{name: encode(np.array(words[name], "<u4")) for name in words}}

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *error: object) -> None:
        self._swap()

    def _swap(self) -> None:
        (torch_state, python, numpy), self._states = self._states, _current()
        torch.set_rng_state(torch_state)
        random.setstate(python)
        np.random.set_state(numpy)


def _current() -> tuple[Any, Any, Any]:
    return torch.get_rng_state(), random.getstate(), np.random.get_state()
