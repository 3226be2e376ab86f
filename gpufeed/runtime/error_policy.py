"""What `on_error` does about samples that cannot be read."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from gpufeed.base.rng import derive
from gpufeed.errors import DataError, unreadable, warn
from gpufeed.order.requests import BatchRequest
from gpufeed.sources.fetching import Known

_MOST_REPLACEMENTS = 32
_WARNINGS = 10


class BadSample(NamedTuple):
    """A sample's index in the dataset, and the message that says what is wrong with it."""

    index: Any  # type: ignore[assignment]
    error: str


def replacements(key: int, position: int, peers: Any) -> Iterator[Any]:
    """The samples to try in turn in place of an unreadable one. `peers` are the indices to pick from.

    They follow from the epoch's key and the position, so a resumed run picks the same.
    """
    count = len(peers)
    start = derive(key, position) % count
    # A prime stride reaches every sample of a small epoch, and leaves a damaged folder of a large one.
    for attempt in range(min(_MOST_REPLACEMENTS, count)):
        peer = peers[(start + attempt * 2_147_483_647) % count]
        yield peer.item() if isinstance(peer, np.generic) else peer


def mostly_unreadable(reason: str) -> DataError:
    """The error that stops a loader whatever its `on_error`, as too many samples are bad."""
    return DataError(
        f"Most samples are unreadable, which `on_error` does not cover. `gpufeed check` lists all. One is: {reason}"
    )


@dataclass(eq=False)
class Repairs:
    """Applies `on_error` to one request, and remembers its bad samples over all attempts at it."""

    action: str
    bad: list[BadSample] = field(default_factory=list)
    _candidates: dict[int, Iterator[Any]] = field(default_factory=dict)

    def apply_error_policy(
        self, request: BatchRequest, reasons: dict[int, str], known: Known
    ) -> tuple[BatchRequest, dict[int, Any]]:
        """The request with the samples at the places in `reasons` dropped or replaced, and what is `known` of it.

        The other samples keep their positions, and so their draws.
        """
        if self.action == "raise":
            raise unreadable(reasons) from None
        indices = list(request.listed())
        self.bad += [BadSample(indices[place], reason) for place, reason in sorted(reasons.items())]
        kept, replaced = list(range(len(indices))), list(reasons)
        if self.action == "skip":
            kept = [place for place in kept if place not in reasons]
            replaced = []
            if not kept:  # a batch is never empty, so its first sample is replaced
                kept, replaced = [0], [0]
        for place in replaced:
            indices[place] = self._replacement(request, place, reasons[place])
        known = {new: known[old] for new, old in enumerate(kept) if old in known and old not in reasons}
        indices = [indices[place] for place in kept]
        repaired = np.array(indices) if isinstance(request.indices, np.ndarray) else indices
        return replace(request, indices=repaired, sizes=[len(kept)], positions=request.positions[kept]), known

    def _replacement(self, request: BatchRequest, place: int, reason: str) -> Any:
        """The index of the next sample to try at a place of the batch."""
        position, tried = int(request.positions[place]), [sample.index for sample in self.bad]
        others = self._candidates.setdefault(position, replacements(request.key, position, request.peers()))
        for index in others:
            if index not in tried:
                return index
        raise mostly_unreadable(reason) from None


@dataclass(frozen=True)
class ErrorPolicy:
    """A loader's `on_error`, the sizes of its dataset and of one pass, and the bad samples that it has met."""

    action: str
    total: int
    in_pass: int
    found: dict[Any, BadSample]
    _found_in_pass: set[Any] = field(default_factory=set)

    def note(self, samples: Sequence[BadSample]) -> None:
        """List and report a batch's bad samples, and raise once most samples have proved unreadable."""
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
