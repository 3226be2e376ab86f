"""Arrays whose first axis counts the samples, in files or in memory."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import ConfigDict, Field, GetPydanticSchema, TypeAdapter, ValidatorFunctionWrapHandler, WrapValidator
from pydantic_core import core_schema
from typing_extensions import Required, TypedDict

from gpufeed.errors import ConfigError, DataError
from gpufeed.io.npy import MappedFile, open_array
from gpufeed.sources.base import Source, Split, existing
from gpufeed.sources.columns import PIXEL_KINDS, Array
from gpufeed.sources.detection import MOST_CLASSES
from gpufeed.sources.layout import Layout, channels_first
from gpufeed.sources.positions import signs
from gpufeed.sources.samples import Samples
from gpufeed.sources.splits import with_fields
from gpufeed.sources.windows import over_windows, windowed

_LABEL_NAMES = ("label", "labels", "class", "classes")
# Whole numbers under these names may as well be counts.
_TARGET_NAMES = ("target", "targets", "y")


def _path_or_data(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return Path(value)
    if isinstance(value, list | tuple | range) or hasattr(value, "__array__"):
        return value
    raise ValueError("it should be the path of a .npy or .npz file, or in Python an array or a tensor")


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
    fill: float
    take: Literal["window", "after"]


_FIELD = TypeAdapter(ArrayField)


def _settings(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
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


@dataclass(frozen=True)
class Arrays(Source):
    """Named arrays of equal length, whose first axis counts the samples.

    Args:
        fields: Each field's `.npy` or `.npz` file, or in Python an array or a tensor. A mapping gives it as `path`,
            with any of `kind`, `layout`, `key`, `fill` and `take`.
        window: Makes each sample this many consecutive rows.
        horizon: How many rows after the window's last one a field with `take: after` looks.
    """

    fields: Annotated[dict[str, Annotated[ArrayField | PathOrData, WrapValidator(_settings)]], Field(min_length=1)]
    _: KW_ONLY
    window: Annotated[int, Field(gt=0)] | None = None
    horizon: Annotated[int, Field(ge=0)] = 1
    path_keys = ("fields",)

    def _check(self) -> None:
        if self.horizon != 1 and not any(field.get("take") == "after" for field in self.fields.values()):
            raise ConfigError(
                "`horizon` needs a `window` and a field with `take: after`. Set them, or remove it.", key="horizon"
            )
        for name, field in self.fields.items():
            for setting, applies, wanted in (
                ("layout", field.get("kind") in PIXEL_KINDS, "whose `kind` is image, map or mask"),
                ("fill", field.get("kind") in ("map", "mask"), "whose `kind` is map or mask"),
                ("key", isinstance(field["path"], Path), "in a .npz file"),
                ("take", self.window is not None, "of a source that has a `window`"),
            ):
                if setting in field and not applies:
                    raise ConfigError(
                        f"The field {name!r} has a `{setting}`, which is only for a field {wanted}. "
                        f"Remove `{setting}`, or correct the field.",
                        key=("fields", name, setting),
                    )

    def __str__(self) -> str:
        def brief(data: Any) -> str:
            shape = list(data.shape) if hasattr(data, "shape") else None
            return str(data) if isinstance(data, Path) else f"{type(data).__name__}{shape or [len(data)]}"

        given = [f"{name}={brief(field['path'])}" for name, field in self.fields.items()]
        return f"{self.tag}({', '.join(given)}{f', window={self.window}' if self.window else ''})"

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        notes: list[str] = []
        columns = {name: _column(name, field, notes) for name, field in self.fields.items()}
        length = _common_length(columns)
        _check_sides(columns)
        split = with_fields(split, columns)
        if self.window is not None:
            split = over_windows(split, length)
            columns, length = self._windows(columns, length, self.window)
        name, labels = _find_labels(columns)
        samples = Samples(columns, tuple(columns), length, split(length, labels), notes=tuple(notes))
        samples = replace(samples, if_moved=tuple(self._left_behind(columns)))
        if name is None or labels is None:
            return samples
        classes = _classes(name, labels, fitted)
        return replace(samples, classes=tuple(classes), label_field=name, fitted={"classes": classes})

    def _left_behind(self, columns: Mapping[str, Array]) -> Iterator[str]:
        size = next((column.data.shape[-2:] for column in columns.values() if column.kind in PIXEL_KINDS), None)
        for name, column in columns.items():
            if size and "kind" not in self.fields[name] and any(signs(name, column.data[0], tuple(size))):
                yield (
                    f"The field {name!r} may hold pixels or coordinates, but would not follow the geometric steps. "
                    "Give it the `kind` map or mask to make it follow, or value if it is not tied to the image."
                )

    def _windows(self, columns: dict[str, Array], length: int, window: int) -> tuple[dict[str, Array], int]:
        after = [name for name, field in self.fields.items() if field.get("take") == "after"]
        span = window + (self.horizon if after else 0)
        if span > length:
            raise DataError(
                f"A sample needs {span:,} consecutive rows, but the fields have {length:,}. "
                "Lower `window` or `horizon`.",
                key="window",
            )
        count = length - span + 1
        views = {
            name: replace(
                column, data=column.data[span - 1 :] if name in after else _window(name, column, window, count)
            )
            for name, column in columns.items()
        }
        return views, count


def _window(name: str, column: Array, window: int, count: int) -> np.ndarray | torch.Tensor:
    data: Any = column.data
    if column.kind == "value":
        return windowed(data, window, count)
    if column.kind == "image":
        raise ConfigError(
            f"A window of the field {name!r} is a stack of images, which colour steps cannot take. "
            "Make its `kind` map, or set `take: after`.",
            key=("fields", name),
        )
    if data.ndim == 4 and data.shape[1] > 1:
        strides = data.stride() if isinstance(data, torch.Tensor) else data.strides
        if strides[0] != strides[1] * data.shape[1]:
            raise DataError(
                f"The frames in a window of the field {name!r} become its channels, which cannot be read in place "
                "from this layout. Save the array as NCHW, in C order.",
                key=("fields", name),
            )
    return windowed(data, window, count).reshape(count, -1, *data.shape[-2:])


def _column(name: str, field: ArrayField, notes: list[str]) -> Array:
    kind, given, fill = field.get("kind", "value"), field["path"], field.get("fill", 0)
    data: Any
    if isinstance(given, Path):
        try:
            path = existing(given, name, "file")
        except ConfigError as error:
            raise ConfigError(str(error), key=("fields", name)) from None
        data, place = open_array(path, field.get("key"), name), f"{path}: the field {name!r}"
        if not isinstance(data, np.memmap):
            notes.append(
                f"{path} is compressed, so {name!r} is held in memory. Files of numpy.savez are read in place."
            )
    else:
        place = f"The field {name!r}"
        data = _in_memory(given, name)
    if not data.ndim or not len(data):
        raise DataError(
            f"{place} has the shape {tuple(data.shape)}, so no samples. Its first axis must count them.",
            key=("fields", name),
        )
    problem = _dtype_problem(data, kind, fill)
    if problem:
        raise DataError(f"{place} {problem}", key=("fields", name))
    if kind != "value":
        data = channels_first(data, name, kind, field.get("layout"), notes)
    dtype = torch.int64 if kind == "mask" and _family(data) != "f" else None
    ours = isinstance(given, Path)
    return Array(data, kind, dtype, constant=ours, fill=fill, mapped=MappedFile.under(data, written=not ours))


def _in_memory(given: Any, name: str) -> np.ndarray | torch.Tensor:
    try:
        if isinstance(given, list | tuple) and given and all(isinstance(item, torch.Tensor) for item in given):
            given = torch.stack(list(given))
        if isinstance(given, torch.Tensor):
            return given.detach().as_subclass(torch.Tensor) if given.layout == torch.strided else given.to_dense()
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f"The field {name!r} is not one array ({error}). Give all its samples the same shape.", key=("fields", name)
        ) from None


def _family(data: np.ndarray | torch.Tensor) -> str:
    """NumPy's letter for the kind of number."""
    if isinstance(data, np.ndarray):
        return data.dtype.kind
    if data.is_floating_point() or data.is_complex():
        return "c" if data.is_complex() else "f"
    return "b" if data.dtype == torch.bool else "i" if data.dtype.is_signed else "u"


