"""The column of a field that is read sample by sample."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gpufeed.columns import FileColumn, Kind, Loading, Opened, SampleSpec, Selection, name_mark, value_mark, workable
from gpufeed.errors import DataError, Unreachable
from gpufeed.io import npy
from gpufeed.io.array_files import ArrayDecoding, StoredArray
from gpufeed.io.files import Files
from gpufeed.sources.arrays.fields import ArrayField, check_values, delivered_dtype
from gpufeed.sources.arrays.layout import channels_first, guessed_layout
from gpufeed.sources.arrays.reading import OpenedArrays, load_values


@dataclass(frozen=True, eq=False)
class ArrayFiles(FileColumn):
    """An array in each file."""

    decoding: ArrayDecoding = field(default_factory=ArrayDecoding)
    kind: Kind = "value"
    dtype: torch.dtype | None = None
    fill: float = 0
    #: Whether a file's name tells which sample it is. A dataset's rows are only numbered.
    by_name: bool = True
    from_images = False

    @property
    def spec(self) -> SampleSpec:
        return SampleSpec(getattr(torch, self.decoding.held), self.decoding.shape)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.decoding.whole_shape) * self.spec.dtype.itemsize if self.kind == "value" else 0

    def values(self, row: int) -> np.ndarray:
        """As they are stored, with any channels first."""
        return self.decoding.values(self.files, row)

    def open_files(self, rows: np.ndarray, loading: Loading) -> Opened:
        return OpenedArrays(self.files, self.decoding, rows, loading.workspace)

    def load(self, selection: Selection, loading: Loading) -> list[Any]:
        return loading.workspace.split(load_values(self.files, self.decoding, selection, loading), selection.sizes)

    def mark(self, row: int) -> float:
        if self.by_name:
            return name_mark(self.files.name(row))
        try:
            return value_mark(self.values(row))  # as if the dataset were in memory, which depends on the machine
        except Unreachable:
            raise
        except DataError:
            return 0.0


def files_column(
    files: Files,
    model: StoredArray,
    model_name: str,
    name: str,
    own: ArrayField,
    notes: list[str],
    same_size: bool = True,
) -> ArrayFiles:
    """`model` is one sample, already unpacked, like which the others must be."""
    kind, fill, stored = own.get("kind", "value"), own.get("fill", 0), model.values
    outline = np.broadcast_to(stored, (len(files), *stored.shape))
    check_values(outline, f"{model_name}: the field {name!r}", name, own)
    held, last = outline.dtype.name, False
    if kind != "value" and stored.ndim == 3:
        told = None if model.order is None else "NHWC" if model.order[0] == 2 else "NCHW"
        last = (told or own.get("layout") or guessed_layout(outline.shape, name, notes)) == "NHWC"
    if kind != "value" and model.order is not None:
        outline = channels_first(outline.transpose(0, *np.add(model.order, 1)), name, kind, "NCHW", notes)
    elif kind != "value":
        outline = channels_first(outline, name, kind, "NHWC" if last else "NCHW", notes)
    elif not math.prod(stored.shape):
        raise DataError(f"{model_name}: the field {name!r} has the shape {stored.shape}, so no values. Remove it.")
    worked = "uint8" if kind == "value" else str(workable(kind, getattr(torch, held), fill)).removeprefix("torch.")
    decoding = ArrayDecoding(
        dtype=worked,
        planar=not last,
        field_name=name,
        kind=kind,
        key=own.get("key"),
        unpack=own.get("unpack"),
        layout=own.get("layout"),
        shape=outline.shape[1:] if same_size or kind == "value" else (*outline.shape[1:-2], None, None),
        held=held,
        header=npy.header_for(stored.shape, np.dtype(held)) if model.is_npy else b"",
        model=model_name,
    )
    return ArrayFiles(files, decoding, kind, delivered_dtype(outline, own), fill)
