"""Encode a table's feature columns as one float32 matrix, and one of indices for embeddings."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gpufeed.errors import ConfigError, DataError
from gpufeed.sources.tables import limits, vocabulary
from gpufeed.sources.tables.column import Labels, SheetColumn
from gpufeed.sources.tables.missing import gaps_in
from gpufeed.sources.tables.precision import Numbers, exact_values
from gpufeed.sources.tables.sheet import Sheet, listing

_IF_TEXT = "Name the column in `categorical` to encode it, or in `drop` to leave it out."
_BLOCK_ROWS = 4096
_EXACT_UP_TO = 2**24
_MOST_ERRORS = 10


@dataclass(frozen=True, eq=False)
class Matrix:
    #: `features` and `categories`, unless one would be empty.
    fields: dict[str, Numbers]
    fitted: dict[str, Any]


class Features:
    """The feature columns, read but not yet fitted. `columns` maps the name that each was fitted under to it.

    `fitted` is that of the training data, unless this table is that data.
    """

    def __init__(
        self,
        sheet: Sheet,
        columns: dict[str, SheetColumn],
        encodings: Mapping[SheetColumn, str],
        missing: str | float,
        fitted: Mapping[str, Any] | None,
    ) -> None:
        self.sheet, self.columns, self.encodings, self.missing, self.fitted = sheet, columns, encodings, missing, fitted
        self._rounded: set[str] = set()
        # One large allocation goes back to the system when it is freed. The C heap would keep one a column.
        staging = np.empty((len(columns), len(sheet)), np.float32)
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            jobs = [pool.submit(self._read, *pair) for pair in zip(columns, staging, strict=True)]
        if errors := [str(error) for job in jobs if isinstance(error := job.exception(), DataError)]:
            more = [f"In all, {len(errors):,} columns cannot be read."] * (len(errors) > _MOST_ERRORS)
            raise DataError("\n".join(errors[:_MOST_ERRORS] + more))
        read = [job.result() for job in jobs]
        self._values = {name: values for name, (values, _) in zip(columns, read, strict=True)}
        masks = zip(columns.values(), read, strict=True)
        self.gaps = gaps_in((column, mask) for column, (_, mask) in masks if mask is not None)
        if self._rounded:
            sheet.remarks.append(f"float32 rounds the large whole numbers in {listing(sorted(self._rounded))}.")

    def _read(self, name: str, values: np.ndarray) -> tuple[np.ndarray | Labels, np.ndarray | None]:
        """The column's categories, or its numbers in `values`, and a mask of its gaps if it has any."""
        column = self.columns[name]
        if column in self.encodings:
            labels = vocabulary.categories(column, (self.fitted or {}).get("categories", {}).get(name))
            has_index = self.encodings[column] == "embedding" and self.missing != "drop"
            return labels, None if has_index else labels.codes < 0
        values[:] = exact = column.numbers(_IF_TEXT)
        if np.fmax.reduce(values) >= _EXACT_UP_TO and not (exact % 1 > 0).any() and (np.abs(values - exact) > 0).any():
            self._rounded.add(column.name)
        mask = np.isnan(values)
        return values, mask if mask.any() else None

    def encode(self, rows: np.ndarray, ignore_unseen: bool) -> Matrix:
        """The features of `rows`, with categories and fill values fitted on them unless they were before."""
        fitted = self.fitted
        statistics = None if fitted is None else fitted.get("standardize", {})
        is_all = len(rows) == len(self.sheet) and bool((rows[1:] > rows[:-1]).all())
        taken = slice(None) if is_all else rows
        gappy = {column for column, _ in self.gaps}
        categories: dict[str, list[Any]] = {}
        fills: dict[str, float] = {}
        plain: dict[int, np.ndarray] = {}
        exact: dict[int, np.ndarray] = {}
        hot: dict[int, np.ndarray] = {}
        embedded: dict[str, np.ndarray] = {}
        names: list[str] = []
        categorical: list[str] = []
        for name, column in self.columns.items():
            values = self._values.pop(name)
            if isinstance(values, Labels):
                codes = values.codes[taken]
                known = categories[name] = (
                    vocabulary.fit(values, codes, column, self.sheet)
                    if fitted is None
                    else list(_fitted(fitted, "categories", name, "categorical"))
                )
                if self.encodings[column] == "embedding":
                    if lacking := np.count_nonzero(codes < 0):
                        self.sheet.remarks.append(f"{lacking:,} missing values in {name!r} have the index 0.")
                    embedded[name] = (self._codes(column, values, rows, known, True) + 1).clip(min=0)
                    continue
                codes = self._codes(column, values, rows, known, ignore_unseen)
                if self.encodings[column] == "codes":
                    plain[len(names)] = np.where(codes < 0, np.nan if self.missing == "keep" else -1, codes)
                    entries = [name]
                else:
                    hot[len(names)] = codes
                    entries = [f"{name}={value}" for value in known]
                names += entries
                categorical += entries
                continue
            if fitted is not None and name in fitted.get("categories", ()):
                raise ConfigError(f"{name!r} was fitted as a category. Name it in `categorical`.", key="categorical")
            if not is_all:
                values[: len(rows)] = values[rows]
                values = values[: len(rows)]
            if (unrounded := exact_values(column, rows, values, name, statistics)) is not None:
                exact[len(names)] = unrounded
            finest = exact.get(len(names), values)
            if (fill := self._fill(name, finest, column in gappy)) is not None:
                fills[name] = fill
            if column in gappy and self.missing not in ("drop", "keep"):
                gaps = np.isnan(values)
                values[gaps] = finest[gaps] = self.missing if fill is None else fill
            plain[len(names)] = values
            names.append(name)
        if self.gaps and self.missing != "drop":
            count, where = sum(int(mask[taken].sum()) for _, mask in self.gaps), [c.name for c, _ in self.gaps]
            self.sheet.remarks.append(f"{count:,} missing values in {listing(where)} follow `missing: {self.missing}`.")
        limits.check_memory(
            4 * len(rows) * len(names),
            f"{self.sheet.name}: {len(rows):,} rows of {len(names):,} features",
            "Encode columns with many categories as `codes` or `embedding`, or drop them.",
        )
        fields = {}
        if names or not embedded:
            matrix = _assemble(len(rows), len(names), plain, hot)
            fields["features"] = Numbers(
                matrix,
                "features",
                never_changes=True,
                names=tuple(names),
                categorical=frozenset(categorical),
                exact=exact,
            )
        if embedded:
            fields["categories"] = Numbers(
                np.stack([*embedded.values()], axis=1), never_changes=True, names=tuple(embedded)
            )
        return Matrix(fields, {"features": list(self.columns), "categories": categories, "fill": fills})

    def _codes(
        self, column: SheetColumn, labels: Labels, rows: np.ndarray, known: list[Any], ignore: bool
    ) -> np.ndarray:
        codes = vocabulary.renumber(labels, labels.codes[rows], known)
        if len(new := rows[codes == vocabulary.UNSEEN]):
            value = labels.values[labels.codes[new[0]]]
            if not ignore:
                raise vocabulary.unseen("category", value, column.place(new[0]), known, ", or set `unseen` to ignore")
            if self.fitted is not None:
                vocabulary.require_names(labels, known, column)
            self.sheet.remarks.append(
                f"{len(new):,} values in {column.name!r}, such as {value!r}, are not in the training data, "
                "and count as no category."
            )
        return codes

    def _fill(self, name: str, values: np.ndarray, has_gaps: bool) -> float | None:
        """What the training data's gaps in this column are filled with, if anything."""
        missing, fitted = self.missing, self.fitted
        if missing in ("mean", "median"):
            if fitted is None:
                return self._statistic(self.columns[name], values)
            return _fitted(fitted, "fill", name, "missing")
        if fitted is None:
            return None if isinstance(missing, str) else missing
        if name not in fitted.get("fill", ()):
            return None
        if has_gaps and missing not in ("drop", fitted["fill"][name]):
            raise ConfigError(
                f"`missing` is {missing} here, but the training data fills {name!r} with {fitted['fill'][name]:g}. "
                "Give both the same `missing`.",
                key="missing",
            )
        return fitted["fill"][name]

    def _statistic(self, column: SheetColumn, values: np.ndarray) -> float:
        present = values[~np.isnan(values)].astype(np.float64)
        if not len(present):
            raise DataError(
                f"{self.sheet.name}, column {column.name!r}: it has no values to take the {self.missing} of. "
                "Name it in `drop`."
            )
        return float(np.mean(present) if self.missing == "mean" else np.median(present))


def _fitted(fitted: Mapping[str, Any], part: str, name: str, key: str) -> Any:
    if name not in fitted.get(part, ()):
        raise ConfigError(
            f"`{key}`: the training data has no fitted {part} for {name!r}. Give it the same `{key}`.", key=key
        )
    return fitted[part][name]


def _assemble(length: int, width: int, plain: dict[int, np.ndarray], hot: dict[int, np.ndarray]) -> np.ndarray:
    """Columns, and one-hot codes, by their first position in the row."""
    matrix = np.zeros((length, width), np.float32)
    groups = itertools.groupby(enumerate(plain), key=lambda pair: pair[1] - pair[0])
    runs = [[position for _, position in group] for _, group in groups]

    def write(start: int) -> None:
        # Writing a whole column at a time would miss the cache on every value.
        block = slice(start, start + _BLOCK_ROWS)
        for run in runs:
            matrix[block, run[0] : run[-1] + 1] = np.array([plain[position][block] for position in run]).T

    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        list(pool.map(write, range(0, length, _BLOCK_ROWS)))
    for position, codes in hot.items():
        rows = np.flatnonzero(codes >= 0)
        matrix[rows, position + codes[rows]] = 1
    return matrix
