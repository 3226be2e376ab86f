"""Encode a table's target columns: a class, floats, or several labels a row."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpufeed.errors import ConfigError
from gpufeed.sources.tables import limits, lists, vocabulary
from gpufeed.sources.tables.column import Labels, SheetColumn, sorted_labels
from gpufeed.sources.tables.missing import Gap, gaps_in
from gpufeed.sources.tables.options import NoTarget, name_key
from gpufeed.sources.tables.precision import Numbers, exact_values
from gpufeed.sources.tables.sheet import Sheet, listing


@dataclass(frozen=True, eq=False)
class Encoded:
    #: int64 (N,) for a class, and otherwise float32 (N, K).
    column: Numbers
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
        self.sheet, self.fitted, self.separator = sheet, fitted, separator
        columns = [vocabulary.names_if_trained_with(column, fitted.get("classes")) for column in columns]
        self.kind = kind or fitted.get("target_type") or _default_kind(sheet, columns)
        if self.kind != fitted.get("target_type", self.kind):
            raise ConfigError(
                f"`target_type` is {kind} here, but {fitted['target_type']} in the training data. Give both the same.",
                key="target_type",
            )
        if self.kind == "float" or (
            self.kind == "multi_label" and (len(columns) > 1 or self._is_multi_hot(columns[0]))
        ):
            columns = [part for column in columns for part in lists.spread(column)]
        self.columns = columns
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
            self.labels = vocabulary.categories(columns[0], fitted.get("classes"))
            if columns[0].classes and (self.labels.codes < 0).all():
                raise NoTarget(
                    f"{sheet.name}: every {columns[0].name!r} is -1 or empty, so the labels are withheld. Set `target` "
                    "to null for this data.",
                    key="target",
                )
            self.gaps = gaps_in([(columns[0], self.labels.codes < 0)])
        elif self.kind == "float" or len(columns) > 1:
            numbers = [column.numbers("For classes, give one column and `target_type: class`.") for column in columns]
            for column, values in zip(columns, numbers, strict=True):
                if self.kind == "multi_label" and (wrong := (values != 0) & (values != 1) & ~np.isnan(values)).any():
                    raise column.error(wrong.argmax(), "is neither 0 nor 1. Correct it, or set `target_type` to float.")
            self.gaps = gaps_in((column, np.isnan(values)) for column, values in zip(columns, numbers, strict=True))
            self._numbers = np.stack(numbers, axis=1, dtype=np.float32)
        else:
            self._lists = lists.distinct_lists(columns[0])
            self.gaps = gaps_in([(columns[0], self._lists[1] < 0)])

    def _is_multi_hot(self, column: SheetColumn) -> bool:
        known = self.fitted.get("classes")
        return not column.classes and lists.is_multi_hot(column) if known is None else str(known[0]).endswith("[0]")

    def strata(self, rows: np.ndarray) -> np.ndarray | None:
        """The classes of `rows`, numbered alike in every split."""
        return None if self.labels is None else self.labels.codes[rows]

    def encode(self, rows: np.ndarray, all_rows: np.ndarray) -> Encoded:
        """The targets of `rows`. Unless they were fitted before, the classes are those of `all_rows`.

        Those are the rows of all the splits of this table, so that every fold gives a model the same classes.
        """
        known, exact = self.fitted.get("classes"), {}
        if self.labels is not None:
            if known is None:
                known = vocabulary.fit(self.labels, self.labels.codes[all_rows], self.columns[0], self.sheet)
                self._warn_of_held_out(self.labels.values, self.labels.codes[rows], self.labels.codes[all_rows])
            classes, values = vocabulary.class_labels(self.labels, rows, known, self.columns[0], self.sheet)
        elif self._numbers is None:
            classes, values = self._listed(rows, all_rows, known)
        else:
            names = self._names_like(self.fitted.get("targets", known if self.kind == "multi_label" else None))
            classes, values = names if self.kind == "multi_label" else [], self._numbers[rows]
            exact = self._exact(rows, values, names)
        if not self.fitted and values.dtype.kind == "f" and np.isnan(values).all():  # also a list without any label
            self.sheet.warn(f"The target {self.columns[0].name!r} has no values. Check the file, or remove `target`.")
        targets = names if self.kind == "float" else None
        fitted = {"target_type": self.kind, "classes": classes, "separator": self.separator, "targets": targets}
        column = Numbers(values, never_changes=True, names=tuple(targets or ()), exact=exact)
        return Encoded(column, tuple(classes), {key: value for key, value in fitted.items() if value})

    def _exact(self, rows: np.ndarray, values: np.ndarray, names: list[Any]) -> dict[int, np.ndarray]:
        statistics = self.fitted.get("standardize", {}).get("target", {}) if self.fitted else None
        found = (
            exact_values(column, rows, values[:, at], names[at], statistics) for at, column in enumerate(self.columns)
        )
        return {at: exact for at, exact in enumerate(found) if exact is not None}

    def _warn_of_held_out(self, names: list[Any], trained: np.ndarray, everywhere: np.ndarray) -> None:
        counts = [np.bincount(codes, minlength=len(names)) for codes in (trained, everywhere)]
        if absent := [names[code] for code in np.flatnonzero((counts[0] == 0) & (counts[1] > 0))]:
            self.sheet.warn(f"All rows of the classes {listing(absent)} are held out, so training never sees them.")

    def _names_like(self, trained: list[Any] | None) -> list[Any]:
        """The columns' names. One column may have another name than in the training data, but several are matched."""
        names = [column.name for column in self.columns]
        if (
            trained is not None
            and len(names) + len(trained) > 2
            and [*map(name_key, names)] != [*map(name_key, trained)]
        ):
            raise ConfigError(
                f"`target` is {listing(names)} here, but {listing(trained)} in the training data. "
                "Give both the same columns, in the same order.",
                key="target",
            )
        return list(trained or names)

    def _listed(self, rows: np.ndarray, all_rows: np.ndarray, known: list[Any] | None) -> tuple[list[Any], np.ndarray]:
        """Multi-hot rows from cells that list their labels."""
        column = self.columns[0]
        cells, codes = self._lists
        texts = [cell for cell in cells if isinstance(cell, str)]
        separator = self.separator or self.fitted.get("separator")
        if separator is None and texts:
            separator = next((mark for mark in "|;," if any(mark in text for text in texts)), " ")
            self.sheet.remarks.append(f"The labels in {column.name!r} are separated by {separator!r} (`separator`).")
        self.separator = separator
        entries = [_names(cell, separator) for cell in cells]
        owners = np.repeat(np.arange(len(entries)), [len(names) for names in entries])
        names = [name for entry in entries for name in entry]
        labels = _as_labels(names)
        if column.classes:
            for code in (code for code, value in enumerate(labels.values) if value not in range(len(column.classes))):
                raise column.error((codes == owners[labels.codes == code][0]).argmax(), column.not_a_class)
            named = [column.classes[value] for value in labels.values]
            labels = replace(labels, values=named, spellings=named, stored="text")
        used = np.isin(owners, codes[rows])
        if known is None:
            everywhere = labels.codes[np.isin(owners, codes[all_rows])]
            known = list(column.classes) or vocabulary.fit(labels, everywhere, column, self.sheet)
            self._warn_of_held_out(labels.values, labels.codes[used], everywhere)
        owners, found, classes = owners[used], labels.codes[used], list(known)
        numbers = vocabulary.renumber(labels, found, classes)
        if (numbers == vocabulary.UNSEEN).any():
            at = (numbers == vocabulary.UNSEEN).argmax()
            row = rows[(codes[rows] == owners[at]).argmax()]
            raise vocabulary.unseen("class", labels.values[found[at]], column.place(row), classes)
        what = f"{self.sheet.name}: {len(rows):,} rows of {len(classes):,} labels"
        limits.check_memory(4 * (len(rows) + len(cells)) * len(classes), what, "Check `target` and `separator`.")
        hot = np.zeros((len(cells) + 1, len(classes)), np.float32)
        hot[owners, numbers] = 1
        hot[-1] = np.nan  # for a missing cell
        return classes, hot[codes[rows]]


