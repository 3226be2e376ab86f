"""Run a user's code where the stock loader would: torch's own loader, over our order."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np
import torch
from torch.utils import data

from gpufeed.base import devices, private
from gpufeed.base.nested import send_objects, send_tensors, tensors_in
from gpufeed.base.process import ProcessBound
from gpufeed.base.randomness import PrivateRandomness
from gpufeed.order.epochs import Epoch
from gpufeed.order.orders import Order
from gpufeed.order.requests import BatchRequest
from gpufeed.runtime.error_policy import BadSample, ErrorPolicy, mend, stand_ins
from gpufeed.sources.fetching import WORKER_ARGUMENTS, Fetched, Known, StockBatches, WorkerTask, unchanged
from gpufeed.sources.samples import Samples

#: Batches, and the number of samples in each.
Block = tuple[list[Any], Sequence[int]]

_PASSED_ON = (*WORKER_ARGUMENTS, "prefetch_factor", "persistent_workers", "in_order")


class _Relay:
    """The inner loader's sampler. It gives what `message` makes of each batch that it can `take` from the order."""

    def __init__(self, take: Callable[[Order], Any], message: Callable[[Any], Any]) -> None:
        self._take, self._message = take, message
        self.order = Order()
        self.sent: collections.deque[Any] = collections.deque()

    def __iter__(self) -> Iterator[Any]:
        while (taken := self._take(self.order)) is not None:
            self.sent.append(taken)
            yield self._message(taken)


class WorkerPool(ProcessBound):
    """A stock loader with the user's arguments. With persistent workers it is kept from one pass to the next.

    Its workers fetch the columns of `samples` if those are given, and otherwise make the dataset's own batches.
    """

    def __init__(self, loader: data.DataLoader[Any], pin: bool, action: str, samples: Samples | None) -> None:
        super().__init__()
        self.mends, self.count = action != "raise" and samples is None, loader.num_workers
        arguments: dict[str, Any] = {name: getattr(loader, name) for name in _PASSED_ON}
        arguments |= {"dataset": loader.dataset, "collate_fn": loader.collate_fn, "pin_memory": pin}
        batched, requests = loader.batch_sampler is not None, methodcaller("take", 1, force=True)
        self._relay = _Relay(methodcaller("take_indices"), unchanged if batched else itemgetter(0))
        if isinstance(loader.dataset, data.IterableDataset):
            arguments |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
        elif samples is not None or self.mends:
            task: Callable[[Any], Any]
            if samples is not None:
                self._relay, task = _Relay(requests, BatchRequest.listed), functools.partial(_fetch_columns, samples)
                arguments |= {"in_order": True, "pin_memory": False}
            else:
                self._relay = _Relay(requests, _with_few_peers)
                task = functools.partial(_mended, StockBatches(loader.dataset, loader.collate_fn, batched), action)
            arguments |= {"dataset": WorkerTask(loader.dataset, task), "collate_fn": unchanged}
            arguments |= {"batch_size": None, "sampler": self._relay}
        else:
            arguments |= {"batch_sampler": self._relay} if batched else {"batch_size": None, "sampler": self._relay}
        self._loader = data.DataLoader(**arguments)
        self._iterator: Any = None
        self._randomness: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()

    @property
    def persistent(self) -> bool:
        return self._loader.persistent_workers

    def begin(self, epoch: Epoch, device: torch.device | None) -> None:
        assert epoch.order is not None
        self._relay.order, self._loader.generator = epoch.order, epoch.generator
        self._relay.sent.clear()
        if epoch.randomness_key is not None and not self.count:
            self._randomness = PrivateRandomness.seeded(epoch.randomness_key)
        # torch's pinning thread starts on the current GPU, which need not be ours.
        with self._randomness, devices.using(device if self._loader.pin_memory else None):
            self._iterator = iter(self._loader)
        for _ in range(epoch.order.skipped if type(epoch.order) is Order else 0):  # an IterableDataset cannot seek
            with contextlib.suppress(StopIteration):
                self.fetch()

    def fetch(self) -> tuple[Any, Any]:
        """The next result and its request or its indices, or StopIteration. An IterableDataset has neither."""
        try:
            with self._randomness:
                result = next(self._iterator)
        finally:
            taken = self._relay.sent.popleft() if self._relay.sent else None
        return result, taken

    def close(self) -> None:
        if self.count and self._iterator is not None and not self.inherited:
            private.end_workers(self._iterator)
        self._iterator = None
        private.forget_iterator(self._loader)


def _fetch_columns(samples: Samples, indices: list[int]) -> Fetched:
    return samples.fetch(samples.rows_of(np.array(indices)), {})


def _with_few_peers(request: BatchRequest) -> BatchRequest:
    """The whole epoch's order is too much to send with each batch."""
    peers = list(stand_ins(request.key, int(request.positions[0]), request.peers))
    return replace(request, indices=request.listed(), peers=peers)


def _mended(batches: StockBatches, action: str, request: BatchRequest) -> tuple[Any, int, list[BadSample]]:
    """In a worker: a batch to which any exception in `dataset[i]` is an unreadable sample."""

    def fetch(request: BatchRequest, known: Known) -> Fetched:
        return batches.fetch(request.listed(), known)

    batch, request, bad = mend(action, request, fetch, lambda request, fetched: fetched.batch)
    return batch, request.sizes[0], bad


class WorkerPrefetcher:
    """Copies the batches that workers have finished to the device, ahead of the loop. None leaves them as they are."""

    def __init__(self, workers: WorkerPool, device: torch.device | None, policy: ErrorPolicy) -> None:
        self.workers, self._device, self._policy = workers, device, policy
        self._stream = None if device is None else devices.SideStream(device)
        # Without workers, reading ahead would run the user's code at another moment than the stock loader does.
        self._depth = 2 if workers.count and device is not None and devices.is_cuda(device) else 1
        self._ready: collections.deque[tuple[Any, int, Any] | Exception] = collections.deque()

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

    def end(self) -> bool:
        self._ready.clear()
        return False

    def _fetch(self) -> tuple[Any, int, Any]:
        batch, indices = self.workers.fetch()
        if self.workers.mends:
            batch, size, bad = batch
            self._policy.note([BadSample(*sample) for sample in bad])
        else:
            size = len(indices) if indices else next((len(found) for found in tensors_in(batch) if found.ndim), 1)
        if self._stream is None or self._device is None:
            return batch, size, None
        on_host = all(tensor.is_cpu for tensor in tensors_in(batch))
        if on_host and self._device == devices.CPU:
            return batch, size, None
        # A side stream would not wait for the kernels that a dataset has queued for its own GPU tensors.
        if not on_host or not devices.is_cuda(self._device):
            return send_tensors(batch, self._device), size, None
        with self._stream.active():
            return send_tensors(batch, self._device), size, devices.mark(self._device)
