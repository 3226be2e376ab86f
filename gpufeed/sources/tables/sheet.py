"""A table that has been read: its columns by name, and what was guessed."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from gpufeed.errors import ConfigError, DataError, suggest, warn
from gpufeed.io.locations import Location
from gpufeed.sources.tables.column import Origin, SheetColumn
from gpufeed.sources.tables.options import Name, name_key
from gpufeed.sources.tables.places import Places


@dataclass(frozen=True, eq=False)
class Sheet:
    columns: list[SheetColumn]
    places: Places
    #: What was guessed or left out so far, a sentence each.
    remarks: list[str]
    #: The folder that holds its files, if it has files.
    folder: Location | None = None
    #: For each of its files, the path from that folder to the one in which its rows' file names start.
    subfolders: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.columns[0].cells)

    @property
    def name(self) -> str:
        return self.places.name

    @property
    def origin(self) -> Origin:
        return self.columns[0].origin

    @property
    def notes(self) -> tuple[str, ...]:
        """The remarks, with what reading the columns has shown since."""
        remarks = list(self.remarks)
        commas = [column.name for column in self.columns if column.decimal_comma]
        if commas and self.origin.reading.decimal is None:
            remarks.append(f"Decimal commas are read in {listing(commas)} (`decimal`).")
        return (f"{self.name}: {' '.join(remarks)}",) if remarks else ()

    def with_empty_rows(self) -> Sheet:
        """With each row that has nothing in its cells back in its place, as a row of missing values."""
        rows, empty = np.asarray(self.places.rows), self.places.empty
        at = np.searchsorted(rows, empty)
        shifts = (np.asarray(self.places.lines) - rows)[at.clip(max=len(rows) - 1)]
        lines = np.insert(np.asarray(self.places.lines), at, empty + shifts)
        places = replace(self.places, rows=np.insert(rows, at, empty), lines=lines, empty=empty[:0])
        taken = np.insert(np.arange(len(rows)), at, -1)
        indices, origin = pa.array(taken, mask=taken < 0), replace(self.origin, places=places)
        columns = [replace(column, cells=column.cells.take(indices), origin=origin) for column in self.columns]
        return replace(self, columns=columns, places=places)

    def empty_rows_above(self) -> np.ndarray:
        """For each row, how many rows without values were left out above it."""
        empty = self.places.empty
        return np.searchsorted(empty, np.asarray(self.places.rows)) if len(empty) else np.zeros(len(self), np.int64)

    def warn(self, remark: str) -> None:
        """Add a remark that should not wait for `explain()`."""
        self.remarks.append(remark)
        warn(f"{self.name}: {remark}")

    def find(self, name: Name) -> SheetColumn | None:
        """The column of this name. Failing that, the one that differs only in case, spaces, `_` and `-`."""
        alike = self._by_key.get(name_key(name), [])
        found = [column for column in alike if column.name == str(name)] or alike
        if len(found) > 1:
            numbers = " and ".join(str(self.columns.index(column) + 1) for column in found[:2])
            raise DataError(f"{self.name}: columns {numbers} are both called {str(name)!r}. Rename one of them.")
        return found[0] if found else None

    def column(self, name: Name, key: str) -> SheetColumn:
        """The column that the setting `key` names."""
        found = self.find(name)
        if found is None:
            hint = suggest(name, (column.name for column in self.columns))
            if len(self.columns) == 1:
                hint += " If the file has more than one column, set `delimiter`."
            raise ConfigError(f"`{key}`: {self.name} has no column {str(name)!r}. {hint}", key=key)
        return found

    def usual(self, given: Name | None, names: Iterable[str], key: str, holds: str) -> SheetColumn:
        """The column that `key` names, or else the first that has one of the usual `names`."""
        if given is not None:
            return self.column(given, key)
        for name in names:
            if found := self.find(name):
                self.remarks.append(f"Column {found.name!r} holds {holds} (`{key}`).")
                return found
        raise ConfigError(
            f"{self.name}: set `{key}` to the column that holds {holds}. "
            f"It has {listing([column.name for column in self.columns], 20)}.",
            key=key,
        )

    @functools.cached_property
    def _by_key(self) -> dict[str, list[SheetColumn]]:
        columns = defaultdict(list)
        for column in self.columns:
            columns[name_key(column.name)].append(column)
        return columns


def listing(names: list[str], most: int = 5) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")
