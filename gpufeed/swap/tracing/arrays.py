"""Patterns for data in memory: the casts and views of a sample's rows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpufeed.columns.rows import host_view
from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.pure.lists import part_of, stack
from gpufeed.swap.pure.stacker import Stacker
from gpufeed.swap.tracing.indices import Index, whole_number
from gpufeed.swap.tracing.proxies import NoMatch
from gpufeed.swap.values import TORCH_DTYPES, Listed, Rows

_EVERYTHING = slice(None)


def part(value: Rows | Listed, key: Any) -> Rows | Listed:
    """`value[key]`, for a key that is the same for every sample."""
    if isinstance(value, Listed):
        if type(key) not in (str, int, slice):
            raise NoMatch
        return part_of(value, key)
    keys = key if type(key) is tuple else (key,)
    if value.form == "python" and (type(key) is tuple or key is None or key is ...):
        raise NoMatch
    basic = [one if one is None or one is ... or type(one) is slice else whole_number(one) for one in keys]
    return replace(value, data=value.data[(_EVERYTHING, *basic)])


def cast(rows: Rows, dtype: Any, form: str | None = None) -> Rows:
    """The rows cast to `dtype`, if casting a whole batch gives what casting each sample would."""
    if not isinstance(dtype, torch.dtype) or rows.dtype.is_complex:
        raise NoMatch
    if dtype != rows.dtype and rows.cast and not _holds(rows.cast, rows.data.dtype):
        raise NoMatch("It casts twice, and the first cast may round. Cast the stored data once instead.")
    if dtype != rows.dtype and not _casts_alike(rows.data, dtype, form or rows.form):
        raise NoMatch(f"Some of its values are missing or do not fit {dtype}, so the cast may raise, wrap or round.")
    return replace(rows, form=form or rows.form, cast=None if dtype == rows.data.dtype else dtype)  # type: ignore[arg-type]


def _casts_alike(data: torch.Tensor, dtype: torch.dtype, form: str) -> bool:
    """Whether Python, NumPy and torch on every device agree on the cast. They do where the values fit."""
    floats = data.dtype.is_floating_point
    if dtype in (torch.bool, torch.float32, torch.float64) or dtype.is_complex or data.dtype == torch.bool:
        return True
    if dtype.is_floating_point and (data.dtype, form) == (torch.float64, "array"):
        return False  # NumPy rounds once, and torch goes through float32
    limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    if not floats and limits.min <= torch.iinfo(data.dtype).min and torch.iinfo(data.dtype).max <= limits.max:
        return True
    data = data[tuple(slice(None) if step else slice(1) for step in data.stride())]  # each value once
    values: Any = host_view(data).view(f"u{data.itemsize}") if data.dtype in (torch.uint16, torch.uint32) else data
    return not data.numel() or limits.min <= values.min().item() <= values.max().item() <= limits.max


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether `wide` can hold every value of `narrow`."""
    alike = wide.is_floating_point == narrow.is_floating_point or narrow in (torch.uint8, torch.bool)
    return alike and torch.promote_types(wide, narrow) == wide


def numpy_dtype(dtype: Any) -> torch.dtype:
    if np.dtype(dtype) not in TORCH_DTYPES:
        raise NoMatch
    return TORCH_DTYPES[np.dtype(dtype)]


def torch_dtype(target: Any) -> torch.dtype:
    """The dtype that an argument of `to` or `type` names. A device is refused."""
    if isinstance(target, str | torch.device | int):
        raise NotRecognised("It moves each sample to a device. Remove that, and give the loader `device`.")
    if not isinstance(target, torch.dtype) and (type(target).__name__ != "tensortype" or target.is_cuda):
        raise NoMatch
    return getattr(target, "dtype", target)


def _need(rows: Rows, *forms: str) -> Rows:
    if rows.form not in forms or (rows.form == "array" and not rows.data.is_cpu):
        raise NoMatch
    return rows


def _tensor(rows: Rows, dtype: Any = None) -> Rows:
    inferred = torch.get_default_dtype() if rows.form == "python" and rows.dtype.is_floating_point else rows.dtype
    return cast(rows, dtype or inferred, "tensor")


def _typed_tensor(dtype: torch.dtype | None, rows: Rows) -> Rows:
    """`torch.FloatTensor(x)`, to which a single number is a size."""
    dtype = dtype or torch.get_default_dtype()
    if not rows.ndim or (rows.form == "tensor" and rows.dtype != dtype):
        raise NoMatch
    return cast(rows, dtype, "tensor")


def _from_numpy(rows: Rows) -> Rows:
    if not rows.ndim:
        raise NoMatch("It gets a NumPy number, which it refuses.")
    return replace(_need(rows, "array"), form="tensor")


def _array(rows: Rows, dtype: Any = None) -> Rows:
    return _need(cast(rows, rows.dtype if dtype is None else numpy_dtype(dtype), "array"), "array")


def _number(dtype: torch.dtype | None, rows: Rows) -> Rows:
    if rows.ndim:
        raise NoMatch
    return _as_pythons(rows, dtype)


def _as_pythons(rows: Rows, dtype: torch.dtype | None = None) -> Rows:
    """Python's numbers, or lists of them."""
    if not rows.data.is_cpu:
        raise NoMatch
    own = torch.float64 if rows.dtype.is_floating_point else torch.bool if rows.dtype == torch.bool else torch.int64
    return cast(rows, dtype or own, "python")


