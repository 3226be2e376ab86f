"""Fit the classes or categories of a column, and number its rows by them."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from gpufeed.errors import DataError, suggest
from gpufeed.sources import faults
from gpufeed.sources.base import twins
from gpufeed.sources.tables.column import Labels, SheetColumn
from gpufeed.sources.tables.sheet import Sheet

#: The number of a value that the vocabulary lacks. A missing one is -1.
UNSEEN = -2
_NUMERAL = re.compile(r"[+-]?([0-9]{1,40}\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_LEADING_ZERO = re.compile(r"^[+-]?0[0-9]", re.MULTILINE)
#: What one writer adds to a whole number or to a date, and another does not.
_IDLE_END = re.compile(r"(?<=[0-9])([ T]00:00:00)?(\.0*)?$")


def categories(column: SheetColumn, known: Sequence[Any] | None) -> Labels:
    """The column as classes or categories, with the names and the order that the table gives them.

    `known` are those of the training data, if it is another table.
    """
    labels = names_if_trained_with(column, known).named_labels()
    if labels.declared:
        return replace(labels, spellings=labels.values)
    return with_leading_zeros(_in_declared_order(column) if column.orders else labels)


def names_if_trained_with(column: SheetColumn, known: Sequence[Any] | None) -> SheetColumn:
    """The column without its class names, if the training data had only their numbers."""
    return replace(column, classes=()) if column.classes and known and isinstance(known[0], int) else column


def with_leading_zeros(labels: Labels) -> Labels:
    """Codes such as 007 are names. They stay in the order of their numbers."""
    numbers = bool(labels.values) and not isinstance(labels.values[0], str)
    padded = numbers and _LEADING_ZERO.search("\n".join(labels.spellings))
    return replace(labels, values=labels.spellings) if padded else labels


def _in_declared_order(column: SheetColumn) -> Labels:
    """The longest of the column's `orders` counts, and the others must agree with it."""
    orders = [order.cast(column.cells.type) for order in column.orders]
    labels = replace(column, cells=pa.chunked_array([*orders, *column.cells.chunks])).labels()
    *heads, codes = np.split(labels.codes, np.cumsum([len(order) for order in orders]))
    listed = [[code for code in dict.fromkeys(own.tolist()) if code >= 0] for own in heads]
    order = max(listed, key=len)
    ranks = np.full(len(labels.values) + 1, -1)
    ranks[order] = np.arange(len(order))
    if len(order) < len(labels.values) or any((np.diff(ranks[own]) < 0).any() for own in listed):
        raise DataError(
            f"{column.origin.places.name}, column {column.name!r}: its parts do not agree on the order of its "
            "categories. Save them all with one list of categories."
        )
    values, spellings = ([names[code] for code in order] for names in (labels.values, labels.spellings))
    return replace(labels, values=values, codes=ranks[codes], spellings=spellings, declared=True)


def fit(labels: Labels, codes: np.ndarray, column: SheetColumn, sheet: Sheet) -> list[Any]:
    """The values that occur among `codes`. Those that the table declares keep their numbers even if some do not."""
    if labels.declared:
        return list(labels.values)
    present = np.flatnonzero(np.bincount(codes + 1, minlength=1)[1:])
    values = [labels.values[code] for code in present.tolist()]
    if alike := twins(values):
        sheet.warn(f"Column {column.name!r} has {alike}")
    return values


def renumber(labels: Labels, codes: np.ndarray, known: Sequence[Any]) -> np.ndarray:
    """`codes` as positions in `known`, matched by name."""
    position = {value: number for number, value in enumerate(known)}
    found = [position.get(value, UNSEEN) for value in labels.values]
    if UNSEEN in found:
        found = _matched_across_types(labels, found, known)
    return np.array([*found, -1], np.int64)[codes]


def _matched_across_types(labels: Labels, found: list[int], known: Sequence[Any]) -> list[int]:
    """`found`, with the names that another format, or a word in the same column, has given another type."""
    position = {str(name): number for number, name in enumerate(known)}
    pairs = zip(found, labels.spellings, strict=True)
    found = [position.get(spelling, UNSEEN) if number == UNSEEN else number for number, spelling in pairs]
    as_numbers = (
        labels.stored == "numbers"
        or not any(isinstance(name, str) for name in known)
        or (labels.stored == "untyped" and all(map(_NUMERAL.fullmatch, position)))
    )
    alike, taken = defaultdict(list), set(found)
    for number, name in enumerate(known):
        alike[_meaning(name, as_numbers)].append(number)
    for at, value in enumerate(labels.values):
        if found[at] == UNSEEN:
            candidates = alike[_meaning(value, as_numbers)]
            if len(candidates) == 1 and candidates[0] not in taken:
                found[at] = candidates[0]
    return found


def _meaning(name: Any, as_number: bool) -> Any:
    """What the ways to write one value have in common. Only `as_number` is 01 the same as 1."""
    text = _IDLE_END.sub("", unicodedata.normalize("NFC", str(name)), 1)
    if text.lower() in ("true", "false"):
        return text.lower()
    if not (as_number and _NUMERAL.fullmatch(text)):
        return text
    if text.lstrip("+-").isdigit():
        return int(text)
    with np.errstate(over="ignore"):
        return float(np.float32(text))  # one side may have been stored as that


def require_names(labels: Labels, known: Sequence[Any], column: SheetColumn) -> None:
    """Refuse the numbers of categories in place of their names. They would all pass for unseen."""
    numbered = labels.values and all(type(value) is int for value in labels.values)
    if numbered and known and not any(re.search("[0-9]", str(name)) or name in (True, False) for name in known):
        raise DataError(
            f"{column.origin.places.name}, column {column.name!r}: it holds numbers, such as {labels.values[0]}, but "
            f"the training data has names there, such as {known[0]!r}. Give it those names."
        )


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
