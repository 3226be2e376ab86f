"""Read an IterableDataset in a worker as the stock loader does, and keep a bookmark from which it can go on."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import pickle
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data

from gpufeed.base import generators, randomness
from gpufeed.base.nested import tensors_in
from gpufeed.order.bookmarks import Bookmark, Bookmarks
from gpufeed.runtime.own_state import is_in_state
from gpufeed.runtime.worker_tasks import Task, WorkerReport, load_state, pickled_states

# A state that takes longer than this to save is saved so seldom that it costs about a twentieth of the time.
_CHEAP_STATE_S, _PAUSE_FACTOR = 0.002, 20
_CHECKED_VALUES, _CHECKED_PARTS = 64, 16


class IterableTask(Task, data.IterableDataset[WorkerReport]):
    """Reads an IterableDataset, and gives a report with a bookmark for each batch.

    It also gives a report without a batch before the first and after the last.
    """

    def __init__(self, loader: data.DataLoader[Any], seeded: bool) -> None:
        super().__init__(loader, seeded)
        self._size, self._drop_last = loader.batch_size, loader.drop_last
        self._states: bytes | None = None
        self._earlier: tuple[int, ...] = ()
        self._first: int | None = None
        self._checksum: int | None = None
        self._reads = -1  # until the first pass

    def __iter__(self) -> Iterator[WorkerReport]:
        resumed, self.resumed = self.resumed, None
        # An iterator of `map` goes on after an exception, as the stock loader does. A generator would end.
        batches = map(IterableTask._next, itertools.repeat(self))
        if resumed is not None:
            return itertools.chain(self._catch_up(resumed), batches)
        return itertools.chain([self._start()], batches)

    def _may_seed(self, generator: generators.Generator) -> bool:
        """Whether the loader's `seed` may reach a generator, which is only if the user has not seeded it.

        The user's seed may be what makes the workers agree on an order that they then split.
        """
        return generators.is_unseeded(generator)

    def _start(self) -> WorkerReport:
        """Seed and open the dataset for a new pass, and report the bookmark of its start."""
        self._seed_pass()
        if self._reads < 0:
            self._states = pickled_states(self.dataset, None)
        self._earlier = (*self._earlier, self._reads) if self._states and self._reads >= 0 else ()
        started_with = self._generators(shared=True)
        self._open()
        self._ended = False
        return WorkerReport(self._worker, bookmark=self._bookmark(started_with, self._states))

    def _open(self, states: bytes | None = None) -> None:
        """Call the dataset's `__iter__`, and restore the saved `states` if there are any.

        The dataset's state is loaded before `__iter__`, and its iterator's after, as torchdata does.
        """
        is_loaded = states is not None and is_in_state(self.dataset, pickle.loads(states)[0])
        state = None if is_loaded else load_state(self.dataset, states, 0)
        # Hugging Face's datasets ignore a state of another epoch, and start every later pass from one of the same.
        self._unloads = state is not None and type(self.dataset).__module__.startswith("datasets.")
        if state is not None and self._unloads and "epoch" in state:
            self.dataset.set_epoch(state["epoch"])  # type: ignore[attr-defined]
        self._samples, self._exhausted = iter(self.dataset), False
        load_state(self._samples, states, 1)
        self._reads, self._first, self._checksum, self._save_at = 0, None, None, 0.0

    def _next(self) -> WorkerReport:
        """The report for the next batch, or for the end of the pass."""
        if self._ended:
            raise StopIteration
        report = self._read()
        if report is None:
            self._ended = True
            # The loop's own generators are the user's to save.
            return WorkerReport(self._worker, bookmark=self._bookmark(self._generators(shared=bool(self._count)), None))
        # Once a generator has run to its end, its dataset may already describe the next pass.
        report.bookmark = self._bookmark(None, None if self._exhausted else self._save())
        return report

    def _read(self) -> WorkerReport | None:
        """Read and collate one batch. Returns None at the end."""
        if self._exhausted:
            return None
        self._reads += 1
        # Only `next` may be called on it: a dataset may be its own iterator, and `iter` would rewind it.
        samples = list(map(next, itertools.repeat(self._samples, self._size or 1)))
        self._exhausted = len(samples) < (self._size or 1)
        if self._unloads:
            self._unloads = False
            self.dataset.load_state_dict({})  # type: ignore[attr-defined]
        if not samples or (self._exhausted and self._drop_last):
            return None
        batch = self._collate(samples if self._size else samples[0])
        if self._states is None:
            self._checksum = _checksum(batch, self._first or 0)
            self._first = self._checksum if self._first is None else self._first
        size = len(samples) if self._size else next((len(found) for found in tensors_in(batch) if found.ndim), 1)
        return WorkerReport(self._worker, batch, size)

    def _save(self) -> bytes | None:
        """The dataset's and its iterator's states, pickled.

        None if they have not changed, or it is too soon to save.
        """
        if time.monotonic() < self._save_at:
            return None
        began = time.thread_time()
        states = pickled_states(None if self._samples is self.dataset else self.dataset, self._samples)
        if states is None:
            self._save_at = float("inf")
            return None
        spent = time.thread_time() - began
        self._save_at = time.monotonic() + _PAUSE_FACTOR * spent if spent > _CHEAP_STATE_S else 0.0
        if states == self._states:  # so it does not say where in the stream this is
            return None
        self._states, self._earlier, self._reads, self._checksum = states, (), 0, None
        return states

    def _bookmark(self, generator_states: Mapping[str, Any] | None, states: bytes | None) -> Bookmark:
        return Bookmark(generator_states, states, (*self._earlier, self._reads), self._checksum, self._ended)

    def _generators(self, shared: bool) -> dict[str, Any]:
        """The states of the dataset's own generators and, if `shared`, of the global ones."""
        info = data.get_worker_info() if self._count else None
        return {
            "seed": info and info.seed,
            "shared": randomness.dumped(generators.shared()) if shared else None,
            "own": randomness.dumped(generators.held_by(self.dataset, self._collate)),
        }

    def _restore_generators(self, saved: Mapping[str, Any] | None) -> None:
        """Put back the states that `_generators` gave."""
        if saved is None:
            return
        if saved["seed"] is not None:
            object.__setattr__(data.get_worker_info(), "seed", saved["seed"])
        if saved["shared"] is not None:
            randomness.load(generators.shared(), saved["shared"])
        if saved["own"] is not None:
            randomness.load(list(generators.held_by(self.dataset, self._collate)), saved["own"])

    def _catch_up(self, resumed: Bookmarks) -> Iterator[WorkerReport]:
        """Read up to this worker's bookmark, and give an empty report for each batch that is read again.

        Each of those takes a turn, so that `timeout` holds for one, and `close()` is noticed.

        All workers take equally many turns, and then those that came before the one that is due take another.
        """
        self._seed_pass()
        saved = resumed.workers[self._worker]
        replay = self._replay(saved)
        for _ in range(max(sum(_reads(bookmark)) for bookmark in resumed.workers)):
            next(replay, None)
            yield WorkerReport(self._worker)
        next(replay, None)
        self._ended = saved.ended
        if self.carried:
            yield self._start()
            return
        if not saved.ended and saved.checksum not in (None, self._checksum):
            yield WorkerReport(self._worker, differs=True)
        yield WorkerReport(self._worker, bookmark=self._bookmark(saved.generators, self._states))
        if self._worker < resumed.turn:
            yield WorkerReport(self._worker)

    def _replay(self, saved: Bookmark) -> Iterator[None]:
        """Restore a bookmark's states, and read the batches since then again. It yields after each."""
        self._states, self._earlier, self._reads, self._checksum = saved.states, saved.reads[:-1], 0, None
        for number, count in enumerate(_reads(saved)):
            self._restore_generators(saved.generators)
            self._open(None if number else saved.states)
            for _ in range(count):
                with contextlib.suppress(Exception):  # the loop has met it already, and went on
                    self._read()
                yield
        if saved.ended:
            self._restore_generators(saved.generators)


