"""Split a CSV file into columns of text.

Arrow parses a file whose every line is one full row. Python's csv module takes any other, because it can tell a
quoted line break from a quote left open, and knows the line of each row.
"""

from __future__ import annotations

import csv
import io
import re
from array import array
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpufeed.errors import DataError, warn
from gpufeed.sources.tables.layout import Layout, long_cells
from gpufeed.sources.tables.places import Places

_CELLS_PER_CHUNK = 1 << 19
Cells = tuple[list[pa.ChunkedArray], Places]


def split_cells(data: bytes, name: str, layout: Layout, markers: list[str], pad: bool, notes: list[str]) -> Cells:
    """A column of strings for each of the layout's names, null where missing, without the blank rows."""
    cells = _regular(data, name, layout, markers) or _irregular(data, name, layout, markers, pad, notes)
    columns, places = cells
    rows = places.rows
    if rows is not None and len(rows) and (blank := rows[-1] - layout.rows_above - len(rows)):
        # In a single column an empty cell is an empty line, unless every row is followed by one.
        if len(columns) == 1 and not (np.diff(rows) > 1).all():
            places = replace(places, empty=np.setdiff1d(np.arange(rows[0], rows[-1]), rows))
        if blank := blank - np.count_nonzero(places.empty < rows[-1]):
            notes.append(f"Blank rows are left out: {blank:,}.")
    return columns, places


def parse(
    source: pa.NativeFile,
    layout: Layout,
    markers: list[str],
    types: dict[int, pa.DataType],
    *,
    quoted: bool,
    check_utf8: bool,
) -> list[pa.ChunkedArray] | None:
    """Arrow's columns, strings unless `types` says otherwise, or None if the rows do not fit the layout."""
    keys = [str(number) for number in range(layout.width)]
    try:
        columns = pyarrow.csv.read_csv(
            source,
            pyarrow.csv.ReadOptions(column_names=keys, block_size=min(max(1 << 20, layout.width << 14), 1 << 26)),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter,
                quote_char='"' if quoted else False,
                newlines_in_values=quoted,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=check_utf8,
                column_types={key: types.get(number, pa.string()) for number, key in enumerate(keys)},
                null_values=markers,
                strings_can_be_null=True,
            ),
        ).columns
    except pa.ArrowInvalid:
        return None
    count = len(layout.names)
    return None if any(column.null_count < len(column) for column in columns[count:]) else columns[:count]


def empty_rows(columns: list[pa.ChunkedArray]) -> list[int]:
    """The rows in which every cell is missing, or is spaces."""
    empty = None
    for column in columns:
        here = pc.fill_null(pc.ascii_is_space(column), True) if column.type == pa.string() else column.is_null()
        empty = here if empty is None else pc.and_(empty, here)
        if not pc.any(empty).as_py():
            return []
    return np.flatnonzero(np.asarray(empty)).tolist()


def _regular(data: bytes, name: str, layout: Layout, markers: list[str]) -> Cells | None:
    start, end, count = layout.start, len(data), len(layout.names)
    while end > start and data[end - 1] in b"\r\n":
        end -= 1
    quoted = data.find(b'"', start) >= 0
    if layout.width < count or layout.delimiter == " " or end == start:
        return None
    if quoted and (data.find(f'{layout.delimiter} "'.encode(), start) >= 0 or ends_in_quotes(data, start, end)):
        return None
    source = pa.BufferReader(pa.py_buffer(data)[start:end])
    columns = parse(source, layout, markers, {}, quoted=quoted, check_utf8=False)
    if columns is None or (quoted and len(columns[0]) != 1 + _line_breaks(data, start, end)):
        return None
    rows = range(layout.rows_above + 1, layout.rows_above + 1 + len(columns[0]))
    blank, empty = _blank_rows(data, start, end, columns, layout.delimiter)
    if not blank and layout.lines_above == layout.rows_above:
        return columns, Places(name, rows)
    keep = np.ones(len(columns[0]), bool)
    keep[blank] = False
    kept = np.flatnonzero(keep) + 1
    places = Places(name, kept + layout.rows_above, kept + layout.lines_above, np.array(empty, np.int64) + rows[0])
    return [column.filter(keep) for column in columns], places


def ends_in_quotes(data: bytes, start: int, end: int) -> bool:
    """Arrow closes a quote that the end of the file cuts short."""
    return data.count(b'"', max(start, data.rfind(b"\n", start, end)), end) % 2 == 1


