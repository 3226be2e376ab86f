"""The values that reading a function works with, beside those that describe a sample's parts."""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.values import TracedImage


class NoMatch(NotRecognised):
    """No pattern covers an operation."""

    def __init__(self, message: str = "It is not an operation that gpufeed knows.") -> None:
        super().__init__(message)


@dataclass(frozen=True, eq=False)
class Const:
    """An object that is the same for every sample."""

    value: Any


@dataclass(frozen=True, eq=False)
class Index:
    """`scale * i + offset` for the sample i, or with a `table` of numbers from 0 up, `scale * table[i] + offset`."""

    scale: int = 1
    offset: int = 0
    table: np.ndarray | None = None

    def counts_like(self, other: Index) -> bool:
        return self.table is other.table or np.array_equal(self.table, other.table)  # type: ignore[arg-type]


def inside(value: Any) -> Iterator[Any]:
    """A value, and all that it holds."""
    yield value
    if type(value) in (tuple, list, dict):
        for part in value.values() if type(value) is dict else value:
            yield from inside(part)


def holds_pixels(value: Any) -> bool:
    return any(isinstance(part, TracedImage) for part in inside(value))


def plain(value: Any) -> Any:
    """The object that a constant value stands for."""
    if isinstance(value, Const):
        return value.value
    if type(value) in (tuple, list):
        return type(value)(map(plain, value))
    if type(value) is slice:
        return slice(plain(value.start), plain(value.stop), plain(value.step))
    raise NoMatch("One of its arguments differs from sample to sample.")


def whole(value: Any) -> int:
    if type(value) is not int and not isinstance(value, np.integer):
        raise NoMatch
    return operator.index(value)


def is_simple(value: Any) -> bool:
    """Whether comparing it or computing with it runs nobody's code."""
    if type(value) in (tuple, list, set, frozenset):
        return len(value) < 100 and all(map(is_simple, value))
    return type(value) in (bool, int, float, str, type(None)) or isinstance(value, np.number | np.bool_ | enum.Enum)
