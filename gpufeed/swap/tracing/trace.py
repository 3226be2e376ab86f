"""One reading of a user's code, which runs among proxies. This module decides what each call does."""

from __future__ import annotations

import ast
import enum
import functools
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpufeed.base import syntax
from gpufeed.swap.inspecting import NotRecognised, entry_point, is_installed
from gpufeed.swap.pure.stacker import Stacker
from gpufeed.swap.tracing import allowed, arrays, frames, images
from gpufeed.swap.tracing.functions import among_proxies, inspected, placed
from gpufeed.swap.tracing.indices import Index
from gpufeed.swap.tracing.proxies import NoMatch, Proxy, each_part, handler_of
from gpufeed.swap.tracing.real_objects import RealObject
from gpufeed.swap.tracing.varying import Varying
from gpufeed.swap.translate import (
    forms,
    library_of,
    require_as_shipped,
    translate_by_keyword,
    untranslated,
    without_effect,
)
from gpufeed.swap.values import Listed, Rows, TracedImage
from gpufeed.swap.watching import watch_attribute, watch_memory, watch_settings

_DEEPEST = 12
_SHORT_TUPLE = 8


class Trace:
    """Runs a user's code once for all samples, with a symbol for the index. Subclasses run it on other arguments."""

    #: Whether the code runs once, so that all that it reads has to be a setting that can be watched.
    symbolic = True

    def __init__(self, length: int, stacker: Stacker) -> None:
        self.length, self.stacker, self.watch = length, stacker, stacker.watch
        #: For handlers: a cycle would keep all the copies that the trace has made alive.
        self.weakly: Trace = weakref.proxy(self)
        #: How many of a library's transforms were applied, and whether a sample needs more than indexing.
        self.translated, self.converts = 0, False
        #: The casts whose results the code has changed in place, and all the lists' items that it has held.
        self.overwritten: list[Any] = []
        self.held: list[Listed | Rows] = []
        self._tests_for_none = self._tests_identity = False
        #: The functions that it has followed, each with its copy among proxies.
        self.functions: dict[types.FunctionType, types.FunctionType] = {}
        self._lasting: dict[int, Proxy] = {}
        self._depth = 0

    def run(self, function: Any, *given: Any) -> Any:
        """What the function returns, with its proxies. Any exception becomes a refusal that names the line."""
        try:
            if not isinstance(function, types.MethodType):
                function = self._own_code(function) or function
            if isinstance(function, types.MethodType) and id(function.__self__) not in self._lasting:
                require_as_shipped(function.__self__)
                self.stored(function.__self__)
            result = self.follow(function, given, {})
            if self.held:
                self._require_no_hidden_identity()
        except MemoryError:
            raise
        except Exception as error:
            raise placed(error) from None
        return result

    def varying(self, value: Any, tag: Any = None) -> Proxy:
        """The proxy for a value that differs from sample to sample."""
        if type(value) is Listed or (type(value) is Rows and value.form == "python"):
            self.held.append(value)
        return Proxy(Varying(self.weakly, value, tag))

    def stored(self, value: Any, holder: Any = None, name: str = "") -> Any:
        """The proxy for what is the same for all samples. `holder` is the object or dict that has it by `name`."""
        if type(holder) is dict and not isinstance(value, types.ModuleType):
            self.watch.entries.append((holder, name, value))
            watch_memory(self.watch, value)
        elif holder is not None and type(holder) is not dict:
            watch_attribute(self.watch, holder, name, value)
        if _is_immutable(value):
            return value
        if id(value) not in self._lasting:  # one proxy for each object, so that `is` gives the same answer
            self._lasting[id(value)] = Proxy(RealObject(self.weakly, value, self.contents_of(value), lasting=True))
        return self._lasting[id(value)]

    def found(self, value: Any) -> Any:
        """The proxy for something that was found in stored data."""
        if type(value) in allowed.SIMPLE:
            return value
        if (known := self._lasting.get(id(value))) is not None:
            return known
        if self.symbolic:
            return self.stored(value)
        return value if _is_immutable(value) else Proxy(RealObject(self.weakly, value, value))

    def made(self, value: Any) -> Any:
        """The proxy for something that the code has just made, and so may change."""
        if type(value) in (list, tuple):
            return type(value)(map(self.found, value))
        if type(value) is dict:
            return {key: self.found(part) for key, part in value.items()}
        return value if _is_immutable(value) else Proxy(RealObject(self.weakly, value, value, own=True))

    def contents_of(self, value: Any) -> Any:
        """Where the proxy for `value` looks its data up."""
        return value

    def real(self, value: Any) -> Any:
        """The real objects behind the proxies in `value`, for a function that is known to change nothing."""
        kind = type(value)
        if kind in allowed.SIMPLE or (kind is dict and not value):
            return value
        return value if kind is tuple and allowed.SIMPLE.issuperset(map(type, value)) else each_part(value, _real)

    def step(self, subject: Any, operation: Any, compute: Callable[[], Any]) -> Any:
        """The result of an `operation` on a varying value, which `compute` gives."""
        return compute()

    def call(self, callee: RealObject, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Handle a call in the traced code: by the function's pattern if it has one, and otherwise by `action_for`."""
        if (name := callee.pattern) is not None:
            if name in images.OPENERS:
                return self.open(name, given, named)
            first = handler_of(given[0]) if given else None
            if (subject := first if type(first) is Varying else self.subject(given[:1])) is not None:
                return self.apply(name, subject, given[1:], named)
        if callee.action is None:
            callee.action = self.action_for(callee.value)
        return callee.action(self, callee.value, given, named)

    def action_for(self, function: Any) -> Callable[..., Any]:
        """What a call of `function` does if no pattern applies. It gets the trace, the function and the arguments."""
        if function is isinstance or function is torch.is_tensor:
            return Trace._is_instance
        if function is super:
            return Trace._parent
        if function is list or function is tuple or function is dict or allowed.is_named_tuple(function):
            return lambda trace, kind, given, named: kind(*given, **named)
        if library_of(function):
            return Trace._transform
        if (method := self._own_code(function)) is not None:
            require_as_shipped(getattr(method, "__self__", None))
            return lambda trace, function, given, named: trace.follow(method, given, named)
        if function is ast.literal_eval:
            return lambda trace, function, given, named: trace.call_for_real(syntax.literal_eval, given, named)
        if not allowed.is_allowed(function):
            raise NotRecognised(allowed.UNKNOWN)
        return Trace.call_for_real

    def call_for_real(self, function: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Call a function or a method that is known to change nothing."""
        if named and not allowed.WRITING_KEYWORDS.isdisjoint(named):
            raise NotRecognised(allowed.UNKNOWN)
        result = function(*self.real(given), **self.real(named))
        if type(result) in allowed.SIMPLE:
            return result
        return self.made(result) if getattr(function, "__name__", "") in allowed.MAKERS else self.found(result)

    def open(self, name: str, given: tuple[Any, ...], named: dict[str, Any]) -> Proxy:
        """Called where the code opens an image. Only a trace of single samples can follow that."""
        raise NoMatch("It opens a file.")

    def looked_up(self, stored: Any, contents: Any, key: Any) -> Any:
        """`stored[key]`, for a real index. It is found in `contents`."""
        return self.found(contents[key])

    def note_reading(self) -> None:
        """Called before the code reads a file by itself."""
        raise NoMatch("It reads a file.")

    def mode_of(self, image: Varying) -> Any:
        """The `mode` of a Pillow image."""
        if (image.value.opened and not image.value.source.converts) or image.value.channels not in (1, 3):
            raise NoMatch
        return "RGB" if image.value.channels == 3 else "L"

    def subject(self, given: tuple[Any, ...]) -> Varying | None:
        """What a pattern applies to, if its first argument is no proxy: one number in a list, as in `[label]`."""
        one = handler_of(given[0][0]) if given and type(given[0]) is list and len(given[0]) == 1 else None
        if type(one) is not Varying or (rows := arrays.as_rows(one.value, self.stacker, self.length)).ndim:
            return None
        return Varying(self.weakly, arrays.unsqueezed(rows, 0), one.tag)

    def apply(self, name: str, subject: Varying, given: tuple[Any, ...], named: dict[str, Any]) -> Proxy:
        """A function or a method that has a pattern."""
        given, named = self.real(given), self.real(named)
        compute = functools.partial(self._pattern, name, subject, given, named)
        return self.varying(self.step(subject.value, (name, given, named), compute), subject.tag)

    def follow(self, function: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Run a function or a method of the user's."""
        if isinstance(function, types.MethodType):
            function, given = function.__func__, (self.found(function.__self__), *given)
        if not isinstance(function, types.FunctionType):
            raise NotRecognised(f"It calls a {type(function).__name__}, which is not a Python function.")
        if function not in self.functions:
            code = inspected(function.__code__, function.__code__.co_filename)
            self._tests_for_none |= code.tests_for_none
            self._tests_identity |= code.tests_identity
            self.functions[function] = among_proxies(function, functools.partial(Trace.stored, self.weakly))
        if self._depth >= _DEEPEST:
            raise NotRecognised("Its calls go too deep.")
        self._depth += 1
        try:
            return self.functions[function](*given, **named)
        finally:
            self._depth -= 1

    def pixels(self, subject: Varying) -> TracedImage:
        """A varying value taken as an image."""
        value = subject.current()
        value = self.stacker.rows(value) if isinstance(value, Listed) else value
        return replace(forms.as_pixels(value), picks=value.picks)

    def _pattern(self, name: str, subject: Varying, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Apply the pattern of this name for the subject's kind of value: a table's rows, an array or an image."""
        value, self.converts = subject.current(), True
        if name == "builtins.int" and isinstance(value, Index):
            return replace(value, form="python")
        pattern: Callable[..., Any] | None
        if isinstance(value, frames.TableRows):
            pattern = frames.PATTERNS.get(name)
        elif name in arrays.PATTERNS and not isinstance(value, TracedImage):
            pattern, value = arrays.PATTERNS[name], arrays.as_rows(value, self.stacker, self.length)
        else:
            pattern, value = images.PATTERNS.get(name), self.pixels(subject)
        if pattern is None:
            raise NoMatch
        try:
            return pattern(value, *given, **named)
        except (TypeError, ValueError, LookupError, RuntimeError, AttributeError):
            raise NoMatch("Its arguments are not those that gpufeed knows for it.") from None

    def _transform(self, transform: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Translate a call of a library's transform into our steps."""
        by_keyword = not given and list(named) == ["image"] and library_of(transform) == "albumentations"
        if not by_keyword and (len(given) != 1 or named):
            raise NotRecognised("The transform gets more than one image. Use Pipeline(dataset, transforms) for masks.")
        subject = handler_of(named["image"] if by_keyword else given[0])
        if type(subject) is not Varying:
            raise NotRecognised("A transform gets something that is not known to be an image.")

        def compute() -> TracedImage:
            self.stored(transform)  # which keeps it, so that its id is not used again
            watch_settings(self.watch, transform)
            if by_keyword:
                return translate_by_keyword(transform, self.pixels(subject))
            return without_effect(transform, self.pixels(subject), functools.partial(unwrap, self.stacker))

        self.translated += 1
        image = self.varying(self.step(subject.value, (id(transform), by_keyword), compute), subject.tag)
        return {"image": image} if by_keyword else image

    def _own_code(self, callee: Any) -> Any:
        """The function or method that the call runs, if it is the user's, a dataset's, or in the module of one."""
        if not isinstance(callee, types.FunctionType | types.MethodType):
            callee = entry_point(callee)
        function = getattr(callee, "__func__", callee)
        if not isinstance(function, types.FunctionType):
            return None
        if function in self.functions or function.__name__ == "__getitem__":
            return callee
        neighbour = any(function.__globals__ is known.__globals__ for known in self.functions)
        return callee if neighbour or not is_installed(function.__code__.co_filename) else None

    def _is_instance(self, function: Any, given: tuple[Any, ...], named: dict[str, Any]) -> bool:
        """Answer `isinstance` and `torch.is_tensor`, where the answer is the same for all samples."""
        value, kinds = given[0], torch.Tensor if function is torch.is_tensor else self.real(given[1])
        handler = handler_of(value)
        if handler is None or type(handler) is RealObject:
            return isinstance(value if handler is None else handler.value, kinds)
        if isinstance(getattr(handler, "value", None), Index) and handler.value.form == "python":
            return isinstance(0, kinds)
        raise NoMatch("It asks for the type of a sample's value.")

    def _parent(self, function: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Answer `super()`."""
        if not given:  # as Python does, take the class and the first argument from the caller
            frame = sys._getframe(1)
            while str(frame.f_globals.get("__name__")).startswith("gpufeed."):
                frame = frame.f_back  # type: ignore[assignment]
            given = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        parent = super(*(handler_of(part).value for part in given))
        return Proxy(RealObject(self.weakly, parent, parent))

    def _require_no_hidden_identity(self) -> None:
        """Refuse code whose `is` may have got a wrong answer.

        A proxy is never None, True or an Enum's member, so code that asks must not get one for such a value.
        """
        held, self.held = self.held, []
        for value in held if self._tests_for_none else ():
            flags = {bool} if isinstance(value, Rows) and value.dtype == torch.bool else set()
            kinds = set(map(type, value.items)) if isinstance(value, Listed) else flags
            singletons = any(issubclass(kind, bool | enum.Enum) or kind is object for kind in kinds)
            if type(None) in kinds or (singletons and self._tests_identity):
                raise NotRecognised("It may ask with `is` about the items of a list, and so tell its samples apart.")
            if isinstance(value, Listed) and not any(
                issubclass(kind, np.ndarray | np.generic | torch.Tensor) for kind in kinds
            ):
                self.stacker.watch_objects(value, 0)


def unwrap(stacker: Stacker, transform: Any, pixels: TracedImage) -> TracedImage:
    """The image after an object of the user's own that only passes it on to a library's transforms."""
    if (method := entry_point(transform)) is None:
        raise untranslated(transform)
    trace = Trace(0, stacker)
    result = handler_of(trace.run(method, trace.varying(pixels)))
    if type(result) is not Varying or not isinstance(result.value, TracedImage) or not trace.translated:
        raise untranslated(transform)
    return result.current()


def _is_immutable(value: Any) -> bool:
    if type(value) in allowed.SIMPLE:
        return True
    if type(value) is tuple:
        return len(value) <= _SHORT_TUPLE and allowed.SIMPLE.issuperset(map(type, value))
    return isinstance(value, allowed.IMMUTABLE)


def _real(value: Any) -> Any:
    """The real object behind one proxy. A value that differs from sample to sample has none, and is refused."""
    if type(value) is not Proxy:
        if isinstance(value, types.FunctionType | types.GeneratorType):
            raise NoMatch
        return value
    if type(handler := handler_of(value)) is not RealObject:
        raise NoMatch("One of its arguments differs from sample to sample.")
    return handler.read()
