"""Where each row of a table is, in the words that a message uses."""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Places:
    """Call it with a row's position in the table. It holds none of the table, and it pickles."""

    name: str
    #: Each row's number as a spreadsheet shows it. None for formats that programs index from 0.
    rows: range | np.ndarray | None = None
    #: Each row's line in an editor, where quoted line breaks make the two differ.
    lines: np.ndarray | None = None
    #: The numbers of the rows that have cells but nothing in them. They are not among `rows`.
    empty: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    #: For a table of several files: their names, and what each adds to its own numbers in all of the above.
    files: tuple[str, ...] = ()
    offsets: tuple[int, ...] = ()
    #: What `rows` count.
    unit: str = "row"

    def __call__(self, position: int) -> str:
        row = position if self.rows is None else self.rows[position]
        name, offset = self._file(row)
        if self.rows is None:
            return f"{name}, row {row - offset} (counted from 0)"
        line = row if self.lines is None else self.lines[position]
        return f"{name}, {self.unit} {row - offset}" + (f" (line {line - offset})" if line != row else "")

    def first_empty(self) -> str:
        name, offset = self._file(self.empty[0])
        return f"row {self.empty[0] - offset}" + (f" of {name}" if self.files else "")

    def file_numbers(self, count: int) -> np.ndarray:
        """For each of the table's `count` rows, its file's place among `files`."""
        return np.searchsorted(self.offsets[1:], np.arange(count) if self.rows is None else self.rows, "right")

    def _file(self, row: int) -> tuple[str, int]:
        number = bisect.bisect_right(self.offsets, row) - 1
        return (self.files[number], self.offsets[number]) if self.files else (self.name, 0)


def joined_places(name: str, parts: list[Places], lengths: list[int]) -> Places:
    files = tuple(part.name for part in parts)
    if parts[0].rows is None:
        return Places(name, files=files, offsets=(0, *itertools.accumulate(lengths[:-1])))
    rows = [np.asarray(part.rows) for part in parts]
    lines = [own if part.lines is None else part.lines for part, own in zip(parts, rows, strict=True)]
    ends = (int(part.empty.max(initial=own[-1])) + 1 for part, own in zip(parts[:-1], rows, strict=False))
    offsets = (0, *itertools.accumulate(ends))

    def shifted(numbers: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([own + offset for own, offset in zip(numbers, offsets, strict=True)])

    return Places(
        name, shifted(rows), shifted(lines), shifted([part.empty for part in parts]), files, offsets, parts[0].unit
    )


@dataclass(frozen=True, eq=False)
class PlacesOf:
    """The places of things, such as boxes, that each come from one of a table's rows."""

    places: Places
    positions: np.ndarray

    def __call__(self, number: int) -> str:
        return self.places(int(self.positions[number]))
