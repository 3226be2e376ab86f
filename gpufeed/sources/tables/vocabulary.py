"""Fit the classes or categories of a column, and number its rows by them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpufeed.errors import DataError, suggest
from gpufeed.sources import faults
from gpufeed.sources.base import twins
from gpufeed.sources.tables.column import Labels, SheetColumn
from gpufeed.sources.tables.sheet import Sheet

#: The number of a value that the vocabulary lacks. A missing one is -1.
UNSEEN = -2


def fit(labels: Labels, codes: np.ndarray, column: SheetColumn, sheet: Sheet) -> list[Any]:
    """The sorted values that occur among `codes`."""
    present = np.flatnonzero(np.bincount(codes + 1, minlength=1)[1:])
    values = [labels.values[code] for code in present.tolist()]
    if alike := twins(values):
        sheet.warn(f"Column {column.name!r} has {alike}")
    return values


def renumber(labels: Labels, codes: np.ndarray, known: Sequence[Any]) -> np.ndarray:
    """`codes` as positions in `known`. What one file holds as numbers, another with a word among them has as text."""
    position = {value: number for number, value in enumerate(known)}
    found = []
    for value, spelling in zip(labels.values, labels.spellings, strict=True):
        number = position.get(value, position.get(spelling, UNSEEN))
        if number == UNSEEN:
            with contextlib.suppress(ValueError):
                number = position.get(float(spelling), UNSEEN)
        found.append(number)
    return np.array([*found, -1], np.int64)[codes]


def unseen(what: str, value: Any, place: str, known: Sequence[Any], fix: str = "") -> DataError:
    return DataError(
        f"{place}: the {what} {value!r} does not occur in the training data. "
        f"Correct it, or add it to the training data{fix}. {suggest(value, known)}"
    )


def class_labels(
    labels: Labels, rows: np.ndarray, known: Sequence[Any] | None, column: SheetColumn, sheet: Sheet
) -> tuple[list[Any], np.ndarray]:
    """The classes, fitted on `rows` unless they are `known`, and the label of each of `rows`."""
    codes = labels.codes[rows]
    classes = fit(labels, codes, column, sheet) if known is None else list(known)
    numbers = renumber(labels, codes, classes)
    if len(new := np.flatnonzero(numbers == UNSEEN)):
        distinct, first, number = np.unique(codes[new], return_index=True, return_inverse=True)
        errors = (
            unseen(
                "class", labels.values[codes[at]], column.place(rows[at]), classes if count < faults.SUGGESTED else ()
            )
            for count, at in enumerate(np.sort(new[first]))
        )
        faults.report("annotation", map(str, errors))
        numbers[new] = len(classes) + number
        classes += [labels.values[code] for code in distinct]
    return classes, numbers
