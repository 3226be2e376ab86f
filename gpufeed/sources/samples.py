"""What opening a source gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpufeed.columns import Column
from gpufeed.sources.fetching import ColumnReader, Fetched, Known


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
    #: What makes each batch's columns, if `columns` only holds examples of them.
    reader: ColumnReader | None = None
    #: Warnings about values that may be tied to places in the image, for a pipeline that moves its pixels.
    if_moved: tuple[str, ...] = ()

    def __len__(self) -> int:
        return self.length if self.rows is None else len(self.rows)

    def rows_of(self, indices: np.ndarray) -> np.ndarray:
        """The rows of the columns that hold these samples."""
        return indices if self.rows is None else self.rows[indices]

    @property
    def in_workers(self) -> bool:
        return self.reader is not None and self.reader.in_workers

    def fetch(self, rows: np.ndarray, known: Known) -> Fetched:
        """The samples at `rows`. Where a user's code makes them, this runs it."""
        return Fetched(self.columns, rows) if self.reader is None else self.reader.fetch(rows, known)
