"""The indices that torch's samplers give, in forms whose memory does not grow with their length."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from gpufeed.base.devices import CPU
from gpufeed.base.rng import derive, scramble

#: From this many on, torch's samplers that list their indices would need 100 GB, so their order need not be matched.
TOO_MANY = 2**31
_CHUNK = 2**16
_ROUNDS = 6


@dataclass(frozen=True, eq=False)
class Computed:
    """Indices that follow from their positions. Like an array, it has a `size` and `take(positions)`."""

    size: int
    take: Callable[[np.ndarray], np.ndarray]


class DrawnIndices:
    """Indices that `draw` makes from a private generator, a chunk at a time. Going back starts over."""

    def __init__(self, size: int, generator: torch.Generator, draw: Callable[..., torch.Tensor]) -> None:
        self.size, self._generator, self._draw = size, generator, draw
        self._first_state = generator.get_state()
        self._start, self._chunk = 0, np.empty(0, np.int64)

    def take(self, positions: np.ndarray) -> np.ndarray:
        found, left = np.empty(len(positions), np.int64), np.arange(len(positions))
        while len(left):
            if positions[left[0]] < self._start:
                self._generator.set_state(self._first_state)
                self._start, self._chunk = 0, self._chunk[:0]
            while positions[left[0]] >= self._start + len(self._chunk):
                self._start += len(self._chunk)
                self._chunk = self._draw(generator=self._generator).cpu().numpy()
            places = positions[left] - self._start
            here = (places >= 0) & (places < len(self._chunk))
            found[left[here]], left = self._chunk[places[here]], left[~here]
        return found


Indices = np.ndarray | Computed | DrawnIndices


def of_range(values: range) -> Computed:
    return Computed(len(values), lambda positions: values.start + values.step * positions)


def permutation(count: int, generator: torch.Generator | None) -> Indices:
    """`torch.randperm`'s, unless there are too many."""
    device = CPU if generator is None else generator.device
    if count >= TOO_MANY:
        key = int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))
        return Computed(count, functools.partial(_permuted, key, count))
    dtype = torch.int32 if device == CPU else torch.int64  # the same order, in half the cache
    return torch.randperm(count, generator=generator, dtype=dtype, device=device).cpu().numpy()


def random(population: int, count: int, replacement: bool, generator: torch.Generator | None) -> Indices:
    """RandomSampler's. On the CPU, one long draw gives what its many short ones give."""
    assert generator is not None
    if replacement:
        return DrawnIndices(
            count, generator, functools.partial(torch.randint, population, (min(count, _CHUNK),), device=CPU)
        )
    if population >= TOO_MANY:
        whole = permutation(population, generator)
        return Computed(count, lambda positions: whole.take(positions % population))

    def permutations(generator: torch.Generator) -> torch.Tensor:
        several = range(-(-min(count, _CHUNK) // population))
        return torch.cat([torch.randperm(population, generator=generator, device=CPU) for _ in several])

    return DrawnIndices(count, generator, permutations)


def weighted(
    weights: torch.Tensor, count: int, replacement: bool, generator: torch.Generator | None, private: bool
) -> Indices:
    """WeightedRandomSampler's. Each draw adds up all the weights, so a chunk is no shorter than they are."""
    chunk = max(len(weights), _CHUNK)
    if replacement and private and generator is not None and count > chunk:
        return DrawnIndices(count, generator, functools.partial(torch.multinomial, weights, chunk, True))
    possible = count if replacement else min(count, len(weights))  # a fixed share may be one short
    return torch.multinomial(weights, possible, replacement, generator=generator).cpu().numpy()


def _permuted(key: int, count: int, positions: np.ndarray) -> np.ndarray:
    """A Feistel network permutes the numbers of so many bits. Repeating it until they are below `count` does too."""
    half = np.uint64(-(-(count - 1).bit_length() // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values, todo = positions.astype(np.uint64), np.arange(len(positions))
    while len(todo):
        left, right = values[todo] >> half, values[todo] & mask
        for number in range(_ROUNDS):
            left, right = right, left ^ (scramble(derive(key, number), right) & mask)
        values[todo] = (left << half) | right
        todo = todo[values[todo] >= count]
    return values.astype(np.int64)
