"""Standardising a table's features and target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpufeed.errors import ConfigError, suggest
from gpufeed.transforms.base import Transform

_BLOCK_VALUES = 2**19
#: Up to this ratio of a column's mean to its deviation, rounding to float32 first moves a result by less than 1e-5.
_NARROW = 64


@dataclass(frozen=True)
class Standardize(Transform):
    """Give `columns` (by default all that are not categorical) mean 0 and deviation 1 on the training data.

    It runs once, when the table is read, and divides by the population's deviation. Other splits use the training
    split's statistics. Missing values stay missing, and a constant column becomes 0.

    Args:
        columns: The features to standardize. The name of a column of vectors stands for all its numbers.
        target: Whether to standardize a table's float target too, or with `columns: []` alone.
            `Pipeline.unstandardize` is the way back.
    """

    columns: tuple[str, ...] | None = None
    target: bool = False
    needs = "features"

    def _check(self) -> None:
        if self.target and not self.columns:  # a table of images has a target but no features
            object.__setattr__(self, "needs", "nothing")

    def apply(self, features: Any, target: Any, fitted: Mapping[str, Any] | None) -> dict[str, Any]:
        """Change the columns in place, and return the statistics: `fitted`'s if given, else its own.

        `target` is a table's float target. Either column may be None. Their `exact` values, where they have some,
        count in place of the rounded ones.
        """
        names = () if features is None or (self.target and self.columns == ()) else self._chosen(features)
        if fitted is not None and set(fitted["mean"]) != set(names):
            raise ConfigError(
                f"standardize: the training data was standardized on {list(fitted['mean'])}, not on {list(names)}. "
                "Give both the same `columns`."
            )
        if self.target and target is None and fitted is None:
            raise ConfigError("standardize: `target` needs a table's float target. Remove it.", key="target")
        if fitted is not None and target is not None and self.target != ("target" in fitted):
            raise ConfigError(
                f"standardize: the training data's target is {'not ' * self.target}standardized. "
                "Give both the same `target`.",
                key="target",
            )
        fitted = dict(fitted) if fitted is not None else self._fit(features, names, target)
        if names:
            _scale(features, fitted)
        if self.target and target is not None:
            _scale(target, fitted["target"])
        return fitted

    def _chosen(self, features: Any) -> tuple[str, ...]:
        names = self.columns or tuple(name for name in features.names if name not in features.categorical)
        names = tuple(part for name in names for part in _parts(name, features.names))
        for name in names:
            if name not in features.names:
                hint = suggest(name, features.names)
                raise ConfigError(f"standardize: {name!r} is not a feature. {hint}", key="columns")
        return names

    def _fit(self, features: Any, names: tuple[str, ...], target: Any) -> dict[str, Any]:
        fitted: dict[str, Any] = _statistics(features, names) if names else {"mean": {}, "std": {}}
        if self.target:
            # A target that is a feature too shares its scale, so that a forecast can be fed back in.
            own = _statistics(target, target.names)
            fitted["target"] = {key: {name: fitted[key].get(name, own[key][name]) for name in own[key]} for key in own}
        return fitted


def is_narrow(mean: Any, std: Any) -> bool:
    """Whether values lie so close together, as Unix times do, that they must be standardized before rounding."""
    return abs(mean) > _NARROW * std


def unstandardized(values: Any, fitted: Mapping[str, Any]) -> Any:
    """A tensor or an array of standardized targets, in the table's own units."""
    statistics = fitted.get("standardize", {}).get("target")
    if statistics is None:
        raise ConfigError("The target is not standardized. Add the step `standardize: {target: true}`.")
    names = fitted.get("targets", [*statistics["mean"]])
    mean, std = (np.array([statistics[key][name] for name in names]) for key in ("mean", "std"))
    values = values if isinstance(values, torch.Tensor) else np.asarray(values)
    if len(names) == 1:
        mean, std = mean.squeeze(), std.squeeze()
    elif values.shape[-1:] != (len(names),):
        raise ConfigError(
            f"The values have the shape {list(values.shape)}, but their last axis must be the {len(names)} targets."
        )
    if not isinstance(values, torch.Tensor):
        return values * std + mean
    values = values.to(torch.promote_types(values.dtype, torch.float32))  # prices would overflow half precision
    return values * values.new_tensor(std) + values.new_tensor(mean)


def _parts(name: str, features: tuple[str, ...]) -> list[str]:
    return [name] if name in features else [part for part in features if part.startswith(f"{name}[")] or [name]


def _rows(column: Any) -> np.ndarray:
    """A view of the rows themselves, also where the column's data is sliding windows over them."""
    table = np.asarray(column.data)
    if table.ndim == 3:
        table = np.lib.stride_tricks.as_strided(table, (sum(table.shape[:2]) - 1, table.shape[2]), table.strides[1:])
    return table


def _blocks(table: np.ndarray) -> list[np.ndarray]:
    return np.array_split(table, table.size // _BLOCK_VALUES + 1)


def _statistics(column: Any, names: tuple[str, ...]) -> dict[str, dict[str, float]]:
    table = _rows(column)
    means, deviations = _moments(_blocks(table))
    for position, exact in column.exact.items():
        if is_narrow(*(own := _moments(_blocks(exact[: len(table)])))):
            means[position], deviations[position] = own
    mean, std = (dict(zip(column.names, values.tolist(), strict=True)) for values in (means, deviations))
    return {"mean": {name: mean[name] for name in names}, "std": {name: std[name] for name in names}}


def _scale(column: Any, statistics: Mapping[str, Any]) -> None:
    mean = np.array([statistics["mean"].get(name, 0.0) for name in column.names])
    std = np.array([statistics["std"].get(name, 1.0) for name in column.names])
    table = _rows(column)
    for block in _blocks(table):
        block[:] = (block - mean) / std
    while column.exact:
        position, exact = column.exact.popitem()
        if is_narrow(mean[position], std[position]):
            table[:, position] = (exact[: len(table)] - mean[position]) / std[position]


def _moments(blocks: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and population deviation, without its NaNs. A constant column gets deviation 1."""
    count = np.maximum(sum((~np.isnan(block)).sum(axis=0) for block in blocks), 1)
    mean = sum(np.nansum(block, axis=0, dtype=np.float64) for block in blocks) / count
    mean += sum(np.nansum(block - mean, axis=0) for block in blocks) / count  # what the long sum has rounded away
    std = np.sqrt(sum(np.nansum((block - mean) ** 2, axis=0) for block in blocks) / count)
    return mean, one_if_constant(std, mean)


def one_if_constant(std: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """The deviations, with 1 for those that are no more than float64's rounding of the mean."""
    return np.where(std > 2 * np.spacing(np.abs(mean)), std, 1.0)
