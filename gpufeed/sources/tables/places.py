"""Where each row of a table is, in the words that a message uses."""

from __future__ import annotations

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

    def __call__(self, position: int) -> str:
        if self.rows is None:
            return f"{self.name}, row {position} (counted from 0)"
        row = self.rows[position]
        line = row if self.lines is None else self.lines[position]
        return f"{self.name}, row {row}" + (f" (line {line})" if line != row else "")


@dataclass(frozen=True, eq=False)
class PlacesOf:
    """The places of things, such as boxes, that each come from one of a table's rows."""

    places: Places
    positions: np.ndarray

    def __call__(self, number: int) -> str:
        return self.places(int(self.positions[number]))
