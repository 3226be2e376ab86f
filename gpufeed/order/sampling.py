"""Draw a pass's order from a loader's samplers: as the stock loader would, from a seed, or again from a record."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    Dataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from gpufeed.base import generators
from gpufeed.base.devices import CPU
from gpufeed.base.randomness import PrivateRandomness, decode, encode
from gpufeed.base.rng import derive
from gpufeed.errors import ConfigError
from gpufeed.order import indices
from gpufeed.order.by_length import ByLength, by_length
from gpufeed.order.indices import Computed, Indices
from gpufeed.order.orders import NEVER, IndexedOrder, LazyOrder, Order
from gpufeed.order.shards import Shard

#: The generator states from which an order was drawn, put as plain data only when somebody asks.
Record = Callable[[], dict[str, str]]

_KINDS = {
    SequentialSampler.__iter__: "sequential",
    RandomSampler.__iter__: "random",
    SubsetRandomSampler.__iter__: "subset",
    WeightedRandomSampler.__iter__: "weighted",
    DistributedSampler.__iter__: "distributed",
    ByLength.__iter__: "by_length",
}
_DRAWN = ("random", "subset", "weighted")
_COMPARED = 256
#: What `len()` raises for something that has no length, or one beyond 2**63.
NO_LENGTH = (TypeError, NotImplementedError, OverflowError)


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
            return "custom" if _listed(self.sampler) is None else "listed"
        kind = _KINDS.get(getattr(type(self.sampler), "__iter__", None), "custom") if self.size else "custom"  # type: ignore[arg-type]
        if kind == "subset" and _listed(list(itertools.islice(self.sampler.indices, 1))) is None:
            return "custom"
        if kind == "random" and not self._is_permutation and self.sampler.generator is not None:
            return "random" if self.shard.fixed else "custom"  # it draws from the user's generator all through the pass
        return kind

    @property
    def population(self) -> int:
        """The number of samples that one of torch's samplers chooses from."""
        names = {"sequential": "data_source", "random": "data_source", "subset": "indices", "weighted": "weights"}
        return len(getattr(self.sampler, names[self.kind]) if self.kind in names else self.sampler)

    def batch_count(self) -> int:
        count = self.shard.count(len(self.sampler))
        if self.size is None:
            return count
        return count // self.size if self.drop_last else -(-count // self.size)

    def check_shards(self, dataset: Any) -> None:
        """Refuse a sampler whose order cannot be split between the ranks."""
        name = type(self.sampler).__name__
        if self.kind == "custom" and self.shard.fixed:
            raise ConfigError(
                f"shard='fixed' keeps each rank to its own samples, and cannot know which ones {name} will choose. Use "
                "`shuffle`, one of torch's samplers or a list of indices, or else shard='even'.",
                key="shard",
            )
        if self.kind != "custom" or self.shard.world == 1:
            return
        try:
            copies = [replace(self, sampler=copy.deepcopy(self.sampler, {id(dataset): dataset})) for _ in range(2)]
            first, second = (repr(one._start_seeded(0, _COMPARED)[0]) for one in copies)
        except Exception:  # a generator cannot be copied, and what a sampler raises belongs to the pass
            return
        if first != second:
            raise ConfigError(
                f"`shard` needs every rank to draw the same order, and {name} gives another one each time, so samples "
                "would be repeated and missed. Let it draw from the global generators of torch, Python or NumPy, or "
                "seed its own with the number in `set_epoch`.",
                key="shard",
            )

    def seeded(self, key: int) -> Order:
        """An order that depends on `key` alone."""
        if self.kind != "custom":
            key = derive(key, self.shard.rank) if self.shard.fixed else key
            return self._indexed(self._indices(torch.Generator().manual_seed(key), private=True))
        started, randomness = self._start_seeded(key)
        return self._lazy(started, None, randomness)

    def as_stock(self, started: Iterator[Any] | None, before: PrivateRandomness | None) -> tuple[Order, Record]:
        """The stock loader's order. A custom sampler has been `started` already, from the states `before`."""
        own = getattr(self.sampler, "generator", None)
        state = own.get_state() if isinstance(own, torch.Generator) else None
        if self.kind == "custom":
            assert started is not None and before is not None
            extra = {} if state is None else {"generator": encode(state)}
            return self._lazy(started, self.lookahead), lambda: before.encoded() | extra
        if self.kind in ("sequential", "listed", "distributed"):
            return self._as_stock_indexed(None), dict
        state = torch.get_rng_state() if state is None else state
        return self._as_stock_indexed(own), lambda: {"generator": encode(state)}

    def replayed(self, record: dict[str, str]) -> Order:
        """The order that `as_stock` gave with this record, without a draw from the global generators."""
        state = decode(record["generator"]) if "generator" in record else None
        if self.kind != "custom":
            device = _device(getattr(self.sampler, "generator", None))
            return self._as_stock_indexed(None if state is None else torch.Generator(device).set_state(state))
        if state is not None:
            self.sampler.generator.set_state(state)
        randomness = PrivateRandomness.decoded(record)
        with randomness:
            return self._lazy(iter(self.sampler), self.lookahead, randomness)

    @property
    def _is_permutation(self) -> bool:
        return not self.sampler.replacement and self.sampler.num_samples == len(self.sampler.data_source)

    def _start_seeded(self, key: int, count: int | None = None) -> tuple[Any, PrivateRandomness]:
        """A custom sampler's iterator, or a list of its first `count` items, and what it draws from."""
        sampler = self.sampler
        if type(sampler) is RandomSampler:
            sampler = copy.copy(sampler)
            sampler.generator = None
        own = generators.held_by(sampler, but=() if isinstance(sampler, Dataset) else (Dataset,))
        # torch's generators start alike in every process, even without a seed.
        unseeded = [one for one in own if generators.is_unseeded(one) and not isinstance(one, torch.Generator)]
        randomness = PrivateRandomness.seeded(key, unseeded)
        with randomness:
            return iter(sampler) if count is None else list(itertools.islice(sampler, count)), randomness

    def _as_stock_indexed(self, generator: torch.Generator | None) -> IndexedOrder:
        drawn = self._indices(generator, private=False)
        own = self.sampler.generator if self.kind == "random" else None
        if own is None or drawn.size >= indices.TOO_MANY:
            return self._indexed(drawn)
        # RandomSampler draws one more permutation when it is asked for the index after its last.
        tail = functools.partial(torch.randperm, drawn.size, generator=own, device=own.device)
        return self._indexed(drawn, tail, drawn.size // (self.size or 1) + 1 - self.lookahead)

    def _indexed(self, drawn: Indices, tail: Callable[[], object] | None = None, due: int = NEVER) -> IndexedOrder:
        assert self.size is not None
        share = drawn if self.shard.fixed else self.shard.of_indices(drawn)
        return IndexedOrder(share, self.size, self.drop_last, tail, due)

    def _indices(self, generator: torch.Generator | None, private: bool) -> Indices:
        """What iterating the sampler gives, with `generator` in place of its own or the global one.

        Only a `private` generator may be drawn from later.
        """
        sampler, kind = self.sampler, self.kind
        if kind == "distributed":
            return np.fromiter(sampler, np.int64)
        shard = self.shard if self.shard.fixed else Shard()
        own = shard.own(self.population)
        count = min(shard.count(getattr(sampler, "num_samples", self.population)), sys.maxsize // 2)
        huge = max(count, len(own)) >= indices.TOO_MANY
        # RandomSampler takes only a seed from the global generator.
        if not private and ((kind == "random" and sampler.generator is None) or (huge and kind in _DRAWN)):
            generator, private = torch.Generator().manual_seed(draw_seed(generator)), True
        drawn: Indices
        if kind == "weighted":
            drawn = indices.weighted(_weights(sampler, own), count, sampler.replacement, generator, private)
        elif kind == "by_length":
            ranks = 1 if self.shard.fixed else self.shard.world
            drawn = by_length(sampler.lengths[own.start :: own.step], self.size or 1, ranks, generator)
        elif kind == "random" and not self._is_permutation:
            drawn = indices.random(len(own), count, sampler.replacement, generator)
        else:
            drawn = indices.permutation(len(own), generator) if kind in _DRAWN else indices.of_range(range(len(own)))
        if shard.world > 1:
            places = drawn
            drawn = Computed(count, lambda at: own.start + own.step * places.take(at % places.size))
        if kind not in ("subset", "listed"):
            return drawn
        values, chosen = _listed(sampler.indices if kind == "subset" else sampler), drawn
        assert values is not None
        return Computed(count, lambda at: values.take(chosen.take(at)))

    def _lazy(self, started: Iterator[Any], lookahead: int | None, context: PrivateRandomness | None = None) -> Order:
        # Only `next` may be called on it: Lightning's wrapper is its own iterator, and `iter` would rewind it.
        items = self.shard.of_stream(map(next, itertools.repeat(started)))
        if self.size is None:
            return LazyOrder(items, 0, lookahead, context)
        batches = iter(lambda: list(itertools.islice(items, self.size)), [])
        order = LazyOrder(batches, self.size if self.drop_last else 0, lookahead, context)
        with contextlib.suppress(*NO_LENGTH):
            order.size = self.shard.count(len(self.sampler))
        return order


def _device(generator: torch.Generator | None) -> torch.device:
    """Scripts that make CUDA the default device have to give the stock loader a CUDA generator."""
    return CPU if generator is None else generator.device


def _weights(sampler: WeightedRandomSampler, own: range) -> torch.Tensor:
    weights = sampler.weights[own.start :: own.step]
    if own.step > 1 and not weights.any():
        raise ConfigError(
            f"With shard='fixed', rank {own.start} has only samples of weight 0. Use shard='even'.", key="shard"
        )
    return weights


def _listed(values: Any) -> Indices | None:
    """The values, if they are whole numbers."""
    if isinstance(values, range):
        return indices.of_range(values)
    with contextlib.suppress(TypeError, ValueError):
        array = np.asarray(values)
        if array.ndim == 1 and (array.dtype.kind in "iu" or not len(array)):
            return array.astype(np.int64, copy=False)
    return None


def length_of(dataset: Any) -> int:
    """The number of samples, or the largest there can be if the dataset does not tell."""
    try:
        return len(dataset)
    except NO_LENGTH:
        return sys.maxsize
