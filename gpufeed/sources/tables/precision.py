"""Keep the digits that float32 loses, for the columns in which `standardize` would bring them out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpufeed.columns import Array
from gpufeed.sources.tables.column import SheetColumn
from gpufeed.transforms.standardize import is_narrow

_SAMPLE = 1000
#: How many times too large a sample's deviation may be.
_MARGIN = 4


@dataclass(frozen=True, eq=False)
class Numbers(Array):
    """A table's features or targets as float32."""

    #: The rows as float64, for some positions of the last axis. `standardize` uses them up.
    exact: dict[int, np.ndarray] = field(default_factory=dict)


def exact_values(
    column: SheetColumn, rows: np.ndarray, rounded: np.ndarray, name: str, statistics: Mapping[str, Any] | None
) -> np.ndarray | None:
    """The `rows` as float64, if they lie so close together that their being `rounded` would show.

    `statistics` are those of the training data, or None if these rows are that data.
    """
    if statistics is None:
        sample = rounded[:: len(rounded) // _SAMPLE + 1]
        sample = sample[~np.isnan(sample)].astype(np.float64)
        if len(sample) and not is_narrow(sample.mean(), sample.std() / _MARGIN):
            return None
    elif name not in statistics.get("mean", ()) or not is_narrow(statistics["mean"][name], statistics["std"][name]):
        return None
    exact = column.numbers()[rows]
    return None if np.array_equal(exact, rounded, equal_nan=True) else exact
