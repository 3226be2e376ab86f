"""Columns of Python values, whose batches are made on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from gpufeed.columns.base import Column, Loading
from gpufeed.errors import Declined


@dataclass(frozen=True, eq=False)
class Host(Column):
    """Values that a function makes on the host: `collate` turns rows into the field's batch."""

    collate: Callable[[np.ndarray], Any]

    @property
    def form(self) -> object:
        return Host

    def read_batch(self, rows: np.ndarray) -> Any:
        return self.collate(rows)

    def joined(self, pieces: Sequence[tuple[Host, np.ndarray]]) -> Items:
        return Items([item for column, rows in pieces for item in column.collate(rows)], list)


@dataclass(frozen=True, eq=False)
class Items(Column):
    """Python objects by row, for `default_collate`, which hands strings back in the `container` that it got."""

    items: Any
    container: type

    @property
    def form(self) -> object:
        return self.container

    def gatherer(self, loading: Loading) -> Callable[[np.ndarray], Any]:
        return self.read_batch

    def read_batch(self, rows: np.ndarray) -> Any:
        try:
            return default_collate(self.container([self.items[row] for row in rows.tolist()]))
        except Exception as error:
            raise Declined(f"its samples cannot be collated ({error})") from None

    def joined(self, pieces: Sequence[tuple[Items, np.ndarray]]) -> Items:
        return replace(self, items=[column.items[row] for column, rows in pieces for row in rows.tolist()])
