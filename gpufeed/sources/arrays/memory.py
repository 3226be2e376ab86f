"""A field whose samples lie along an axis of one array that is in memory, or mapped into it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpufeed.columns import Array
from gpufeed.errors import DataError
from gpufeed.io import netcdf
from gpufeed.io.axes import Axis, role_of
from gpufeed.io.npy import MappedFile
from gpufeed.io.urls import Url
from gpufeed.sources.arrays.fields import ArrayField, check_values, delivered_dtype
from gpufeed.sources.arrays.layout import channels_first
from gpufeed.sources.arrays.named_axes import arrangement


def in_memory(name: str, field: ArrayField, windowed: bool, notes: list[str]) -> tuple[Array, tuple[Axis, ...]]:
    """The column of a field that is given as data, and its axes if the data names them."""
    place, data = f"The field {name!r}", _as_array(field["path"], name)
    if isinstance(data, np.ma.MaskedArray):
        data = _filled(data, place, field, notes)
    if axes := _axes_of(field["path"], data.ndim):
        order, field = arrangement(axes, field, windowed, place, notes)
        data, axes = np.transpose(data, order), tuple(axes[at] for at in order)
    return array_column(data, place, name, field, notes), axes


def array_column(data: Any, place: str, name: str, field: ArrayField, notes: list[str]) -> Array:
    """The column of `data`, whose first axis counts the samples. Messages call it `place`."""
    check_values(data, place, name, field)
    kind, ours = field.get("kind", "value"), isinstance(field["path"], Path | Url)
    if kind != "value":
        data = channels_first(data, name, kind, field.get("layout"), notes)
    mapped = MappedFile.under(data, written=not ours)
    return Array(data, kind, delivered_dtype(data, field), never_changes=ours, fill=field.get("fill", 0), mapped=mapped)


def _as_array(given: Any, name: str) -> np.ndarray | torch.Tensor:
    """What has a mask becomes a masked array."""
    try:
        is_list = isinstance(given, list | tuple)
        if is_list and given and all(isinstance(item, torch.Tensor) for item in given):
            given = torch.stack(list(given))
        if isinstance(given, torch.masked.MaskedTensor):
            return np.ma.array(given.get_data().numpy(force=True), mask=~given.get_mask().numpy(force=True))
        if isinstance(given, torch.Tensor):
            return given.detach().as_subclass(torch.Tensor) if given.layout == torch.strided else given.to_dense()
        if is_list and _holds_masks(given):
            return np.ma.stack([_as_array(item, name) for item in given])
        data = np.asanyarray(given)
        return data if isinstance(data, np.ma.MaskedArray) else np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f"The field {name!r} is not one array ({error}). Give all its samples the same shape.", key=("fields", name)
        ) from None


def _holds_masks(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether there is a masked array among them, at any depth. NumPy would drop its mask."""
    kinds = set(map(type, items))
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        return True
    return bool(kinds) and kinds <= {list, tuple} and any(map(_holds_masks, items))


def _filled(data: np.ma.MaskedArray, place: str, field: ArrayField, notes: list[str]) -> np.ndarray:
    """The masked cells become NaN, or in a mask of whole numbers its `fill`."""
    kind = field.get("kind", "value")
    if data.dtype.kind not in "biufc" or not np.ma.is_masked(data):
        return np.asarray(data.data)
    is_whole = data.dtype.kind in "biu"
    if is_whole and (kind == "image" or (kind == "mask" and "fill" not in field)):
        fix = "Give the field a `fill`, such as the class that the loss ignores" if kind == "mask" else "Make it floats"
        raise DataError(
            f"{place} has masked cells, but the whole numbers of its `kind` {kind} cannot be NaN. {fix}, or choose "
            "their value with the array's `filled`."
        )
    notes.append(f"{place} has masked cells, so it is copied.")
    if is_whole and kind == "mask":
        return np.ma.filled(data.astype(np.int64), int(field["fill"]))
    return np.ma.filled(data.astype(np.result_type(data.dtype, np.float32)) if is_whole else data, np.nan)


def _axes_of(given: Any, count: int) -> tuple[Axis, ...]:
    """Those of xarray's DataArray, netCDF4's Variable, or pandas' data with an index of times."""
    if hasattr(given, "dims") and hasattr(given, "coords"):
        coordinates = {name: given.coords[name] for name in given.dims if name in given.coords}
        return tuple(_coordinate(str(name), coordinates.get(name)) for name in given.dims)
    if hasattr(given, "get_dims"):
        return netcdf.axes_of(given, with_values=True)
    index = getattr(given, "index", None)
    if getattr(getattr(index, "dtype", None), "kind", None) == "M":
        return Axis("time", "time", given.index.to_numpy("M8[us]")), *[Axis()] * (count - 1)
    return ()


def _coordinate(name: str, coordinate: Any) -> Axis:
    if coordinate is None:
        return Axis(name, role_of(name))
    return Axis(name, "time" if coordinate.dtype.kind == "M" else role_of(name, coordinate.attrs), coordinate.values)
