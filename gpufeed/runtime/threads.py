"""The threads, streams and decoders with which a plan's batches are made. They last from one pass to the next."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from gpufeed.backends.running import Runner
from gpufeed.base import devices
from gpufeed.base.process import ProcessBound
from gpufeed.base.streams import SideStream
from gpufeed.base.threads import ThreadPool
from gpufeed.base.workspace import Workspace
from gpufeed.columns import Loading
from gpufeed.decoders.base import Decoder
from gpufeed.planning.plan import Plan
from gpufeed.recipes.fetcher import Fetcher
from gpufeed.runtime.read_ahead import ReadAhead

#: Requests that are worked on at once, so that one's reading overlaps another's decoding.
DRIVERS = 2


class BatchThreads(ProcessBound):
    """A plan's thread pools, CUDA streams and decoders. It serves one pass at a time.

    Attributes:
        drivers: The threads that make batches ahead of the loop. None where the loop's thread makes them.
        streams: On a GPU, one for each driver, of which those are listed that no job is using.
        ahead: The jobs that the last pass has begun for the epoch after it, and `fetcher` is what they follow.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._built_for, device = _needs(plan), plan.working_device
        helpers, readers = (ThreadPool(count, name) if count else None for count, name in _pools(plan))
        self.loading = Loading(
            Workspace(device, helpers, readers, plan.piece_bytes), plan.decoders, Runner(plan.backends)
        )
        self.drivers = ThreadPool(DRIVERS, "batch") if plan.threads else None
        self.streams = (
            [SideStream(device) for _ in range(DRIVERS)] if self.drivers and devices.is_cuda(device) else None
        )
        self.ahead: list[Any] = []
        self.fetcher: Fetcher | None = None
        self.remote: ReadAhead | None = None
        self.stopped = False
        pools = [pool for pool in (self.drivers, helpers, readers) if pool]
        self._finalizer = weakref.finalize(self, _free, pools, list(self.streams or ()), plan.decoders)

    def serves(self, plan: Plan) -> bool:
        """Whether it can be used again for `plan`, and is not busy with batches that the plan has no use for."""
        useful = self.fetcher is plan.fetcher or not self.ahead
        return useful and not (self.inherited or self.stopped) and self._built_for == _needs(plan)

    def fetcher_for(self, plan: Plan) -> Fetcher:
        """The plan's fetcher or, if its files are remote, one that reads what has been downloaded ahead."""
        if self.remote is None or self.remote.given is not plan.fetcher:
            suits = plan.recipe is not None and ReadAhead.suits(plan.recipe)
            self.remote = ReadAhead(plan.recipe, plan.store.declared_constant) if plan.recipe and suits else None
        assert plan.fetcher is not None
        self.fetcher = plan.fetcher
        return self.remote.recipe if self.remote else plan.fetcher

    def stop(self) -> None:
        self.stopped |= self.drivers is not None

    def close(self) -> None:
        for job in self.ahead:
            job.cancel()
        self.ahead, self.fetcher = [], None
        if self.remote:
            self.remote.close()
        self._finalizer()


def _needs(plan: Plan) -> tuple[Any, ...]:
    """What has to be equal for two plans to use the same threads."""
    return plan.working_device, plan.threads, _pools(plan), plan.block, plan.piece_bytes, plan.parts


def _pools(plan: Plan) -> tuple[tuple[int, str], ...]:
    return (plan.helpers, "work"), (plan.readers, "read")


def _free(pools: list[ThreadPool], streams: list[SideStream], decoders: Sequence[Decoder]) -> None:
    """Stop the threads, wait for the streams, and free the decoders' memory."""
    if not any(pools):  # after a fork they have no thread, and are false
        return
    for pool in pools:
        pool.stop()
    for pool in reversed(pools):
        pool.join()
    for stream in streams:
        stream.drain()  # it may still read what is about to be freed
    for decoder in decoders:
        decoder.release()
