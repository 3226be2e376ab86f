"""Sliding windows over the rows of an array, as a view that stores no row twice."""

from __future__ import annotations

import numpy as np
import torch

from gpufeed.errors import ConfigError, DataError
from gpufeed.sources.base import Split


def windowed(array: np.ndarray | torch.Tensor, window: int, count: int) -> np.ndarray | torch.Tensor:
    """A view of shape (count, window, ...) whose entry i is `array[i : i + window]`."""
    if count + window - 1 > len(array):
        raise DataError(f"{len(array):,} rows are too few for {count:,} windows of {window:,}.", key="window")
    shape = (count, window, *array.shape[1:])
    if isinstance(array, torch.Tensor):
        return array.as_strided(shape, (array.stride(0), *array.stride()))
    return np.lib.stride_tricks.as_strided(array, shape, (array.strides[0], *array.strides))


def unbroken(positions: np.ndarray, span: int, name: str) -> np.ndarray:
    """Where in the sorted `positions` a run of `span` consecutive ones starts."""
    count = max(len(positions) - span + 1, 0)
    starts = np.flatnonzero(positions[span - 1 :] - positions[:count] == span - 1) if count else positions[:0]
    if not len(starts):
        raise DataError(
            f"{name}: a sample needs {span:,} consecutive rows, and its {len(positions):,} usable rows have no such "
            "run. Lower `window` or `horizon`.",
            key="window",
        )
    return starts


def refuse_fraction(split: Split, count: int) -> None:
    """A random share of overlapping windows would put the validation rows in the training data."""
    if split(count, None) is not None:
        raise ConfigError(
            "`window` cannot be combined with a `fraction` split: neighbouring windows share rows, so the held-out "
            "ones would be trained on. Put the later rows in a file of their own, and give it as the split's `path`.",
            key="window",
        )
