"""Patterns for `.iloc` on pandas' tables of numbers. One sample shows which columns and which dtype pandas gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from gpufeed.swap.inspecting import package_of
from gpufeed.swap.pure.stacker import Stacker
from gpufeed.swap.tracing import arrays, lookups
from gpufeed.swap.tracing.proxies import NoMatch
from gpufeed.swap.values import Rows


def is_table(thing: Any) -> bool:
    kind = type(thing)
    return package_of(kind) == "pandas" and kind.__name__ in ("DataFrame", "Series")


@dataclass(frozen=True, eq=False)
class ByPosition:
    """Stands for `table.iloc`, until it is indexed."""

    table: Any


@dataclass(frozen=True, eq=False)
class TableRows:
    """A row of `table`, or a window of rows, for each sample. `example` is what pandas gives for the first."""

    table: Any
    key: Any
    example: Any
    length: int

    @property
    def windowed(self) -> bool:
        return type(self.key) is slice


def member(owner: Any, name: str) -> Any:
    """`owner.name`, for a stored table or for a sample's rows."""
    if isinstance(owner, TableRows):
        if name == "values":
            return values(owner)
        return part(owner, name) if _is_label(owner.example, name) else _no_match()
    if name == "iloc":
        return ByPosition(owner)
    return getattr(owner, name) if name == "values" or _is_label(owner, name) else _no_match()


def _is_label(table: Any, name: str) -> bool:
    return not hasattr(type(table), name) and name in table.keys()  # noqa: SIM118


def _no_match() -> Any:
    raise NoMatch


def columns(table: Any, key: Any) -> Any:
    """`table["a"]` and `table[["a", "b"]]`."""
    return table[key] if table.ndim == 2 and _are_names(key) else _no_match()


def _are_names(key: Any) -> bool:
    return type(key) is str or (type(key) is list and all(type(name) is str for name in key))


def _selects_columns(key: Any) -> bool:
    parts = (key.start, key.stop, key.step) if type(key) is slice else key if type(key) is list else [key]
    return all(part is None or isinstance(part, int | np.integer) for part in parts)


def at(table: Any, key: Any, length: int) -> TableRows | Rows:
    """`table.iloc[i]`, `table.iloc[i, :-1]` and `table.iloc[i : i + n, 0]`."""
    row, *rest = key if type(key) is tuple else (key,)
    if not all(map(_selects_columns, rest)) or (table.ndim == 2 and not table.columns.is_unique):
        raise NoMatch
    first = slice(0, 2) if type(row) is slice else 0
    example = table.iloc[(first, *rest) if rest else first]
    rows = TableRows(table, row, example, length)
    if is_table(example):
        return rows
    return _numbers(rows, lambda: table.iloc[(slice(None), *rest)] if rest else table, example)


def part(rows: TableRows, key: Any) -> TableRows | Rows:
    """`row["a"]` and `row[["a", "b"]]`."""
    if not _are_names(key) or rows.table.ndim == 1 or rows.example.ndim == 1 == rows.windowed:
        raise NoMatch
    example = rows.example[key]
    return replace(rows, example=example) if is_table(example) else _numbers(rows, lambda: rows.table[key], example)


def values(rows: TableRows, dtype: Any = None) -> Rows:
    """`.values` and `.to_numpy()`."""
    table, example = rows.table, rows.example
    labels = example.name if example.ndim == 1 == rows.windowed else list(example.keys())
    numbers = _numbers(rows, lambda: table if table.ndim == 1 else table[labels], example.values)
    return numbers if dtype is None else arrays.PATTERNS["numpy.array"](numbers, dtype)


def _numbers(rows: TableRows, whole: Callable[[], Any], example: Any) -> Rows:
    """The rows of a copy of some columns, which `whole` selects. They have to be numbers of the `example`'s dtype."""
    if not isinstance(example, np.ndarray | np.generic) or example.dtype.kind not in "biuf":
        raise NoMatch(
            "Not all of these columns are numbers of one kind. Select them in `__init__`, with `.to_numpy()`."
        )
    taken = whole()
    if not all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in np.atleast_1d(taken.dtypes)):
        raise NoMatch("One of these columns may hold anything. Convert it in `__init__`, with `.to_numpy(float)`.")
    numbers = np.array(taken.to_numpy(example.dtype), order="C")
    return cast(Rows, lookups.indexed(numbers, rows.key, Stacker(), rows.length, never_changes=True))


#: By the name of a method, after a dot.
PATTERNS: dict[str, Callable[..., Rows]] = {
    ".to_numpy": values,
    ".tolist": lambda rows: arrays.PATTERNS[".tolist"](values(rows)) if rows.example.ndim == 1 else _no_match(),
}
