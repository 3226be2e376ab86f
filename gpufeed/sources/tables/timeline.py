"""The order of a table's rows in time, on which windows and `last` splits rely.

It is that of the columns that `time` names. Without them it is the rows' own, unless a column of times says otherwise.

That check goes by a date index, by partitions such as `year=`, and by columns of dates or with names like `timestamp`.
It fails if those descend, are jumbled, or show that `last` would not get the latest rows.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from gpufeed.errors import DataError
from gpufeed.sources.tables import missing
from gpufeed.sources.tables.column import SheetColumn
from gpufeed.sources.tables.moments import holds_dates, readings
from gpufeed.sources.tables.options import Names, name_key, several, words_of
from gpufeed.sources.tables.sheet import Sheet

#: A column of these names gives the rows' time, whether it holds dates or numbers.
USUAL_TIMES = ("timestamp", "datetime", "date", "unixtime")
_CALENDAR = ("year", "quarter", "month", "week", "day", "date", "dt", "ds", "hour", "minute")
#: Dates of these names give the rows' time. Numbers may be durations or temperatures.
_OF_DATES = ("time", "ts", "t", "dt", "ds", "step", "timestep", "period", "year", "month", "week", "day", "hour")
#: A column with one of these words in its name may give the rows' time, unless it counts down.
_OF_TIME = {"time", "timestamp", "datetime", "date", "unix", "epoch", "utc", "ts", "dt", "at", "frame"}
_OF_COUNTDOWN = {"to", "until", "till", "left", "remaining", "before", "ago", "since"}
_OF_BIRTH = re.compile("birth|born|^dob$")
#: The shares of a clock's steps that must go back for it to count as out of order, and as running backwards.
_JUMBLED, _BACKWARDS = 0.25, 0.9


class _Clock(NamedTuple):
    """Columns that may give the rows' time."""

    columns: list[SheetColumn]
    times: np.ndarray
    #: Each `sure` one must be in order, or else one of the `likely` ones. A `possible` one must only not run backwards,
    #: and may even do that beside another that runs forwards, as a temperature `T` may.
    role: Literal["sure", "likely", "possible"]


class Timeline:
    """`series` is each row's series, by number, where the table has several."""

    def __init__(self, sheet: Sheet, time: Literal[False] | Names | None, series: np.ndarray | None = None) -> None:
        self.series = np.zeros(len(sheet), np.int64) if series is None else series
        named = [] if time is False else [sheet.column(name, "time") for name in several(time)]
        self.is_sorted = bool(named)
        #: The rows, a series at a time and each in time order, and each row's place in that sequence.
        self.sequence = np.lexsort([*(_named_times(column) for column in reversed(named)), self.series])
        self.places = np.empty(len(sheet), np.int64)
        self.places[self.sequence] = np.arange(len(sheet))
        clocks = _clocks(sheet) if time is None else ()
        self._clocks = [clock for clock in clocks if np.fmax.reduce(clock.times) > np.fmin.reduce(clock.times)]

    def require_latest_last(self, rows: np.ndarray, periods: np.ndarray) -> None:
        """Refuse if a row is earlier than one of an earlier period. `periods` numbers the splits of `rows` in time."""
        series = self.series[rows]

        def too_early(clock: _Clock) -> int | None:
            latest, times = np.full((series.max() + 1, periods.max() + 2), -np.inf), clock.times[rows]
            np.maximum.at(latest, (series, periods + 1), np.nan_to_num(times, nan=-np.inf))
            early = times < np.maximum.accumulate(latest, axis=1)[series, periods]
            return int(rows[early.argmax()]) if early.any() else None

        self._judge(too_early, np.diff(self.series[self.sequence]) != 0, "`last` would not hold out the latest rows")

    def steps_back(self, breaks: np.ndarray) -> np.ndarray:
        """Where in the `sequence` time goes back, apart from the `breaks`. It is refused if that is often."""

        def jumbled(clock: _Clock) -> int | None:
            return self._first_step_back(clock, breaks, _JUMBLED)

        clock = self._judge(jumbled, breaks, "windows would not be stretches of time")
        return np.zeros_like(breaks) if clock is None else (np.diff(clock.times[self.sequence]) < 0) & ~breaks

    def _judge(self, fault: Callable[[_Clock], int | None], breaks: np.ndarray, harm: str) -> _Clock | None:
        """The clock that gives the rows' time, if one does. `fault` finds a row that is out of order by a clock."""
        sure = [clock for clock in self._clocks if clock.role == "sure"]
        judges = sure or [clock for clock in self._clocks if clock.role == "likely"]
        faults = [(clock, fault(clock)) for clock in judges]
        sound = [clock for clock, row in faults if row is None]
        faults = faults if sure or not sound else []
        possible = [clock for clock in self._clocks if clock.role == "possible"]
        runs_forward = sure or any(self._first_step_back(clock, breaks, _JUMBLED) is None for clock in possible)
        watched = [clock for clock in self._clocks if clock.role != "possible" or not runs_forward]
        faults += [(clock, self._first_step_back(clock, breaks, _BACKWARDS)) for clock in watched]
        for clock, row in faults:
            if row is not None:
                names = ", ".join(column.name for column in clock.columns)
                raise DataError(
                    f"{clock.columns[0].origin.places(row)}: by {names!r}, this row is earlier than one above it, so "
                    f"{harm}. Set `time: {names if len(clock.columns) == 1 else f'[{names}]'}` to go by that, or "
                    "`time: false` to go by the rows' own order. For windows over several series, set `series`.",
                    key="time",
                )
        return sound[0] if sound else None

    def _first_step_back(self, clock: _Clock, breaks: np.ndarray, share: float) -> int | None:
        """The first row at which time goes back, if it does in this `share` of its steps."""
        steps = np.where(breaks, 0, np.diff(clock.times[self.sequence]))
        back, forth = np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)
        return int(self.sequence[(steps < 0).argmax() + 1]) if back and back >= share * (back + forth) else None


