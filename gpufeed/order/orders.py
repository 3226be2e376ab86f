"""One pass's sequence of batches, handed out as requests."""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gpufeed.order.requests import BatchRequest

NEVER = sys.maxsize
_REMEMBERED = 2048  # batches or samples, more than any engine reads ahead


class Order:
    """The order of an IterableDataset, which is the dataset's own affair. The others add requests."""

    #: The epoch's key for draws.
    key = 0
    #: `advance` must be called when the loop asks for the batch with this number, counted from 1.
    due = NEVER
    #: Whether every request has been taken.
    exhausted = False
    #: The batches that a resumed pass leaves out.
    skipped = 0
    #: The number of samples, where it is known.
    size = NEVER

    def advance(self, asked: int) -> None:
        """Consume generators as the stock loader has by the time it returns batch number `asked`."""

    def take(self, count: int, force: bool = False) -> BatchRequest | None:
        """A request for up to `count` batches. Without `force`, None may also mean that none is known yet."""
        return None

    def take_indices(self) -> list[Any] | None:
        """The next batch, for code that makes its own draws and so needs no request."""
        request = self.take(1, force=True)
        return None if request is None else request.listed()

    def skip(self, batches: int) -> None:
        self.skipped = batches

    def checksum(self, delivered: int) -> int | None:
        """Of the last delivered batch, where drawing the order again may not give the same one."""
        return None


class ArrayOrder(Order):
    """An order that is known whole. `tail` is a late draw, made when the loop asks for batch `due`."""

    def __init__(
        self,
        indices: np.ndarray,
        size: int,
        drop_last: bool,
        tail: Callable[[], object] | None = None,
        due: int = NEVER,
    ) -> None:
        self._peers, self.size = indices, len(indices)
        self._indices = indices[: len(indices) // size * size] if drop_last else indices
        self._size, self._at = size, 0
        self._tail, self.due = tail, due

    @property
    def exhausted(self) -> bool:  # type: ignore[override]
        return self._at >= len(self._indices)

    def advance(self, asked: int) -> None:
        if asked >= self.due and self._tail is not None:
            self.due = NEVER
            self._tail()

    def take(self, count: int, force: bool = False) -> BatchRequest | None:
        if self.exhausted:
            return None
        indices = self._indices[self._at : self._at + count * self._size]
        whole, rest = divmod(len(indices), self._size)
        start, self._at = self._at, self._at + len(indices)
        sizes = [self._size] * whole + [rest] * bool(rest)
        return BatchRequest(indices, sizes, np.arange(start, self._at), self.key, self._peers)

    def take_indices(self) -> list[Any] | None:
        start, self._at = self._at, self._at + self._size
        return self._indices[start : self._at].tolist() or None

    def skip(self, batches: int) -> None:
        self.skipped, self._at = batches, batches * self._size
        if batches >= self.due:
            self.due = NEVER


class LazyOrder(Order):
    """Batches from a sampler that may be endless, adapt to the loss, or draw as it goes.

    With a `lookahead` it is pulled exactly when the stock loader would pull it. With None it is pulled at will.
    """

    def __init__(
        self,
        batches: Iterator[Iterable[Any]],
        lookahead: int | None,
        context: contextlib.AbstractContextManager[Any] | None = None,
    ) -> None:
        self._batches: Iterator[Iterable[Any]] | None = batches
        self._lookahead = lookahead
        self._context = context or contextlib.nullcontext()
        self._waiting: collections.deque[list[Any]] = collections.deque()
        self._checksums: collections.deque[int] = collections.deque(maxlen=_REMEMBERED)
        self._recent: list[Any] = []
        self._pulled = self._position = 0
        self.due = NEVER if lookahead is None else 1

    @property
    def exhausted(self) -> bool:  # type: ignore[override]
        return self._batches is None and not self._waiting

    def advance(self, asked: int) -> None:
        if self._lookahead is not None:
            self._pull(asked + self._lookahead - self._pulled)
            self.due = asked + 1

    def take(self, count: int, force: bool = False) -> BatchRequest | None:
        if force or self._lookahead is None:
            self._pull(count - len(self._waiting))
        batches = [self._waiting.popleft() for _ in range(min(count, len(self._waiting)))]
        if not batches:
            return None
        indices = list(itertools.chain.from_iterable(batches))
        start, self._position = self._position, self._position + len(indices)
        self._recent = (self._recent + indices)[-_REMEMBERED:]
        return BatchRequest(indices, list(map(len, batches)), np.arange(start, self._position), self.key, self._recent)

    def skip(self, batches: int) -> None:
        self.skipped = batches
        for _ in range(batches):
            self.take(1, force=True)

    def checksum(self, delivered: int) -> int | None:
        back = self._pulled - delivered + 1
        return self._checksums[-back] if 0 < back <= len(self._checksums) else None

    def _pull(self, count: int) -> None:
        if self._batches is None or count <= 0:
            return
        wanted = self._pulled + count
        with self._context:
            for batch in map(list, itertools.islice(self._batches, count)):
                self._pulled += 1
                self._waiting.append(batch)
                self._checksums.append(zlib.crc32(repr(batch[:8]).encode()))
        if self._pulled < wanted:
            self._batches = None
