"""What an order hands out."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class BatchRequest:
    """Asks for consecutive batches of one epoch."""

    #: The samples: an int64 array, or whatever else a custom sampler gave.
    indices: Any
    #: The size of each batch.
    sizes: Sequence[int]
    #: Each sample's position in the epoch's order, and the epoch's key. All draws follow from these.
    positions: np.ndarray
    key: int
    #: Gives the samples from which a replacement for an unreadable one may come. See `Order.peers`.
    peers: Callable[[], Sequence[Any] | np.ndarray] = tuple

    @classmethod
    def single(cls, index: int, key: int = 0) -> BatchRequest:
        return cls(np.array([index]), [1], np.zeros(1, np.int64), key)

    def listed(self) -> list[Any]:
        """The indices as a sampler would give them to a dataset."""
        return self.indices.tolist() if isinstance(self.indices, np.ndarray) else self.indices

    def slices(self) -> Iterator[slice]:
        return (slice(end - size, end) for size, end in zip(self.sizes, itertools.accumulate(self.sizes), strict=True))

    def each_batch(self) -> list[np.ndarray]:
        """The indices of each batch, if they are an array."""
        size, count = self.sizes[0], len(self.sizes)
        if self.sizes.count(size) < count - (self.sizes[-1] != size):
            return [self.indices[part] for part in self.slices()]
        leading = size * (count - 1)  # the usual case, and far quicker
        return [*self.indices[:leading].reshape(count - 1, size), self.indices[leading:]]

    def batches(self) -> list[BatchRequest]:
        """A request for each batch."""
        return [
            replace(self, indices=self.indices[part], sizes=[size], positions=self.positions[part])
            for part, size in zip(self.slices(), self.sizes, strict=True)
        ]
