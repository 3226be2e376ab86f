"""Which of a table's rows a split has, and which windows they give."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gpufeed.sources.arrays.sliding import name_of, unbroken
from gpufeed.sources.base import Split
from gpufeed.sources.splitting.splits import HeldOut, holdouts_of, with_columns
from gpufeed.sources.tables import further
from gpufeed.sources.tables.sheet import Sheet
from gpufeed.sources.tables.timeline import Timeline


def members_and_all(
    sheet: Sheet, rows: np.ndarray, split: Split, strata: np.ndarray | None, timeline: Timeline | None
) -> tuple[np.ndarray | None, Any]:
    """The split's places among `rows`, or None for all, and an index of those that it or any split beside it has."""
    return _deal(rows, with_columns(split, further.lookup(sheet, rows)), strata, timeline)


def image_members(
    sheet: Sheet, image: np.ndarray, split: Split, strata: np.ndarray, timeline: Timeline | None
) -> np.ndarray | None:
    """The split's images, or None for all. `image` gives each row's, and an image has the time of its first row."""
    first_rows = np.unique(image, return_index=True)[1]
    return _deal(first_rows, with_columns(split, further.lookup_by_image(sheet, image)), strata, timeline)[0]


def _deal(
    rows: np.ndarray, split: Split, strata: np.ndarray | None, timeline: Timeline | None
) -> tuple[np.ndarray | None, Any]:
    if not isinstance(split, HeldOut):
        members = split(len(rows), strata)
        return members, slice(None) if members is None else members
    if timeline is not None:
        split = replace(split, series=timeline.series[rows], times=timeline.places[rows])
    owners = split.owners(len(rows), strata)
    if timeline is not None and (periods := split.periods(owners)).max() > 0:
        timeline.require_latest_last(rows[periods >= 0], periods[periods >= 0])
    return split.members(owners), split.in_any(owners)


def window_starts(
    sheet: Sheet, rows: np.ndarray, split: Split, timeline: Timeline, span: int, stride: int
) -> np.ndarray:
    """Where among `rows`, which are in the timeline's order, the windows of `span` rows start."""
    groups = dict.fromkeys(str(own.group) for own in holdouts_of(split).values() if own.group is not None)
    apart = [timeline.series, *(sheet.column(name, "group").labels().codes for name in groups)]
    if not timeline.is_sorted:
        apart.append(sheet.empty_rows_above())
    breaks = np.logical_or.reduce([np.diff(values[timeline.sequence]) != 0 for values in apart])
    if (back := timeline.steps_back(breaks)).any():
        first = sheet.places(timeline.sequence[back.argmax() + 1])
        sheet.warn(f"Time goes back {back.sum():,} times, first at {first}. No window spans those places (`series`).")
    positions = timeline.places[rows]
    positions = positions + np.r_[0, np.cumsum(breaks | back)][positions]

    name = name_of(split, sheet.name) + "".join(
        f", within one {group!r} (`series` gathers its rows)" for group in groups
    )
    starts = unbroken(positions, span, name, stride)
    if lost := len(rows) - span + 1 - len(unbroken(positions, span, name)):
        sheet.remarks.append(f"{lost:,} windows would span a dropped row, a split or a series, and are left out.")
    series = timeline.series[rows]
    if short := np.count_nonzero(np.bincount(series)) - np.count_nonzero(np.bincount(series[starts])):
        sheet.warn(f"{short:,} series have no {span:,} consecutive rows here, and give no sample.")
    return starts
