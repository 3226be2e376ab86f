"""One pass's sequence of batches, handed out as requests."""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gpufeed.base.process import process
from gpufeed.errors import NeedsLoopThread
from gpufeed.order.indices import Indices
from gpufeed.order.requests import BatchRequest

NEVER = sys.maxsize
_PEERS = _WINDOW = 2**16
_REMEMBERED = _PEERS + 2048  # batches, more than are ever read ahead


class PeersUnknown(NeedsLoopThread):
    """A replacement is needed from a sampler that has to be read ahead first, which only the loop's thread may do."""


class Order:
    """The order of an IterableDataset, which is the dataset's own affair. The others add requests."""

    #: The epoch's key for draws.
    key = 0
    #: `advance` must be called when the loop asks for the batch with this number, counted from 1.
    due = NEVER
    #: Whether every request has been taken.
    exhausted = False
    #: The number of samples, where it is known.
    size = NEVER
    #: Whether `peers` can be had without running a sampler.
    knows_peers = True

    def advance(self, asked: int) -> None:
        """Consume generators as the stock loader has by the time it returns batch number `asked`."""

    def take(self, count: int, force: bool = False) -> BatchRequest | None:
        """A request for up to `count` batches. Without `force`, None may also mean that none is known yet."""
        return None

    def take_indices(self) -> list[Any] | None:
        """The next batch, for code that makes its own draws and so needs no request."""
        request = self.take(1, force=True)
        return None if request is None else request.listed()

    def coming(self, count: int) -> Sequence[Any] | np.ndarray:
        """Up to `count` of the indices that have not been taken yet, as far as they may be known. None is used up."""
        return ()

    def skip(self, batches: int) -> None:
        """Leave out the batches that were delivered before a checkpoint."""

    def peers(self) -> Sequence[Any] | np.ndarray:
        """The first samples of the pass, from which replacements come. Even an endless sampler can give these."""
        return ()

    def checksum(self, delivered: int) -> int | None:
        """Of the last delivered batch, where drawing the order again may not give the same one."""
        return None


class IndexedOrder(Order):
    """An order of known length that no user's code draws. `tail` is a late draw, made when batch `due` is asked for."""

    def __init__(
        self,
        indices: Indices,
        size: int,
        drop_last: bool,
        tail: Callable[[], object] | None = None,
        due: int = NEVER,
    ) -> None:
        self._indices, self.size = indices, indices.size
        self._end = self.size // size * size if drop_last else self.size
        #: The part of the order that is in memory, and the position at which that starts.
        self._window = indices if isinstance(indices, np.ndarray) else indices.take(np.arange(min(self.size, _WINDOW)))
        self._window_start, self._peers = 0, self._window[:_PEERS]
        self._size, self._at = size, 0
        self._tail, self.due = tail, due

    @property
    def exhausted(self) -> bool:  # type: ignore[override]
        return self._at >= self._end

    def advance(self, asked: int) -> None:
        if asked >= self.due and self._tail is not None:
            self.due = NEVER
            self._tail()

    def take(self, count: int, force: bool = False) -> BatchRequest | None:
        if self.exhausted:
            return None
        start, indices = self._at, self._read(count * self._size)
        whole, rest = divmod(len(indices), self._size)
        sizes = [self._size] * whole + [rest] * bool(rest)
        return BatchRequest(indices, sizes, np.arange(start, self._at), self.key, self.peers)

    def take_indices(self) -> list[Any] | None:
        return None if self._at >= self._end else self._read(self._size).tolist()

    def coming(self, count: int) -> np.ndarray:
        return self._indices.take(np.arange(self._at, min(self._at + count, self._end)))

    def skip(self, batches: int) -> None:
        self._at = batches * self._size
        if batches >= self.due:
            self.due = NEVER

    def peers(self) -> np.ndarray:
        return self._peers

    def _read(self, count: int) -> np.ndarray:
        start, self._at = self._at, min(self._at + count, self._end)
        if self._at > self._window_start + len(self._window):
            kept = self._window[start - self._window_start :]
            more = self._indices.take(np.arange(start + len(kept), min(self._at + _WINDOW, self.size)))
            self._window, self._window_start = np.concatenate([kept, more]), start
        return self._window[start - self._window_start : self._at - self._window_start]


class LazyOrder(Order):
    """Batches from a sampler that may be endless, adapt to the loss, or draw as it goes.

    With a `lookahead` it is pulled exactly when the stock loader would pull it. With None it is pulled at will.
    Batches that are shorter than `least` are dropped.
    """

    def __init__(
        self,
        batches: Iterator[Iterable[Any]],
        least: int,
        lookahead: int | None,
        context: contextlib.AbstractContextManager[Any] | None = None,
    ) -> None:
        self._batches: Iterator[Iterable[Any]] | None = batches
        self._least, self._lookahead = least, lookahead
        self._context = context or contextlib.nullcontext()
        self._waiting: collections.deque[list[Any]] = collections.deque()
        #: What the sampler raised. It belongs after the batches that are waiting.
        self._error: Exception | None = None
        self._checksums: collections.deque[int] = collections.deque(maxlen=_REMEMBERED)
        self._peers: list[Any] = []
        self._pulled = self._position = 0
        self.due = NEVER if lookahead is None else 1

    @property
    def exhausted(self) -> bool:  # type: ignore[override]
        return self._batches is None and not self._waiting and self._error is None

    @property
    def knows_peers(self) -> bool:  # type: ignore[override]
        return self._batches is None or len(self._peers) == _PEERS

    def advance(self, asked: int) -> None:
        if self._lookahead is not None:
            self._pull(asked + self._lookahead - self._pulled)
            self.due = asked + 1

    def take(self, count: int, force: bool = False) -> BatchRequest | None:
        if force or self._lookahead is None:
            self._pull(count - len(self._waiting))
        batches = [self._waiting.popleft() for _ in range(min(count, len(self._waiting)))]
        if not batches and self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None
        if not batches:
            return None
        indices = list(itertools.chain.from_iterable(batches))
        start, self._position = self._position, self._position + len(indices)
        return BatchRequest(indices, list(map(len, batches)), np.arange(start, self._position), self.key, self.peers)

    def coming(self, count: int) -> list[Any]:
        while self._lookahead is None and self._batches is not None and sum(map(len, self._waiting)) < count:
            if len(self._waiting) >= count:  # they are empty
                break
            self._pull(1)
        return list(itertools.islice(itertools.chain.from_iterable(self._waiting), count))

    def skip(self, batches: int) -> None:
        for _ in range(batches):
            self.take(1, force=True)

    def peers(self) -> list[Any]:
        while not self.knows_peers:
            if threading.current_thread() in process.threads:
                raise PeersUnknown
            self._pull(max((_PEERS - len(self._peers)) * self._pulled // max(len(self._peers), 1), 1))
        return self._peers

    def checksum(self, delivered: int) -> int | None:
        back = self._pulled - delivered + 1
        return self._checksums[-back] if 0 < back <= len(self._checksums) else None

    def _pull(self, count: int) -> None:
        if self._batches is None or count <= 0:
            return
        wanted = self._pulled + count
        try:
            with self._context:
                for batch in map(list, itertools.islice(self._batches, count)):
                    self._peers += batch[: _PEERS - len(self._peers)]
                    if len(batch) >= self._least:
                        self._pulled += 1
                        self._waiting.append(batch)
                        self._checksums.append(zlib.crc32(repr(batch[:8]).encode()))
        except Exception as error:
            self._error = error
        if self._pulled < wanted:
            self._batches = None
