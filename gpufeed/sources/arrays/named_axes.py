"""Follow the axes that data names, and refuse coordinates that would put samples or pixels out of order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from gpufeed.errors import DataError
from gpufeed.io.axes import Axis, against_layout, axis_of_samples, order_of_sample
from gpufeed.sources.arrays.fields import ArrayField

_SORT = "Sort the data by time, as with xarray's `sortby`, and save it again."


def arrangement(
    axes: Sequence[Axis], field: ArrayField, windowed: bool, place: str, notes: list[str]
) -> tuple[tuple[int, ...], ArrayField]:
    """The order of `axes` that has the samples first, and the `field` with the layout that it then has, if known."""
    pixels, layout = field.get("kind", "value") != "value", field.get("layout")
    first = axis_of_samples(axes, pixels, windowed)
    if first and layout:
        raise against_layout(axes, layout, place)
    others = [at for at in range(len(axes)) if at != first]
    if pixels and (within := order_of_sample([axes[at] for at in others], layout, place)):
        others, field = [others[at] for at in within], {**field, "layout": "NCHW"}
    order = (first, *others)[: len(axes)]
    if order != tuple(range(len(axes))):
        stored, read = (", ".join(axes[at].name or "?" for at in own) for own in (sorted(order), order))
        notes.append(f"{place} has the axes ({stored}), and is read as ({read}).")
    return order, field


def require_time_order(
    axes: Mapping[str, Sequence[Axis]], times: Mapping[str, np.ndarray], runs: np.ndarray, setting: str
) -> None:
    """`setting` takes later rows for later times, within each of the `runs`. `times` are the fields named like one."""
    within = runs[1:] == runs[:-1]
    named = {name: own[0] for name, own in axes.items()}
    for name, axis in [*named.items(), *((name, Axis(name, "", values)) for name, values in times.items())]:
        if (values := _comparable(axis)) is None or not (axis.role == "time" or axis.name in ("time", *times)):
            continue
        back, ahead = (values[1:] < values[:-1]) & within, (values[1:] > values[:-1]) & within
        # What is only named like a time may be a duration or the hour of the day, which rise and fall.
        if back.any() and (axis.role == "time" or not ahead.any()):
            raise DataError(
                f"The field {name!r} goes back in time from row {back.argmax():,} to the next, but {setting} needs "
                f"the rows in the order of time. {_SORT}",
                key=("fields", name),
            )


def require_same_directions(axes: Mapping[str, Sequence[Axis]]) -> None:
    """Fields are paired by position, so a time or a side of the grid must run the same way in all of them."""
    firsts: dict[tuple[str, bool], tuple[str, bool]] = {}
    for name, own in axes.items():
        for at, axis in enumerate(own):
            values = _comparable(axis)
            if axis.role not in (("y", "x") if at else ("time",)) or values is None or len(values) < 2:
                continue
            rises, falls = (values[1:] > values[:-1]).all(), (values[1:] < values[:-1]).all()
            if not (rises or falls):
                continue
            other, other_rises = firsts.setdefault((axis.role, at > 0), (name, bool(rises)))
            if other_rises != rises:
                raise DataError(
                    f"The axis {axis.name!r} of the field {name!r} runs the other way than that of {other!r}, so their "
                    "values would not belong together. Sort one by that axis, as with xarray's `sortby`.",
                    key=("fields", name),
                )


def _comparable(axis: Axis) -> np.ndarray | None:
    """Its coordinate, if that has an order: numbers, NumPy's times, or dates of cftime's calendars."""
    values = axis.values
    if values is None or not len(values):
        return None
    return values if values.dtype.kind in "iufMm" or hasattr(values[0], "timetuple") else None
