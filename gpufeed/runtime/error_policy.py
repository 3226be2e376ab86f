"""What `on_error` does about samples that cannot be read."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpufeed.base.rng import derive
from gpufeed.errors import DataError, UnreadableSamples, warn
from gpufeed.order.requests import BatchRequest
from gpufeed.sources.fetching import Fetched, Known

R = TypeVar("R")

_STAND_INS = 32
_WARNINGS = 10


class BadSample(NamedTuple):
    """A sample's index in the dataset, and the message that says what is wrong with it."""

    index: Any  # type: ignore[assignment]
    error: str


def stand_ins(key: int, position: int, peers: Any) -> Iterator[Any]:
    """Other samples of the epoch, to try in turn. They follow from the position, so a resumed run picks the same."""
    count = len(peers)
    start = derive(key, position) % count
    # A prime stride reaches every sample of a small epoch, and leaves a damaged folder of a large one.
    for attempt in range(min(_STAND_INS, count)):
        peer = peers[(start + attempt * 2_147_483_647) % count]
        yield peer.item() if isinstance(peer, np.generic) else peer


def mostly_unreadable(reason: str) -> DataError:
    return DataError(
        f"Most samples are unreadable, which `on_error` does not cover. `gpufeed check` lists all. One is: {reason}"
    )


def mend(
    action: str,
    request: BatchRequest,
    fetch: Callable[[BatchRequest, Known], Fetched],
    finish: Callable[[BatchRequest, Fetched], R],
    fetched: Fetched | None = None,
) -> tuple[R, BatchRequest, list[BadSample]]:
    """Fetch and finish a request, dropping or replacing what cannot be read. It may have been `fetched` already.

    The other samples keep their positions, and so their draws.
    """
    bad: list[BadSample] = []
    candidates: dict[int, Iterator[Any]] = {}
    fetched = fetched or fetch(request, {})
    while True:
        reasons = fetched.failures
        if not reasons:
            try:
                return finish(request, fetched), request, bad
            except UnreadableSamples as error:
                reasons = error.reasons
        if action == "raise" or len(request.sizes) > 1:  # a block's batches are then made one by one
            raise DataError(f"{reasons[min(reasons)]} To train without such samples, set on_error='skip'.")
        indices = list(request.listed())
        bad += [BadSample(indices[place], reason) for place, reason in sorted(reasons.items())]
        kept, replaced = list(range(len(indices))), list(reasons)
        if action == "skip":
            kept = [place for place in kept if place not in reasons]
            kept, replaced = (kept, []) if kept else ([0], [0])
        tried = [sample.index for sample in bad]
        for place in replaced:
            position = int(request.positions[place])
            others = candidates.setdefault(position, stand_ins(request.key, position, request.peers()))
            if (other := next((index for index in others if index not in tried), None)) is None:
                raise mostly_unreadable(reasons[place])
            indices[place] = other
        known = {new: fetched.known[old] for new, old in enumerate(kept) if old in fetched.known and old not in reasons}
        indices = [indices[place] for place in kept]
        mended = np.array(indices) if isinstance(request.indices, np.ndarray) else indices
        request = replace(request, indices=mended, sizes=[len(kept)], positions=request.positions[kept])
        fetched = fetch(request, known)


@dataclass(frozen=True)
class ErrorPolicy:
    """A loader's `on_error`, the sizes of its dataset and of one pass, and the bad samples that it has met."""

    action: str
    total: int
    in_pass: int
    found: dict[Any, BadSample]
    _found_in_pass: set[Any] = field(default_factory=set)

    def note(self, samples: Sequence[BadSample]) -> None:
        for sample in samples:
            key = sample.index if isinstance(sample.index, Hashable) else repr(sample.index)
            self._found_in_pass.add(key)
            if key not in self.found:
                self.found[key] = sample
                if len(self.found) <= _WARNINGS:
                    more = " Further ones are only listed." if len(self.found) == _WARNINGS else ""
                    verb = "skipped" if self.action == "skip" else "replaced"
                    warn(f"{verb} a sample, see loader.bad_samples.{more} {sample.error}")
        # A rank may only ever see its own part. A part of a few samples proves nothing.
        most_of_pass = 2 * len(self._found_in_pass) > max(self.in_pass, 8)
        if samples and (most_of_pass or 2 * len(self.found) > self.total):
            raise mostly_unreadable(samples[0].error)
