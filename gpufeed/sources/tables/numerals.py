"""Turn a column of text into numbers, and refuse to guess where a value could be read in two ways.

The decimal mark is the one that each column shows, or else the training data's. If `decimal` is set, spaces and
apostrophes may group thousands too. Refused are 1,234 where nothing shows a decimal comma, 1.024 among whole numbers in
the hundreds, and 250.000 between semicolons. A less round 1.234 between semicolons is a fraction, with a warning.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

#: Digits with any marks: whatever somebody may have meant as a number.
NUMBER_LIKE = r"^[+\-−]?[.,]?[0-9][0-9.,' \x{a0}\x{202f}’]*([eE][+-]?[0-9]+)?$"
BOOLEANS = {"false": False, "true": True}
_SPACES = r"' \x{a0}\x{202f}’"
_OTHER = {".": ",", ",": "."}
_WORDS = {".": "point", ",": "comma"}
_SAMPLE = 1000
_LISTED = 5


class NotANumber(Exception):
    """The first cell that cannot be read, and the rest of a sentence that starts with its value."""

    def __init__(self, position: int, problem: str) -> None:
        self.position, self.problem = position, problem


def parse(
    cells: pa.ChunkedArray,
    cleaned: Callable[[], pa.ChunkedArray],
    decimal: str | None,
    marks_in_table: Callable[[], set[str]],
    delimiter: str,
) -> tuple[np.ndarray, str, NotANumber | None]:
    """float64 with NaN where missing, the decimal mark that was used, and a cell that leaves some doubt about it.

    `cleaned` gives the cells trimmed.
    """
    values = None if decimal == "," else _cast(cells)
    if values is None:
        cells = cleaned()
        # Python writes None for a missing number. In a column of text it is a word like any other.
        cells = pc.if_else(pc.equal(cells, "None"), None, pc.replace_substring(cells, "−", "-"))
        values = None if decimal == "," else _cast(cells)
    if values is not None:
        return values, ".", None if decimal else _thousands_points(cells, values, marks_in_table, delimiter)
    if are_booleans(cells):
        return to_floats(pc.equal(pc.ascii_lower(cells), "true")), ".", None
    mark = decimal or _guess_mark(cells, marks_in_table)
    groups = f"[{_OTHER[mark]}{_SPACES}]"
    grouped = f"|[1-9][0-9]{{0,2}}({groups}[0-9]{{3}})+" if decimal else ""
    pattern = f"(?i)^[+-]?((([0-9]+{grouped})([{mark}][0-9]*)?|[{mark}][0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)$"
    wrong = pc.invert(pc.match_substring_regex(cells, pattern))
    if (position := first(wrong)) is not None:
        raise NotANumber(position, _problem(cells[position].as_py(), mark, decimal) + _in_all(cells.filter(wrong)))
    if decimal:
        cells = pc.replace_substring_regex(cells, groups, "")
    return to_floats(pc.utf8_ltrim(pc.replace_substring(cells, ",", "."), "+")), mark, None


def to_floats(cells: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_decimal(cells.type):  # Arrow's direct cast is not always the nearest float
        cells = cells.cast(pa.string())
    return pc.cast(cells, pa.float64(), safe=False).to_numpy()


def stored_forms(number: float, kind: pa.DataType) -> list[float]:
    """What a column of this type may hold for `number`.

    A narrow float holds it rounded. Any column may have been float32 before, unless the result is a likely value.
    """
    with np.errstate(over="ignore"):
        half, single = float(np.float16(number)), float(np.float32(number))
    if pa.types.is_float16(kind):
        return [half]
    likely = np.isinf(single) or (single.is_integer() and abs(single) < 2**53)
    return [number, single] if pa.types.is_float32(kind) or not likely else [number]


def first(mask: pa.ChunkedArray) -> int | None:
    position = pc.index(mask, True).as_py()
    return None if position < 0 else position


def are_booleans(cells: pa.ChunkedArray) -> bool:
    present = cells.drop_null()
    return (
        len(present) > 0
        and present[0].as_py().lower() in BOOLEANS
        and pc.all(pc.is_in(pc.ascii_lower(present), pa.array(list(BOOLEANS)))).as_py()
    )


def starts_with_decimals(column: pa.ChunkedArray, mark: str) -> bool:
    """Whether its first rows are numbers, and use `mark` in a way that can only be decimal."""
    cells = column[:_SAMPLE]
    if not pc.any(pc.match_substring(cells, mark)).as_py():
        return False
    cells = pc.utf8_trim_whitespace(cells)
    return pc.mean(pc.match_substring_regex(cells, NUMBER_LIKE)).as_py() > 0.5 and shows_decimal(cells, mark)


def _cast(cells: pa.ChunkedArray) -> np.ndarray | None:
    with contextlib.suppress(pa.ArrowInvalid):
        pc.cast(cells[:16], pa.float64())  # Arrow words an error for every bad cell of a chunk, which is slow
        return to_floats(cells)
    return None


def _may_be_thousands(cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(cells, f"^[+-]?[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}$")


def shows_decimal(cells: pa.ChunkedArray, mark: str) -> bool:
    marked = pc.match_substring_regex(cells, f"^[+-]?[0-9]*[{mark}][0-9]+([eE][+-]?[0-9]+)?$")
    return bool(pc.any(pc.and_not(marked, _may_be_thousands(cells, mark))).as_py())


def _guess_mark(cells: pa.ChunkedArray, marks_in_table: Callable[[], set[str]]) -> str:
    if shows_decimal(cells, ","):
        commas, points = (pc.sum(pc.match_substring(cells, mark)).as_py() for mark in ",.")
        return "," if commas >= points else "."
    return "," if first(_may_be_thousands(cells, ",")) is not None and marks_in_table() == {","} else "."


def _thousands_points(
    cells: pa.ChunkedArray, values: np.ndarray, marks: Callable[[], set[str]], delimiter: str
) -> NotANumber | None:
    """1.234 is a fraction, unless all the column's points could group thousands and something suggests they do.

    Strong signs raise. The doubt is returned if the only one is a semicolon between the cells.
    """
    head = values[:64]
    if any(re.search(r"\.(?![0-9]{3}$)|^-?0\.", cell or "") for cell in cells[: len(head)].to_pylist()):
        return None
    if not any(b"." in (chunk.buffers()[2] or pa.py_buffer(b"")).to_pybytes() for chunk in cells.chunks):
        return None
    pointed = np.asarray(pc.fill_null(_may_be_thousands(cells, "."), False))
    if not pointed.any() or shows_decimal(cells, ".") or "." in marks():
        return None
    bare = np.abs(values[~pointed & np.isfinite(values)])
    out_of_scale = len(bare) and bare.max() < 1000 and np.median(bare) > 10 * np.median(np.abs(values[pointed]))
    round_as_prices = delimiter != "," and not (np.rint(values[pointed] * 1000) % 100).any()
    position = int(pointed.argmax())
    doubt = NotANumber(position, _ambiguous(cells[position].as_py(), "."))
    if marks() or out_of_scale or round_as_prices:
        raise doubt
    return doubt if delimiter == ";" else None


def _ambiguous(text: str, mark: str) -> str:
    return (
        f"is ambiguous: it could be {text.replace(mark, '')} or {text.replace(mark, '.')}. Set `decimal` to "
        f"{mark!r} if the {_WORDS[mark]} starts a fraction, or to {_OTHER[mark]!r} if it groups thousands."
    )


def _in_all(wrong: pa.ChunkedArray) -> str:
    """The column's other bad cells, so that one round of corrections can mend them all."""
    if len(wrong) == 1:
        return ""
    values = [repr(value[:30]) for value in pc.unique(wrong[:_SAMPLE])[: _LISTED + 1].to_pylist()]
    listed = ", ".join(values[:_LISTED]) + ", ..." * (len(values) > _LISTED)
    return f" In all, {len(wrong):,} of the column's cells cannot be read: {listed}."


def _problem(text: str, mark: str, decimal: str | None) -> str:
    if decimal is None and (found := re.fullmatch(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}", text)):
        return _ambiguous(text, found.group(1))
    if re.fullmatch(r"[+-]?[0-9]*[.,][0-9]+", text):
        return (
            f"has a decimal {_WORDS[_OTHER[mark]]}, but "
            f"{f'`decimal` is {mark!r}' if decimal else f'others in the column have a {_WORDS[mark]}'}. "
            "Write them all in one way."
        )
    if decimal is None and re.fullmatch(r"[+-]?[0-9]{1,3}(\W[0-9]{3})+([.,][0-9]+)?", text):
        return "seems to group its thousands. Set `decimal` to the mark that starts a fraction, '.' or ','."
    return "is not a number. Correct it or, if it marks a missing value, add it to `na_values`."
