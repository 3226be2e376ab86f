"""Columns that are neither features nor targets: those that a split reads, and those that `output.fields` passes on.

In a batch, whole numbers with gaps are float32, a column of vectors is float32 (N, K), and missing text is "". A column
of text that the output names is not a feature, unless it is `categorical`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpufeed.columns import Array, Column, Items
from gpufeed.errors import ConfigError, suggest
from gpufeed.io.files import Strings
from gpufeed.sources.splitting.splits import Cells, Lookup
from gpufeed.sources.tables import lists
from gpufeed.sources.tables.column import SheetColumn, is_text
from gpufeed.sources.tables.sheet import Sheet

_EXACT_UP_TO = 2**24


def lookup(sheet: Sheet, rows: np.ndarray) -> Lookup:
    """The columns, for a split of `rows`."""

    def cells(name: str, key: str) -> Cells:
        labels = sheet.column(name, key).named_labels()
        return Cells(labels.values, labels.spellings, labels.codes[rows])

    return cells


def lookup_by_image(sheet: Sheet, image: np.ndarray) -> Lookup:
    """The columns, for a split of the images that the rows belong to."""
    return lambda name, key: lookup(sheet, image_rows(sheet.column(name, key), image))(name, key)


def image_rows(column: SheetColumn, image: np.ndarray) -> np.ndarray:
    """The first row of each image, with which its other rows must agree."""
    codes, first = column.labels().codes, np.unique(image, return_index=True)[1]
    if (differs := codes != codes[first][image]).any():
        raise column.error(
            differs.argmax(), "is not what the first row of its image has. Name a column that describes whole images."
        )
    return first


def passed_columns(sheet: Sheet, fields: Iterable[str], own: Collection[str]) -> dict[str, SheetColumn]:
    """The column behind each of `fields` that is not one of the source's `own`."""
    found = {}
    for name in fields:
        if name not in own:
            if (column := sheet.find(name)) is None:
                hint = suggest(name, [*own, *(column.name for column in sheet.columns)])
                raise ConfigError(f"output: the source has no field {name!r}. {hint}", key=("output", "fields"))
            found[name] = column
    return found


def as_field(column: SheetColumn, rows: np.ndarray) -> Column:
    """Numbers as a tensor, unless that would change an id. All else is text."""
    values = _numbers(column)
    if values is None:
        return Items(Strings(pc.fill_null(column.text().take(rows), "").to_pylist()), list)
    return Array(values[rows], never_changes=True)


def _numbers(column: SheetColumn) -> np.ndarray | None:
    if lists.holds_numbers(column):
        return np.stack([part.numbers() for part in lists.spread(column)], axis=1, dtype=np.float32)
    written = is_text(column.cells.type)
    if (written and not column.origin.untyped) or column.kind not in ("whole", "fraction", "boolean"):
        return None
    text = column.text()
    if written and pc.any(pc.match_substring_regex(text, r"^(0[0-9]|[0-9]{20})")).as_py():
        return None
    if not text.null_count and column.kind == "whole" and not pa.types.is_floating(column.cells.type):
        try:
            return text.cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid:
            pass  # such as 1.0, or beyond int64
    values = column.numbers()
    if column.kind == "boolean" and not text.null_count:
        return values.astype(bool)
    return None if column.kind == "whole" and np.nanmax(np.abs(values)) > _EXACT_UP_TO else values.astype(np.float32)
