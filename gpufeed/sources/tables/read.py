"""Read a table of any supported kind into a Sheet."""

from __future__ import annotations

import ctypes
import io
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpufeed.errors import DataError
from gpufeed.io.formats import SIGNATURE_BYTES
from gpufeed.io.text import judge_text
from gpufeed.sources.tables import limits
from gpufeed.sources.tables.clean import read_clean
from gpufeed.sources.tables.column import Origin, SheetColumn, is_text
from gpufeed.sources.tables.delimited import split_cells
from gpufeed.sources.tables.layout import Layout, find_layout
from gpufeed.sources.tables.options import Name, Reading, markers
from gpufeed.sources.tables.places import Places
from gpufeed.sources.tables.sheet import Sheet
from gpufeed.sources.tables.text import GZIP, to_utf8
from gpufeed.sources.tables.typed import from_memory, from_parquet

_INDEX = re.compile(r"Unnamed: 0(\.[0-9]+)*|__index_level_[0-9]+__")


def read_table(
    source: Path | Any,
    reading: Reading | None = None,
    *,
    pad: bool = False,
    spelled: Iterable[Name] | None = None,
    trained_mark: str | None = None,
) -> Sheet:
    """Read a CSV or Parquet file, told apart by content, or a table in memory.

    Each of the sheet's `columns` has a `name` and a `kind`, and its `notes` say what was guessed. `pad` accepts rows
    that end early. `spelled` names the only columns in which 007 must stay apart from 7, which speeds up the others.
    `trained_mark` is the decimal mark of the training data.
    """
    reading = reading or Reading()
    notes: list[str] = []
    index: set[str] = set()
    delimiter = ""
    if not isinstance(source, Path):
        names, cells, index = from_memory(source)
        places = Places(f"the {type(source).__name__}")
    elif _is_parquet(source):
        names, cells, index = from_parquet(source)
        places = Places(str(source))
    else:
        layout, cells, places = _from_text(source, reading, pad, spelled, notes)
        names, delimiter = layout.names, layout.delimiter
    if not cells or not len(cells[0]):
        raise DataError(f"{places.name}: it has no rows of data. Check that the export finished.")

    origin = Origin(places, reading, bool(delimiter), cells, delimiter, trained_mark)
    columns = []
    for number, (name, column) in enumerate(zip(names, cells, strict=True)):
        if name or column.null_count < len(column):
            name = name.strip() or f"Unnamed: {number}"
            columns.append(SheetColumn(name, column, origin, is_index=name in index or bool(_INDEX.fullmatch(name))))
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


def _is_parquet(path: Path) -> bool:
    if not path.is_file():
        raise DataError(f"{path}: not a regular file. Save the table to a file first.")
    start = _read(path, 5)
    return start[:4] == b"PAR1" and not (start[4:].isascii() and start[4:].decode().isprintable())


def _from_text(
    path: Path, reading: Reading, pad: bool, spelled: Iterable[Name] | None, notes: list[str]
) -> tuple[Layout, list[pa.ChunkedArray], Places]:
    head, size = _read(path, SIGNATURE_BYTES), path.stat().st_size
    if not head.startswith(GZIP):
        judge_text(io.BytesIO(head), str(path), size)
    limits.check_memory(2 * size, f"{path}: reading it", "Use a part of it, or Parquet.")
    if spelled is not None and (clean := read_clean(path, reading, spelled, notes)):
        return clean
    data = to_utf8(_read(path), str(path), reading.encoding, notes)
    layout = find_layout(data, str(path), reading, notes)
    return layout, *split_cells(data, str(path), layout, markers(reading, True), pad, notes)


def _read(path: Path, size: int = -1) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(size)
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror}). Check that you may read it.") from None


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
