"""How far each worker has read a stream, or a dataset that has a state of its own."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class Bookmark(NamedTuple):
    """One worker's place: a point that can be restored, and the batches to read again from there."""

    #: The worker's seed and its generators' states, at the start of the pass or, once it has `ended`, at the end.
    generators: Mapping[str, Any] | None = None
    #: What `state_dict()` gave for the dataset and for its iterator, pickled, so that later batches cannot change it.
    states: bytes | None = None
    #: The batches asked for since `states`, or else since the pass began. There is a number for each pass.
    reads: tuple[int, ...] = (0,)
    #: Of the first and the last batch, where there are no `states`.
    checksum: int | None = None
    ended: bool = False


@dataclass(frozen=True)
class Bookmarks:
    """A bookmark for each of `count` workers, or one for the loop's own process, and the worker whose turn is next."""

    count: int
    workers: tuple[Bookmark, ...]
    turn: int = 0

    @property
    def have_states(self) -> bool:
        return any(bookmark.states for bookmark in self.workers)

    def dumped(self) -> dict[str, Any]:
        """The datasets' states are stored as they gave them, so that loading a checkpoint unpickles nothing."""
        bookmarks = [
            one._asdict() | {"states": one.states and list(pickle.loads(one.states)), "reads": list(one.reads)}
            for one in self.workers
        ]
        return {"count": self.count, "turn": self.turn, "bookmarks": bookmarks}

    @classmethod
    def parsed(cls, stored: Mapping[str, Any]) -> Bookmarks:
        count = int(stored["count"])
        workers = tuple(
            Bookmark(**one)._replace(
                states=one["states"] and pickle.dumps(tuple(one["states"])), reads=tuple(map(int, one["reads"]))
            )
            for one in stored["bookmarks"]
        )
        if len(workers) != max(count, 1):
            raise ValueError(f"{len(workers)} bookmarks for {count} workers")
        return cls(count, workers, int(stored["turn"]))
