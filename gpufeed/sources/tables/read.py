"""Read a table of any supported kind into a Sheet."""

from __future__ import annotations

import ctypes
import io
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpufeed.errors import DataError
from gpufeed.io.formats import SIGNATURE_BYTES
from gpufeed.io.locations import Location, open_file, pinned
from gpufeed.io.overlap import overlapped
from gpufeed.io.text import judge_text
from gpufeed.sources.tables import limits
from gpufeed.sources.tables.clean import read_clean
from gpufeed.sources.tables.column import Origin, SheetColumn, is_text
from gpufeed.sources.tables.delimited import split_cells
from gpufeed.sources.tables.finding import TableFile, TableFiles, find_files
from gpufeed.sources.tables.joining import join
from gpufeed.sources.tables.json_lines import is_json, read_json_lines
from gpufeed.sources.tables.layout import find_layout
from gpufeed.sources.tables.options import Name, Reading, markers
from gpufeed.sources.tables.places import Places
from gpufeed.sources.tables.sheet import Sheet
from gpufeed.sources.tables.text import GZIP, to_utf8
from gpufeed.sources.tables.typed import Typed, Used, from_memory, from_parquet

_INDEX = re.compile(r"Unnamed: 0(\.[0-9]+)*|__index_level_[0-9]+__")
#: A file's columns, the places of its rows, and its delimiter if it is a CSV file.
_Found = tuple[list[Typed], Places, str]


def read_table(
    source: TableFiles | Any,
    reading: Reading | None = None,
    *,
    pad: bool = False,
    spelled: Iterable[Name] | None = None,
    trained_mark: str | None = None,
    used: Used = None,
    keep_markers: bool = False,
) -> Sheet:
    """Read CSV, JSON Lines or Parquet files, told apart by content, or a table in memory. A path stands for its files.

    Each of the sheet's `columns` has a `name` and a `kind`, and its `notes` say what was guessed. `pad` accepts rows
    that end early. `spelled` names the only columns in which 007 must stay apart from 7, which speeds up the others.
    `trained_mark` is the decimal mark of the training data. Beside embedded files, columns that are not `used` are
    empty. `keep_markers` leaves a CSV file's `NA` in its cell, for a caller that tells it from an empty one.
    """
    reading = reading or Reading()
    source = find_files(source) if isinstance(source, Location | tuple) else source
    if not isinstance(source, TableFiles):
        places = Places(f"the {type(source).__name__}")
        return _sheet(from_memory(source, used), places, reading, "", trained_mark, []) or _no_rows(places.name)

    splitting = replace(reading, na_values=(), keep_default_na=False) if keep_markers else reading

    def read(file: TableFile) -> Sheet | None:
        notes: list[str] = []
        found, places, delimiter = _read_file(file, splitting, pad, spelled, used, notes)
        return _sheet(found, places, reading, delimiter, trained_mark, notes)

    sheets, partitions, subfolders, size = [], [], [], 0
    for file, sheet in zip(source.files, overlapped(read, source.files, source.files[0].place), strict=True):
        if sheet:
            sheets.append(sheet)
            partitions.append(source.partition(file))
            subfolders.append(source.subfolder(file))
            size += sum(column.cells.get_total_buffer_size() for column in sheet.columns) * (len(source.files) > 1)
            limits.check_memory(2 * size, f"{source.name}: its first {len(sheets):,} files", "Use a part of them.")
    if not sheets:
        _no_rows(source.name)
    sheet = join(sheets, partitions, source.name) if len(source.files) > 1 or partitions[0] else sheets[0]
    empty = [f"{len(source.files) - len(sheets):,} files have no rows."] * (len(sheets) < len(source.files))
    remarks = [*sheet.remarks, *source.notes, *empty]
    return replace(sheet, remarks=remarks, folder=source.folder, subfolders=tuple(subfolders))


def _no_rows(name: str) -> NoReturn:
    raise DataError(f"{name}: it has no rows of data. Check that the export finished.")


