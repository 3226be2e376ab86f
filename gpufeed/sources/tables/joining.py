"""Make one sheet of the files of a table.

The files' columns may differ in type if one type holds the other, as int64 holds int8.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from gpufeed.errors import DataError
from gpufeed.sources.tables.column import SheetColumn, is_text
from gpufeed.sources.tables.places import joined_places
from gpufeed.sources.tables.sheet import Sheet, listing
from gpufeed.sources.tables.typed import without_repeats

_MOST_REMARKS = 5


def join(sheets: list[Sheet], partitions: list[dict[str, str | None]], name: str) -> Sheet:
    """The rows in order, under the first sheet's columns, and then a column for each key of the `partitions`."""
    first, lengths = sheets[0], [len(sheet) for sheet in sheets]
    for sheet, partition in zip(sheets, partitions, strict=True):
        if _form(sheet) != _form(first):
            raise DataError(f"{sheet.name} is {_form(sheet)}, but {first.name} is {_form(first)}. Save them alike.")
        if partition.keys() != partitions[0].keys():
            raise DataError(
                f"{sheet.name} is partitioned by {list(partition)}, but {first.name} by {list(partitions[0])}. "
                "Give all files the same folders, or leave it out with a glob."
            )
    matched = zip(*(_like(first, sheet) for sheet in sheets), strict=True)
    columns = [_joined(parts) for parts in matched if all(parts)]  # type: ignore[arg-type]
    keys = [key for key in partitions[0] if first.find(key) is None]
    from_folders = {key: _repeated([own[key] for own in partitions], lengths) for key in keys}

    places = joined_places(name, [sheet.places for sheet in sheets], lengths)
    origin = replace(first.origin, places=places, cells=[column.cells for column in columns])
    columns = [replace(column, origin=origin) for column in columns]
    for key, cells in from_folders.items():
        # Digits in a folder's name are as those in a CSV file: 01 may be a quantity or a name.
        own_origin = replace(origin, untyped=True) if _are_digits(own[key] for own in partitions) else origin
        columns.append(SheetColumn(key, cells, own_origin, in_folders=True))
    remarks = [f"It is read from {len(sheets):,} files."] * (len(sheets) > 1)
    remarks += [f"The folders' names give the columns {listing(keys)}."] * bool(keys)
    counts = Counter(remark for sheet in sheets for remark in sheet.remarks)
    remarks += [remark for remark, count in counts.items() if count == len(sheets)]
    own = [f"{sheet.name}: {remark}" for sheet in sheets for remark in sheet.remarks if counts[remark] < len(sheets)]
    remarks += own[:_MOST_REMARKS] + [f"There are {len(own) - _MOST_REMARKS:,} more such notes."] * bool(
        own[_MOST_REMARKS:]
    )
    return Sheet(columns, places, remarks)


def _form(sheet: Sheet) -> str:
    if sheet.origin.delimiter:
        return f"separated by {sheet.origin.delimiter!r}"
    return "Parquet" if sheet.places.rows is None else "JSON Lines"


def _like(first: Sheet, sheet: Sheet) -> list[SheetColumn | None]:
    """The sheet's columns in the order of the first's. pandas saves an index only where it is not a plain range."""
    if [column.name for column in sheet.columns] == [column.name for column in first.columns]:
        return list(sheet.columns)
    found = [sheet.find(column.name) for column in first.columns]
    lacking = [one.name for one, own in zip(first.columns, found, strict=True) if own is None and not one.is_index]
    more = [column.name for column in sheet.columns if column not in found and not column.is_index]
    if lacking or more:
        differences = [f"lacks {listing(lacking)}"] * bool(lacking) + [f"also has {listing(more)}"] * bool(more)
        raise DataError(
            f"{sheet.name}: its columns differ from those of {first.name}. It {' and '.join(differences)}. "
            "Give all files the same columns, or leave it out with a glob or a list."
        )
    return found


def _joined(parts: tuple[SheetColumn, ...]) -> SheetColumn:
    first = parts[0]
    # A writer has to guess the type of a column without values.
    filled = [part for part in parts if part.cells.null_count < len(part.cells) or part.embedded] or [first]
    kind = filled[0].cells.type
    for part in filled:
        common = _common_type(kind, part.cells.type, first.origin.untyped)
        if common is None or bool(part.embedded) != bool(filled[0].embedded):
            raise _differs(part, f"holds {part.holds}", filled[0], f"it holds {filled[0].holds}")
        kind = common
    for part in parts:
        if part.classes != first.classes:
            named = (f"has the class names {listing(list(one.classes)) or 'none'}" for one in (part, first))
            raise _differs(part, next(named), first, f"it {next(named)}")
        if filled[0].embedded and not part.embedded:
            raise _differs(part, "is empty", filled[0], f"it holds {filled[0].holds}")
    chunks = [chunk for part in parts for chunk in _cast(part, kind).chunks]
    embedded = tuple(store for part in parts for store in part.embedded)
    orders = without_repeats(order for part in filled for order in part.orders)
    return replace(first, cells=pa.chunked_array(chunks, kind), embedded=embedded, orders=orders)


def _common_type(one: pa.DataType, other: pa.DataType, untyped: bool) -> pa.DataType | None:
    if one == other:
        return one
    if untyped:  # a large CSV file's numbers are read as such, and a small one's as text
        return pa.string()
    if is_text(one) != is_text(other):
        return None
    try:
        return pa.unify_schemas([pa.schema({"": one}), pa.schema({"": other})], promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def _cast(part: SheetColumn, kind: pa.DataType) -> pa.ChunkedArray:
    cells = part.cells
    if cells.null_count == len(cells):
        return pa.chunked_array([pa.nulls(len(cells), kind)])
    try:
        if pa.types.is_floating(cells.type) and cells.type != kind and part.origin.reading.na_values:
            cells = part.without_markers()  # they are known by the type that rounded them
        return cells.cast(kind)
    except pa.ArrowException as error:
        raise DataError(
            f"{part.origin.places.name}, column {part.name!r}: it holds {cells.type}, which does not fit the {kind} "
            f"of other files ({error}). Save all with one type."
        ) from None


def _differs(part: SheetColumn, how: str, other: SheetColumn, how_other: str) -> DataError:
    return DataError(
        f"{part.origin.places.name}, column {part.name!r}: it {how}, but in {other.origin.places.name} {how_other}. "
        "Save all files alike."
    )


def _are_digits(values: Iterable[str | None]) -> bool:
    return all(value is None or re.fullmatch(r"-?[0-9]{1,18}", value) for value in values)


def _repeated(values: list[str | None], lengths: list[int]) -> pa.ChunkedArray:
    """Whole numbers if all are, unless that would lose a leading zero."""
    cells = pa.array(values, pa.large_string())
    if _are_digits(values) and all(value is None or str(int(value)) == value for value in values):
        cells = cells.cast(pa.int64())
    return pa.chunked_array([cells.take(np.repeat(np.arange(len(values)), lengths))])