def _dtype_problem(data: np.ndarray | torch.Tensor, kind: str, fill: float) -> str | None:
    family, size = _family(data), data.itemsize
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


def _common_length(columns: Mapping[str, Array]) -> int:
    (first, column), *others = columns.items()
    for name, other in others:
        if len(other) != len(column):
            raise DataError(
                f"The field {name!r} has {len(other):,} samples, but {first!r} has {len(column):,}. "
                "The first axis of every field must count the same samples.",
                key=("fields", name),
            )
    return len(column)


def _check_sides(columns: Mapping[str, Array]) -> None:
    sides = [(name, *column.data.shape[-2:]) for name, column in columns.items() if column.kind in PIXEL_KINDS]
    for name, height, width in sides[1:]:
        if (height, width) != sides[0][1:]:
            raise DataError(
                f"The field {name!r} has {width}×{height} pixels, but {sides[0][0]!r} has {sides[0][2]}×{sides[0][1]}. "
                "One draw moves both, so their sizes must be equal. Check each one's `layout`, or resize one.",
                key=("fields", name),
            )


def _find_labels(columns: Mapping[str, Array]) -> tuple[str | None, np.ndarray | None]:
    """The field that plainly holds class labels, if there is one, and its values."""
    named = {name.lower(): name for name in columns}
    for name in (named[usual] for usual in _LABEL_NAMES + _TARGET_NAMES if usual in named):
        data = columns[name].data
        if data.ndim != 1 or _family(data) not in "iu":
            continue
        labels = np.asarray(data.cpu() if isinstance(data, torch.Tensor) else data, np.int64)
        most = MOST_CLASSES if name.lower() in _LABEL_NAMES else min(len(labels) // 2, MOST_CLASSES)
        if labels.min() >= 0 and labels.max() < most:
            return name, labels
    return None, None


def _classes(name: str, labels: np.ndarray, fitted: Mapping[str, Any] | None) -> list[Any]:
    highest = int(labels.max())
    if fitted is None or "classes" not in fitted:
        return list(range(highest + 1))
    classes = list(fitted["classes"])
    if highest >= len(classes) and name.lower() in _LABEL_NAMES:
        row = int(np.argmax(labels >= len(classes)))
        raise DataError(
            f"The field {name!r}, row {row}: the label {labels[row]} does not occur in the training data, whose labels "
            f"end at {len(classes) - 1}. Correct it, or add its class to the training data.",
            key=("fields", name),
        )
    return classes
