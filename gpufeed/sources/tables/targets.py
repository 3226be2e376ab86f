"""Encode a table's target columns: a class, floats, or several labels a row."""

from __future__ import annotations

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpufeed.errors import ConfigError
from gpufeed.sources.tables import limits, vocabulary
from gpufeed.sources.tables.column import Labels, SheetColumn, sorted_labels
from gpufeed.sources.tables.missing import Gap, gaps_in
from gpufeed.sources.tables.sheet import Sheet, listing


@dataclass(frozen=True, eq=False)
class Encoded:
    #: int64 (N,) for a class, and otherwise float32 (N, K).
    values: np.ndarray
    classes: tuple[Any, ...]
    fitted: dict[str, Any]


class Target:
    """The target columns, read but not yet fitted."""

    def __init__(
        self,
        sheet: Sheet,
        columns: list[SheetColumn],
        kind: str | None,
        separator: str | None,
        fitted: Mapping[str, Any],
    ) -> None:
        self.sheet, self.columns, self.fitted, self.separator = sheet, columns, fitted, separator
        self.kind = kind or fitted.get("target_type") or _default_kind(sheet, columns)
        #: For a class: the labels, which a split is stratified by.
        self.labels: Labels | None = None
        self.gaps: list[Gap] = []
        self._numbers: np.ndarray | None = None
        if self.kind == "class":
            if len(columns) > 1:
                raise ConfigError(
                    "A `class` target is one column. For several, set `target_type` to float or multi_label.",
                    key="target_type",
                )
            self.labels = columns[0].labels()
            self.gaps = gaps_in([(columns[0], self.labels.codes < 0)])
        elif self.kind == "float" or len(columns) > 1:
            numbers = [column.numbers("For classes, give one column and `target_type: class`.") for column in columns]
            for column, values in zip(columns, numbers, strict=True):
                if self.kind == "multi_label" and (wrong := (values != 0) & (values != 1) & ~np.isnan(values)).any():
                    raise column.error(wrong.argmax(), "is neither 0 nor 1. Correct it, or set `target_type` to float.")
            self.gaps = gaps_in((column, np.isnan(values)) for column, values in zip(columns, numbers, strict=True))
            self._numbers = np.stack(numbers, axis=1, dtype=np.float32)

    def strata(self, rows: np.ndarray) -> np.ndarray | None:
        """The classes of `rows`, numbered alike in every split."""
        return None if self.labels is None else self.labels.codes[rows]

    def encode(self, rows: np.ndarray) -> Encoded:
        """The targets of `rows`, fitted on them unless they were fitted before."""
        known = self.fitted.get("classes")
        if self.labels is not None:
            classes, values = vocabulary.class_labels(self.labels, rows, known, self.columns[0], self.sheet)
        elif self._numbers is None:
            classes, values = self._listed(rows, known)
        else:
            classes = [column.name for column in self.columns] if self.kind == "multi_label" else []
            values = self._numbers[rows]
        fitted = {"target_type": self.kind, "classes": classes, "separator": self.separator}
        return Encoded(values, tuple(classes), {key: value for key, value in fitted.items() if value})

    def _listed(self, rows: np.ndarray, known: list[Any] | None) -> tuple[list[Any], np.ndarray]:
        """Multi-hot rows from cells that list their labels."""
        column = self.columns[0]
        cells, codes = column.distinct()
        separator = self.separator or self.fitted.get("separator")
        if separator is None:
            separator = next((mark for mark in "|;," if any(mark in cell for cell in cells)), " ")
            self.sheet.remarks.append(f"The labels in {column.name!r} are separated by {separator!r} (`separator`).")
        self.separator = separator
        lists = [_names(cell, separator) for cell in cells]
        owners = np.repeat(np.arange(len(lists)), [len(names) for names in lists])
        names = [name for entry in lists for name in entry]
        numeric = all(name.isascii() and name.isdigit() and len(name) < 19 for name in names)
        labels = sorted_labels([int(name) if numeric else name for name in names], np.arange(len(names)), names)
        used = np.isin(owners, codes[rows])
        owners, found = owners[used], labels.codes[used]
        classes = vocabulary.fit(labels, found, column, self.sheet) if known is None else list(known)
        numbers = vocabulary.renumber(labels, found, classes)
        if (numbers == vocabulary.UNSEEN).any():
            at = (numbers == vocabulary.UNSEEN).argmax()
            row = rows[(codes[rows] == owners[at]).argmax()]
            raise vocabulary.unseen("class", labels.values[found[at]], column.place(row), classes)
        what = f"{self.sheet.name}: {len(rows):,} rows of {len(classes):,} labels"
        limits.check_memory(4 * (len(rows) + len(cells)) * len(classes), what, "Check `target` and `separator`.")
        hot = np.zeros((len(cells) + 1, len(classes)), np.float32)  # the last row is for an empty cell
        hot[owners, numbers] = 1
        return classes, hot[codes[rows]]


def _names(cell: str, separator: str) -> list[str]:
    quotes = ""
    if cell.startswith("[") and cell.endswith("]"):  # a Python list, as pandas writes one
        cell, quotes, separator = cell[1:-1], "'\"", ","
    names = (name.strip().strip(quotes) for name in cell.split(None if separator == " " else separator))
    return [unicodedata.normalize("NFC", name) for name in names if name]


def _default_kind(sheet: Sheet, columns: list[SheetColumn]) -> str:
    kinds = {column.kind for column in columns}
    for column in columns:
        if column.kind == "mixed":
            column.numbers()  # one stray word must not turn a regression into a thousand classes
    if len(columns) == 1 and kinds <= {"text", "boolean", "other"}:
        kind = "class"
    elif "whole" in kinds and kinds <= {"whole", "boolean", "empty"}:
        choices = "class or float" if len(columns) == 1 else "float or multi_label"
        raise ConfigError(
            f"{sheet.name}: the target {listing([column.name for column in columns])} holds whole numbers, which "
            f"could be classes or quantities. Set `target_type` to {choices}.",
            key="target",
        )
    else:
        kind = "float"
    sheet.remarks.append(f"The target is read as {kind} (`target_type`).")
    return kind
