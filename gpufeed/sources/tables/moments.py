"""Read a column of dates, times or numbers as numbers that rise with time."""

from __future__ import annotations

import contextlib
import itertools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpufeed.errors import DataError
from gpufeed.sources.tables import numerals
from gpufeed.sources.tables.column import SheetColumn, is_text

_DAYS = (
    "%Y-%m-%d", "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%b %d, %Y", "%d %b %Y", "%d-%b-%Y",
    "%b %d %Y", "%a, %d %b %Y", "%a %b %d %Y",
)  # fmt: skip
_HOURS = ("%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p")
_FORMATS = (*_DAYS, *map(" ".join, itertools.product(_DAYS, _HOURS)), "%Y-%m", "%b %Y", "%b", *_HOURS)
#: How a date starts, and a version such as 1.2.10 does not.
_DATE = re.compile(
    r"[0-9]{4}(-[0-9]{2}$|[-/.][0-9]{1,2}[-/.][0-9])"
    r"|[0-9]{1,2}([-/ ]\w{1,9}[-/ ][0-9]{2}|\.[0-9]{1,2}\.[0-9]{4})"
    r"|[A-Za-z]{3,9} ([0-9]+,? )?[0-9]{4}"
    r"|[A-Za-z]{3}, [0-9]{1,2} [A-Za-z]{3} [0-9]{4}"
    r"|[0-9]{4}-?Q[1-4]$"
)
_PROBES = 16


def holds_dates(column: SheetColumn) -> bool:
    """Whether its type, or else one of its first cells, is a date's."""
    kind = column.cells.type
    if not is_text(kind):
        return _is_period(kind) or pa.types.is_date(kind) or pa.types.is_timestamp(kind)
    return not column.embedded and any(_DATE.match((cell or "").strip()) for cell in column.cells[:_PROBES].to_pylist())


def readings(column: SheetColumn) -> list[np.ndarray]:
    """Each way to read the column as times, with NaN for a cell that is none. 01/02/2024 may give two."""
    cells = column.cells
    if _is_period(cells.type):
        return [numerals.to_floats(pa.chunked_array([chunk.storage for chunk in cells.chunks]))]
    if pa.types.is_temporal(cells.type):
        return [_ticks(cells)]
    if column.kind in ("whole", "fraction"):
        with contextlib.suppress(DataError):  # an infinite one
            return [column.numbers()]
    if not is_text(cells.type) or column.embedded:
        return []
    if (times := _by_iso(cells)) is not None:
        return [times]
    texts, codes = column.distinct()
    return [np.append(times, np.nan)[codes] for times in _parsed(pa.array(texts, pa.string()))]


def _by_iso(texts: pa.Array | pa.ChunkedArray) -> np.ndarray | None:
    for kind in pa.timestamp("ns"), pa.timestamp("ns", "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            texts[:_PROBES].cast(kind)  # Arrow words an error for every bad cell, which is slow
            return _ticks(texts.cast(kind))
    return None


def _parsed(texts: pa.Array) -> list[np.ndarray]:
    """The times by those formats that fit the most texts, if any fits half."""
    texts = pc.replace_substring_regex(texts, r"^([0-9]{4})[/.]([0-9]+)[/.]", r"\1-\2-")
    texts = pc.replace_substring_regex(texts, r" (UTC|GMT)$", "")
    texts = pc.replace_substring_regex(texts, r"^([0-9]{4})-?Q([1-4])$", r"\1-0\2")  # quarters sort as months do
    if (times := _by_iso(texts)) is not None:
        return [times]
    fitting = [form for form in _FORMATS if pc.strptime(texts[:_PROBES], form, "s", True).drop_null()]
    found = [pc.strptime(texts, form, "s", True) for form in fitting]
    fewest = min([len(texts) // 2, *(times.null_count for times in found)])
    return [_ticks(times) for times in found if times.null_count == fewest]


def _ticks(times: pa.Array | pa.ChunkedArray) -> np.ndarray:
    whole = times.cast(pa.int32() if times.type.bit_width == 32 else pa.int64())
    return numerals.to_floats(whole if isinstance(whole, pa.ChunkedArray) else pa.chunked_array([whole]))


def _is_period(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "pandas.period"
