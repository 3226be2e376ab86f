"""Deal an order out to the ranks, like cards."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from gpufeed.order.indices import Computed, Indices

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    """One rank's share. With `even`, the first items are dealt again until all ranks hold equally many.

    With `fixed`, it is the samples that are dealt, before the order is drawn, so each rank keeps its own.
    """

    rank: int = 0
    world: int = 1
    even: bool = False
    fixed: bool = False

    def count(self, total: int) -> int:
        return -(-(total - (0 if self.even else self.rank)) // self.world)

    def own(self, total: int) -> range:
        """Which of `total` items are dealt to this rank. Where there are fewer than ranks, some ranks share one."""
        return range(self.rank % max(total, 1), total, self.world)

    def of_indices(self, items: Indices) -> Indices:
        if self.world == 1:
            return items
        return Computed(self.count(items.size), lambda at: items.take((self.rank + self.world * at) % items.size))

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
