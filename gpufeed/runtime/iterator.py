"""One pass over a loader."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Any

from torch.utils import data

from gpufeed.base.process import ProcessBound, process
from gpufeed.base.threads import Stopped
from gpufeed.errors import GpufeedError
from gpufeed.order.epochs import EpochCounter, OrderOptions
from gpufeed.runtime.prefetch import Prefetcher, TimedOut
from gpufeed.runtime.resources import LoaderResources
from gpufeed.runtime.stats import Stats
from gpufeed.runtime.workers import WorkerPrefetcher

# How long `close()` waits for another thread to leave the pass. One that is in a user's code tidies up by itself.
_LEAVING_S = 1.0
_LEAVING_AT_EXIT_S = 5.0


class EpochIterator(ProcessBound):
    """It owns its prefetcher, and is in no reference cycle, so abandoning it frees everything at once.

    A table's batch costs a few microseconds, so `__next__` only pops a list, and all else happens once per block,
    under a lock. So threads that share it each get other batches.
    """

    _prefetcher: Prefetcher | WorkerPrefetcher | None = None
    _reserved: int | None = None
    _abandoned = False
    _thread: threading.Thread | None = None
    _closed = _tidied = True  # until `__init__` is through

    def __init__(
        self, loader: data.DataLoader[Any], resources: LoaderResources, epochs: EpochCounter, options: OrderOptions
    ) -> None:
        super().__init__()
        self._loader, self._resources, self._epochs, self._options = loader, resources, epochs, options
        with resources.starting:
            self._draws = epochs.open(options)
        self._refilling = threading.Lock()
        # Batches to go until the pass has used up its epoch. Ranks must stay in step, though one may peek at a batch.
        self._uncounted = 2 if resources.options.shard else 1
        #: Batches to deliver, the next one last, and batches of the same block that wait for a later refill.
        self._ready: list[Any] = []
        self._held: list[Any] = []
        self._sizes: Sequence[int] = ()
        self._batches = self._samples = 0
        self._failed = False
        self._began = self._waited = 0.0
        self._closed = self._tidied = self._ended = self._interrupted = False

    def __iter__(self) -> EpochIterator:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        while True:
            if not self._ready:
                self._refill()
            try:
                batch = self._ready.pop()
            except IndexError:  # another thread was quicker
                continue
            epoch = self._epochs.current = self._epoch
            epoch.delivered += 1
            return batch

    def __getstate__(self) -> None:
        raise NotImplementedError("A pass over a DataLoader cannot be pickled. Save `loader.state_dict()`.")

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self.close()
        except Exception:  # at exit any module may be gone, contextlib too
            pass

    @property
    def stats(self) -> Stats:
        if self._tidied or not self._began:
            return Stats()
        unseen = len(self._ready) + len(self._held)
        samples = self._samples - sum(self._sizes[len(self._sizes) - unseen :])
        return Stats(self._batches - unseen, samples, time.perf_counter() - self._began, self._waited)

    def start(self, reserves: bool = False) -> None:
        """Bind the epoch, and start making its batches. With `reserves`, no other thread's pass gets that epoch."""
        options, epochs = self._options, self._epochs
        with self._resources.starting:
            draws, self._draws = self._draws, None
            epoch = self._epoch = epochs.start(options, draws)
            assert epoch.order is not None
            self._described_before = epochs.current
            self._order, self._namings = epoch.order, epochs.namings
            if reserves:
                epochs.starting.add(epoch.number)
                self._reserved = epoch.number
        upcoming = (epochs.foresee(options, number) for number in [epoch.number + 1])  # drawn only if it is wanted
        self._prefetcher = self._resources.start(self._loader, epoch, upcoming, options)

    def close(self) -> None:
        """Any thread may call it. One that waits for a batch gets a GpufeedError."""
        if self._tidied or self.inherited:
            return
        self._closed = True
        if not self._refilling.acquire(blocking=False):
            self._interrupted = True
            if (prefetcher := self._prefetcher) is not None:
                prefetcher.interrupt()
            if not self._refilling.acquire(timeout=_LEAVING_S):
                self._abandoned = True
                if not self._refilling.acquire(blocking=False):
                    return
        try:
            self._tidy()
        finally:
            self._refilling.release()

    def stop(self) -> None:
        """A daemon thread that is in torch when the interpreter ends aborts the process, so see this one out."""
        if (thread := self._thread) is not None and thread.daemon and not (self._tidied or self.inherited):
            self._ready = []
            process.wait_for([thread], _LEAVING_AT_EXIT_S)

    def _tidy(self) -> None:
        with process.accounts:
            if self._tidied:
                return
            self._resources.stats += self.stats
            self._closed = self._tidied = True
            self._ready, self._held = [], []
        self._leave()

    def _leave(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is None:
            return
        with process.accounts:
            self._epochs.leave(self._epoch)
            if self._uncounted and not self._ended and self._epochs.current is self._epoch:
                self._epochs.current = self._described_before  # a peek leaves no trace in a checkpoint either
        self._resources.finish(prefetcher, keeps=not self._interrupted)

    def _refill(self) -> None:
        if self.inherited and not self._ended:
            raise _cannot_go_on("it belongs to the process before the fork")
        try:
            with self._refilling:
                if not (self._ready or self._closed):
                    self._fill()
        except Stopped:  # by `close()`, or because the script has ended
            self._closed = True
        except Exception:
            if not (self._closed or _is_left_behind()):
                raise
        finally:
            if self._abandoned:
                self.close()
        if _is_left_behind():
            raise SystemExit  # which ends a thread without a word
        if self._ended:
            raise StopIteration
        if self._closed:
            raise _cannot_go_on("its loader was closed")

    def _fill(self) -> None:
        asked_at, self._thread = time.perf_counter(), threading.current_thread()
        try:
            if not self._began:
                self._take_first(asked_at)
            else:
                self._take()
        finally:
            self._waited += time.perf_counter() - asked_at
        if not self._ready and not self._closed:
            self._epoch.ended = self._ended = True
            if self._epoch.delivered:
                self._epochs.count(self._epoch, self._namings)
            self._tidy()

    def _take_first(self, asked_at: float) -> None:
        if self._epochs.resume is not None:
            self._leave()  # a state was loaded after `iter()` had started a stream
        try:
            if self._prefetcher is None:
                self.start(reserves=True)
            self._began = asked_at
            self._take()
            if not self._ready and self._epoch.gives_way and not self._closed:
                self._epochs.count(self._epoch, self._namings)
                self._leave()
                self.start()
                self._take()
        finally:
            self._epochs.starting.discard(self._reserved)

    def _take(self) -> None:
        """Make ready as many batches as can be delivered without another look at the order or the epoch."""
        assert self._prefetcher is not None
        if self._closed:
            return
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
            self._epoch.bookmarks, self._epoch.unread = self._prefetcher.bookmarks, 0
            if block is None:
                return
            self._held, self._sizes = block
            self._batches, self._samples = self._batches + len(self._held), self._samples + sum(self._sizes)
        count = self._order.due - asked
        if self._uncounted:
            with process.accounts:
                if self._epoch not in self._epochs.live:
                    self._epochs.live.append(self._epoch)
            self._uncounted -= 1
            if self._uncounted:
                count = 1
            else:
                self._epochs.count(self._epoch, self._namings)
        self._ready, self._held = self._held[:count][::-1], self._held[count:]


def _cannot_go_on(cause: str) -> GpufeedError:
    return GpufeedError(f"This pass cannot go on, as {cause}. Iterate the loader again.")


def _is_left_behind() -> bool:
    """Whether this is a daemon thread of a script that has ended, whose loader's threads are being stopped."""
    return process.exiting and threading.current_thread() is not threading.main_thread()
