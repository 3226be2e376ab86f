"""Cells that hold lists: Parquet's own, and text as Python, NumPy and JSON print it."""

from __future__ import annotations

import contextlib
import re
import warnings
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpufeed.base import syntax
from gpufeed.sources.tables import limits
from gpufeed.sources.tables.column import SheetColumn, is_text
from gpufeed.sources.tables.numerals import first
from gpufeed.sources.tables.options import markers

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_WRAPPED = re.compile(r"(?:array|tensor|frozenset|set)\((.*?)(?:,\s*dtype=[^,]*)?\)", re.DOTALL)
_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[^()]*)\)")
_NUMBER = r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|nan|inf)"
_VECTOR = re.compile(rf"(?:array|tensor)?[\[(][\[(\s]*(?:np\.\w+\()?{_NUMBER}(?:[\s,)\]].*)?(?<=[\])])", re.DOTALL)
# For Arrow, which takes a whole column: all that surrounds the numbers of a list.
_PACKING = r"dtype=[\w.]+|[A-Za-z_][\w.]*\(|[\[\]()]"
_SHORTENED = "is shortened with `...`, so its values are lost. Save it with `.tolist()`, or as Parquet."


def is_list(kind: pa.DataType) -> bool:
    """Reading makes every type of list this one."""
    return pa.types.is_large_list(kind)


def holds_numbers(column: SheetColumn) -> bool:
    """Whether its cells are lists of numbers. Of text, the first cell decides."""
    kind = column.cells.type
    if not is_text(kind) or column.embedded:
        while is_list(kind):
            kind = kind.value_type
        numbers = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
        return is_list(column.cells.type) and any(test(kind) for test in numbers)
    at = 0 if column.cells[0].is_valid else first(column.cells.is_valid())
    if at is not None and column.cells[at].as_py() in markers(column.origin.reading, column.origin.untyped):
        at = first(column.text().is_valid())
    return at is not None and bool(_VECTOR.fullmatch(column.cells[at].as_py().strip()))


def as_numbers(column: SheetColumn) -> pa.ChunkedArray:
    """Each cell as a list, null where it is missing or empty. Text may lack the brackets."""
    lists = column.cells
    if not is_list(lists.type):
        text = column.text()
        if (at := first(pc.match_substring(text, "..."))) is not None:
            raise column.error(at, _SHORTENED)
        text = pc.utf8_trim(pc.replace_substring_regex(text, _PACKING, " "), " ,\r\n")
        lists = pc.split_pattern_regex(pc.if_else(pc.equal(text, ""), None, text), r"[,;\s]+")
    return pc.if_else(pc.equal(pc.list_value_length(lists), 0), None, lists)


def elements(column: SheetColumn, lists: pa.ChunkedArray, width: int) -> list[SheetColumn]:
    """A column for each place in the `lists`. A comma separates their numbers, so their decimal mark is the point."""
    origin = replace(column.origin, reading=replace(column.origin.reading, decimal="."))
    return [replace(column, cells=pc.list_element(lists, part), origin=origin) for part in range(width)]


def spread(column: SheetColumn) -> list[SheetColumn]:
    """A column of vectors as the columns `name[0]`, `name[1]` and so on. Any other stays as it is."""
    if not holds_numbers(column):
        return [column]
    lists = as_numbers(column)
    lengths = pc.list_value_length(lists)
    width = next(iter(lengths.drop_null()[:1].to_pylist()), 1)
    if (at := first(pc.not_equal(lengths, width))) is not None:
        raise column.error(
            at,
            f"has {lengths[at]} numbers, but the first list has {width}. Give them one length, name the column in "
            "`drop` or, if it is a target that lists labels, set `target_type: multi_label`.",
        )
    if width > limits.MAX_COLUMNS:
        raise column.error(0, f"has more than {limits.MAX_COLUMNS:,} numbers. Save them as an array, for `arrays`.")
    parts = [replace(part, name=f"{column.name}[{at}]") for at, part in enumerate(elements(column, lists, width))]
    return [inner for part in parts for inner in (spread(part) if is_list(part.cells.type) else [part])]


