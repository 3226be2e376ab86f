"""The `workers` engine: torch's own loader over our order, then copies to the device ahead of the loop."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import torch
from torch.utils import data

from gpufeed.base import devices
from gpufeed.base.nested import send_objects, send_tensors, tensors_in
from gpufeed.base.randomness import PrivateRandomness
from gpufeed.errors import UnreadableSamples
from gpufeed.order.epochs import Start
from gpufeed.order.orders import Order
from gpufeed.planning.recipe import BatchRequest
from gpufeed.runtime.error_policy import BadSample, ErrorPolicy, mostly_unreadable, stand_ins
from gpufeed.runtime.prefetch import Block
from gpufeed.sources.samples import Samples

_PASSED_ON = (
    *("num_workers", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers", "in_order"),
)


class _Relay:
    """The inner loader's sampler. It gives what `request` makes of each batch that it can `take` from the order."""

    def __init__(self, take: Callable[[Order], Any], request: Callable[[Any], Any]) -> None:
        self._take, self._request = take, request
        self.order = Order()
        self.sent: collections.deque[Any] = collections.deque()

    def __iter__(self) -> Iterator[Any]:
        while (taken := self._take(self.order)) is not None:
            self.sent.append(taken)
            yield self._request(taken)


def _request(order: Order) -> BatchRequest | None:
    return order.take(1, force=True)


def _same(value: Any) -> Any:
    return value


class Workers:
    """A stock loader with the user's arguments. With persistent workers it is kept from one pass to the next."""

    def __init__(self, loader: data.DataLoader[Any], pin: bool, policy: str, samples: Samples | None = None) -> None:
        self.pid, self.guarded = os.getpid(), policy != "raise" and samples is None
        self.count = loader.num_workers
        arguments: dict[str, Any] = {name: getattr(loader, name) for name in _PASSED_ON}
        arguments |= {"dataset": loader.dataset, "collate_fn": loader.collate_fn, "pin_memory": pin}
        batched = loader.batch_sampler is not None
        self.relay = _Relay(methodcaller("take_indices"), _same if batched else itemgetter(0))
        if isinstance(loader.dataset, data.IterableDataset):
            arguments |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        elif samples is not None:
            self.relay = _Relay(_request, BatchRequest.listed)
            arguments |= {"dataset": _Columns(samples), "collate_fn": _same, "in_order": True, "pin_memory": False}
            arguments |= {"batch_size": None, "sampler": self.relay}
        elif self.guarded:
            self.relay = _Relay(_request, _with_stand_ins)
            arguments |= {"dataset": _Guarded(loader.dataset, loader.collate_fn, policy, batched), "collate_fn": _same}
            arguments |= {"batch_size": None, "sampler": self.relay}
        else:
            arguments |= {"batch_sampler": self.relay} if batched else {"batch_size": None, "sampler": self.relay}
        self._loader = data.DataLoader(**arguments)
        self._iterator: Any = None
        self._randomness: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()

    def begin(self, start: Start) -> None:
        self.relay.order, self._loader.generator = start.order, start.generator
        self.relay.sent.clear()
        if start.randomness_key is not None and not self.count:
            self._randomness = PrivateRandomness.seeded(start.randomness_key)
        with self._randomness:
            self._iterator = iter(self._loader)

    def fetch(self) -> tuple[Any, Any]:
        """The next result and its request or its indices, or StopIteration. An IterableDataset has neither."""
        try:
            with self._randomness:
                result = next(self._iterator)
        finally:
            taken = self.relay.sent.popleft() if self.relay.sent else None
        return result, taken

    @property
    def persistent(self) -> bool:
        return self._loader.persistent_workers

    def close(self) -> None:
        if self.count and self._iterator is not None and os.getpid() == self.pid:
            self._iterator._shutdown_workers()  # now, and not whenever a traceback lets go of the iterator
        self._iterator = self._loader._iterator = None


