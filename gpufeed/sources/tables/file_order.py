"""The order in time of a table's files, as far as their names tell it.

Numbers sort as numbers, months as their numbers, and a date from its year down, however it is written.
"""

from __future__ import annotations

import re
from decimal import Decimal

from gpufeed.errors import ConfigError
from gpufeed.io.locations import Location

_MONTHS = (
    "jan(?:uary)?", "feb(?:ruary)?", "mar(?:ch)?", "apr(?:il)?", "may", "june?", "july?", "aug(?:ust)?",
    "sep(?:t|tember)?", "oct(?:ober)?", "nov(?:ember)?", "dec(?:ember)?",
)  # fmt: skip
_MONTH = re.compile(rf"(?<![a-z])(?:{'|'.join(_MONTHS)})(?![a-z])", re.I)
_YEAR = r"(?P<year>(?:19|20)[0-9]{2})(?![0-9])"
#: Where a date may start: not within a number, nor within another date.
_START = "(?<![0-9])(?<![0-9][-_.])"
#: As in `15-Jan-2020`, `Jan_15_2020` and `Jan/2020`.
_WORDED = re.compile(
    rf"(?:(?<![0-9])(?P<early>[0-9]{{1,2}})[-_. ]?)?(?P<month>{_MONTH.pattern})"
    rf"(?:[-_. ]?(?P<late>[0-9]{{1,2}})(?![0-9]))?[-_., /]*{_YEAR}",
    re.I,
)
#: As in `Q1-2020`, `W07_2020` and `01-2020`.
_OF_YEAR = re.compile(
    rf"(?:(?<![a-z])[qhw](?=[0-9])|{_START}(?=(?:0?[1-9]|1[0-2])[-_. ]))(?P<part>[0-9]{{1,2}})[-_. /]?{_YEAR}", re.I
)
#: As in `31-01-2020` and `01-31-2020`.
_NUMERIC = re.compile(rf"{_START}(?P<one>[0-9]{{1,2}})(?P<mark>[-_.])(?P<two>[0-9]{{1,2}})(?P=mark){_YEAR}")
#: A year, or a number before the month, as in `1_nov`, tells which January is meant.
_COUNTED = re.compile(rf"(?<![0-9a-z]){_YEAR}|(?:[0-9].*{_MONTH.pattern})|{_MONTH.pattern}[0-9]{{4}}", re.I)
#: The keys of partitions, from the coarsest to the finest.
_KEYS = ("y|yr|yyyy|year", "q|qtr|quarter", "m|mm|mon|month", "w|wk|week", "d|dd|day")
#: Only the value of a partition has a sign or a fraction.
_NUMBER = re.compile(r"((?<==)-?[0-9]+(?:\.[0-9]+)?$|[0-9]+)")


def time_order(places: list[Location], pattern: Location, base: Location, has_time: bool) -> list[int]:
    """The positions of the `places` that `pattern` found below `base`. Its braces keep the order that they came in.

    Names that leave the order in doubt are refused, unless a column `has_time`.
    """
    listed = {depth for depth, part in enumerate(pattern.parts) if "{" in part}
    turns: dict[tuple[str, ...], int] = {}

    def name(parts: tuple[str, ...]) -> str:
        own = (
            f"#{turns.setdefault(parts[: depth + 1], len(turns))}#" if depth in listed else parts[depth]
            for depth in range(len(base.parts), len(parts))
        )
        return "/".join(_coarse_first(list(own)))

    order, doubt = _by_dates([name(place.parts) for place in places])
    if doubt and not has_time:
        raise ConfigError(
            f"`path`: the names of the files in {pattern} {doubt}, so their order in time is not known. List the "
            "files in that order, or name a column in `time`.",
            key="path",
        )
    return order


def _by_dates(names: list[str]) -> tuple[list[int], str | None]:
    """The likeliest order, and what may be wrong with it."""
    if all(map(_MONTH.search, names)):
        months = {_number_of(month) for name in names for month in _MONTH.findall(name)}
        wraps = {"_1_", "_12_"} <= months and len(months) < 12 and not all(map(_COUNTED.search, names))
        names = [_MONTH.sub(lambda month: _number_of(month[0]), _WORDED.sub(_from_year, one)) for one in names]
        return _order(names), "have December and January but no year" if wraps else None
    if all(map(_NUMERIC.search, names)):
        orders = [
            _order([_NUMERIC.sub(rf"\g<year>_\g<{month}>_\g<{day}>", name) for name in names])
            for month, day in (("one", "two"), ("two", "one"))
            if all(int(date[month]) <= 12 for name in names for date in _NUMERIC.finditer(name))
        ] or [_order(names)]
        return orders[0], "may start with their day or their month" if orders[0] != orders[-1] else None
    if all(map(_OF_YEAR.search, names)):
        names = [_OF_YEAR.sub(r"\g<year>_\g<part>", one) for one in names]
    return _order(names), None


def _coarse_first(parts: list[str]) -> list[str]:
    """With `m=1/y=2020` as `y=2020/m=1`. Other folders stay where they are."""
    ranks = {
        at: rank for at, part in enumerate(parts) for rank, key in enumerate(_KEYS) if re.match(f"(?i)({key})=", part)
    }
    moved = dict(zip(ranks, sorted(ranks, key=ranks.__getitem__), strict=True))
    return [parts[moved.get(at, at)] for at in range(len(parts))]


def _number_of(month: str) -> str:
    return next(f"_{number}_" for number, form in enumerate(_MONTHS, 1) if re.fullmatch(form, month, re.I))


def _from_year(date: re.Match[str]) -> str:
    return f"{date['year']}{_number_of(date['month'])}{date['late'] or date['early'] or ''}"


def _order(names: list[str]) -> list[int]:
    return sorted(range(len(names)), key=lambda at: [_with_numbers(part) for part in names[at].split("/")])


def _with_numbers(name: str) -> list[object]:
    """The name as text and numbers in turn."""
    return [Decimal(piece) if at % 2 else piece for at, piece in enumerate(_NUMBER.split(name))]
