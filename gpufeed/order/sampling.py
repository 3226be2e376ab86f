"""Draw a pass's order from a loader's samplers: as the stock loader would, from a seed, or again from a record."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from gpufeed.base.devices import CPU
from gpufeed.base.randomness import PrivateRandomness, decode, encode
from gpufeed.order.orders import NEVER, ArrayOrder, LazyOrder, Order
from gpufeed.order.shards import Shard

#: The generator states from which an order was drawn, put as plain data only when somebody asks.
Record = Callable[[], dict[str, str]]

_KINDS = {
    SequentialSampler.__iter__: "sequential",
    RandomSampler.__iter__: "random",
    SubsetRandomSampler.__iter__: "subset",
    WeightedRandomSampler.__iter__: "weighted",
    DistributedSampler.__iter__: "distributed",
}


def draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64, device=_device(generator)).random_(generator=generator))


@dataclass(frozen=True, eq=False)
class Sampling:
    """`sampler` gives indices that are cut into batches of `size`, or with no size it gives the batches."""

    sampler: Any
    size: int | None
    drop_last: bool
    shard: Shard
    #: How many batches the stock loader would have ordered ahead of the loop.
    lookahead: int

    @classmethod
    def of(cls, sampler: Any, batch_sampler: Any, shard: Shard, lookahead: int) -> Sampling:
        if batch_sampler is None:
            return cls(sampler, 1, False, shard, lookahead)
        if getattr(type(batch_sampler), "__iter__", None) is BatchSampler.__iter__:
            return cls(batch_sampler.sampler, batch_sampler.batch_size, batch_sampler.drop_last, shard, lookahead)
        return cls(batch_sampler, None, False, shard, lookahead)

    @functools.cached_property
    def kind(self) -> str:
        """Which of torch's samplers it is, by the identity of `__iter__`, or "custom"."""
        if self.size and type(self.sampler) in (range, list, tuple, np.ndarray):
            return "custom" if _whole_numbers(self.sampler) is None else "listed"
        kind = _KINDS.get(getattr(type(self.sampler), "__iter__", None), "custom") if self.size else "custom"  # type: ignore[arg-type]
        if kind == "subset" and _whole_numbers(list(itertools.islice(self.sampler.indices, 1))) is None:
            return "custom"
        if kind == "random" and not self._is_permutation and self.sampler.generator is not None:
            return "custom"  # it draws from the user's generator all through the pass
        return kind

    def batch_count(self) -> int:
        count = self.shard.count(len(self.sampler))
        if self.size is None:
            return count
        return count // self.size if self.drop_last else -(-count // self.size)

    def seeded(self, key: int) -> Order:
        """An order that depends on `key` alone."""
        if self.kind != "custom":
            return self._array(self._indices(torch.Generator().manual_seed(key), reseed=False))
        sampler, randomness = self.sampler, PrivateRandomness.seeded(key)
        if type(sampler) is RandomSampler:
            sampler = _with_generator(sampler, None)
        with randomness:
            return LazyOrder(self._batches(iter(sampler)), None, randomness)

    def as_stock(self, started: Iterator[Any] | None, before: PrivateRandomness | None) -> tuple[Order, Record]:
        """The stock loader's order. A custom sampler has been `started` already, from the states `before`."""
        own = getattr(self.sampler, "generator", None)
        state = own.get_state() if isinstance(own, torch.Generator) else None
        if self.kind == "custom":
            assert started is not None and before is not None
            extra = {} if state is None else {"generator": encode(state)}
            return LazyOrder(self._batches(started), self.lookahead), lambda: before.encoded() | extra
        if self.kind in ("sequential", "listed", "distributed"):
            return self._as_stock_array(None), dict
        state = torch.get_rng_state() if state is None else state
        return self._as_stock_array(own), lambda: {"generator": encode(state)}

    def replayed(self, record: dict[str, str]) -> Order:
        """The order that `as_stock` gave with this record, without a draw from the global generators."""
        state = decode(record["generator"]) if "generator" in record else None
        if self.kind != "custom":
            device = _device(getattr(self.sampler, "generator", None))
            return self._as_stock_array(None if state is None else torch.Generator(device).set_state(state))
        if state is not None:
            self.sampler.generator.set_state(state)
        randomness = PrivateRandomness.decoded(record)
        with randomness:
            return LazyOrder(self._batches(iter(self.sampler)), self.lookahead, randomness)

    @property
    def _is_permutation(self) -> bool:
        return not self.sampler.replacement and self.sampler.num_samples == len(self.sampler.data_source)

    def _as_stock_array(self, generator: torch.Generator | None) -> ArrayOrder:
        own = self.sampler.generator if self.kind == "random" else None
        indices = self._indices(generator, reseed=own is None)
        if own is None:
            return self._array(indices)
        # RandomSampler draws one more permutation when it is asked for the index after its last.
        tail = functools.partial(torch.randperm, len(indices), generator=own, device=own.device)
        return self._array(indices, tail, len(indices) // (self.size or 1) + 1 - self.lookahead)

    def _array(self, indices: np.ndarray, tail: Callable[[], object] | None = None, due: int = NEVER) -> ArrayOrder:
        assert self.size is not None
        return ArrayOrder(self.shard.of_array(indices), self.size, self.drop_last, tail, due)

    def _indices(self, generator: torch.Generator | None, reseed: bool) -> np.ndarray:
        """What iterating the sampler gives, with `generator` in place of its own or the global one."""
        sampler = self.sampler
        if self.kind == "sequential":
            return np.arange(len(sampler.data_source))
        if self.kind == "subset":
            shuffled = _permutation(len(sampler.indices), generator)
            return np.asarray(_whole_numbers(sampler.indices))[shuffled]
        if self.kind == "weighted":
            drawn = torch.multinomial(sampler.weights, sampler.num_samples, sampler.replacement, generator=generator)
            return drawn.cpu().numpy()
        if self.kind == "random":
            if reseed:  # RandomSampler takes only a seed from the global generator
                generator = torch.Generator().manual_seed(draw_seed(generator))
            if self._is_permutation:
                return _permutation(len(sampler.data_source), generator)
            sampler = _with_generator(sampler, generator)
        return np.fromiter(sampler, np.int64)

    def _batches(self, started: Iterator[Any]) -> Iterator[Any]:
        # Only `next` may be called on it: Lightning's wrapper is its own iterator, and `iter` would rewind it.
        items = self.shard.of_stream(map(next, itertools.repeat(started)))
        if self.size is None:
            return items
        batches = iter(lambda: list(itertools.islice(items, self.size)), [])
        return itertools.takewhile(lambda batch: len(batch) == self.size, batches) if self.drop_last else batches


def _device(generator: torch.Generator | None) -> torch.device:
    """Scripts that make CUDA the default device have to give the stock loader a CUDA generator."""
    return CPU if generator is None else generator.device


def _permutation(count: int, generator: torch.Generator | None) -> np.ndarray:
    device = _device(generator)
    dtype = torch.int32 if device == CPU and count < 2**31 else torch.int64  # the same order, in half the cache
    return torch.randperm(count, generator=generator, dtype=dtype, device=device).cpu().numpy()


def _with_generator(sampler: RandomSampler, generator: torch.Generator | None) -> RandomSampler:
    sampler = copy.copy(sampler)
    sampler.generator = generator
    return sampler


def _whole_numbers(values: Any) -> np.ndarray | None:
    with contextlib.suppress(TypeError, ValueError):
        array = np.asarray(values)
        if array.ndim == 1 and (array.dtype.kind in "iu" or not len(array)):
            return array.astype(np.int64, copy=False)
    return None
