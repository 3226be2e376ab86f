"""One pass over a loader."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from torch.utils import data

from gpufeed.base.process import ProcessBound
from gpufeed.errors import GpufeedError
from gpufeed.order.epochs import EpochCounter, OrderOptions
from gpufeed.runtime.prefetch import Prefetcher, TimedOut
from gpufeed.runtime.resources import LoaderResources
from gpufeed.runtime.stats import Stats
from gpufeed.runtime.workers import WorkerPrefetcher


class EpochIterator(ProcessBound):
    """It owns its prefetcher, and is in no reference cycle, so abandoning it frees everything at once.

    A table's batch costs a few microseconds, so `__next__` only pops a list, and all else happens once per block.
    """

    _prefetcher: Prefetcher | WorkerPrefetcher | None = None
    _closed = True  # until `__init__` is through

    def __init__(
        self, loader: data.DataLoader[Any], resources: LoaderResources, epochs: EpochCounter, options: OrderOptions
    ) -> None:
        super().__init__()
        self._loader, self._resources, self._epochs, self._options = loader, resources, epochs, options
        self._draws = epochs.open(options)
        # Batches to go until the pass has used up its epoch. Ranks must stay in step, though one may peek at a batch.
        self._uncounted = 2 if resources.options.shard else 1
        #: Batches to deliver, the next one last, and batches of the same block that wait for a later refill.
        self._ready: list[Any] = []
        self._held: list[Any] = []
        self._sizes: Sequence[int] = ()
        self._batches = self._samples = 0
        self._failed = False
        self._began = self._waited = 0.0
        self._closed = self._ended = False

    def __iter__(self) -> EpochIterator:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if not self._ready:
            self._refill()
        epoch = self._epochs.current = self._epoch
        epoch.delivered += 1
        return self._ready.pop()

    def __getstate__(self) -> None:
        raise NotImplementedError("A pass over a DataLoader cannot be pickled. Save `loader.state_dict()`.")

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # at exit, modules may be gone
            self.close()

    @property
    def stats(self) -> Stats:
        if self._closed or not self._began:
            return Stats()
        unseen = len(self._ready) + len(self._held)
        samples = self._samples - sum(self._sizes[len(self._sizes) - unseen :])
        return Stats(self._batches - unseen, samples, time.perf_counter() - self._began, self._waited)

    def start(self) -> None:
        """Bind the epoch, and start making its batches."""
        options, epochs = self._options, self._epochs
        epoch = self._epoch = epochs.start(options, self._draws)
        assert epoch.order is not None
        self._described_before = epochs.current
        self._order, self._namings, self._draws = epoch.order, epochs.namings, None
        upcoming = (epochs.foresee(options, number) for number in [epoch.number + 1])  # drawn only if it is wanted
        self._prefetcher = self._resources.start(self._loader, epoch, upcoming)

    def close(self) -> None:
        if self._closed or self.inherited:
            return
        self._resources.stats += self.stats
        prefetcher, self._prefetcher, self._closed = self._prefetcher, None, True
        self._ready, self._held = [], []
        if prefetcher is not None:
            self._epochs.leave(self._epoch)
            if self._uncounted and not self._ended and self._epochs.current is self._epoch:
                self._epochs.current = self._described_before  # a peek leaves no trace in a checkpoint either
            self._resources.finish(prefetcher)

    def _refill(self) -> None:
        if self._ended:
            raise StopIteration
        if self._closed or self.inherited:
            cause = "its loader was closed" if self._closed else "it belongs to the process before the fork"
            raise GpufeedError(f"This pass cannot go on, as {cause}. Iterate the loader again.")
        asked_at = time.perf_counter()
        if self._prefetcher is None:
            self.start()
        self._began = self._began or asked_at
        try:
            self._take()
        finally:
            self._waited += time.perf_counter() - asked_at
        if not self._ready:
            self._epoch.ended = self._ended = True
            if self._epoch.delivered:
                self._epochs.count(self._epoch, self._namings)
            self.close()
            raise StopIteration

    def _take(self) -> None:
        """Make ready as many batches as can be delivered without another look at the order or the epoch."""
        assert self._prefetcher is not None
        # As with the stock loader, a pass that goes on after an error leaves that batch out. A checkpoint that is
        # taken in between must not.
        self._epoch.delivered += self._failed
        self._failed = False
        asked = self._epoch.delivered + 1
        if asked >= self._order.due:
            self._order.advance(asked)
        if not self._held:
            try:
                block = self._prefetcher.next()
            except Exception as error:
                self._failed = not isinstance(error, TimedOut)
                raise
            if block is None:
                return
            self._held, self._sizes = block
            self._batches, self._samples = self._batches + len(self._held), self._samples + sum(self._sizes)
        count = self._order.due - asked
        if self._uncounted:
            if self._epoch not in self._epochs.live:
                self._epochs.live.append(self._epoch)
            self._uncounted -= 1
            if self._uncounted:
                count = 1
            else:
                self._epochs.count(self._epoch, self._namings)
        self._ready, self._held = self._held[:count][::-1], self._held[count:]