def is_multi_hot(column: SheetColumn) -> bool:
    """Whether its lists all have one length and hold only 0 and 1, which lists of labels would not."""
    if not holds_numbers(column):
        return False
    lists = as_numbers(column).drop_null()
    lengths = pc.unique(pc.list_value_length(lists)).to_pylist()
    if len(lengths) != 1 or is_list(lists.type.value_type):
        return False
    texts = pc.ascii_lower(pc.cast(pc.list_flatten(lists), pa.string())).drop_null()
    flags = pa.array(["1", "1.", "1.0", "true", "0", "0.", "0.0", "false", "nan", "none"])
    return bool(pc.all(pc.is_in(texts, flags)).as_py()) and lengths[0] > 1


def distinct_lists(column: SheetColumn) -> tuple[list[list[str] | str], np.ndarray]:
    """The distinct cells, and each row's number among them. A cell that is no list in brackets stays text.

    The number is -1 where the list is missing, or one of its labels is.
    """
    if is_list(column.cells.type):
        number_of: dict[tuple[str, ...], int] = {}
        rows = (None if cell is None or None in cell else tuple(map(str, cell)) for cell in column.cells.to_pylist())
        codes = np.array([-1 if row is None else number_of.setdefault(row, len(number_of)) for row in rows], np.int64)
        return [list(row) for row in number_of], codes
    texts, codes = column.distinct()
    cells = list(map(parse, texts))
    for number, cell in enumerate(cells):
        if isinstance(cell, str) and re.search(r"\[\s*['\"]", cell):
            raise column.error(
                int((codes == number).argmax()), "is not one whole list. Keep the list alone in its cell."
            )
        if isinstance(cell, list) and "..." in cell and not re.search(r"['\"]\.\.\.['\"]", texts[number]):
            raise column.error(int((codes == number).argmax()), _SHORTENED)
    return [*cells, []], np.where(_are_empty(column), len(cells), codes)


def _are_empty(column: SheetColumn) -> np.ndarray:
    """Which cells list no labels: empty text, which a CSV file gives as null. `NA` and other nulls are missing."""
    cells = column.cells
    empty = cells.is_null().to_numpy() & column.origin.untyped
    if is_text(cells.type):
        return empty | pc.fill_null(pc.equal(pc.utf8_trim_whitespace(cells), ""), False).to_numpy()
    return empty


def parse(text: str) -> list[str] | str:
    """The items of `['a', 'b']`, `('a',)`, `{1, 2}`, `['a' 'b']` or `[a, b]`, and otherwise the text."""
    wrapped = _WRAPPED.fullmatch(text)
    cell = (wrapped[1] or "[]") if wrapped else text
    if cell[:1] + cell[-1:] not in ("[]", "()", "{}"):
        return text
    inside = _SCALAR.sub(r"\1", cell[1:-1]).strip()
    if re.fullmatch(rf"(?:(?:{_QUOTED}|{_NUMBER}|\.\.\.)(?:[\s,]+|$))*", inside):
        return [_unquoted(item) for item in re.findall(rf"{_QUOTED}|[^\s,]+", inside)]
    # A name may have brackets of its own, as `(none)` and `(a) b (c)` have.
    if cell[0] == "(" and ("," not in inside or re.match(r"[^(]*\)", inside)):
        return text
    return [_unquoted(item.strip()) for item in re.findall(rf"\s*(?:{_QUOTED})\s*(?=,|$)|[^,]+", inside)]


def _unquoted(item: str) -> str:
    if not re.fullmatch(_QUOTED, item):
        return item
    if "\\" in item:
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes that Python does not have
            # JSON escapes a slash, and writes a rare character as two halves.
            return syntax.literal_eval(item.replace("\\/", "/")).encode("utf-16", "surrogatepass").decode("utf-16")
    return item[1:-1]
