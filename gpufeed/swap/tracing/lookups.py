"""Patterns for a subscript that differs from sample to sample: `x[i]`, `x[i : i + n]` and `groups[g]["x"][a:b]`."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from gpufeed.sources.arrays.sliding import windowed
from gpufeed.swap.pure import lists
from gpufeed.swap.pure.stacker import Stacker
from gpufeed.swap.tracing import arrays
from gpufeed.swap.tracing.indices import Index, operated
from gpufeed.swap.tracing.proxies import Handler, NoMatch
from gpufeed.swap.values import Listed, Rows

_EVERYTHING = slice(None)


class RowWindow(NamedTuple):
    """Where each sample starts, and how many rows it has. With 0, it is a single row and lacks that axis."""

    start: Index
    rows: int


def indexed(stored: Any, key: Any, stacker: Stacker, length: int, never_changes: bool = False) -> Rows | Listed:
    """`stored[key]`, where the handler of a varying value stands for each part of `key` that is one."""
    if isinstance(stored, dict):
        if not isinstance(key, Handler):
            raise NoMatch
        return stacker.looked_up(stored, _keys(key, length))
    keys = key if type(key) is tuple else (key,)
    axis = next(at for at, part in enumerate(keys) if _varies(part))
    if any(part != _EVERYTHING for part in keys[:axis]):
        raise NoMatch("It indexes with something other than the sample's index plus or times a constant.")
    window, rest = _window(keys[axis], length), keys[axis + 1 :]
    if type(stored) in (list, tuple) or (type(stored) is np.ndarray and stored.dtype.kind in "OU" and stored.ndim == 1):
        if type(key) is tuple or (window.rows and type(stored) is np.ndarray):
            raise NoMatch
        return _of_list(stored, window, stacker, length)
    rows = Rows.of(stored)
    found = _of_array(replace(rows, data=rows.data.movedim(axis, 0), never_changes=never_changes), window, length)
    if window.rows:
        found = replace(found, data=found.data.movedim(1, axis + 1))
    if not any(map(_varies, rest)):
        return arrays.part(found, (_EVERYTHING,) * (axis + bool(window.rows)) + rest) if rest else found
    if axis or window.rows:
        raise NoMatch
    return within(found, rest, stacker, length)


def within(value: Any, key: Any, stacker: Stacker, length: int) -> Rows | Listed:
    """`value[key]`, where both differ from sample to sample, as for a window of one of several series."""
    first, *rest = key if type(key) is tuple else (key,)
    if not _varies(first) or any(map(_varies, rest)) or not isinstance(value, Rows | Listed):
        raise NoMatch
    window = _window(first, length)
    starts = window.start.values(length)
    if isinstance(value, Listed) and lists.kind_of(value.items) not in (np.ndarray, torch.Tensor):
        if rest:
            raise NoMatch
        return lists.each_at(value, starts, window.rows)
    series = value.picks if value.picks is not None else np.arange(length)
    if isinstance(value, Listed):
        joined, sizes = stacker.end_to_end(value, series, starts, window.rows)
    elif value.ndim and not (rest and value.form == "python"):
        joined = replace(value, data=value.data.view(-1, *value.data.shape[2:]), picks=None)
        sizes = np.full(len(value.data), value.data.shape[1])
        if series.max() >= len(sizes) or starts.max() + max(window.rows, 1) > value.data.shape[1]:
            raise NoMatch("Some of its windows reach beyond their data.")
    else:
        raise NoMatch
    found = _of_array(joined, RowWindow(Index(table=(sizes.cumsum() - sizes)[series] + starts), window.rows), length)
    return arrays.part(found, (*[_EVERYTHING] * bool(window.rows), *rest)) if rest else found


def _varies(key: Any) -> bool:
    return any(map(_varies, (key.start, key.stop, key.step))) if type(key) is slice else isinstance(key, Handler)


def _keys(key: Any, length: int) -> Listed:
    """What each sample looks up in a dict."""
    if isinstance(key.value, Listed):
        return key.value
    if key.index.form == "tensor":
        raise NoMatch
    return lists.listed(key.index.values(length).tolist())


def _window(key: Any, length: int) -> RowWindow:
    """The rows that a varying index or slice selects. All samples have to get equally many."""
    if type(key) is not slice:
        start, rows = key.index, 0
    elif _varies(key.start) and _varies(key.stop) and not _varies(key.step) and key.step in (None, 1):
        gap: Any = operated(operator.sub, [key.stop.index, key.start.index], length)
        (rows, most), start = gap.bounds(length), key.start.index
        if rows != most or rows < 1:
            raise NoMatch("The windows differ in length, or are empty.")
    else:
        raise NoMatch("The windows differ in length, or have a step.")
    if length and start.bounds(length)[0] < 0:
        raise NoMatch("The index can be negative there, which counts from the end.")
    is_plain = start.table is None and start.scale >= 1
    return RowWindow(start if is_plain else Index(table=start.values(length)), rows)


def _of_array(rows: Rows, window: RowWindow, length: int) -> Rows:
    """A window of an array for each sample, as a view."""
    data, start = rows.data, window.start
    if window.rows:
        data = windowed(data, window.rows, max(len(data) - window.rows + 1, 0))  # type: ignore[assignment]
    if start.table is None:
        return replace(rows, data=data if (start.offset, start.scale) == (0, 1) else data[start.offset :: start.scale])
    if start.table.max() >= len(data):
        raise NoMatch("Its table of indices reaches beyond the data.")
    return replace(rows, data=data, picks=start.table)


def _of_list(stored: Any, window: RowWindow, stacker: Stacker, length: int) -> Rows | Listed:
    """An item or a window of a list for each sample."""
    start = window.start
    if window.rows:
        return _of_array(stacker.sliced(stored, lambda samples: _at(start, samples), window.rows), window, length)
    if start.table is None:
        return lists.listed(stored, start.offset, start.scale)
    if start.table.max() >= len(stored):
        raise NoMatch("Its table of indices reaches beyond the data.")
    return lists.picked(lists.listed(stored), start.table)


def _at(index: Index, samples: np.ndarray) -> np.ndarray:
    return index.scale * samples + index.offset if index.table is None else index.table[samples]
