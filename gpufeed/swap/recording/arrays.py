"""A recorded array, which takes the place of a NumPy array whose values are still to be made.

Compiled code takes only real arrays, so the user's code gets one of these only where `array_uses.py` allows it.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gpufeed.base.nested import replaced
from gpufeed.swap.recording import methods, steps
from gpufeed.swap.recording.hooks import this_thread
from gpufeed.swap.recording.methods import NOT_RECORDABLE, frozen
from gpufeed.swap.recording.records import Record
from gpufeed.swap.recording.steps import Pixels, need

_NAMES = ("uint8", "int16", "int32", "int64", "float16", "float32", "float64")
TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in _NAMES}
_NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_REVERSED = "reversed"
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/"}


def astype(pixels: Pixels, dtype: Any) -> Pixels:
    return steps.cast(pixels, TORCH_DTYPES[np.dtype(dtype)])


def _transpose(pixels: Pixels, *order: Any, axes: Any = None) -> Pixels:
    return methods.permute(pixels, *order, *([] if axes is None else [axes]))


def _arithmetic(name: str, reflected: bool, pixels: Pixels, operand: Any) -> Pixels:
    """Record an arithmetic operator, with the dtype that NumPy would give its result."""
    need(type(operand) in (int, float, list, tuple, np.ndarray) or isinstance(operand, np.floating))
    values = np.asarray(operand) if type(operand) in (list, tuple) else operand
    need(np.size(values) <= pixels.channels)
    with np.errstate(all="ignore"):
        dtype = getattr(operator, name)(np.ones(1, _NUMPY_DTYPES[pixels.dtype]), values).dtype
    return methods.arithmetic(pixels, _SIGNS[name], values, TORCH_DTYPES[dtype], reflected)


#: By name, what a method or a function of NumPy does, and whether its result may share the array's memory.
_CALLS: dict[str, tuple[Callable[..., Pixels], bool]] = {
    "astype": (astype, False),
    "copy": (methods.same, False),
    "transpose": (_transpose, True),
    "swapaxes": (methods.swap_axes, True),
    "moveaxis": (methods.move_axis, True),
    "expand_dims": (methods.add_axis, True),
    "squeeze": (methods.squeeze, True),
}


class RecordedArray:
    """Behaves as a NumPy array, and records what it can. Once its values are made, it forwards to the real one."""

    def __init__(self, record: Record) -> None:
        vars(self)["record"], record.handle = record, weakref.ref(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def __getattr__(self, name: str) -> Any:
        if not self.record.is_made:
            pixels = self.record.pixels
            if name in _CALLS and hasattr(np.ndarray, name):
                return functools.partial(self._call, *_CALLS[name], getattr(np.ndarray, name))
            if name in ("shape", "ndim", "dtype"):
                return {"shape": pixels.shape, "ndim": len(pixels.axes), "dtype": _NUMPY_DTYPES[pixels.dtype]}[name]
        return getattr(self.record.value(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.record.value(), name, value)

    def __array__(self, *given: Any, **named: Any) -> np.ndarray:
        return self.record.value().__array__(*given, **named)

    def __array_function__(self, function: Any, types: Any, given: Any, named: Any) -> Any:
        if given and given[0] is self and function.__name__ in _CALLS:
            return self._call(*_CALLS[function.__name__], function, *given[1:], **named)
        return function(*replaced(given, real_array), **replaced(named, real_array))

    def __array_ufunc__(self, function: Any, method: str, *given: Any, **named: Any) -> Any:
        return getattr(function, method)(*replaced(given, real_array), **replaced(named, real_array))

    def __getitem__(self, key: Any) -> Any:
        part = self._call(functools.partial(methods.index, reverses=True), True, operator.getitem, key)
        if type(part) is RecordedArray:
            keys = key if type(key) is tuple else (key,)
            part.record.mark = _REVERSED if any(type(one) is slice and one.step == -1 for one in keys) else ""
        return part

    def _call(self, describe: Any, shares: bool, function: Any, /, *given: Any, **named: Any) -> Any:
        """Record a call of `function` on this array or, if that fails, make the array and call it."""
        record = self.record
        with contextlib.suppress(*NOT_RECORDABLE):
            need(describe and this_thread.recording is record.recording and record.may_go_on)
            pixels, given, named = describe(record.pixels, *given, **named), frozen(given), frozen(named)
            return RecordedArray(record.then(pixels, np.ndarray, lambda real: function(real, *given, **named), shares))
        return function(record.value(), *replaced(given, real_array), **replaced(named, real_array))


def real_array(thing: Any) -> Any:
    return thing.record.value() if type(thing) is RecordedArray else thing


def may_be_reversed(record: Record | None) -> bool:
    """Whether the real array may have a negative stride."""
    while record is not None and record.shares and record.mark != _REVERSED:
        record = record.parent
    return record is not None and record.mark == _REVERSED


def _add_operator(name: str, reflected: bool = False) -> None:
    """Give RecordedArray one of Python's operators."""
    function: Any = {"len": len, "iter": iter}.get(name) or getattr(operator, f"__{name}__")
    call = (lambda real, other: function(other, real)) if reflected else function
    describe = functools.partial(_arithmetic, name, reflected) if name in _SIGNS else None
    setattr(
        RecordedArray, f"__{'r' * reflected}{name}__", lambda self, *given: self._call(describe, False, call, *given)
    )


for _name in (*_SIGNS, "floordiv", "mod", "pow", "matmul", "lshift", "rshift", "and", "or", "xor"):
    _add_operator(_name)
    _add_operator(_name, reflected=True)
    _add_operator(f"i{_name}")
for _name in ("lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "abs", "invert", "setitem", "contains", "len", "iter"):
    _add_operator(_name)
