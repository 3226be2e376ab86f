"""How much a loader has delivered, and how long the loop waited for it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """Totals over all of a loader's passes. `seconds` runs from each pass's first `next()` to its end."""

    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    wait_seconds: float = 0.0
    #: How long the loop stood still while kernels were compiled. It is no part of `wait_seconds`.
    compile_seconds: float = 0.0

    @property
    def samples_per_s(self) -> float:
        return self.samples / self.seconds if self.seconds else 0.0

    @property
    def wait_share(self) -> float:
        """The share of the time, from 0 to 1, that the loop spent waiting for a batch."""
        return self.wait_seconds / self.seconds if self.seconds else 0.0

    def __add__(self, other: Stats) -> Stats:
        return Stats(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __str__(self) -> str:
        return (
            f"{self.batches:,} batches, {self.samples_per_s:,.0f} samples/s, waited {self.wait_share:.0%} of the time"
        )
