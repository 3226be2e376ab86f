"""A pass whose whole batches come from workers. All that is left is to copy them to the device."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import torch

from gpufeed.base import devices, streams
from gpufeed.base.nested import send_objects, send_tensors, tensors_in
from gpufeed.order.bookmarks import Bookmarks
from gpufeed.runtime.error_policy import ErrorPolicy
from gpufeed.runtime.workers import Block, WorkerPool


class _Uploaded(NamedTuple):
    """A batch whose copy to the device has been started."""

    batch: Any
    size: int
    #: Stands for the copy, if a side stream makes it.
    mark: Any
    bookmarks: Bookmarks | None


class Uploader:
    """Runs a pass whose batches come whole from workers, and copies each to the device ahead of the loop.

    It has the methods of a Prefetcher. With None for a `device`, batches stay where they are.
    """

    threads = deliver = None

    def __init__(self, workers: WorkerPool, device: torch.device | None, policy: ErrorPolicy) -> None:
        self.workers, self._device, self._policy = workers, device, policy
        self._stream = streams.SideStream(device) if device is not None and devices.is_cuda(device) else None
        self._pace = streams.Pace(device or devices.CPU)
        # Without workers, reading ahead would run the user's code at another moment than the stock loader does.
        self._depth = 2 if workers.count and self._stream else 1
        self._ready: collections.deque[_Uploaded | Exception] = collections.deque()
        self.interrupted = False
        #: As of the last batch that was handed over.
        self.bookmarks = workers.bookmarks

    @property
    def held_back(self) -> float:
        """The seconds for which `next` has waited for the loop's own work on the GPU, and so not for data."""
        return self._pace.seconds

    def next(self) -> Block | None:
        """The next batch, or None at the end."""
        while len(self._ready) < self._depth:
            try:
                self._ready.append(self._upload())
            except StopIteration:
                break
            except Exception as error:
                if not self._ready:
                    raise
                self._ready.append(error)
                break
        if not self._ready:
            self.bookmarks = self.workers.bookmarks
            return None
        if isinstance(uploaded := self._ready.popleft(), Exception):
            raise uploaded
        batch, size, mark, self.bookmarks = uploaded
        if self._device is not None and self._device != devices.CPU:
            if mark is not None:
                self._pace.keep()
                streams.hand_over(mark, tensors_in(batch), self._device)
            batch = send_objects(batch, self._device)
        return [batch], [size]

    def interrupt(self) -> None:
        """Make a `next` on another thread raise."""
        self.interrupted = True
        self.workers.interrupt()

    def end(self) -> bool:
        """End the pass. It has no threads to pass on."""
        self._ready.clear()
        return False

    def _upload(self) -> _Uploaded:
        """Take the workers' next batch, and start its copy to the device."""
        report = self.workers.fetch()
        batch, mark = report.batch, None
        if report.bad:
            self._policy.note(report.bad)
        if self._device is not None:
            on_host = all(tensor.is_cpu for tensor in tensors_in(batch))
            # A side stream would not wait for the kernels that a dataset has queued for its own GPU tensors.
            if on_host and self._stream is not None:
                with self._stream.active():
                    batch, mark = send_tensors(batch, self._device), streams.mark(self._device)
            elif not on_host or self._device != devices.CPU:
                batch = send_tensors(batch, self._device)
        return _Uploaded(batch, report.size or 0, mark, self.workers.bookmarks)