def _as_labels(names: list[str]) -> Labels:
    """Whole numbers sort as numbers, unless some differ only in their leading zeros."""
    values: list[Any] = names
    if all(re.fullmatch(r"-?[0-9]{1,18}(\.0?)?", name) for name in names):
        digits = [name.partition(".")[0] for name in names]
        numbers = list(map(int, digits))
        values = numbers if len(set(numbers)) == len(set(digits)) else names
    return vocabulary.with_leading_zeros(sorted_labels(values, np.arange(len(names)), names))


def _names(cell: list[str] | str, separator: str | None) -> list[str]:
    names = cell.split(None if separator == " " else separator) if isinstance(cell, str) else cell
    return [unicodedata.normalize("NFC", name.strip()) for name in names if name.strip()]


def _default_kind(sheet: Sheet, columns: list[SheetColumn]) -> str:
    if len(columns) == 1 and columns[0].classes:
        return "multi_label" if lists.is_list(columns[0].cells.type) else "class"
    kinds = {column.kind for column in columns}
    if len(columns) == 1 and (lists.is_list(columns[0].cells.type) or _starts_with_list(columns[0])):
        return _kind_of_lists(sheet, columns[0])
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


def _starts_with_list(column: SheetColumn) -> bool:
    cells = column.text()[:100].drop_null().to_pylist() if column.kind == "text" else []
    return bool(cells) and all(isinstance(lists.parse(cell), list) for cell in cells)


def _kind_of_lists(sheet: Sheet, column: SheetColumn) -> str:
    """Text in brackets may name a class, as the bin `[0, 10]` does."""
    if not lists.is_list(column.cells.type):
        sheet.warn(
            f"Each different list in {column.name!r} counts as one class. Set `target_type` to multi_label for lists "
            "of labels, to float for vectors, or to class."
        )
        return "class"
    fractions = any(word in str(column.cells.type) for word in ("float", "double", "decimal"))
    if lists.holds_numbers(column) and not fractions:
        raise ConfigError(
            f"{sheet.name}: the target {column.name!r} holds lists of whole numbers, which could be labels or "
            "quantities. Set `target_type` to multi_label or float.",
            key="target",
        )
    kind = "float" if lists.holds_numbers(column) else "multi_label"
    sheet.remarks.append(f"The target is read as {kind} (`target_type`).")
    return kind
