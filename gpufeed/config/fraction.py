"""Hold shares of a source out from training.

Users compare results across years, so the members of a split must never change. Everything here is whole-number
arithmetic on our own `scramble`, and no constant or rule of rounding may be altered.
"""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from gpufeed.base.rng import scramble
from gpufeed.errors import DataError, warn

_ROW_KEY, _CLASS_KEY = 0x6770756665656431, 0x6770756665656432
_FINEST = 10**9


@dataclass(frozen=True)
class HeldOut:
    """The rows of the split `name`, where `shares` are held out in turn. Any other name gets what is left."""

    shares: tuple[tuple[str, float], ...]
    name: str

    def __call__(self, length: int, labels: np.ndarray | None) -> np.ndarray:
        strata = np.zeros(length, np.int64) if labels is None else np.asarray(labels)
        _, first_rows, classes, counts = np.unique(strata, return_index=True, return_inverse=True, return_counts=True)
        order = np.lexsort((scramble(_ROW_KEY, np.arange(length)), classes))
        turn = np.empty(length, np.int64)
        turn[order] = np.arange(length) - np.repeat(counts.cumsum() - counts, counts)

        taken = np.zeros_like(counts)
        for name, share in self.shares:
            quota, wanted = _quota(share, counts, counts - taken - 1, scramble(_CLASS_KEY, first_rows))
            if name == self.name:
                _check(name, share, int(quota.sum()), wanted, length)
                return np.flatnonzero((turn >= taken[classes]) & (turn < (taken + quota)[classes]))
            taken += quota
        return np.flatnonzero(turn >= taken[classes])


def _quota(share: float, counts: np.ndarray, room: np.ndarray, lots: np.ndarray) -> tuple[np.ndarray, int]:
    """How many each class gives, by largest remainder with `lots` for ties, and how many were wanted in all."""
    top, bottom = Fraction(share).limit_denominator(_FINEST).as_integer_ratio()
    wanted = max((2 * top * int(counts.sum()) + bottom) // (2 * bottom), 1)
    quota, remainder = np.divmod(counts.astype(np.int64) * top, bottom)
    quota = np.minimum(quota, room)
    claims = np.lexsort((lots, -remainder))
    quota[claims[(quota < room)[claims]][: wanted - int(quota.sum())]] += 1
    return quota, wanted


def _check(name: str, share: float, count: int, wanted: int, length: int) -> None:
    reason = "every class keeps a sample for training"
    if not count:
        raise DataError(
            f"The split {name!r} would be empty: {reason}, and the {length:,} samples leave none for `fraction: "
            f"{share:g}`. Add data, or give the split a `source` of its own."
        )
    if count < 0.9 * wanted:
        warn(f"The split {name!r} has {count:,} samples and not {wanted:,}, as {reason}.")
