"""Tell one dataset from another, cheaply, so that a checkpoint is not resumed on the wrong one."""

from __future__ import annotations

import os
import zlib

import numpy as np
import torch

from gpufeed.planning.recipe import Recipe
from gpufeed.sources.columns import Array, ImageFiles

_PROBES = 8


def data_marks(recipe: Recipe) -> list[float] | None:
    """A number for each of a few samples. Only the first field is read, as labels may be edited during training.

    Stored states hold these numbers, so the way that they are made is part of the format.
    """
    count, column = len(recipe.samples), recipe.columns[recipe.fields[0]]
    if not recipe.steady or not count:
        return None
    rows = recipe.samples.rows_of(np.arange(_PROBES) * (count - 1) // (_PROBES - 1)).tolist()
    if isinstance(column, ImageFiles):  # by file name alone, so that the folder may move
        names = (os.path.basename(column.files.name(row)) for row in rows)
        return [float(zlib.crc32(name.encode("utf-8", "surrogatepass")) % 10_000) for name in names]
    return [_mean(column.data[row]) for row in rows] if isinstance(column, Array) else None


def _mean(sample: np.ndarray | torch.Tensor) -> float:
    if isinstance(sample, torch.Tensor):
        sample = sample.detach().cpu()
        sample = (sample.real if sample.is_complex() else sample).double().numpy()
    values = np.nan_to_num(np.real(sample).astype(np.float64), posinf=0, neginf=0)
    return float(values.mean()) if values.size else 0.0
