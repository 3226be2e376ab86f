"""Find a CSV file's delimiter, header and first row of data from its first lines."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpufeed.errors import DataError
from gpufeed.sources.tables import limits
from gpufeed.sources.tables.options import Reading, markers

# In order of preference: the commas of a file with semicolons are decimal, and pipes often separate tags in a cell.
_DELIMITERS = "\t;,|"
_SAMPLE_LINES, _SAMPLE_BYTES = 200, 1 << 18
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_cell_limit_lock = threading.RLock()


@dataclass(frozen=True)
class Layout:
    delimiter: str
    #: Without the empty names at the end.
    names: list[str]
    #: How many cells a typical row has, with any empty ones at its end.
    width: int
    #: Where the data starts: the byte, and how many lines and how many of a spreadsheet's rows lie above it.
    start: int
    lines_above: int
    rows_above: int


class _Record(NamedTuple):
    #: Stripped, and without the empty ones at the end.
    cells: list[str]
    width: int
    #: Its row and its last line, from 1, among the lines sampled.
    row: int
    line: int


@contextlib.contextmanager
def long_cells() -> Iterator[None]:
    """Lift the csv module's global limit on a cell, which run-length masks and documents exceed."""
    with _cell_limit_lock:
        before = csv.field_size_limit(limits.MAX_CELL)
        try:
            yield
        finally:
            csv.field_size_limit(before)


def find_layout(data: bytes, name: str, reading: Reading, notes: list[str]) -> Layout:
    """The layout that `reading` gives, with the rest guessed. Each guess is added to `notes`."""
    lines = (match.group() for match in _LINE.finditer(data))
    skipped = [len(line) for line in itertools.islice(lines, min(reading.skip_rows or 0, len(data)))]
    sample = _sample(lines)
    delimiter = reading.delimiter
    if sample and (hint := re.fullmatch(rb'"?sep=([ -!#-~\t])"?\s*', sample[0])):
        delimiter = delimiter or hint.group(1).decode()
        skipped.append(len(sample.pop(0)))
    text = [line.decode() for line in sample]
    present = [mark for mark in _DELIMITERS if any(mark in line for line in text)]
    if delimiter is None and present != [","]:
        delimiter = max(_DELIMITERS, key=lambda candidate: _fit(_records(text, candidate), candidate))
    delimiter = delimiter or ","
    if reading.delimiter is None:
        notes.append(f"Its cells are separated by {delimiter!r} (`delimiter`).")
    records = _records(text, delimiter)
    if not records:
        raise DataError(f"{name}: the file is empty{' below `skip_rows`' if reading.skip_rows else ''}. Check it.")

    if reading.header in (None, True):
        at = 0 if reading.skip_rows is not None else _header_at(records)
        header, body = records[at], records[at + 1 :]
        names, row, line = list(header.cells), header.row, header.line
        names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes it
        if reading.header is None and _is_data(names, body, markers(reading, True)):
            raise DataError(
                f"{name}, row {len(skipped) + row}: {delimiter.join(names)[:60]!r} looks like data, not like column "
                "names. Set `header` to false, or to a list of names. If these are the names, set it to true."
            )
        if at:
            title = records[0].cells[0] or delimiter.join(records[0].cells)
            notes.append(
                f"Its header is row {len(skipped) + row}. What is above it, from {title[:40]!r}, is left out "
                "(`skip_rows`)."
            )
    else:
        body, row, line = records, 0, 0
        given = reading.header if isinstance(reading.header, tuple) else range(max(len(r.cells) for r in records))
        names = [str(entry) for entry in given]
    width = _commonest(record.width for record in body) if body else len(names)
    if max(width, len(names)) > limits.MAX_COLUMNS:
        raise DataError(f"{name}: more than {limits.MAX_COLUMNS:,} columns. Save it as an array, for `arrays`.")
    start = sum(skipped) + sum(map(len, sample[:line]))
    return Layout(delimiter, names, width, start, len(skipped) + line, len(skipped) + row)


def _sample(lines: Iterable[bytes]) -> list[bytes]:
    sample: list[bytes] = []
    size = filled = 0
    for line in lines:
        sample.append(line)
        size += len(line)
        filled += bool(line.strip())
        if filled >= _SAMPLE_LINES or (size > _SAMPLE_BYTES and filled >= 8):
            break
    return sample


def _records(lines: list[str], delimiter: str) -> list[_Record]:
    """The rows that are not blank."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    records = []
    with long_cells(), contextlib.suppress(csv.Error):  # reading the data reports it, with its row
        for row, raw in enumerate(reader, 1):
            cells = [cell.strip() for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                records.append(_Record(cells, len(raw), row, reader.line_num))
    return records


def _commonest(widths: Iterable[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width))


def _fit(records: list[_Record], delimiter: str) -> tuple[int, bool]:
    """How many rows agree on having several cells. Where none has, the file has one column, and commas will do."""
    counts = Counter(record.width for record in records if record.width > 1)
    agreeing = max(counts.values(), default=0)
    if 2 * agreeing < len(records) and len(records) > 2 and records[0].width == 1 and agreeing < 2:
        agreeing = 0
    return agreeing, not agreeing and delimiter == ","


def _header_at(records: list[_Record]) -> int:
    """The first record that is not a title, a comment, or a row of group names."""
    lower = records[len(records) // 2 :]
    filled, width = _commonest(len(r.cells) for r in lower), _commonest(r.width for r in lower)
    if filled == 1 and not records[0].cells[0].startswith("#"):
        return 0
    for at, record in enumerate(records):
        cells = record.cells
        if filled <= len(cells) <= width and all(cells[1:]) and not re.match("#.|```", cells[0]):
            # With numbers in it, this may be data already, under a header that is odd in some way.
            return next((above for above in range(at, -1, -1) if _may_be_names(records[above].cells)), at)
    return next((at for at, record in enumerate(records) if len(record.cells) > 1), 0)


def _may_be_names(cells: list[str]) -> bool:
    return len(cells) > 1 and not any(map(_NUMBER.fullmatch, cells))


def _is_data(names: list[str], body: list[_Record], missing: list[str]) -> bool:
    """Whether the supposed header has a number, or a missing value, wherever the next row has one."""
    numbers = [entry for entry in names if _NUMBER.fullmatch(entry)]
    if not numbers or not body or not names[0]:
        return False
    below = ((entry, cell) for entry, cell in zip(names, body[0].cells, strict=False) if entry not in missing)
    below = ((entry, cell) for entry, cell in below if not re.fullmatch(r"[?.-]+", entry))
    if any(_NUMBER.fullmatch(cell) and not _NUMBER.fullmatch(entry) for entry, cell in below):
        return False
    # pandas numbers columns from 0, and wide tables have a column a year.
    first = int(numbers[0]) if re.fullmatch("0|(19|20)[0-9][0-9]", numbers[0]) else None
    return first is None or len(numbers) < 2 or numbers != [str(first + step) for step in range(len(numbers))]
