"""Faults that keep a source from opening. A loader stops at the first, and `gpufeed check` gathers them all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Literal

from gpufeed.errors import DataError, plain

Kind = Literal["annotation", "box", "mask", "declared_size"]
#: How many unknown classes get a suggestion, as each takes a search of all the known ones.
SUGGESTED = 20

_gathered: ContextVar[list[tuple[Kind, str]] | None] = ContextVar("gathered", default=None)


def report(kind: Kind, messages: Iterable[str], in_all: str = "") -> None:
    """Raise the first of `messages`, with `in_all` after it.

    While faults are gathered it notes them and returns, and the caller must carry on without what is at fault.
    """
    gathered = _gathered.get()
    for message in messages:
        if gathered is None:
            raise DataError(message + in_all) from None
        gathered.append((kind, plain(message)))


@contextlib.contextmanager
def gathering() -> Iterator[list[tuple[Kind, str]]]:
    """A source that is opened inside lacks its faulty parts, so it is not fit for training."""
    gathered: list[tuple[Kind, str]] = []
    token = _gathered.set(gathered)
    try:
        yield gathered
    finally:
        _gathered.reset(token)
