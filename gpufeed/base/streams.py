"""CUDA streams on which batches are made while the loop computes, and what keeps the two out of each other's way."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from gpufeed.base import devices
from gpufeed.base.process import process

#: How many hand-overs the host may be ahead of the loop's work on the GPU.
_LEAD = 2
_CAPTURE_PATIENCE_S = 60


class SideStream:
    """A stream on a CUDA device. One thread at a time may use it."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._has_work = device, False
        # torch's allocator caches memory for each stream, so a fresh one for each pass would multiply it.
        idle = process.idle_streams.setdefault(device, [])
        try:
            self._stream = idle.pop()
        except IndexError:
            self._stream = torch.cuda.Stream(device)
        weakref.finalize(self, idle.append, self._stream).atexit = False
        process.side_streams.add(self)
        _watch_for_captures()

    @contextlib.contextmanager
    def active(self, after: Any = None) -> Iterator[None]:
        """Queue this thread's work on the stream, behind the work that the mark `after` stands for."""
        if after is not None:
            self._stream.wait_event(after)
        try:
            with devices.using(self.device), torch.cuda.stream(self._stream):
                yield
        finally:
            self._has_work = True

    def drain(self) -> None:
        """Wait for its work. It has none during the capture of a CUDA graph, which any wait would break."""
        if self._has_work:
            self._has_work = False
            self._stream.synchronize()


def mark(device: torch.device) -> Any:
    """A token that stands for all the work queued on this thread's stream so far."""
    return torch.cuda.current_stream(device).record_event()


def hand_over(made: Any, tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Make tensors from a side stream safe on this thread's stream, without blocking the host."""
    stream = torch.cuda.current_stream(device)
    stream.wait_event(made)
    dense = (tensor for tensor in tensors if not tensor.is_cpu and tensor.layout == torch.strided)
    for tensor in {tensor.untyped_storage().data_ptr(): tensor for tensor in dense}.values():
        tensor.record_stream(stream)


class Pace:
    """Holds back a loop that never waits for the GPU.

    A batch's memory is only reused once the loop's stream has finished with it. Such a loop would take new batches far
    sooner than that, and so fill the card.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: collections.deque[Any] = collections.deque()
        #: How long it has waited in all.
        self.seconds = 0.0

    def keep(self) -> None:
        """Called before each hand-over. It waits for what the loop had queued two hand-overs ago."""
        self._marks.append(mark(self._device))
        if len(self._marks) > _LEAD:
            began = time.perf_counter()
            self._marks.popleft().synchronize()
            self.seconds += time.perf_counter() - began


def finish_before_capture(job: concurrent.futures.Future[Any]) -> None:
    """Note a job that uses the GPU from other threads than the loop's."""
    with process.accounts:
        process.device_jobs.add(job)


def _watch_for_captures() -> None:
    """Let the batches under way finish before a CUDA graph is captured.

    By default, an allocation or a wait on any thread breaks a capture, and DALI's threads cannot be told otherwise. New
    batches are only begun when the loop takes one, so all threads then rest until the capture has ended.
    """
    with process.setting_up:
        begin = torch.cuda.CUDAGraph.capture_begin
        if getattr(begin, "waits_for_batches", False):
            return

        @functools.wraps(begin)
        def capture_begin(graph: Any, *arguments: Any, **keywords: Any) -> Any:
            with process.accounts:
                jobs, sides = list(process.device_jobs), list(process.side_streams)
            concurrent.futures.wait([job for job in jobs if not job.done()], _CAPTURE_PATIENCE_S)
            for side in sides:
                side.drain()
            return begin(graph, *arguments, **keywords)

        capture_begin.waits_for_batches = True  # type: ignore[attr-defined]
        torch.cuda.CUDAGraph.capture_begin = capture_begin  # type: ignore[method-assign,assignment]