def _read_file(
    source: TableFile, reading: Reading, pad: bool, spelled: Iterable[Name] | None, used: Used, notes: list[str]
) -> _Found:
    place = pinned(*source)
    if isinstance(place, Path) and not place.is_file():
        raise DataError(f"{place}: not a regular file. Save the table to a file first.")
    try:
        with open_file(place) as file:
            head = file.read(SIGNATURE_BYTES)
            if _is_parquet(head):
                return from_parquet(file, place, used), Places(str(place)), ""
            return _from_text(file, head, place, reading, pad, spelled, notes)
    except OSError as error:
        raise DataError(f"{place}: cannot be read ({error.strerror}). Check that you may read it.") from None


def _is_parquet(head: bytes) -> bool:
    """A CSV file's first column may be called PAR1, and a Parquet file may be cut within its signature."""
    if head and b"PAR1".startswith(head):
        return True
    return head[:4] == b"PAR1" and not (head[4:5].isascii() and head[4:5].decode().isprintable())


def _sheet(
    found: list[Typed], places: Places, reading: Reading, delimiter: str, trained_mark: str | None, notes: list[str]
) -> Sheet | None:
    """None if there are no rows."""
    if not found or not len(found[0].cells):
        return None
    origin = Origin(places, reading, bool(delimiter), [one.cells for one in found], delimiter, trained_mark)
    columns = []
    for number, one in enumerate(found):
        if one.name or one.cells.null_count < len(one.cells):
            name = one.name.strip() or f"Unnamed: {number}"
            is_index = one.is_index or bool(_INDEX.fullmatch(name))
            columns.append(
                SheetColumn(name, one.cells, origin, is_index, one.classes, one.orders, embedded=one.embedded)
            )
    if not columns:
        raise DataError(f"{places.name}: it has no column with a name or a value. Check that the export finished.")
    if origin.untyped:
        _refuse_repeated_header(columns)
        _refuse_totals(columns)
    return Sheet(columns, places, notes)


def release_memory() -> None:
    """Hand back what Arrow's allocator and the C heap keep after a sheet has gone."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):  # glibc alone has it
        trim(0)


def _from_text(
    file: IO[bytes],
    head: bytes,
    place: Location,
    reading: Reading,
    pad: bool,
    spelled: Iterable[Name] | None,
    notes: list[str],
) -> _Found:
    name, size = str(place), file.seek(0, io.SEEK_END)
    if not head.startswith(GZIP):
        judge_text(io.BytesIO(head), name, size)
    limits.check_memory(2 * size, f"{name}: reading it", "Use a part of it, or Parquet.")
    may_be_clean = isinstance(place, Path) and not is_json(head, place.name)
    if may_be_clean and spelled is not None and (clean := read_clean(Path(name), reading, spelled, notes)):
        layout, cells, places = clean
    else:
        file.seek(0)
        data = to_utf8(file.read(size), name, reading.encoding, notes)
        if is_json(data, place.name):
            return *read_json_lines(data, name), ""
        layout = find_layout(data, name, reading, notes)
        cells, places = split_cells(data, name, layout, markers(reading, True), pad, notes)
    return list(map(Typed, layout.names, cells)), places, layout.delimiter


def _refuse_repeated_header(columns: list[SheetColumn]) -> None:
    named = [column for column in columns if not column.is_index and not column.name.isdigit()][:8]
    if len(named) < 2 or not all(is_text(column.cells.type) for column in named):
        return
    at = pc.index(named[-1].cells, named[-1].name).as_py()
    if at >= 0 and all((column.cells[at].as_py() or "").strip() == column.name for column in named):
        place = named[0].origin.places(at)
        raise DataError(f"{place}: the header comes again, as where files were joined. Remove the row.")


def _refuse_totals(columns: list[SheetColumn]) -> None:
    last = len(columns[0].cells) - 1
    words = (str(column.cells[last].as_py()).strip() for column in columns[:3])
    word = next((word for word in words if re.fullmatch(r"(?i)(grand )?(totals?|sum|summe):?", word)), None)
    if word is None or last < 2:
        return
    for column in columns:
        if column.kind in ("whole", "fraction"):
            values = column.numbers()
            if np.count_nonzero(values) > 2 and np.isclose(np.nansum(values[:-1]), values[-1]):
                raise DataError(
                    f"{column.origin.places(last)}: this row, {word!r}, sums the rows above it and is not a sample. "
                    "Remove it."
                )