class PipeTask(IterableTask, data.IterDataPipe[WorkerReport]):
    """A task for an IterDataPipe. It has to be one itself, for torch to shard and seed the pipes inside it."""


def _reads(bookmark: Bookmark) -> tuple[int, ...]:
    """How many batches have to be read again to reach a bookmark, for each pass since its states were saved."""
    return () if bookmark.ended and not bookmark.states else bookmark.reads


def _checksum(value: Any, start: int) -> int:
    """A checksum of a few values from each of a batch's first parts. It has to cost only microseconds."""
    if isinstance(value, torch.Tensor):
        try:
            value = value.numpy()
        except (TypeError, RuntimeError):  # it is on a GPU, say
            return zlib.crc32(repr(value.shape).encode(), start)
    if isinstance(value, np.ndarray):
        spread = value.flat[:: value.size // _CHECKED_VALUES | 1]
        return start if value.dtype.hasobject else zlib.crc32(spread.tobytes(), start)
    if isinstance(value, str | bytes):
        return zlib.crc32(ascii(value[:: len(value) // _CHECKED_VALUES | 1]).encode(), start)
    if isinstance(value, int | float | np.generic):
        return zlib.crc32(str(value).encode(), start)
    if isinstance(value, list | tuple):
        parts: Any = value
    else:
        value = getattr(value, "__dict__", None) if dataclasses.is_dataclass(value) else value
        parts = value.values() if isinstance(value, Mapping) else ()
    for part in itertools.islice(parts, _CHECKED_PARTS):
        start = _checksum(part, start)
    return start
