"""Read JSON Lines through Arrow: an object on each line, whose keys are the columns.

A key has one type throughout, and text stays text. A key that a line lacks is a missing value.
"""

from __future__ import annotations

import bisect
import json
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpufeed.errors import DataError
from gpufeed.sources.tables import limits
from gpufeed.sources.tables.finding import JSON_LINES
from gpufeed.sources.tables.places import Places
from gpufeed.sources.tables.typed import Typed, from_memory

_START = re.compile(rb"""(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*["'][^"'\n]*["']\s*:""")
_LINE = re.compile(rb"\S[^\n]*")
_TEXT_OR_NAN = re.compile(rb'("[^"\\\n]*(?:\\.[^"\\\n]*)*")|NaN')


def is_json(start: bytes, name: str) -> bool:
    """Whether a file with this start, and this name, is meant as JSON."""
    return bool(_START.match(start) or JSON_LINES.search(name))


def read_json_lines(data: bytes, name: str) -> tuple[list[Typed], Places]:
    """The columns of UTF-8 `data`, and each row's line. A key that a line lacks is a missing value."""
    if b"\r" in data and b"\n" not in data:
        data = data.replace(b"\r", b"\n")
    if b"NaN" in data:  # JSON has none, but Python writes it
        data = _TEXT_OR_NAN.sub(lambda found: found[1] or b"null", data)
    starts, ends = np.fromiter((line.span() for line in _LINE.finditer(data)), np.dtype((np.int64, 2))).T
    text = np.frombuffer(data, np.uint8)
    places = Places(name, np.searchsorted(np.flatnonzero(text == ord("\n")), starts) + 1, unit="line")
    if not len(starts):
        return [], places
    if (long := ends - starts > limits.MAX_JSON_LINE).any() and text[starts[long.argmax()]] == ord("{"):
        raise DataError(
            f"{places(long.argmax())}: it is longer than the limit of {limits.MAX_JSON_LINE:,} bytes. Put one row on "
            "each line and, if rows are that long, save the table as Parquet."
        )

    def parse(count: int, schema: pa.Schema | None = None) -> pa.Table:
        """The first `count` rows."""
        import pyarrow.json

        if (text[starts[:count]] != ord("{")).any():  # Arrow has crashed on a bare null
            raise ValueError("a line is no object")
        table = pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(data)[: ends[count - 1]]),
            parse_options=pyarrow.json.ParseOptions(explicit_schema=schema),
        )
        if len(table) != count:
            raise ValueError("the lines are not the rows")
        return table

    try:
        table = parse(len(starts))
        schema = pa.schema(list(map(_as_written, table.schema, table.columns)))
        return from_memory(table if schema == table.schema else parse(len(starts), schema)), places
    except (pa.ArrowException, ValueError) as error:
        # Arrow counts rows from the start of a block, so the line is found by halving.
        row = bisect.bisect_left(range(1, len(starts)), True, key=lambda count: bool(_complaint(parse, count)))
        line = data[starts[row] : ends[row]].decode().strip()
        raise DataError(f"{places(row)}: {_problem(line, _complaint(parse, row + 1) or str(error))}") from None


def _as_written(field: pa.Field, cells: pa.ChunkedArray) -> pa.Field:
    """Arrow makes times of text that looks like them, and floats of ids beyond int64."""
    if pa.types.is_floating(field.type) and 2**63 <= (pc.max(pc.abs(cells)).as_py() or 0) < 2**64 * 1.001:
        whole = pc.all(pc.equal(cells, pc.floor(cells))).as_py()
        return field.with_type(pa.decimal128(38)) if whole else field
    return field.with_type(_without_times(field.type))


def _without_times(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _complaint(parse: Callable[[int], pa.Table], count: int) -> str | None:
    try:
        parse(count)
    except (pa.ArrowException, ValueError) as error:
        return str(error)
    return None


def _problem(line: str, complaint: str) -> str:
    """What is wrong with the first line that Arrow cannot take, and the fix."""
    if line.startswith("["):
        return "it starts a list, but JSON Lines has one object on each line. Save it so: in pandas, with `lines=True`."
    try:
        is_object = isinstance(json.loads(line), dict)
    except json.JSONDecodeError as error:
        return (
            f"{line[:60]!r} is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1}). "
            "Correct it or remove it. Each line must be one whole object."
        )
    except (ValueError, RecursionError):
        is_object = True
    if not is_object:
        return f'{line[:60]!r} is not an object. Write each row as in {{"file_name": "a.jpg"}}.'
    if changed := re.search(r"Column\(/(.*)\) changed from (\w+) to (\w+)", complaint):
        return f"{changed[1]!r} is of the type {changed[3]} here, but {changed[2]} above. Give each key one type."
    return f"{line[:60]!r} cannot be read ({re.sub(r' in row [0-9]+', '', complaint)}). Correct it or remove it."