def whole_numbers(numbers: tuple[Any, ...]) -> list[int]:
    """The whole numbers of a call such as `f(1, 2)` or `f((1, 2))`."""
    return [
        whole_number(one)
        for one in (numbers[0] if len(numbers) == 1 and isinstance(numbers[0], tuple | list) else numbers)
    ]


def _axis(axis: Any, count: int) -> int:
    return range(count)[whole_number(axis)]


def unsqueezed(rows: Rows, dim: Any) -> Rows:
    return replace(rows, data=rows.data.unsqueeze(1 + _axis(dim, rows.ndim + 1)))


def _squeeze(rows: Rows, dim: Any = None) -> Rows:
    axes = range(rows.ndim) if dim is None else [_axis(dim, rows.ndim)]
    if dim is not None and rows.form == "array" and rows.data.shape[axes[0] + 1] != 1:
        raise NoMatch("NumPy refuses to squeeze an axis that is longer than 1.")
    return replace(_need(rows, "tensor", "array"), data=rows.data.squeeze([axis + 1 for axis in axes]))


def _reshape(rows: Rows, *shape: Any) -> Rows:
    """Reshape each row, but only where a view can do it, as a copy would store every window."""
    return replace(_need(rows, "tensor", "array"), data=rows.data.view(len(rows.data), *whole_numbers(shape)))


def axes_of(form: str, count: int, name: str, axes: tuple[Any, ...]) -> list[int]:
    """The order that `permute` or `transpose` gives. A tensor's `transpose` swaps two axes."""
    order, given = list(range(count)), [_axis(axis, count) for axis in whole_numbers(axes)]
    if (form, name) == ("tensor", "transpose"):
        first, second = given
        order[first], order[second] = second, first
        return order
    if (form, name) not in (("tensor", "permute"), ("array", "transpose")):
        raise NoMatch
    return given or order[::-1]


def _permute(name: str, rows: Rows, *axes: Any) -> Rows:
    return rows.permuted(axes_of(rows.form, rows.ndim, name, axes))


def _tensor_cast(dtype: torch.dtype, rows: Rows) -> Rows:
    return cast(_need(rows, "tensor"), dtype)


CASTS = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32", "bool": "bool"}

#: By the name of a function, or of a method after a dot. Each gets the Rows and the other arguments.
PATTERNS: dict[str, Callable[..., Rows]] = {
    "torch.tensor": _tensor,
    "torch.as_tensor": _tensor,
    "torch.from_numpy": _from_numpy,
    "torch.Tensor": functools.partial(_typed_tensor, None),
    "torch.FloatTensor": functools.partial(_typed_tensor, torch.float32),
    "torch.LongTensor": functools.partial(_typed_tensor, torch.int64),
    "torch.unsqueeze": lambda rows, dim: unsqueezed(_need(rows, "tensor"), dim),
    "numpy.array": _array,
    "numpy.asarray": _array,
    "numpy.float32": lambda rows: _array(rows, np.float32),
    "numpy.int64": lambda rows: _array(rows, np.int64),
    "numpy.expand_dims": lambda rows, axis: unsqueezed(_array(rows), axis),
    "numpy.transpose": lambda rows, axes=(): _permute("transpose", _need(rows, "array"), axes),
    "builtins.int": functools.partial(_number, torch.int64),
    "builtins.float": functools.partial(_number, torch.float64),
    **{f".{name}": functools.partial(_tensor_cast, getattr(torch, dtype)) for name, dtype in CASTS.items()},
    ".to": lambda rows, dtype: _tensor_cast(torch_dtype(dtype), rows),
    ".type": lambda rows, dtype: _tensor_cast(torch_dtype(dtype), rows),
    ".astype": lambda rows, dtype: _array(_need(rows, "array"), dtype),
    ".item": lambda rows: _number(None, _need(rows, "tensor", "array")),
    ".tolist": lambda rows: _as_pythons(_need(rows, "tensor", "array")),
    ".numpy": lambda rows: _array(_need(rows, "tensor")),
    **dict.fromkeys((".clone", ".detach", ".contiguous"), lambda rows: _need(rows, "tensor")),
    ".copy": lambda rows: _need(rows, "array"),
    ".unsqueeze": lambda rows, dim: unsqueezed(_need(rows, "tensor"), dim),
    ".squeeze": _squeeze,
    ".reshape": _reshape,
    ".view": lambda rows, *shape: _reshape(_need(rows, "tensor"), *shape),
    ".flatten": lambda rows: _reshape(rows, -1),
    ".permute": functools.partial(_permute, "permute"),
    ".transpose": functools.partial(_permute, "transpose"),
}


def as_rows(value: Any, stacker: Stacker, length: int) -> Rows:
    """A traced value as Rows. It may also be a number that follows from the index, or the same for all samples."""
    if isinstance(value, Rows):
        return value
    if isinstance(value, Listed):
        return stacker.rows(value)
    if isinstance(value, Index):
        if value.form != "python" and value.table is not None:  # its dtype is that of the numbers that it came from
            raise NoMatch("It returns a value that it computes.")
        return Rows(torch.from_numpy(value.values(length)), "python", never_changes=True, numbered=True)
    one = Rows.of(value[None]) if isinstance(value, np.ndarray | torch.Tensor) else stack([value])
    return replace(one, data=one.data.expand(length, *one.data.shape[1:]), never_changes=False)
