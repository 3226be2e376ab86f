"""A map from which a number is subtracted for each channel, before its values are rounded to float32."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gpufeed.columns import Array
from gpufeed.io import npy
from gpufeed.io.array_files import ArrayDecoding
from gpufeed.io.cache_folder import digest
from gpufeed.io.files import Files
from gpufeed.sources.arrays.column import ArrayFiles


def centred(column: Array | ArrayFiles, name: str, centres: tuple[float, ...], fill: float) -> ArrayFiles:
    """The map `name` less its `centres`, one for all channels or one for each. It is padded with `fill`."""
    how = ArrayDecoding(dtype="float32", planar=True, field_name=name, kind="map", shape=column.spec.shape)
    return _CentredMap(_CentredRows(column, name, centres), how, "map", fill=fill, original=column)


@dataclass(frozen=True, eq=False)
class _CentredMap(ArrayFiles):
    """To a stored state and to a pickle, it is still the `original`."""

    original: Any = field(default=None, compare=False)

    @property
    def is_virtual(self) -> bool:
        return self.original.never_changes and self.original.is_virtual

    def mark(self, row: int) -> float:
        return self.original.mark(row)


@dataclass(eq=False)
class _CentredRows(Files):
    """Each sample as the bytes of a `.npy` file."""

    column: Array | ArrayFiles
    field_name: str
    centres: tuple[float, ...]

    def __post_init__(self) -> None:
        self.remote = self.column.files is not None and self.column.files.remote

    def __len__(self) -> int:
        return len(self.column)

    def name(self, row: int) -> str:
        return f"{self.field_name}[{row}]" if self.column.files is None else self.column.files.name(row)

    def holder(self, row: int) -> str:
        return self.name(row) if self.column.files is None else self.column.files.holder(row)

    def identity(self, row: int) -> bytes | None:
        own = None if self.column.files is None else self.column.files.identity(row)
        return own and digest(own, self.column.decoding, self.centres)

    def gave_other_version(self, row: int) -> bool:
        return self.column.files is not None and self.column.files.gave_other_version(row)

    def read(self, row: int) -> bytearray:
        if self.column.mapped is not None:
            self.column.mapped.require_unchanged()
        values = self.column.values(row) if isinstance(self.column, ArrayFiles) else self.column.data[row]
        if isinstance(values, torch.Tensor):
            values = values.cpu().double().numpy()
        centres = np.reshape(self.centres, (-1, 1, 1) if values.ndim == 3 else (1, 1))
        return npy.as_bytes((values - centres).astype(np.float32))
