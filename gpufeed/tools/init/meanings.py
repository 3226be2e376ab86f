"""Tell from a column's name and cells what it holds: measurements, categories, identifiers, times or ratings.

Identifiers and times are no measurements. A model learns nothing from them as numbers.
"""

from __future__ import annotations

import re

import numpy as np
import pyarrow.compute as pc

from gpufeed.sources.tables.column import SheetColumn
from gpufeed.sources.tables.numerals import NUMBER_LIKE
from gpufeed.sources.tables.options import name_key

NUMERIC = ("whole", "fraction", "boolean")
_MOST_CATEGORIES = 50
# A column with fewer other cells than this is numbers with typing errors, which the source names.
_NUMBER_SHARE = 0.9
_THINGS = (
    "user|reviewer|customer|member|visitor|item|product|movie|film|book|song|track|artist|anime|game|joke|video|"
    "article|recipe|business|store|shop|ad|listener|reader|viewer|rater|critic|album|restaurant|hotel"
)
_IDENTIFIER = re.compile(rf"({_THINGS})id|[ui]id|[ug]uid|isbn\d*|(parent)?asin|sku")
_THING = re.compile(rf"({_THINGS})(name|title|no|idx|index|code)?")
_RATING = re.compile(rf"({_THINGS}|review|star)?(ratings?|score)|stars|overall|(is)?click(ed)?|liked|plays|playcount")
_ROW_NUMBER = re.compile(r"#|no\.?|nr\.?|index|idx|(row|serial|sr|s)\.?(no\.?|number|num)|row")
_TIME = re.compile(r"time|date|epoch|unix|^ts$|(at|on)$")
#: From 1980 to 2040, in seconds. Finer units have 3, 6 or 9 more digits.
_UNIX_TIMES = 3.2e8, 2.2e9


def is_identifier(column: SheetColumn) -> bool:
    by_ending = re.search(r"(^|[ _.-])id(:token)?$", column.name, re.I) or column.name.endswith(("Id", "ID"))
    return bool(by_ending or _IDENTIFIER.fullmatch(name_key(column.name)))


def _names_things(column: SheetColumn) -> bool:
    """Whether its cells may stand for users, items and the like, which an embedding can learn."""
    named = is_identifier(column) or _THING.fullmatch(name_key(column.name))
    return bool(named) and column.kind in ("whole", "text", "mixed")


def _is_rating(column: SheetColumn) -> bool:
    return bool(_RATING.fullmatch(name_key(column.name))) and column.kind in ("whole", "fraction", "boolean")


def is_row_number(column: SheetColumn) -> bool:
    """Whether it counts the rows. In a table that is sorted by its target, that gives the target away."""
    named = _ROW_NUMBER.fullmatch(name_key(column.name))
    return bool(named) and column.kind == "whole" and bool((np.diff(column.numbers()) == 1).all())


def is_time(column: SheetColumn) -> bool:
    """Whether it holds points in time. A duration is a measurement like any other."""
    name = name_key(column.name)
    if "timestamp" in name:
        return True
    if column.kind in ("text", "mixed"):
        return all(re.match(r"\d{4}-\d\d-\d\d", cell) for cell in column.distinct()[0][:100])
    if column.kind not in ("whole", "fraction") or not (_TIME.search(name) or name.isdigit() or name == "when"):
        return False
    low, high = np.nanmin(numbers := column.numbers()), np.nanmax(numbers)
    as_digits = "date" in name and low >= 19000101 and high <= 21001231
    return as_digits or any(
        _UNIX_TIMES[0] <= low / unit <= high / unit <= _UNIX_TIMES[1] for unit in (1, 1e3, 1e6, 1e9)
    )


def interactions(columns: list[SheetColumn]) -> tuple[list[SheetColumn], list[SheetColumn]]:
    """The columns of users, items and the like, and if the table is one of ratings, those that may hold them."""
    if _are_unnamed_ratings(columns):
        return columns[:2], columns[2:3]
    named = [column for column in columns if _names_things(column)]
    things = [column for column in named if _recurs(column)]
    # In a wide table of shops or customers, a rating is one feature among many.
    is_of_ratings = things and (len(named) > 1 or len(columns) <= 4)
    return things, [column for column in columns if is_of_ratings and _is_rating(column)]


def _are_unnamed_ratings(columns: list[SheetColumn]) -> bool:
    """Whether a table without a header is laid out as user, item, rating and perhaps the time."""
    if len(columns) not in (3, 4) or not all(column.name.isdigit() for column in columns):
        return False
    user, item, rating, *time = columns
    if rating.kind not in ("whole", "fraction") or not {user.kind, item.kind} <= {"whole", "text", "mixed"}:
        return False
    users, items, levels = (len(column.distinct()[0]) for column in (user, item, rating))
    if time:
        return is_time(time[0]) and levels <= 21
    # Without the time, three columns of whole numbers may be anything.
    stars = np.nanmin(rating.numbers()) > 0 and np.nanmax(rating.numbers()) == 5 and 4 <= levels <= 10
    numbered = all(one.kind != "whole" or np.nanmin(one.numbers()) in (0, 1) for one in (user, item))
    return bool(stars and numbered and 10 <= min(users, items) <= max(users, items) <= len(user.cells) // 2)


def restates(column: SheetColumn, target: SheetColumn) -> bool:
    """Whether it is named after the target and has one value for each of its classes, as `label_name` has."""
    names = name_key(column.name), name_key(target.name)
    related = len(min(names, key=len)) > 3 and (names[0] in names[1] or names[1] in names[0])
    if not (related and repeats(column) and repeats(target)):
        return False
    return np.array_equal(column.distinct()[1], target.distinct()[1])


def is_plain_index(index: SheetColumn) -> bool:
    return index.kind == "whole" and index.name.startswith(("Unnamed: ", "__index_level_"))


def tells_rows_apart(column: SheetColumn) -> bool:
    return is_row_number(column) or (is_identifier(column) and not repeats(column))


def is_fold(column: SheetColumn) -> bool:
    return name_key(column.name) in ("fold", "kfold") and column.kind == "whole"


def _recurs(column: SheetColumn) -> bool:
    """Whether any value comes twice."""
    return len(column.distinct()[0]) < len(column.cells) - gaps(column)


def holds_numbers(column: SheetColumn) -> bool:
    if column.kind != "mixed":
        return column.kind in NUMERIC
    return bool(pc.mean(pc.match_substring_regex(column.text(), NUMBER_LIKE)).as_py() >= _NUMBER_SHARE)


def is_categorical(column: SheetColumn) -> bool:
    return column.kind != "other" and len(column.distinct()[0]) <= min(_MOST_CATEGORIES, max(len(column.cells) // 2, 2))


def repeats(column: SheetColumn) -> bool:
    """Whether a good share of its values come again."""
    return column.kind not in ("other", "empty") and len(column.distinct()[0]) <= max(0.8 * len(column.cells), 2)


def gaps(column: SheetColumn) -> int:
    return 0 if column.kind == "other" else column.text().null_count
