"""The first rows and each column's statistics, for a pipeline without pixels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpufeed.base.progress import progress
from gpufeed.columns import Column
from gpufeed.errors import plain
from gpufeed.loader import DataLoader
from gpufeed.pipeline import Pipeline
from gpufeed.sources.tables.options import several
from gpufeed.tools.check.values import class_counts

_ROWS, _WIDEST_FIELD, _BATCH_BYTES, _LISTED = 5, 64, 2**23, 20
_STATISTICS = ("mean", "std", "min", "max", "missing")


@dataclass(frozen=True)
class Summary:
    samples: int
    #: Each with a `name`, the `first` rows' values, and the statistics.
    columns: list[dict[str, Any]]
    classes: dict[str, int]
    windows: bool = False

    def lines(self) -> Iterator[str]:
        """A line for each column, as tables are often wider than a terminal."""
        count = len(self.columns[0]["first"])
        samples = "windows, each by its last row" if self.windows else "rows"
        yield f"The first {count} of {self.samples:,} {samples}, as the loader delivers them:"
        rows = [[column["name"], *column["first"]] for column in self.columns]
        yield from _aligned([["column", *(f"row {number}" for number in range(count))], *rows])
        yield "\nOver all rows:"
        rows = [[column[key] for key in ("name", *_STATISTICS)] for column in self.columns]
        yield from _aligned([["column", *_STATISTICS], *rows])
        if self.classes:
            counts = [f"{name}: {count:,}" for name, count in self.classes.items()]
            yield f"\nClasses: {', '.join(counts[:_LISTED])}{', ...' if len(counts) > _LISTED else ''}"


def summarise(pipeline: Pipeline, arguments: Mapping[str, Any]) -> Summary:
    """The pipeline's batches must be dicts."""
    recipe = pipeline._recipe
    arrays = recipe.columns
    size = max(_BATCH_BYTES // max(sum(column.row_bytes for column in arrays.values()), 1), _ROWS)
    totals: dict[str, _Totals] = {}
    with (
        DataLoader(pipeline, **{**arguments, "batch_size": size}) as loader,
        progress("Reading", len(loader)) as advance,
    ):
        for batch in loader:
            for name in recipe.samples.fields:
                tensor = batch[name]
                values = (tensor.abs() if tensor.is_complex() else tensor).cpu().double().numpy()
                # Of a window, the last row, so that each row of the table counts once.
                values = values[:, -1] if arrays[name].names and values.ndim == 3 else values
                values = values.reshape(len(values), -1)
                apart = arrays[name].names or values.shape[1] <= _WIDEST_FIELD
                if name not in totals:
                    totals[name] = _Totals(values[:_ROWS] if apart else values[:_ROWS, :1])
                totals[name].add(values if apart else values.reshape(-1, 1))
            advance(1)
    columns: list[dict[str, Any]] = []
    for name, total in totals.items():
        labels = recipe.samples.classes if name == recipe.samples.label_field else ()
        for at, title in enumerate(_titles(name, arrays[name], total.first.shape[1], pipeline)):
            first = [
                labels[int(value)] if value < len(labels) and labels else _finite(value) for value in total.first[:, at]
            ]
            taken = title in (column["name"] for column in columns if name == "target")
            columns.append({"name": f"{title} (target)" if taken else title, "first": first, **total.statistics(at)})
    windows = any(column.names and column.data.ndim == 3 for column in arrays.values())
    return Summary(len(pipeline), columns, class_counts(recipe.samples, {})[1], windows)


class _Totals:
    """Running statistics of some columns, without their non-finite values."""

    def __init__(self, first: np.ndarray) -> None:
        self.first = first.copy()
        # Sums of squares lose every digit on a column of timestamps, unless they are taken about one of its values.
        self._origin = np.where(np.isfinite(first[0]), first[0], 0)
        self._rows, self._sums = 0, np.zeros((3, first.shape[1]))
        self._low, self._high = np.full(first.shape[1], np.nan), np.full(first.shape[1], np.nan)

    def add(self, values: np.ndarray) -> None:
        finite = np.isfinite(values)
        values = np.where(finite, values, np.nan)
        offsets = np.where(finite, values - self._origin, 0)
        self._rows += len(values)
        self._sums += [finite.sum(axis=0), offsets.sum(axis=0), (offsets**2).sum(axis=0)]
        self._low, self._high = np.fmin(self._low, np.fmin.reduce(values)), np.fmax(self._high, np.fmax.reduce(values))

    def statistics(self, at: int) -> dict[str, Any]:
        count, total, squares = self._sums[:, at]
        mean = total / count if count else math.nan
        std = math.sqrt(max(squares / count - mean**2, 0)) if count else math.nan
        values = map(_finite, (mean + self._origin[at], std, self._low[at], self._high[at]))
        return dict(zip(_STATISTICS, (*values, self._rows - int(count)), strict=True))


def _titles(name: str, column: Column, width: int, pipeline: Pipeline) -> list[str]:
    targets = several(getattr(pipeline.source, "target", None))
    for known in (column.names, targets, pipeline.classes if targets else ()):
        if len(known) == width:
            return [str(title) for title in known]
    if width == 1:
        shape = column.spec.shape if column.spec else ()
        return [name if {*shape} <= {1} else f"{name}{list(shape)}"]
    return [f"{name}[{at}]" for at in range(width)]


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _aligned(rows: list[list[Any]]) -> Iterator[str]:
    def text(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.5g}"
        return "NaN" if value is None else " ".join(plain(str(value)).split())

    cells = [[text(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for name, *values in cells:
        yield "  ".join(
            [name.ljust(widths[0]), *(value.rjust(width) for value, width in zip(values, widths[1:], strict=True))]
        )
