"""One column of a table, read as numbers, as text or as labels."""

from __future__ import annotations

import functools
import math
import re
import reprlib
import unicodedata
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpufeed.errors import DataError
from gpufeed.sources.tables import numerals
from gpufeed.sources.tables.options import Reading, markers, numeric_markers
from gpufeed.sources.tables.places import Places

#: `mixed` is mostly numbers, with cells that cannot be read as such. `other` is dates, lists and the like.
Kind = Literal["whole", "fraction", "boolean", "text", "mixed", "empty", "other"]
_SAMPLE = 1000
_PLAIN_WHOLE = r"^(0|-?[1-9][0-9]{0,17})$"
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class Origin:
    """What the columns of one table share."""

    places: Places
    reading: Reading
    #: Whether the cells come from a text file, so that they have no type of their own.
    untyped: bool
    cells: list[pa.ChunkedArray]
    delimiter: str = ""
    #: The decimal mark of the training data.
    trained_mark: str | None = None

    @functools.cached_property
    def decimal(self) -> str | None:
        """The mark that is set, or else the training data's, unless this table shows signs of another."""
        trained = self.trained_mark
        if self.reading.decimal or trained is None:
            return self.reading.decimal
        return None if trained == self.delimiter or self.shows("." if trained == "," else ",") else trained

    @functools.cached_property
    def decimal_marks(self) -> set[str]:
        """The marks that the table shows. Failing those, the training data's."""
        return {mark for mark in ".," if self.shows(mark)} or set(self.trained_mark or "")

    def shows(self, mark: str) -> bool:
        parsed = mark == "." and self.untyped and any(pa.types.is_floating(cells.type) for cells in self.cells)
        return parsed or any(numerals.starts_with_decimals(cells, mark) for cells in self.cells if is_text(cells.type))

    def fitted_mark(self) -> str | None:
        """A point goes without saying where commas separate the cells."""
        if self.reading.decimal or self.trained_mark:
            return self.trained_mark or self.reading.decimal
        marks = self.decimal_marks if self.untyped else set()
        return min(marks) if len(marks) == 1 and (marks, self.delimiter) != ({"."}, ",") else None


@dataclass(frozen=True, eq=False)
class Labels:
    """The distinct values of a column in sorted order, and each row's number among them: -1 where it is missing."""

    values: list[Any]
    codes: np.ndarray
    #: How the file writes each value.
    spellings: list[str]
    #: How the table holds them. Typed `numbers` have lost any leading zeros, and an `untyped` file may have.
    stored: Literal["numbers", "text", "untyped"] = "untyped"
    #: Whether the table itself lists the values. They are then in its order, and some may not occur.
    declared: bool = False


