"""One pass over a loader."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from gpufeed.errors import GpufeedError
from gpufeed.order.epochs import Epochs, OrderOptions, Progress, Start
from gpufeed.order.orders import Order
from gpufeed.runtime.prefetch import Feed, TimedOut
from gpufeed.runtime.stats import Stats


class EpochIterator:
    """It owns its feed, and is in no reference cycle, so abandoning it frees everything at once.

    A table's batch costs a few microseconds, so `__next__` only pops a list, and all else happens once per block.
    """

    _feed: Feed | None = None
    _closed = True  # until `__init__` is through

    def __init__(
        self,
        epochs: Epochs,
        rules: OrderOptions,
        open_feed: Callable[[Start, Callable[[], Order | None]], Feed],
        length: Callable[[], int],
        report: Callable[[Stats], None],
        peeks_are_free: bool,
    ) -> None:
        self._epochs, self._rules, self._open_feed, self._length, self._report = (
            epochs,
            rules,
            open_feed,
            length,
            report,
        )
        self._opening = epochs.open(rules)
        self._uncounted = 2 if peeks_are_free else 1  # batches to go until the pass has used up its epoch
        #: Batches to deliver, the next one last, and batches of the same block that wait for a later refill.
        self._ready: list[Any] = []
        self._held: list[Any] = []
        self._sizes: Sequence[int] = ()
        self._batches = self._samples = 0
        self._failed = False
        self._began = self._waited = 0.0
        self._pid, self._closed, self._ended = os.getpid(), False, False

    def __iter__(self) -> EpochIterator:
        return self

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        if not self._ready:
            self._refill()
        progress = self._epochs.current = self._progress
        progress.delivered += 1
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
        """Bind the epoch and start the engine."""
        rules, epochs = self._rules, self._epochs
        start = epochs.start(rules, self._opening)
        self._progress: Progress = start.progress
        self._described_before = epochs.current
        self._order, self._namings, self._opening = start.order, epochs.namings, None
        self._feed = self._open_feed(start, lambda: epochs.foresee(rules, start.progress.epoch + 1))

    def close(self) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._report(self.stats)
        feed, self._feed, self._closed = self._feed, None, True
        self._ready, self._held = [], []
        if feed is not None:
            self._epochs.leave(self._progress)
            if self._uncounted and not self._ended and self._epochs.current is self._progress:
                self._epochs.current = self._described_before  # a peek leaves no trace in a checkpoint either
            feed.close()

    def _refill(self) -> None:
        if self._ended:
            raise StopIteration
        if self._closed or os.getpid() != self._pid:
            cause = "its loader was closed" if self._closed else "it belongs to the process before the fork"
            raise GpufeedError(f"This pass cannot go on, as {cause}. Iterate the loader again.")
        asked_at = time.perf_counter()
        if self._feed is None:
            self.start()
        self._began = self._began or asked_at
        try:
            self._take()
        finally:
            self._waited += time.perf_counter() - asked_at
        if not self._ready:
            self._progress.ended = self._ended = True
            if self._progress.delivered:
                self._epochs.count(self._progress, self._namings)
            self.close()
            raise StopIteration

    def _take(self) -> None:
        """Make ready as many batches as can be delivered without another look at the order or the epoch."""
        assert self._feed is not None
        # As with the stock loader, a pass that goes on after an error leaves that batch out. A checkpoint that is
        # taken in between must not.
        self._progress.delivered += self._failed
        self._failed = False
        asked = self._progress.delivered + 1
        if asked >= self._order.due:
            self._order.advance(asked)
        if not self._held:
            try:
                block = self._feed.next()
            except Exception as error:
                self._failed = not isinstance(error, TimedOut)
                raise
            if block is None:
                return
            self._held, self._sizes = block
            self._batches, self._samples = self._batches + len(self._held), self._samples + sum(self._sizes)
        count = self._order.due - asked
        if self._uncounted:
            if self._progress not in self._epochs.live:
                self._epochs.live.append(self._progress)
            self._uncounted -= 1
            if self._uncounted:
                count = 1
            else:
                self._epochs.count(self._progress, self._namings)
        self._ready, self._held = self._held[:count][::-1], self._held[count:]
