"""What opening a source gives."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from gpufeed.sources.columns import Column

#: Held while a user's code runs, which was not written for threads.
users_code = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=users_code._at_fork_reinit)  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False)
class Samples:
    """Columns, and which of their rows are the samples. It must pickle."""

    #: By field name. The pipeline adds `index` and `path` unless they are here.
    columns: Mapping[str, Column]
    #: The fields of a batch unless `output.fields` says otherwise.
    fields: tuple[str, ...]
    #: The number of rows in the columns.
    length: int
    #: The rows that are the samples, in order. None means all.
    rows: np.ndarray | None = None
    #: Class names by label, and the field that holds the labels (an int64 Array of shape (N,), or the Objects).
    classes: tuple[Any, ...] = ()
    label_field: str | None = None
    #: What was fitted, as JSON-like data.
    fitted: dict[str, Any] = field(default_factory=dict)
    #: What the source guessed or left out, a sentence each, for `explain()`.
    notes: tuple[str, ...] = ()
    #: Whether `columns_for` is slow user code, to be run in torch's worker processes. Its result must then pickle.
    in_workers: ClassVar[bool] = False

    def __len__(self) -> int:
        return self.length if self.rows is None else len(self.rows)

    def rows_of(self, indices: np.ndarray) -> np.ndarray:
        """The rows of the columns that hold these samples."""
        return indices if self.rows is None else self.rows[indices]

    def columns_for(self, rows: np.ndarray) -> tuple[Mapping[str, Column], np.ndarray]:
        """Columns, and rows in them, that hold `rows`. Where a user's code makes samples, this runs it."""
        return self.columns, rows
