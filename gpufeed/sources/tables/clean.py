"""The short way through a large, clean CSV file: Arrow reads its numbers straight from the disk.

It never words an error. At the first sign of anything odd it gives up, and the file is read as text.
"""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from gpufeed.errors import DataError
from gpufeed.sources.tables import numerals
from gpufeed.sources.tables.delimited import empty_rows, ends_in_quotes, parse
from gpufeed.sources.tables.layout import Layout, find_layout
from gpufeed.sources.tables.options import Name, Reading, markers, name_key
from gpufeed.sources.tables.places import Places
from gpufeed.sources.tables.text import GZIP, to_utf8

#: How much of the file decides the columns' types. A smaller file gains nothing here.
HEAD_BYTES = 1 << 19


def read_clean(
    path: Path, reading: Reading, spelled: Iterable[Name], notes: list[str]
) -> tuple[Layout, list[pa.ChunkedArray], Places] | None:
    """The layout, columns and places, or None. Columns that are not `spelled` may come as numbers."""
    if reading.decimal == "," or (reading.encoding and codecs.lookup(reading.encoding).name != "utf-8"):
        return None
    guesses: list[str] = []
    missing = markers(reading, True)
    try:
        with open(path, "rb") as file:
            raw = file.read(HEAD_BYTES)
            size = file.seek(0, 2)
            if size <= HEAD_BYTES or raw.startswith(GZIP):
                return None
            file.seek(size - HEAD_BYTES)
            tail = file.read().rstrip(b"\r\n")
        raw = raw[: raw.rfind(b"\n") + 1]
        head = to_utf8(raw, str(path), None, [])
        if not raw.endswith(head):  # it is UTF-16 or UTF-32
            return None
        layout = find_layout(head, str(path), reading, guesses)
        if layout.width < len(layout.names) or layout.delimiter == " " or layout.lines_above != layout.rows_above:
            return None
        quoted = head.find(b'"', layout.start) >= 0
        sample = parse(pa.BufferReader(head[layout.start :]), layout, missing, {}, quoted=quoted, check_utf8=False)
        if sample is None or not _are_plain(sample) or ends_in_quotes(tail, 0, len(tail)):
            return None
        start, end = layout.start + len(raw) - len(head), size - HEAD_BYTES + len(tail)
        with pa.OSFile(str(path)) as file:
            stream, types = file.get_stream(start, max(end - start, 0)), _types(sample, layout, spelled)
            columns = parse(stream, layout, missing, types, quoted=quoted, check_utf8=True)
    except (DataError, OSError, UnicodeError):
        return None
    if columns is None or not _are_plain(columns):
        return None
    notes += guesses
    first = layout.rows_above + 1
    return layout, columns, Places(str(path), range(first, first + len(columns[0])))


def _types(sample: list[pa.ChunkedArray], layout: Layout, spelled: Iterable[Name]) -> dict[int, pa.DataType]:
    """A type for each column of numbers. Only a file that shows a decimal point cannot mean 1234 by 1.234."""
    keys = {name_key(name) for name in spelled}
    numeric = {
        number: cells
        for number, (name, cells) in enumerate(zip(layout.names, sample, strict=True))
        if name_key(name) not in keys and cells.null_count < len(cells) and _casts(cells, pa.float64())
    }
    if any(numerals.shows_decimal(cells, ".") for cells in numeric.values() if not _casts(cells, pa.int64())):
        return dict.fromkeys(numeric, pa.float64())
    return {number: pa.int64() for number, cells in numeric.items() if _casts(cells, pa.int64())}


def _casts(cells: pa.ChunkedArray, kind: pa.DataType) -> bool:
    try:
        pc.cast(cells[:16], kind)
        pc.cast(cells, kind)
    except pa.ArrowInvalid:
        return False
    return True


def _are_plain(columns: list[pa.ChunkedArray]) -> bool:
    """Whether no row is blank, and no cell holds what may be damage: a quote, a line break or a NUL."""
    chunks = (chunk for column in columns if column.type == pa.string() for chunk in column.chunks)
    texts = (chunk.buffers()[2].to_pybytes() for chunk in chunks if chunk.buffers()[2] is not None)
    return not any(odd in text for text in texts for odd in b'"\r\n\0') and not empty_rows(columns)
