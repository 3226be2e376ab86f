"""Deal an order out to the ranks, like cards."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    """One rank's share. With `even`, the first items are dealt again until all ranks hold equally many."""

    rank: int = 0
    world: int = 1
    even: bool = False

    def count(self, total: int) -> int:
        return -(-total // self.world) if self.even else len(range(self.rank, total, self.world))

    def of_array(self, items: np.ndarray) -> np.ndarray:
        if self.world == 1:
            return items
        return items.take(self.rank + self.world * np.arange(self.count(len(items))), mode="wrap")

    def of_stream(self, items: Iterable[T]) -> Iterator[T]:
        return iter(items) if self.world == 1 else self._deal(iter(items))

    def _deal(self, items: Iterator[T]) -> Iterator[T]:
        first = hand = list(itertools.islice(items, self.world))
        while hand:
            if self.rank < len(hand):
                yield hand[self.rank]
            elif self.even:
                yield first[(self.rank - len(hand)) % len(first)]
            hand = list(itertools.islice(items, self.world))
