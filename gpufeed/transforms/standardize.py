"""Standardising a table's features."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpufeed.errors import ConfigError, suggest
from gpufeed.transforms.base import Transform

_BLOCK_VALUES = 2**19


@dataclass(frozen=True)
class Standardize(Transform):
    """Give `columns` (by default all that are not categorical) mean 0 and deviation 1 on the training data.

    Args:
        columns: The features to standardize. The name of a column of vectors stands for all its numbers.
    """

    columns: tuple[str, ...] | None = None
    needs = "features"

    def apply(self, features: Any, fitted: Mapping[str, Any] | None) -> dict[str, Any]:
        """Change the `features` column in place, and return the statistics: `fitted`'s if given, else its own."""
        names = self.columns or tuple(name for name in features.names if name not in features.categorical)
        names = tuple(part for name in names for part in _parts(name, features.names))
        for name in names:
            if name not in features.names:
                hint = suggest(name, features.names)
                raise ConfigError(f"standardize: {name!r} is not a feature. {hint}", key="columns")
        if fitted is not None and set(fitted["mean"]) != set(names):
            raise ConfigError(
                f"standardize: the training data was standardized on {list(fitted['mean'])}, not on {list(names)}. "
                "Give both the same `columns`."
            )
        table, places = _table_under(np.asarray(features.data)), [features.names.index(name) for name in names]
        blocks = np.array_split(table, table.size // _BLOCK_VALUES + 1)
        if fitted is None:
            mean, std = _moments(blocks)
            fitted = {
                key: dict(zip(names, values[places].tolist(), strict=True))
                for key, values in (("mean", mean), ("std", std))
            }
        mean, std = np.zeros(table.shape[1]), np.ones(table.shape[1])
        mean[places], std[places] = ([fitted[key][name] for name in names] for key in ("mean", "std"))
        for block in blocks:
            block[:] = (block - mean) / std
        return dict(fitted)


def _parts(name: str, features: tuple[str, ...]) -> list[str]:
    return [name] if name in features else [part for part in features if part.startswith(f"{name}[")] or [name]


def _table_under(data: np.ndarray) -> np.ndarray:
    """The rows themselves, where `data` is a view of sliding windows over them."""
    if data.ndim == 2:
        return data
    rows = (len(data) - 1) * data.strides[0] // max(data.strides[1], 1) + data.shape[1]
    owner: Any = data
    while not (isinstance(owner, np.ndarray) and owner.flags.writeable and owner.ndim == 2):
        owner = owner.base
    return owner[:rows]


def _moments(blocks: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and population deviation, without its NaNs. A constant column gets deviation 1."""
    count = np.maximum(sum((~np.isnan(block)).sum(axis=0) for block in blocks), 1)
    mean = sum(np.nansum(block, axis=0, dtype=np.float64) for block in blocks) / count
    std = np.sqrt(sum(np.nansum((block - mean) ** 2, axis=0) for block in blocks) / count)
    return mean, np.where(std > 1e-12 * np.abs(mean), std, 1.0)