@dataclass(eq=False)
class SheetColumn:
    name: str
    cells: pa.ChunkedArray
    origin: Origin
    #: True for the row labels that pandas writes, which are never a feature unless asked for.
    is_index: bool = False
    #: The names that the table's metadata gives its numbers, or those in its lists.
    classes: tuple[str, ...] = ()
    #: For an ordered category: the values in their order, as each part of the table lists them.
    orders: tuple[pa.Array, ...] = ()
    #: True for a Hive partition, whose values are in the folders' names.
    in_folders: bool = False
    #: If it holds files: where their bytes are, in each of the table's parts. The cells are then their paths.
    embedded: tuple[Any, ...] = ()
    #: Set once `numbers` has read decimal commas in it.
    decimal_comma: bool = False
    #: Set once `numbers` has read points as decimal that may group thousands.
    doubt: str | None = None

    @property
    def holds(self) -> str:
        return "embedded files" if self.embedded else str(self.cells.type)

    def place(self, position: int) -> str:
        return f"{self.origin.places(int(position))}, column {self.name!r}"

    def error(self, position: int, problem: str) -> DataError:
        """An error about one cell. `problem` goes on from its value."""
        value = self.cells[int(position)].as_py()
        shown = (
            reprlib.repr(value) if isinstance(value, list) else repr(value[:60] if isinstance(value, str) else value)
        )
        return DataError(f"{self.place(position)}: {shown} {problem}")

    @functools.cached_property
    def kind(self) -> Kind:
        text = is_text(self.cells.type)
        if self.embedded or (not text and not is_numeric(self.cells.type)):
            return "other"
        if text and len(self.cells) > _SAMPLE and replace(self, cells=self.cells[:_SAMPLE]).kind == "text":
            return "text"
        if pa.types.is_boolean(self.cells.type) or (text and numerals.are_booleans(self.text())):
            return "boolean"
        try:
            values = self._parsed()
        except numerals.NotANumber:
            share = pc.mean(pc.match_substring_regex(self.text(), numerals.NUMBER_LIKE)).as_py()
            return "mixed" if share >= 0.5 else "text"
        values = values[~np.isnan(values)]
        return "empty" if not len(values) else "whole" if (values == np.floor(values)).all() else "fraction"

    def numbers(self, if_text: str = "") -> np.ndarray:
        """float64 that float32 can hold, NaN where missing. `if_text` is the fix for a column of something else."""
        if self.embedded or (not is_text(self.cells.type) and not is_numeric(self.cells.type)):
            raise DataError(
                f"{self.origin.places.name}, column {self.name!r}: it holds {self.holds}, not numbers. "
                f"{if_text or 'Convert it.'}"
            )
        try:
            values = self._parsed()
        except numerals.NotANumber as bad:
            wordy = if_text and self.kind == "text"
            raise self.error(bad.position, f"is text, not a number. {if_text}" if wordy else bad.problem) from None
        if self.classes:
            values = np.where(values == -1, np.nan, values)  # there, it is no class
        if np.fmax.reduce(values) > _LARGEST or np.fmin.reduce(values) < -_LARGEST:
            raise self.error(
                int((np.abs(values) > _LARGEST).argmax()),
                "is not a finite float32. Correct it or, if it marks a missing value, add it to `na_values`.",
            )
        return values

    def text(self) -> pa.ChunkedArray:
        """The cells as trimmed strings, null where missing."""
        cells = self.cells
        if self.embedded:
            raise DataError(
                f"{self.origin.places.name}, column {self.name!r}: it holds embedded files, which only the `file` of "
                "an `image_table` can. Leave it out, or save them as files and name those."
            )
        if pa.types.is_floating(cells.type):
            cells = self.without_markers()
        try:
            cells = pc.utf8_trim_whitespace(cells if is_text(cells.type) else pc.cast(cells, pa.string()))
        except pa.ArrowException:
            raise DataError(
                f"{self.origin.places.name}, column {self.name!r}: it holds {cells.type}, which is neither text "
                "nor numbers. Convert it, or leave it out."
            ) from None
        missing = pa.array(markers(self.origin.reading, self.origin.untyped), cells.type)
        return pc.if_else(pc.is_in(cells, missing), None, cells)

    def without_markers(self) -> pa.ChunkedArray:
        """A column of floats as float64, null where missing."""
        return pa.chunked_array([pa.array(self._parsed(), from_pandas=True)])

    def distinct(self) -> tuple[list[str], np.ndarray]:
        """The distinct strings in order of appearance, and each row's number among them, or -1."""
        found, codes = self._distinct()
        return found.to_pylist(), codes

    def _distinct(self) -> tuple[pa.Array, np.ndarray]:
        cells = self.cells if is_text(self.cells.type) and not self.embedded else self.text()
        raw, codes = _encoded(cells)
        trimmed = replace(self, cells=pa.chunked_array([raw])).text()
        if trimmed.equals(pa.chunked_array([raw])):
            return raw, codes
        found, numbers = _encoded(trimmed)
        return found, np.append(numbers, -1)[codes]

    def labels(self) -> Labels:
        """The column's values in sorted order. Numbers sort as numbers, and `1` and `1.0` are the same."""
        names, codes = self._distinct()
        if self.origin.untyped:
            stored: Literal["numbers", "text", "untyped"] = "untyped"
        else:
            stored = "numbers" if is_numeric(self.cells.type) else "text"
        is_plain_text = not self.origin.untyped and is_text(self.cells.type)
        # Ids come by the million, so Arrow sorts those that need no second look.
        if not is_plain_text and pc.all(pc.match_substring_regex(names, _PLAIN_WHOLE)).as_py():
            if not np.isin((numbers := names.cast(pa.int64())).to_numpy(), numeric_markers(self.origin.reading)).any():
                return replace(_sorted_by_arrow(numbers, codes, names), stored=stored)
        elif (is_plain_text or self.kind == "text") and pc.all(pc.string_is_ascii(names)).as_py():
            return replace(_sorted_by_arrow(names, codes, names), stored=stored)
        spellings = [unicodedata.normalize("NFC", spelling) for spelling in names.to_pylist()]
        values = spellings if is_plain_text else self._typed(spellings, codes)
        return replace(sorted_labels(values, codes, spellings), stored=stored)

    def named_labels(self) -> Labels:
        """As `labels`, but with the names and the order of the table's own `classes`. There, -1 is no class."""
        if not self.classes or not pa.types.is_integer(self.cells.type):
            return self.labels()
        codes = pc.fill_null(self.cells.cast(pa.int64(), safe=False), -1).to_numpy()
        if (wrong := (codes < -1) | (codes >= len(self.classes))).any():
            raise self.error(wrong.argmax(), self.not_a_class)
        return Labels(list(self.classes), codes, list(map(str, range(len(self.classes)))), "text", declared=True)

    @property
    def not_a_class(self) -> str:
        return f"is not among the {len(self.classes):,} classes that the table's metadata names. Correct it."

    def _typed(self, spellings: list[str], codes: np.ndarray) -> list[Any]:
        if all(spelling.lower() in numerals.BOOLEANS for spelling in spellings):
            return [numerals.BOOLEANS[spelling.lower()] for spelling in spellings]
        if self.kind not in ("whole", "fraction") or "None" in spellings:
            return spellings
        numbers = np.empty(len(spellings) + 1)
        numbers[codes] = self._parsed()
        values = [
            None if not math.isfinite(number) else int(text) if re.fullmatch("-?[0-9]{1,40}", text) else tidy(number)
            for text, number in zip(spellings, numbers.tolist(), strict=False)
        ]
        # Codes such as 01 and 001, or 1.1 and 1.10, name different things.
        plain = {
            re.sub(r"[.,]0*$", "", text) for text, value in zip(spellings, values, strict=True) if value is not None
        }
        return values if len(plain) == len(set(values) - {None}) and not np.isinf(numbers[:-1]).any() else spellings

    def _parsed(self) -> np.ndarray:
        origin = self.origin
        if is_text(self.cells.type):
            values, mark, doubt = numerals.parse(
                self.cells, self.text, origin.decimal, lambda: origin.decimal_marks, origin.delimiter
            )
            self.decimal_comma = mark == ","
            self.doubt = None if doubt is None else str(self.error(doubt.position, doubt.problem))
        else:
            values = numerals.to_floats(self.cells)
        for marker in numeric_markers(origin.reading):
            values = np.where(np.isin(values, numerals.stored_forms(marker, self.cells.type)), np.nan, values)
        return values


