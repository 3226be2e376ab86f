"""Find the channel axis of an array of pixels."""

from __future__ import annotations

from typing import Literal, TypeVar

import numpy as np
import torch

from gpufeed.errors import ConfigError, DataError, warn

Layout = Literal["NCHW", "NHWC"]
A = TypeVar("A", np.ndarray, torch.Tensor)

_USUAL_CHANNELS = 4


def channels_first(data: A, field: str, kind: str, layout: Layout | None, notes: list[str]) -> A:
    """A view that is (N, C, H, W), or (N, H, W) for a map or a mask that has no channel axis."""
    shape = tuple(data.shape)
    if len(shape) not in (3, 4) or 0 in shape:
        raise DataError(
            f"The {kind} field {field!r} has the shape {shape}, but pixels need (N, H, W), (N, C, H, W) or "
            "(N, H, W, C). Reshape it, or leave out `kind` to deliver it untouched.",
            key=("fields", field),
        )
    if len(shape) == 3:
        return data[:, None] if kind == "image" else data
    if (layout or guessed_layout(shape, field, notes)) == "NCHW":
        return data
    return data.permute(0, 3, 1, 2) if isinstance(data, torch.Tensor) else data.transpose(0, 3, 1, 2)


def guessed_layout(shape: tuple[int, ...], field: str, notes: list[str]) -> Layout:
    _, first, middle, last = shape
    readings: list[tuple[Layout, int, int]] = [("NCHW", first, last), ("NHWC", last, first)]
    for layout, channels, side in readings:
        shorter = min(side, middle)
        if channels < shorter:
            note = f"The field {field!r}, of shape {shape}, is taken to be {layout}. Set its `layout` to say so."
            notes.append(note)
            if not (side == middle or channels <= _USUAL_CHANNELS < shorter or 2 * channels < shorter):
                warn(note)
            return layout
    raise ConfigError(
        f"The shape {shape} of the field {field!r} does not show where its channels are. "
        f"Set its `layout` to NCHW ({first} channels) or NHWC ({last} channels).",
        key=("fields", field),
    )
