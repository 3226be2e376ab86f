"""Decide which rows stay when cells are missing."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from gpufeed.errors import DataError
from gpufeed.sources.tables.column import SheetColumn
from gpufeed.sources.tables.sheet import Sheet, listing

#: A column that has missing cells, and a mask of them.
Gap = tuple[SheetColumn, np.ndarray]


def gaps_in(masks: Iterable[Gap]) -> list[Gap]:
    return [(column, mask) for column, mask in masks if mask.any()]


def refuse(gaps: list[Gap], fix: str) -> None:
    """Raise for the first missing cell, if there is one."""
    if not gaps:
        return
    column, mask = min(gaps, key=lambda gap: gap[1].argmax())
    count = sum(int(mask.sum()) for _, mask in gaps)
    more = f", as are {count - 1:,} more in {listing([column.name for column, _ in gaps])}" if count > 1 else ""
    if column.origin.untyped and column.origin.reading.keep_default_na and column.kind == "text":
        fix += " If NA or null is a real value here, set `keep_default_na` to false."
    raise DataError(
        f"{column.place(int(mask.argmax()))}: the value is missing (empty, or a marker such as NA){more}. {fix}"
    )


def complete_rows(sheet: Sheet, gaps: list[Gap]) -> np.ndarray:
    """The positions of the rows without a gap."""
    keep = np.ones(len(sheet), bool)
    for _, mask in gaps:
        keep &= ~mask
    rows = np.flatnonzero(keep)
    names = listing([column.name for column, mask in sorted(gaps, key=lambda gap: -gap[1].sum())])
    if not len(rows):
        raise DataError(f"{sheet.name}: every row has a missing value, in {names}. Leave out the emptiest columns.")
    if gaps:
        remark = f"{len(sheet) - len(rows):,} of {len(sheet):,} rows are dropped for missing values in {names}."
        (sheet.warn if 2 * len(rows) < len(sheet) else sheet.remarks.append)(remark)
    return rows
