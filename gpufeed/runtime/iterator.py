"""One pass over a loader."""

from __future__ import annotations

import enum
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch.utils import data

from gpufeed.base.process import ProcessBound, process
from gpufeed.base.progress import compile_time
from gpufeed.base.threads import Stopped
from gpufeed.errors import GpufeedError
from gpufeed.order.epochs import EpochCounter, OrderOptions
from gpufeed.runtime.own_state import saved_state
from gpufeed.runtime.prefetch import TimedOut
from gpufeed.runtime.resources import LoaderResources, Prepared, Running
from gpufeed.runtime.stats import Stats

# How long `close()` waits for another thread to leave the pass. One that is in a user's code tidies up by itself.
_LEAVING_S = 1.0
_LEAVING_AT_EXIT_S = 5.0
_now = time.perf_counter


class _State(enum.Enum):
    """Whether a pass is running, being closed, or over."""

    OPEN = enum.auto()
    #: It has been asked to close, and a thread that is taking a batch has yet to leave it.
    CLOSING = enum.auto()
    #: All has been freed: after `close()`, or after the last batch.
    CLOSED = enum.auto()
    ENDED = enum.auto()


_OPEN, _CLOSING, _CLOSED, _ENDED = _State


class EpochIterator(ProcessBound):
    """What `iter(loader)` gives. It delivers one epoch's batches, and counts them for checkpoints and `stats`.

    It owns its prefetcher, and is in no reference cycle, so abandoning it frees everything at once.

    A table's batch costs a few microseconds, so `__next__` only pops a list and gathers or checks that batch. All else
    happens once per block, under a lock. So threads that share it each get other batches.
    """

    _prefetcher: Running | None = None
    _deliver: Callable[[Any], Any] | None = None
    #: With workers: the plan and its data as of `iter()`, until the first batch is asked for.
    _prepared: Prepared | None = None
    _reserved: int | None = None
    _thread: threading.Thread | None = None
    #: A stream's own state from before its `__iter__` ran, until the first batch is asked for.
    state_at_iter: bytes | None = None
    _state = _CLOSED  # until `__init__` is through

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
        #: The batches that have raised since the last one that arrived.
        self._lost = 0
        self._began = self._waited = self._compiled = 0.0
        self._state = _OPEN

    def __iter__(self) -> EpochIterator:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        while True:
            if not self._ready:
                self._refill()
            deliver = self._deliver
            try:
                batch = self._ready.pop()
            except IndexError:  # another thread was quicker
                continue
            if deliver is not None:
                asked_at = _now()
                try:
                    batch = deliver(batch)
                except Exception:
                    self._lose_batch()
                    raise
                self._waited += _now() - asked_at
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
        if self._is_over or not self._began:
            return Stats()
        unseen = len(self._ready) + len(self._held)
        samples = self._samples - sum(self._sizes[len(self._sizes) - unseen :])
        return Stats(self._batches - unseen, samples, time.perf_counter() - self._began, self._waited, self._compiled)

    @property
    def _is_over(self) -> bool:
        return self._state in (_CLOSED, _ENDED)

    def look_at_dataset(self) -> None:
        """Do at `iter()` what torch does then: give the workers their copies of the dataset, or start a stream."""
        options, loader = self._options, self._loader
        if options.sampling is None and not self._epochs.resume:
            self.state_at_iter = saved_state(loader.dataset)
        if loader.num_workers:
            self._prepared = self._resources.prepare(loader, options.sampling)
            if self._prepared[0].processes:
                self._start()
        elif options.sampling is None and options.seed is None and not self._epochs.resume:
            self._start()  # an IterableDataset's `__iter__` may draw

    def _start(self, reserves: bool = False) -> None:
        """Bind the epoch, and start making its batches. With `reserves`, no other thread's pass gets that epoch."""
        options, epochs = self._options, self._epochs
        with self._resources.starting:
            epoch = self._epoch = epochs.start(options, self._draws)
            self._note_epoch(reserves)
        upcoming = (epochs.foresee(options, number) for number in [epoch.number + 1])  # drawn only if it is wanted
        prepared = self._prepared or self._resources.prepare(self._loader, options.sampling)
        self._prefetcher = self._resources.start(self._loader, prepared, epoch, upcoming, options)
        self._deliver = self._prefetcher.deliver

    def _note_epoch(self, reserves: bool) -> None:
        """Remember the epoch's order, and which pass a checkpoint described before this one."""
        epochs, epoch = self._epochs, self._epoch
        assert epoch.order is not None
        self._described_before, self._order, self._namings = epochs.current, epoch.order, epochs.namings
        if reserves:
            epochs.starting.add(epoch.number)
            self._reserved = epoch.number

    def close(self) -> None:
        """End the pass. Any thread may call it, and one that waits for a batch gets a GpufeedError."""
        if self._is_over or self.inherited:
            return
        self._ask_to_close()
        if not self._refilling.acquire(blocking=False):
            if (prefetcher := self._prefetcher) is not None:
                prefetcher.interrupt()
            if not self._refilling.acquire(timeout=_LEAVING_S):
                return
        try:
            self._end(_CLOSED)
        finally:
            self._refilling.release()

    def stop(self) -> None:
        """At exit, wait for a daemon thread that is iterating to end.

        One that is still in torch when the interpreter ends would abort the process.
        """
        if (thread := self._thread) is not None and thread.daemon and not (self._is_over or self.inherited):
            self._ready = []
            process.wait_for([thread], _LEAVING_AT_EXIT_S)

    def _ask_to_close(self) -> None:
        with process.accounts:
            if self._state is _OPEN:
                self._state = _CLOSING

    def _end(self, state: _State) -> None:
        """Add this pass to the loader's totals, and free what it holds."""
        with process.accounts:
            if self._is_over:
                return
            self._resources.stats += self.stats
            self._state, self._ready, self._held, self._prepared = state, [], [], None
        self._leave()

    def _leave(self) -> None:
        """Give the prefetcher back to the loader, and take this pass off the list of running ones."""
        prefetcher, self._prefetcher, self._deliver = self._prefetcher, None, None
        if prefetcher is None:
            return
        with process.accounts:
            self._epochs.leave(self._epoch)
            if self._uncounted and self._state is not _ENDED and self._epochs.current is self._epoch:
                self._epochs.current = self._described_before  # a peek leaves no trace in a checkpoint either
        self._resources.finish(prefetcher)

    def _lose_batch(self) -> None:
        """Note that a batch has raised as it was delivered. The next refill counts it."""
        with self._refilling:
            self._ready, self._held, self._lost = [], self._ready[::-1] + self._held, self._lost + 1

    def _refill(self) -> None:
        """Make some batches ready, or raise why there are none."""
        if self.inherited and self._state is not _ENDED:
            raise _cannot_go_on("it belongs to the process before the fork")
        try:
            with self._refilling:
                if not self._ready and self._state is _OPEN:
                    self._fill()
        except Stopped:  # by `close()`, or because the script has ended
            self._ask_to_close()
        except Exception:
            if self._state is _OPEN and not _is_left_behind():
                raise
        finally:
            if self._state is _CLOSING and not process.exiting:  # whoever asked may have given up waiting
                self.close()
        if _is_left_behind():
            raise SystemExit  # which ends a thread without a word
        if self._state is _ENDED:
            raise StopIteration
        if self._state is not _OPEN:
            raise _cannot_go_on("its loader was closed")

    def _fill(self) -> None:
        """Take the next batches, add the time to the `stats`, and end the pass if there are none."""
        asked_at, self._thread = time.perf_counter(), threading.current_thread()
        compiled, held_back = self._not_waiting()
        try:
            found = self._take() if self._began else self._take_first(asked_at)
        finally:
            compiled_now, held_back_now = self._not_waiting()
            spent = max(time.perf_counter() - asked_at - (held_back_now - held_back), 0)
            compiling = min(max(compiled_now - compiled, 0), spent)
            self._compiled, self._waited = self._compiled + compiling, self._waited + spent - compiling
        if not found and self._state is _OPEN:
            self._epoch.ended = True
            if self._options.sampling is None and not self._loader.num_workers:
                self._epoch.state_at_end = saved_state(self._loader.dataset)
            if self._epoch.delivered:
                self._epochs.count(self._epoch, self._namings)
            self._end(_ENDED)

    def _not_waiting(self) -> tuple[float, float]:
        """Running totals of the time that is no wait for data: for compiling, and for the loop's own GPU work."""
        if (prefetcher := self._prefetcher) is None:
            return compile_time.total, 0.0
        in_workers = prefetcher.workers.compile_seconds if prefetcher.workers else 0.0
        return compile_time.total + in_workers, prefetcher.held_back

    def _take_first(self, asked_at: float) -> bool:
        """Start the epoch that is due, unless `iter()` has done so, and `_take` its first batches."""
        self.state_at_iter = None
        if self._prefetcher is not None:  # `iter()` has started it, and another epoch may have become due since
            with self._resources.starting:
                if is_still_due := self._epochs.confirm(self._epoch, self._options):
                    self._note_epoch(reserves=True)
            if not is_still_due:
                self._described_before = self._epochs.current
                self._leave()
                self._draws = self._draws and replace(self._draws, started=(None, None), drawn=None)
        try:
            if self._prefetcher is None:
                self._start(reserves=True)
            self._draws = self._prepared = None
            self._began = asked_at
            found = self._take()
            if not found and self._epoch.gives_way and self._state is _OPEN:
                self._epochs.count(self._epoch, self._namings)
                self._leave()
                self._start()
                found = self._take()
            return found
        finally:
            self._epochs.starting.discard(self._reserved)

    def _take(self) -> bool:
        """Make ready as many batches as can be delivered without another look at the order or the epoch.

        Returns whether there were any. `_ready` cannot tell, as other threads may empty it at once.
        """
        assert self._prefetcher is not None
        if self._state is not _OPEN:
            return False
        # As with the stock loader, a pass that goes on after an error leaves that batch out. A checkpoint that is
        # taken in between must not.
        self._epoch.delivered += self._lost
        self._lost = 0
        asked = self._epoch.delivered + 1
        if asked >= self._order.due:
            self._order.advance(asked)
        if not self._held:
            try:
                block = self._prefetcher.next()
            except Exception as error:
                self._lost = 0 if isinstance(error, TimedOut) else 1
                raise
            self._epoch.bookmarks, self._epoch.unread = self._prefetcher.bookmarks, 0
            if block is None:
                return False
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
        taken, self._held = self._held[:count], self._held[count:]
        self._ready = taken[::-1]
        return bool(taken)


def _cannot_go_on(cause: str) -> GpufeedError:
    return GpufeedError(f"This pass cannot go on, as {cause}. Iterate the loader again.")


def _is_left_behind() -> bool:
    """Whether this is a daemon thread of a script that has ended, whose loader's threads are being stopped."""
    return process.exiting and threading.current_thread() is not threading.main_thread()