class WorkersFeed:
    """`device` None leaves batches where the dataset put them."""

    def __init__(
        self,
        workers: Workers,
        start: Start,
        device: torch.device | None,
        tolerance: ErrorPolicy,
        retire: Callable[[Workers], None],
    ) -> None:
        self._workers, self._device, self._tolerance, self._retire = workers, device, tolerance, retire
        self._stream = None if device is None else devices.SideStream(device)
        # Without workers, reading ahead would run the user's code at another moment than the stock loader does.
        self._depth = 2 if workers.count and device is not None and device.type == "cuda" else 1
        self._ready: collections.deque[tuple[Any, int, Any] | Exception] = collections.deque()
        workers.begin(start)
        for _ in range(start.order.skipped if type(start.order) is Order else 0):  # an IterableDataset cannot seek
            with contextlib.suppress(StopIteration):
                workers.fetch()

    def next(self) -> Block | None:
        while len(self._ready) < self._depth:
            try:
                self._ready.append(self._fetch())
            except StopIteration:
                break
            except Exception as error:
                if not self._ready:
                    raise
                self._ready.append(error)
        if not self._ready:
            return None
        if isinstance(fetched := self._ready.popleft(), Exception):
            raise fetched
        batch, size, mark = fetched
        if self._device is not None:
            if mark is not None:
                devices.hand_over(mark, tensors_in(batch), self._device)
            if self._device != devices.CPU:
                batch = send_objects(batch, self._device)
        return [batch], [size]

    def close(self) -> None:
        self._ready.clear()
        self._retire(self._workers)

    def _fetch(self) -> tuple[Any, int, Any]:
        batch, indices = self._workers.fetch()
        if self._workers.guarded:
            batch, size, bad = batch
            self._tolerance.note([BadSample(*sample) for sample in bad])
        else:
            size = len(indices) if indices else next((len(found) for found in tensors_in(batch) if found.ndim), 1)
        if self._stream is None or self._device is None:
            return batch, size, None
        on_host = all(tensor.is_cpu for tensor in tensors_in(batch))
        if on_host and self._device == devices.CPU:
            return batch, size, None
        # A side stream would not wait for the kernels that a dataset has queued for its own GPU tensors.
        if not on_host or self._device.type != "cuda":
            return send_tensors(batch, self._device), size, None
        with self._stream.active():
            return send_tensors(batch, self._device), size, devices.mark(self._device)


class FetchedOrder(Order):
    """Requests that carry the columns which workers made for them."""

    def __init__(self, workers: Workers, start: Start) -> None:
        self._workers = workers
        workers.begin(start)

    def take(self, count: int, force: bool = False) -> BatchRequest | None:
        if self.exhausted:
            return None
        try:
            columns, request = self._workers.fetch()
        except StopIteration:
            self.exhausted = True
            return None
        assert request is not None
        return replace(request, columns=columns)


@dataclass(frozen=True)
class _Columns(data.Dataset[Any]):
    samples: Samples

    def __getitem__(self, indices: list[int]) -> Any:
        try:
            return self.samples.columns_for(self.samples.rows_of(np.array(indices)))
        except UnreadableSamples:
            return None  # the engine tries again, and applies `on_error`


def _with_stand_ins(request: BatchRequest) -> tuple[list[Any], list[Any]]:
    return request.listed(), list(stand_ins(request.key, int(request.positions[0]), request.peers))


@dataclass(frozen=True)
class _Guarded(data.Dataset[Any]):
    """Makes whole batches, to which any exception in `dataset[i]` is an unreadable sample."""

    dataset: Any
    collate: Callable[[Any], Any]
    policy: str
    batched: bool

    def __getattr__(self, name: str) -> Any:
        """A `worker_init_fn` looks for the user's attributes on the worker's dataset."""
        if name.startswith("__") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitem__(self, request: tuple[list[Any], list[Any]]) -> tuple[Any, int, list[tuple[Any, str]]]:
        indices, others = request
        bad: list[tuple[Any, str]] = []

        def read(candidates: list[Any]) -> Iterator[Any]:
            for index in candidates:
                try:
                    yield self.dataset[index]
                except Exception as error:
                    bad.append((index, f"dataset[{index!r}] raised {type(error).__name__}: {error}"))

        found = [list(read([index])) for index in indices]
        good = [sample for place in found for sample in place]
        spare = itertools.chain(read(others), itertools.cycle(good))
        if self.policy == "replace":
            samples = [sample for place in found for sample in place or itertools.islice(spare, 1)]
        else:
            samples = good or list(itertools.islice(spare, 1))
        if not samples or (self.policy == "replace" and len(samples) < len(indices)):
            raise mostly_unreadable(bad[0][1])
        return self.collate(samples if self.batched else samples[0]), len(samples), bad
