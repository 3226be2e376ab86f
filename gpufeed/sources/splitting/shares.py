"""Deal rows out to splits: at random, from the end, in whole groups or in folds.

Users compare results across years, so the members of a split must never change. Everything here is whole-number
arithmetic on our own `scramble`, and no constant or rule of rounding may be altered.

Each function gives every row's part, by number. With `shares`, the part after the last is what they leave.
"""

from __future__ import annotations

from collections.abc import Sequence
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


def from_the_end(shares: Sequence[Fraction], series: np.ndarray) -> np.ndarray:
    """The end of each series, where the last share has the very last rows."""
    _, numbers, counts = np.unique(series, return_inverse=True, return_counts=True)
    turn = _turns(numbers, counts, -np.arange(len(series)))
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
    """Each group, the largest first, joins the part that is furthest behind in its classes and in all."""
    shares = [*shares, 1 - sum(shares, Fraction(0))]
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    _, classes, counts = np.unique(strata, return_inverse=True, return_counts=True)
    pairs, amounts = np.unique(groups * len(counts) + classes, return_counts=True)
    # The last class stands for all rows, and weighs as much as the others together.
    contents: list[list[tuple[int, int]]] = [[(len(counts), size)] for size in sizes.tolist()]
    for pair, amount in zip(pairs.tolist(), amounts.tolist(), strict=True):
        contents[pair // len(counts)].append((pair % len(counts), amount))
    weights = [*(2**62 // count for count in counts.tolist()), 2**62 * len(counts) // len(strata)]
    held, ratios = [[0] * len(weights) for _ in shares], [share.as_integer_ratio() for share in shares]

    parts, order = np.empty(len(sizes), np.int64), np.lexsort((scramble(_GROUP_KEY, np.arange(len(sizes))), -sizes))
    for left, group in zip(range(len(order), 0, -1), order.tolist(), strict=True):
        costs = [
            sum(amount * (2 * own[kind] + amount) * weights[kind] for kind, amount in contents[group]) * bottom // top
            for own, (top, bottom) in zip(held, ratios, strict=True)
        ]
        empty = [part for part, own in enumerate(held) if not own[-1]]
        parts[group] = part = min(empty if len(empty) >= left else range(len(held)), key=costs.__getitem__)
        for kind, amount in contents[group]:
            held[part][kind] += amount
    return parts[groups]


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