def sorted_labels(values: list[Any], codes: np.ndarray, spellings: list[str]) -> Labels:
    """Sort and merge `values`, which `codes` index. None counts as missing."""
    ordered = sorted(set(values) - {None})
    rank = {value: number for number, value in enumerate(ordered)}
    spelling_of = dict(zip(values, spellings, strict=True))
    renumbered = np.array([*(rank.get(value, -1) for value in values), -1], np.int64)
    return Labels(ordered, renumbered[codes], [spelling_of[value] for value in ordered])


def _sorted_by_arrow(values: pa.Array, codes: np.ndarray, spellings: pa.Array) -> Labels:
    """As `sorted_labels`, for values that are all different."""
    order = pc.sort_indices(values).to_numpy()
    ranks = np.full(len(order) + 1, -1)
    ranks[order] = np.arange(len(order))
    ordered, spelled = (one.take(order).to_numpy(zero_copy_only=False).tolist() for one in (values, spellings))
    return Labels(ordered, ranks[codes], spelled)


def _encoded(cells: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """The distinct cells in order of appearance, and each cell's number among them, or -1."""
    encoded = pc.dictionary_encode(cells).combine_chunks()
    return encoded.dictionary, pc.fill_null(encoded.indices, -1).to_numpy()


def tidy(number: float) -> float:
    return int(number) if number.is_integer() else number


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_numeric(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null
    return any(test(kind) for test in tests)
