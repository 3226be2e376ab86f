"""A tensor whose values are made only when something needs them."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gpufeed.base import private
from gpufeed.base.nested import replaced
from gpufeed.swap.lazy.afterwards import Method
from gpufeed.swap.lazy.hooks import this_thread
from gpufeed.swap.lazy.run import LazyRun, owns_memory
from gpufeed.swap.lazy.values import Lazy, Value, real_of, value_of

#: The names of patterns, by torch's names for their functions.
_PATTERNS = {"__truediv__": ".div", "true_divide": ".div", "__getitem__": "[]"}
_IN_PLACE = {"div_": torch.div, "__idiv__": torch.div, "__itruediv__": torch.div}
_UNKNOWN = object()


class LazyTensor(Lazy, torch.Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value, run, kwargs = value_of(args[0]) if args else None, this_thread.run, kwargs or {}
        if run is not None and value is not None and value.pending:
            answer = _without_looking(run, args[0], value, function, args[1:], kwargs)
            if answer is not _UNKNOWN:
                return answer
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return function(*replaced(args, real_of), **replaced(kwargs or {}, real_of))

    def as_subclass(self, cls: Any) -> Any:
        """torch does not ask `__torch_function__` about this one."""
        return real_of(self).as_subclass(cls)

    def _settle(self) -> None:
        real = self._value.real()
        self._value.handle = None
        with contextlib.suppress(RuntimeError):  # somebody watches it, so it goes on standing for the real one
            torch.utils.swap_tensors(self, real.as_subclass(type(real)))


def lazy_tensor(value: Value) -> LazyTensor:
    traced = value.traced
    tensor = private.tensor_without_data(_class(traced.tv_type), len(traced.axes), traced.dtype)
    tensor._value, value.handle = value, weakref.ref(tensor)
    return tensor


@functools.cache
def _class(tv_type: str) -> type:
    """torchvision tells an Image from a Mask by its class."""
    if not tv_type:
        return LazyTensor
    return type(tv_type, (LazyTensor, getattr(sys.modules["torchvision.tv_tensors"], tv_type)), {})


def shape_of(run: LazyRun, value: Value) -> tuple[int, ...] | None:
    if (size := run.size(value)) is None:
        return None
    sides = {"C": value.traced.channels, "H": size[0], "W": size[1]}
    return tuple(sides[axis] for axis in value.traced.axes)


def _without_looking(run: LazyRun, tensor: Any, value: Value, function: Any, given: Any, named: Any) -> Any:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
    traced = value.traced
    if not value.methods and (answer := _known(run, value, name, given, named)) is not _UNKNOWN:
        return answer
    if name in _IN_PLACE and traced.dtype.is_floating_point and owns_memory(value):
        after = run.operation(value, ".div", given, named, _IN_PLACE[name])
        return _UNKNOWN if after is None else run.overwrite(tensor, after)
    doubles = name == "double" or any(one is torch.float64 for one in (*given, *named.values()))  # no backend does
    after = None if doubles else run.operation(value, _PATTERNS.get(name, f".{name}"), given, named, function)
    after = after or run.afterwards(value, Method(name, tuple(given), named), function)
    return _UNKNOWN if after is None else lazy_tensor(after)


def _known(run: LazyRun, value: Value, name: str, given: Any, named: Any) -> Any:
    if name in ("shape", "size", "__len__", "numel") and not named and (shape := shape_of(run, value)):
        size = torch.Size(shape)
        return size[0] if name == "__len__" else size.numel() if name == "numel" else size[given[0]] if given else size
    traced = value.traced
    known = {"dtype": traced.dtype, "ndim": len(traced.axes), "dim": len(traced.axes), "device": torch.device("cpu")}
    return (known | {"is_floating_point": traced.dtype.is_floating_point, "requires_grad": False}).get(name, _UNKNOWN)


def making_tensor(name: str) -> Callable[..., Any]:
    """What stands in for a function that makes a tensor of an image or an array, by the name of its pattern."""

    def intercept(run: LazyRun, original: Callable[..., Any], *given: Any, **named: Any) -> Any:
        if not given or (value := value_of(given[0])) is None:
            return original(*given, **named)
        after = run.operation(value, name, given[1:], named, original) if value.traced.channels else None
        return original(value.real(), *given[1:], **named) if after is None else lazy_tensor(after)

    return intercept
