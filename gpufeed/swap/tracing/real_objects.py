"""The handler for a real object: the dataset, a module, a function, stored data, or what the code makes of those."""

from __future__ import annotations

import functools
import io
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from gpufeed.swap.inspecting import NotRecognised, attribute, on_class
from gpufeed.swap.pure import huggingface
from gpufeed.swap.tracing import allowed, frames, lookups
from gpufeed.swap.tracing.proxies import WRITES, Handler, NoMatch, Proxy
from gpufeed.swap.tracing.varying import as_key, varies
from gpufeed.swap.translate import library_of
from gpufeed.swap.watching import SHORT, watch_settings, watch_table

if TYPE_CHECKING:
    from gpufeed.swap.tracing.trace import Trace

_COMPUTES = "It computes on stored data, which is not done once for all samples."
_SIZED = (torch.utils.data.Dataset, np.ndarray, torch.Tensor, list, tuple)


class RealObject(Handler):
    """The handler for a real object.

    The code may read `value`, and call it if that changes nothing. It may change only what is its `own`.

    Args:
        contents: Where its data is looked up: in itself, or in a copy.
        lasting: Whether it is the same object for all samples, so that its attributes are watched and read once.
    """

    def __init__(self, trace: Trace, value: Any, contents: Any, lasting: bool = False, own: bool = False) -> None:
        self.trace, self.value, self._contents = trace, value, huggingface.as_dict(contents)
        self._lasting, self._own = lasting, own
        # Reading from an open file, or from any other iterator, moves it on.
        self._is_data = allowed.is_data(self._contents) and (own or not hasattr(type(value), "__next__"))
        self._attributes: dict[str, Any] = {}
        #: What calling it does, once the trace has found that out.
        self.action: Callable[..., Any] | None = None
        if trace.symbolic and not own and frames.is_table(value):
            watch_table(trace.watch, value)

    @functools.cached_property
    def pattern(self) -> str | None:
        return allowed.pattern_name(self.value)

    def read(self) -> Any:
        """The real object, for an operation that may look at all of it."""
        contents = self._contents
        if self._own or isinstance(contents, type):
            return contents
        if not self._is_data:
            raise NotRecognised(f"It uses a {type(contents).__name__}, whose code may do anything.")
        if self.trace.symbolic:
            if not isinstance(contents, list | tuple | dict) or len(contents) > SHORT:
                raise NoMatch(_COMPUTES)
            watch_settings(self.trace.watch, contents)
        return contents

    def attribute(self, name: str) -> Any:
        """`value.name`. For a lasting object, it is read only once."""
        if name in self._attributes:
            return self._attributes[name]
        if self._is_data:
            return self._of_data(name)
        found = self._of_object(name)
        if self._lasting:
            self._attributes[name] = found
        return found

    def item(self, key: Any) -> Any:
        """`value[key]`: a look-up in stored data, or a call of the user's own `__getitem__`."""
        trace = self.trace
        if type(key) in allowed.SIMPLE or not varies(key):
            if self._is_data:
                return self._entry(key if type(key) in allowed.SIMPLE else trace.real(key))
        elif self._is_data or huggingface.is_dataset(self._contents):
            return self._for_each_sample(as_key(key))
        if not isinstance(method := on_class(self.value, "__getitem__"), types.FunctionType):
            raise NotRecognised(f"It indexes a {type(self.value).__name__}, whose code may do anything.")
        return trace.follow(types.MethodType(method, self.value), (key,), {})

    def set_item(self, key: Any, value: Any) -> None:
        if not self._own:
            raise NotRecognised(WRITES)
        self._contents[self.trace.real(key)] = self.trace.real(value)

    def call(self, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        return self.trace.call(self, given, named)

    def operate(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        by_identity = function in (operator.eq, operator.ne) and on_class(self.value, "__eq__") is object.__eq__
        if by_identity and operands[1] is None:
            return function is operator.ne
        return self.trace.made(function(*self.trace.real(operands)))

    def operate_in_place(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        if not self._own and on_class(self.value, f"__{function.__name__}__") is not None:
            raise NotRecognised(WRITES)
        return self.operate(function, operands)

    def convert(self, function: Callable[..., Any], *more: Any) -> Any:
        """Answer `len`, `bool` and the like from the real object."""
        value = self._contents
        if function is len and (isinstance(value, _SIZED) or frames.is_table(value)):
            if self.trace.symbolic:
                self.trace.watch.add_fact(functools.partial(len, value))
            return len(value)
        always_true = on_class(value, "__bool__") is None and on_class(value, "__len__") is None
        if function is bool and (always_true or library_of(value) or (type(value) is list and len(value) > SHORT)):
            return bool(value)
        return function(self.read(), *self.trace.real(more))

    def parts(self) -> list[Any]:
        return list(map(self.trace.found, self.read()))

    def enter(self) -> None:
        if not isinstance(self.value, io.IOBase) or not self._own:
            raise NoMatch

    def leave(self) -> None:
        self.value.close()

    def _of_object(self, name: str) -> Any:
        """An attribute of an object that is not plain data."""
        value = self.value
        found = getattr(value, name) if isinstance(value, types.ModuleType | type | super) else attribute(value, name)
        if isinstance(value, super) and not isinstance(found, types.MethodType):
            raise NoMatch
        return self.trace.stored(found, value, name) if self._lasting else self.trace.found(found)

    def _of_data(self, name: str) -> Any:
        """An attribute of plain data. A method has to be among those that are allowed."""
        trace, contents = self.trace, self._contents
        if contents is not self.value and type(contents) is dict and name in contents and not hasattr(dict, name):
            return self._entry(name) if hasattr(self.value, name) else getattr(contents, name)  # a tokenizer's result
        if name == "shape":
            return tuple(contents.shape)
        if trace.symbolic and frames.is_table(contents):
            found = frames.member(contents, name)
            return trace.varying(found) if isinstance(found, frames.ByPosition) else trace.stored(found)
        found = getattr(self.read(), name)
        if not isinstance(found, types.MethodType | types.BuiltinMethodType):
            return trace.found(found)
        if name in allowed.CHANGES and not self._own:
            raise NotRecognised(WRITES)
        if name not in allowed.METHODS and name not in allowed.CHANGES:
            raise NotRecognised(allowed.UNKNOWN)
        if name in allowed.READING_METHODS:
            trace.note_reading()
        return Proxy(_Method(trace, found))

    def _entry(self, key: Any) -> Any:
        """`value[key]`, for a key that is the same for all samples."""
        trace, contents = self.trace, self._contents
        if not trace.symbolic or self._own:
            return trace.looked_up(self.value, contents, key) if self._lasting else trace.found(contents[key])
        if frames.is_table(contents):
            return trace.stored(frames.columns(contents, key))
        if type(key) is slice or not isinstance(contents, list | tuple | dict):
            return trace.stored(self.read()[key])
        trace.watch.entries.append((contents, key, contents[key]))
        return trace.stored(contents[key])

    def _for_each_sample(self, key: Any) -> Any:
        """`value[key]`, for a key that differs from sample to sample."""
        trace, contents = self.trace, self._contents
        if not huggingface.is_dataset(contents):
            return trace.varying(lookups.indexed(contents, key, trace.stacker, trace.length))
        trace.converts, columns = True, huggingface.columns_of(contents, trace.watch)
        return {
            name: trace.varying(lookups.indexed(column, key, trace.stacker, trace.length, never_changes=True))
            for name, column in columns.items()
        }


class _Method(Handler):
    """A method of stored data that changes nothing, or only what the code has made itself."""

    def __init__(self, trace: Trace, method: Callable[..., Any]) -> None:
        self.trace, self._method = trace, method

    def call(self, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        trace, method = self.trace, self._method
        if isinstance(method.__self__, dict) and method.__name__ in ("items", "keys", "values"):  # type: ignore[attr-defined]
            pairs = method.__name__ == "items"
            return [tuple(map(trace.found, part)) if pairs else trace.found(part) for part in method()]
        return trace.call_for_real(method, given, named)