def _line_breaks(data: bytes, start: int, end: int) -> int:
    breaks = data.count(b"\n", start, end)
    if data.find(b"\r", start, end) >= 0:
        breaks += data.count(b"\r", start, end) - data.count(b"\r\n", start, end)
    return breaks


def _blank_rows(
    data: bytes, start: int, end: int, columns: list[pa.ChunkedArray], delimiter: str
) -> tuple[list[int], list[int]]:
    """The rows that hold nothing, and those of them that have cells.

    A row of `NA`s is not one of them, so the lines themselves decide.
    """
    empty = empty_rows(columns)
    lines = data[start:end].splitlines() if empty else []
    # In a single column, `""` is how pandas writes a missing value.
    nothing = f" \t{delimiter}".encode() + (b'"' if len(columns) > 1 else b"")
    blank = [row for row in empty if not lines[row].strip(nothing)]
    return blank, [row for row in blank if delimiter.encode() in lines[row]]


def _irregular(data: bytes, name: str, layout: Layout, markers: list[str], pad: bool, notes: list[str]) -> Cells:
    count, missing = len(layout.names), pa.array(markers)
    chunks: list[list[pa.Array]] = [[] for _ in range(count)]
    pending: list[str] = []
    rows, lines, empty, short = array("q"), array("q"), array("q"), []

    def flush() -> None:
        for number, column in enumerate(chunks):
            cells = pa.array(pending[number::count], pa.string())
            column.append(pc.if_else(pc.is_in(cells, missing), None, cells))
        pending.clear()

    with long_cells():
        for row, line, cells in _rows(data, name, layout):
            joined = "".join(cells).strip()
            if (not joined and (count > 1 or not cells)) or joined == "```":
                if not joined and len(cells) > 1 and layout.delimiter != " ":
                    empty.append(row)
                continue
            if len(cells) != count:
                if len(cells) < count and pad:
                    short.append(row)
                elif len(cells) < count or "".join(cells[count:]).strip():
                    raise _ragged(Places(name, np.array([row]), np.array([line]))(0), cells, layout)
                cells = (cells + [""] * count)[:count]
            pending += cells
            rows.append(row)
            lines.append(line)
            if len(pending) >= _CELLS_PER_CHUNK:
                flush()
    flush()
    if short:
        notes.append(f"Rows that end early are taken to be empty from there: {len(short):,}, first row {short[0]}.")
        warn(f"{name}: {notes[-1]}")
    return [pa.chunked_array(column) for column in chunks], Places(
        name, np.array(rows), np.array(lines), np.array(empty)
    )


def _rows(data: bytes, name: str, layout: Layout) -> Iterator[tuple[int, int, list[str]]]:
    """Each row's number, first line and cells."""
    source = io.BytesIO(data)
    source.seek(layout.start)
    consumed: list[str] = []

    def lines() -> Iterator[str]:
        for text in io.TextIOWrapper(source, "utf-8", newline=""):
            consumed.append(text)
            yield text
        consumed.append("")  # so a row that is still open at the end has a second line too

    gap, padding = re.escape(layout.delimiter), "" if layout.delimiter == " " else " *"
    cell = rf' *(?! )(?:"[^"]*(?:""[^"]*)*"{padding}|[^" {gap}\r\n][^{gap}\r\n]*)?'
    well_quoted = re.compile(rf"{cell}(?:{gap}{cell})*[\r\n]*")
    row, line = layout.rows_above + 1, layout.lines_above + 1
    try:
        for cells in csv.reader(lines(), delimiter=layout.delimiter, skipinitialspace=True):
            # A quote left open swallows the rows below it, up to the next quote or to the end.
            if len(consumed) > 1 and not well_quoted.fullmatch("".join(consumed)):
                raise csv.Error
            yield row, line, cells
            row, line = row + 1, line + len(consumed)
            consumed.clear()
    except csv.Error:
        raise DataError(
            f"{Places(name, np.array([row]), np.array([line]))(0)}: a quote in {consumed[0].strip()[:60]!r} is not "
            'closed, so it swallows what follows. Close it, and write a quote inside a cell twice ("").'
        ) from None


def _ragged(place: str, cells: list[str], layout: Layout) -> DataError:
    fix = (
        "Complete the row or remove it."
        if len(cells) < len(layout.names)
        else f"Put quotes round any cell that holds {layout.delimiter!r}, and give every column a name."
    )
    return DataError(
        f"{place}: {layout.delimiter.join(cells)[:60]!r} has {len(cells)} cells, but the header "
        f"{layout.delimiter.join(layout.names)[:40]!r} has {len(layout.names)}. {fix} "
        "If the header is misread, set `delimiter` or `skip_rows`."
    )
