"""Make each sample a run of consecutive rows."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gpufeed.columns import Array
from gpufeed.errors import ConfigError, DataError
from gpufeed.io import npy
from gpufeed.io.cache_folder import digest
from gpufeed.io.files import Files, JoinedFiles
from gpufeed.sources.arrays.column import ArrayFiles
from gpufeed.sources.arrays.sliding import windowed


def in_windows(
    columns: Mapping[str, Array | ArrayFiles], window: int, after: Collection[str], horizon: int
) -> dict[str, Array | ArrayFiles]:
    """The fields `after` give the one row that lies `horizon` rows after the window's last."""
    length, span = len(next(iter(columns.values()))), window + (horizon if after else 0)
    if span > length:
        raise DataError(
            f"A sample needs {span:,} consecutive rows, but the fields have {length:,}. Lower `window` or `horizon`.",
            key="window",
        )
    return {
        name: _later(column, span - 1) if name in after else _window(name, column, window, length - span + 1)
        for name, column in columns.items()
    }


def _later(column: Array | ArrayFiles, start: int) -> Array | ArrayFiles:
    if isinstance(column, Array):
        return replace(column, data=column.data[start:])
    return replace(column, files=JoinedFiles([(column.files, np.arange(start, len(column)))]))


def _window(name: str, column: Array | ArrayFiles, window: int, count: int) -> Array | ArrayFiles:
    if column.kind == "image":
        raise ConfigError(
            f"A window of the field {name!r} is a stack of images, which colour steps cannot take. "
            "Make its `kind` map, or set `take: after`.",
            key=("fields", name),
        )
    if isinstance(column, Array):
        return replace(column, data=_view(name, column, window, count))
    how = column.decoding
    shape = (window, *how.shape) if column.kind == "value" else (window * how.channels, *how.shape[-2:])
    return replace(
        column,
        files=_Runs(column, window, count),
        decoding=replace(how, shape=shape, planar=True, key=None, header=b"", packed=True, left_out=()),
    )


def _view(name: str, column: Array, window: int, count: int) -> np.ndarray | torch.Tensor:
    data: Any = column.data
    if column.kind == "value":
        return windowed(data, window, count)
    if data.ndim == 4 and data.shape[1] > 1:
        strides = data.stride() if isinstance(data, torch.Tensor) else data.strides
        if strides[0] != strides[1] * data.shape[1]:
            raise DataError(
                f"The frames in a window of the field {name!r} become its channels, which cannot be read in place "
                "from this layout. Save the array as NCHW, in C order.",
                key=("fields", name),
            )
    return windowed(data, window, count).reshape(count, -1, *data.shape[-2:])


@dataclass(eq=False)
class _Runs(Files):
    """Each window of a column's samples, as the bytes of a `.npy` file."""

    frames: ArrayFiles
    window: int
    count: int

    def __post_init__(self) -> None:
        self.remote = self.frames.files.remote

    def __len__(self) -> int:
        return self.count

    def name(self, row: int) -> str:
        return self.frames.files.name(row)

    def holder(self, row: int) -> str:
        return self.frames.files.holder(row)

    def read(self, row: int) -> bytearray:
        frames = [self.frames.values(at) for at in range(row, row + self.window)]
        for at, frame in enumerate(frames, row):
            if frame.shape != frames[0].shape:
                raise DataError(f"{self.name(at)} and {self.name(row)} share a window, but differ in size. Remove one.")
        stack = np.stack(frames)
        return npy.as_bytes(stack if self.frames.kind == "value" else stack.reshape(-1, *stack.shape[-2:]))

    def identity(self, row: int) -> bytes | None:
        parts = [self.frames.files.identity(at) for at in range(row, row + self.window)]
        return None if None in parts else digest(parts, self.frames.decoding)
