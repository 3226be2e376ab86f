"""A field's settings, and what its values must be like."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import ConfigDict, GetPydanticSchema, TypeAdapter, ValidatorFunctionWrapHandler
from pydantic_core import core_schema
from typing_extensions import Required, TypedDict

from gpufeed.columns import PIXEL_KINDS
from gpufeed.errors import ConfigError, DataError
from gpufeed.io.locations import location
from gpufeed.io.urls import Url
from gpufeed.sources.arrays.layout import Layout


def _path_or_data(value: Any) -> Any:
    if isinstance(value, list | tuple | range) or hasattr(value, "__array__"):
        return value
    try:
        return location(value)
    except ValueError:
        raise ValueError(
            "it should be the path of a .npy, .npz, HDF5 or NetCDF file, a folder or a glob, or in Python an array"
        ) from None


#: Editors see a path, as a pipeline file can hold nothing else.
PathOrData = Annotated[
    Any,
    GetPydanticSchema(
        lambda kind, handler: core_schema.no_info_plain_validator_function(_path_or_data),
        lambda schema, handler: {"type": "string", "format": "path"},
    ),
]


class ArrayField(TypedDict, total=False):
    """One array, and how transforms treat it."""

    __pydantic_config__ = ConfigDict(extra="forbid")  # type: ignore[misc]

    path: Required[PathOrData]
    kind: Literal["value", "image", "map", "mask"]
    layout: Layout
    key: str
    unpack: bool
    fill: float
    take: Literal["window", "after"]


_FIELD = TypeAdapter(ArrayField)


def settings_of(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """A field as a mapping. The union's own `handler` would blame the wrong member."""
    given = dict(value) if isinstance(value, Mapping) else {"path": value}
    if "data" in given and "path" not in given:
        given["path"] = given.pop("data")
    for name in given:
        if name not in ArrayField.__annotations__:
            raise ValueError(f"a field has no setting {name!r}. It takes {', '.join(ArrayField.__annotations__)}")
    if "path" not in given:
        raise ValueError("each field needs a `path`")
    return _FIELD.validate_python(given)


def check_settings(name: str, field: ArrayField, windowed: bool) -> None:
    in_files = isinstance(field["path"], Path | Url)
    for setting, applies, wanted in (
        ("layout", field.get("kind") in PIXEL_KINDS, "whose `kind` is image, map or mask"),
        ("fill", field.get("kind") in ("map", "mask"), "whose `kind` is map or mask"),
        ("key", in_files, "in .npz, HDF5 or NetCDF files"),
        ("unpack", in_files, "in HDF5, NetCDF or TIFF files"),
        ("take", windowed, "of a source that has a `window`"),
    ):
        if setting in field and not applies:
            raise ConfigError(
                f"The field {name!r} has a `{setting}`, which is only for a field {wanted}. "
                f"Remove `{setting}`, or correct the field.",
                key=("fields", name, setting),
            )


def check_values(data: np.ndarray | torch.Tensor, place: str, name: str, field: ArrayField) -> None:
    """`data` has all samples along its first axis, or stands for them."""
    if not data.ndim or not len(data):
        raise DataError(
            f"{place} has the shape {tuple(data.shape)}, so no samples. Its first axis must count them.",
            key=("fields", name),
        )
    if problem := _dtype_problem(data, field.get("kind", "value"), field.get("fill", 0)):
        raise DataError(f"{place} {problem}", key=("fields", name))


def delivered_dtype(data: np.ndarray | torch.Tensor, field: ArrayField) -> torch.dtype | None:
    return torch.int64 if field.get("kind") == "mask" and family_of(data) != "f" else None


def family_of(data: np.ndarray | torch.Tensor) -> str:
    """NumPy's letter for the kind of number."""
    if isinstance(data, np.ndarray):
        return data.dtype.kind
    if data.is_floating_point() or data.is_complex():
        return "c" if data.is_complex() else "f"
    return "b" if data.dtype == torch.bool else "i" if data.dtype.is_signed else "u"


def _dtype_problem(data: np.ndarray | torch.Tensor, kind: str, fill: float) -> str | None:
    family, size = family_of(data), data.itemsize
    if family not in "biufc" or size > (16 if family == "c" else 8):
        return f"holds {data.dtype} values, which no tensor can. Convert them to numbers of at most 64 bits."
    if kind == "image" and not (family == "f" or (family == "u" and size <= 2)):
        return (
            f"holds {data.dtype} values, but an image must be uint8, uint16 or float, so that its range is known. "
            "Convert it, or make its `kind` map or mask."
        )
    if kind != "value" and family == "c":
        return f"holds {data.dtype} values, which cannot be pixels. Store their two parts as two channels."
    if kind == "mask" and family != "f" and fill != int(fill):
        return f"holds whole numbers, so its `fill` cannot be {fill}. Give a whole number."
    return None
