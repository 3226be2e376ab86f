"""Deal rows out to splits: at random, from the end, in whole groups or in folds.

Users compare results across years, so the members of a split must never change. Everything here is whole-number
arithmetic on our own `scramble`, and no constant or rule of rounding may be altered.

Each function gives every row's part, by number. With `shares`, the part after the last is what they leave.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from gpufeed.base.rng import scramble

_ROW_KEY, _CLASS_KEY, _GROUP_KEY = 0x6770756665656431, 0x6770756665656432, 0x6770756665656433
_FINEST = 10**9


def exact(share: float | Fraction) -> Fraction:
    return Fraction(share).limit_denominator(_FINEST)


def count_of(share: Fraction, length: int) -> int:
    return max((2 * share.numerator * length + share.denominator) // (2 * share.denominator), 1)


def at_random(shares: Sequence[Fraction], strata: np.ndarray) -> np.ndarray:
    """Each class gives its share, but keeps one row."""
    _, first_rows, classes, counts = np.unique(strata, return_index=True, return_inverse=True, return_counts=True)
    turn = _turns(classes, counts, scramble(_ROW_KEY, np.arange(len(strata))))
    parts, taken = np.zeros(len(strata), np.int64), np.zeros_like(counts)
    for share in shares:
        taken += _quota(share, counts, counts - taken - 1, scramble(_CLASS_KEY, first_rows))
        parts += turn >= taken[classes]
    return parts


def from_the_end(shares: Sequence[Fraction], series: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The end of each series, where the last share has the very latest rows."""
    _, numbers, counts = np.unique(series, return_inverse=True, return_counts=True)
    turn = _turns(numbers, counts, -times)
    parts, taken = np.full(len(series), len(shares)), np.zeros_like(counts)
    for part, share in reversed(list(enumerate(shares))):
        quota = (2 * share.numerator * counts + share.denominator) // (2 * share.denominator)
        parts[(turn >= taken[numbers]) & (turn < (taken + quota)[numbers])] = part
        taken += quota
    return parts


def in_folds(folds: int, strata: np.ndarray) -> np.ndarray:
    """Folds differ by at most one row, in all and in each class."""
    _, first_rows, classes = np.unique(strata, return_index=True, return_inverse=True)
    parts = np.empty(len(strata), np.int64)
    parts[np.lexsort((scramble(_ROW_KEY, np.arange(len(strata))), first_rows[classes]))] = np.arange(len(strata))
    return parts % folds


def in_groups(shares: Sequence[Fraction], strata: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each group, the largest first, joins the part that is furthest behind in its classes and in all.

    A part's cost is how much its weighted squares of class counts would grow, divided by its share. Each choice
    depends on the one before, and the costs outgrow 64 bits, so the loop is in Python and kept bare.
    """
    shares = [*shares, 1 - sum(shares, Fraction(0))]
    groups, sizes = _numbered(groups)
    classes, counts = _numbered(strata)
    # The last class stands for all rows, and weighs as much as the others together.
    weights = [*(2**62 // count for count in counts.tolist()), 2**62 * len(counts) // len(strata)]
    turn = np.empty(len(sizes), np.int64)
    turn[np.lexsort((scramble(_GROUP_KEY, np.arange(len(sizes))), -sizes))] = np.arange(len(sizes))

    # For each part: its number, twice its weighted count of each class, and its share.
    parts = [(number, [0] * len(weights), *share.as_integer_ratio()) for number, share in enumerate(shares)]
    chosen: list[int] = []
    for content in _contents(turn[groups], classes, weights):
        candidates = parts
        if (left := len(sizes) - len(chosen)) <= len(parts):
            empty = [part for part in parts if not part[1][-1]]
            candidates = empty if len(empty) >= left else parts
        squares, lowest = 0, None
        for _, _, square, _ in content:
            squares += square
        for number, held, top, bottom in candidates:
            cost = squares
            for kind, amount, _, _ in content:
                cost += amount * held[kind]
            cost = cost * bottom // top
            if lowest is None or cost < lowest:
                lowest, best, its_counts = cost, number, held
        chosen.append(best)
        for kind, _, _, twice in content:
            its_counts[kind] += twice
    return np.array(chosen, np.int64)[turn[groups]]


def _numbered(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each value's number among the distinct ones in sorted order, and how often each of those occurs."""
    return np.unique(values, return_inverse=True, return_counts=True)[1:]


def _contents(groups: np.ndarray, classes: np.ndarray, weights: list[int]) -> Iterator[list[tuple[int, int, int, int]]]:
    """What each group holds: for each of its classes, the class, its rows, and their weighted square and double."""
    width = len(weights)
    keys, amounts = np.unique(np.r_[groups * width + classes, groups * width + width - 1], return_counts=True)
    # Groups share their entries, as a million small objects would keep the garbage collector busy.
    distinct, numbers = np.unique(amounts * width + keys % width, return_inverse=True)
    pairs = (divmod(key, width) for key in distinct.tolist())
    entries = [(kind, amount, amount * amount * weights[kind], 2 * amount * weights[kind]) for amount, kind in pairs]
    listed = [entries[number] for number in numbers.tolist()]
    ends = np.flatnonzero(keys % width == width - 1) + 1
    return (listed[start:end] for start, end in itertools.pairwise([0, *ends.tolist()]))


def _turns(kinds: np.ndarray, counts: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """Each row's place among those of its kind, in the order of `lots`."""
    turn = np.empty(len(kinds), np.int64)
    turn[np.lexsort((lots, kinds))] = np.arange(len(kinds)) - np.repeat(counts.cumsum() - counts, counts)
    return turn


def _quota(share: Fraction, counts: np.ndarray, room: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """How many each class gives, by largest remainder with `lots` for ties."""
    quota, remainder = np.divmod(counts.astype(np.int64) * share.numerator, share.denominator)
    quota = np.minimum(quota, room)
    claims = np.lexsort((lots, -remainder))
    quota[claims[(quota < room)[claims]][: count_of(share, int(counts.sum())) - int(quota.sum())]] += 1
    return quota
