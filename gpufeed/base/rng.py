"""Counter-based random numbers: each is a pure function of a key, a step and a sample's position in the epoch.

The mixing is SplitMix64's, written out here so that no release of NumPy or torch can change a draw or a split.
"""

from __future__ import annotations

import numpy as np

_MASK = 2**64 - 1
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# NumPy converts a scalar anew for each operation, which costs more than the work on a batch.
_AS_ARRAYS = [np.array(number, np.uint64) for number in (_GAMMA, _FIRST, _SECOND, 30, 27, 31)]


def derive(*parts: int) -> int:
    """A 64-bit key from whole numbers. Unlike a sum, it keeps (1, 2) and (2, 1) apart."""
    key = 0
    for part in parts:
        key = ((key ^ (int(part) & _MASK)) + _GAMMA) & _MASK
        key = ((key ^ (key >> 30)) * _FIRST) & _MASK
        key = ((key ^ (key >> 27)) * _SECOND) & _MASK
        key ^= key >> 31
    return key


def scramble(key: int | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """The uint64 at each of `counters` in the stream that `key` names."""
    gamma, first, second, *shifts = _AS_ARRAYS
    bits = (counters.astype(np.uint64) * gamma + gamma) + np.asarray(key, np.uint64)
    bits ^= bits >> shifts[0]
    bits *= first
    bits ^= bits >> shifts[1]
    bits *= second
    bits ^= bits >> shifts[2]
    return bits


class Draws:
    """One step's random numbers for the samples at `positions`. Each call gives the next number of every sample."""

    def __init__(self, key: int, positions: np.ndarray) -> None:
        self._key = key
        self.positions = positions
        self._calls = 0

    def step(self, number: int) -> Draws:
        """An independent stream, for the step or the child step with this number."""
        return Draws(derive(self._key, 1, number), self.positions)

    def take(self, rows: np.ndarray | slice) -> Draws:
        """This stream, from its start, for some of the samples."""
        return Draws(self._key, self.positions[rows])

    def bits(self, count: int | None = None) -> np.ndarray:
        """uint64 keys: shape (N,), or (N, count)."""
        self._calls += 1
        bits = scramble(derive(self._key, 0, self._calls), self.positions)
        return bits if count is None else scramble(bits[:, None], np.arange(count)[None])

    def uniform(
        self, low: float | np.ndarray = 0.0, high: float | np.ndarray = 1.0, count: int | None = None
    ) -> np.ndarray:
        """Floats in [low, high)."""
        return low + (high - low) * ((self.bits(count) >> np.uint64(11)).view(np.int64) * 2.0**-53)

    def integers(self, stop: int | np.ndarray, count: int | None = None) -> np.ndarray:
        """Whole numbers in [0, stop)."""
        return (self.uniform(count=count) * stop).astype(np.int64)

    def for_batch(self) -> np.random.Generator:
        """A generator for numbers that the whole batch shares."""
        return np.random.Generator(np.random.Philox(key=int(self.bits()[0])))