def _named_times(column: SheetColumn) -> np.ndarray:
    first, *others = readings(column) or [np.full(len(column.cells), np.nan)]
    if (unknown := np.isnan(first)).any():
        missing.refuse(missing.gaps_in([(column, column.cells.is_null().to_numpy())]), "Every row must have its time.")
        raise column.error(unknown.argmax(), "is no number, and no date as the others are. Write it as 2024-01-31.")
    order = np.argsort(first, kind="stable")
    for other in others:
        if (differs := np.diff(other[order]) < 0).any():
            raise column.error(order[differs.argmax()], "may start with its day or its month. Write it as 2024-01-31.")
    return first


def _clocks(sheet: Sheet) -> Iterator[_Clock]:
    by_name = {name_key(column.name): column for column in sheet.columns}
    calendar = [by_name[name] for name in _CALENDAR if name in by_name]
    folders = [column for column in calendar if column.in_folders]
    for column in folders:
        if not readings(column) and not re.search("[0-9]", "".join(column.distinct()[0])):
            raise column.error(0, "has no known place in time. List the folders in order, and set `time: false`.")
    yield from _clock([column for column in folders if readings(column)], "sure")
    if "year" in by_name and "month" in by_name:
        yield from _clock([by_name[name] for name in ("year", "month", "day") if name in by_name], "likely")
    for name, column in by_name.items():
        if column.in_folders and name in _CALENDAR:
            continue
        if name in USUAL_TIMES or ((column.is_index or name in _OF_DATES) and holds_dates(column)):
            yield from _clock([column], "sure")
        elif holds_dates(column) and not _OF_BIRTH.search(name):
            yield from _clock([column], "likely")
        elif name in _OF_DATES or _may_be_time(column):
            yield from _clock([column], "possible")


def _may_be_time(column: SheetColumn) -> bool:
    """Whether it is named like `open_time` or `createdAt`, or is pandas' index of the time that has passed."""
    words = set(words_of(column.name))
    if column.is_index and pa.types.is_duration(column.cells.type):
        return True
    return bool(words & _OF_TIME) and not words & _OF_COUNTDOWN and not _OF_BIRTH.search(name_key(column.name))


def _clock(columns: Sequence[SheetColumn], role: Literal["sure", "likely", "possible"]) -> list[_Clock]:
    """One clock of the columns, from the coarsest to the finest, or none if they cannot be read as times."""
    ways = [readings(column) for column in columns]
    if not ways or not all(ways):
        return []
    times, *finer = (min(own, key=_turns) for own in ways)
    for part in finer:
        unknown = np.isnan(times) | np.isnan(part)
        coarse, fine = (np.unique(one, return_inverse=True)[1] for one in (times, part))
        times = np.where(unknown, np.nan, coarse * (fine.max() + 1.0) + fine)
    return [_Clock(list(columns), times, role)]


def _turns(times: np.ndarray) -> int:
    """How many steps go against the others. The right reading of day and month has the fewest."""
    steps = np.diff(times)
    return int(min(np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)))
