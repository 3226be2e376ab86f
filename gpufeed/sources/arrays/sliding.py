"""Sliding windows over the rows of an array, as a view that stores no row twice."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from gpufeed.errors import ConfigError, DataError
from gpufeed.sources.base import Split, whole
from gpufeed.sources.splitting.splits import HeldOut, holdouts_of


def windowed(array: np.ndarray | torch.Tensor, window: int, count: int) -> np.ndarray | torch.Tensor:
    """A view of shape (count, window, ...) whose entry i is `array[i : i + window]`."""
    if count + window - 1 > len(array):
        raise DataError(f"{len(array):,} rows are too few for {count:,} windows of {window:,}.", key="window")
    shape = (count, window, *array.shape[1:])
    if isinstance(array, torch.Tensor):
        return array.as_strided(shape, (array.stride(0), *array.stride()))
    return np.lib.stride_tricks.as_strided(array, shape, (array.strides[0], *array.strides))


def unbroken(positions: np.ndarray, span: int, name: str, stride: int = 1) -> np.ndarray:
    """Where in the sorted `positions` a run of `span` consecutive ones starts. `stride` counts from each gap."""
    count = max(len(positions) - span + 1, 0)
    starts = np.flatnonzero(positions[span - 1 :] - positions[:count] == span - 1) if count else positions[:0]
    if not len(starts):
        raise DataError(
            f"{name}: a sample needs {span:,} consecutive rows, and its {len(positions):,} usable rows have no such "
            "run. Lower `window` or `horizon`.",
            key="window",
        )
    if stride == 1:
        return starts
    firsts = np.flatnonzero(np.diff(positions, prepend=positions[0]) != 1)
    return starts[(starts - firsts[np.searchsorted(firsts, starts, "right") - 1]) % stride == 0]


def refuse_random(split: Split, length: int) -> None:
    """A random share of the rows would leave no runs, and one of the windows would leak."""
    holdouts = holdouts_of(split).values()
    in_runs = all(own.where or own.last or own.group is not None for own in holdouts)
    if not (in_runs if holdouts else split(length, None) is None):
        raise ConfigError(
            "`window` cannot be combined with a random `fraction` or `fold`: neighbouring windows share rows, so the "
            "held-out ones would be trained on. Give the split a `fraction` with `last: true`, a `group` or a `where`.",
            key="window",
        )


def over_windows(split: Split, length: int, series: Mapping[str, np.ndarray]) -> Split:
    """From a split of `length` rows, that of the windows which lie wholly in it, and in one run of each of `series`.

    `series` has a value for each row, by what a message calls them.
    """
    refuse_random(split, length)
    members = split(length, None)
    if members is None and not series:
        return whole
    rows = np.arange(length) if members is None else members
    name = name_of(split, "The source") + "".join(f", within one of {what}" for what in series)
    positions = rows + runs_of(series.values(), length)[rows]

    def starts(count: int, labels: np.ndarray | None) -> np.ndarray:
        return rows[unbroken(positions, length - count + 1, name)]

    return starts


def runs_of(series: Iterable[np.ndarray], length: int) -> np.ndarray:
    """For each row, the number of its run of consecutive rows, in which none of the `series` changes its value."""
    changes = np.zeros(length, bool)
    for values in series:
        changes[1:] |= values[1:] != values[:-1]
    return np.cumsum(changes)


def name_of(split: Split, source: str) -> str:
    return f"{source}, split {split.name!r}" if isinstance(split, HeldOut) else source
