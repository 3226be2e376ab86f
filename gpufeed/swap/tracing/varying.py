"""The handler for a value that differs from sample to sample: an index, stored rows, a list's items or an image."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.pure.lists import field_of, unpacked
from gpufeed.swap.tracing import arrays, frames, images, indices, lookups
from gpufeed.swap.tracing.indices import Index
from gpufeed.swap.tracing.proxies import WRITES, Handler, NoMatch, Proxy, each_part, handler_of
from gpufeed.swap.translate.steps import Cast
from gpufeed.swap.values import Listed, Rows, TracedImage
from gpufeed.swap.watching import SHORT

if TYPE_CHECKING:
    from gpufeed.swap.tracing.trace import Trace

_PATTERN_NAMES = {*arrays.PATTERNS, *images.PATTERNS, *frames.PATTERNS}


class Varying(Handler):
    """The handler for a varying value. An operation on it gives a new description, if a pattern covers that.

    The `tag` is passed on to the result.
    """

    def __init__(self, trace: Trace, value: Any, tag: Any = None) -> None:
        self.trace, self.value, self.tag = trace, value, tag

    def current(self) -> Any:
        """Its value, unless the code has changed that through another name."""
        overwritten = self.trace.overwritten
        if overwritten and any(step is old for step in getattr(self.value, "steps", ()) for old in overwritten):
            raise NotRecognised("It uses an image that was changed in place through another name.")
        return self.value

    @functools.cached_property
    def index(self) -> Index:
        """Its value as a whole number for each sample."""
        return indices.as_index(self.value, self.trace.stacker, self.trace.length)

    def attribute(self, name: str) -> Any:
        """`value.name`: an image's mode, a column, a field of a list's items, or a method that has a pattern."""
        value = self.value
        if isinstance(value, TracedImage) and name == "mode" and value.form == "pillow":
            return self.trace.mode_of(self)
        if isinstance(value, frames.TableRows) and f".{name}" not in frames.PATTERNS:
            self.trace.converts = True
            return self._derived(name, lambda: frames.member(value, name))
        if isinstance(value, Listed) and not _has_methods(value):
            return self._derived(name, lambda: field_of(value, name))
        if name == "T" and isinstance(value, Rows) and value.form != "python":
            return self._derived(name, lambda: value.permuted(range(value.ndim)[::-1]))
        if f".{name}" not in _PATTERN_NAMES:
            raise NoMatch
        return Proxy(_Method(self, f".{name}"))

    def item(self, key: Any) -> Any:
        """`value[key]`, by the pattern for its kind of value."""
        trace, value = self.trace, self.value
        if isinstance(value, frames.ByPosition):
            trace.converts = True
            return trace.varying(frames.at(value.table, as_key(key), trace.length))
        if varies(key):
            if self.tag is not None:
                raise NoMatch
            return trace.varying(lookups.within(value, as_key(key), trace.stacker, trace.length))
        key = trace.real(key)
        if isinstance(value, TracedImage):
            return self._derived(("[]", key), lambda: images.part(self.current(), key))
        if isinstance(value, frames.TableRows):
            return self._derived(("[]", key), lambda: frames.part(value, key))
        if not isinstance(value, Rows | Listed):
            raise NoMatch
        return self._derived(("[]", key), lambda: arrays.part(value, key))

    def operate(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """Divide an image, or do arithmetic on indices."""
        trace = self.trace
        if function is operator.truediv and handler_of(operands[0]) is self and not isinstance(self.value, Index):
            divisor = trace.real(operands[1])
            return self._derived(("/", divisor), lambda: _divided(trace, self, divisor))
        if self.tag is not None or isinstance(self.value, TracedImage):
            raise NoMatch
        sides = [part.index if isinstance(part, Varying) else part for part in as_key(operands)]
        if function is divmod:
            return tuple(self.operate(one, operands) for one in (operator.floordiv, operator.mod))
        result = indices.operated(function, sides, trace.length)
        return result if isinstance(result, bool) else trace.varying(result)

    def operate_in_place(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """An operator such as `/=`, where it cannot write to stored data."""
        value = self.value
        if isinstance(value, TracedImage) and function is operator.itruediv and value.steps[-1:] == (Cast("none"),):
            result = self.operate(operator.truediv, operands)  # the floats are the code's own, as it has just cast them
            if not any(old is value.steps[-1] for old in self.trace.overwritten):
                self.trace.overwritten.append(value.steps[-1])
            return result
        if isinstance(value, TracedImage) or self.index.form == "tensor":
            raise NotRecognised(WRITES)
        return self.operate(getattr(operator, function.__name__[1:]), operands)

    def parts(self) -> list[Any]:
        """The parts that unpacking it gives."""
        value = self.value
        if isinstance(value, Listed) and isinstance(first := value.items[0], tuple | list | np.ndarray | torch.Tensor):
            return [self.trace.varying(part, self.tag) for part in unpacked(value, len(first))]
        if isinstance(value, Rows) and value.ndim and value.data.shape[1] <= SHORT:
            return [self.item(place) for place in range(value.data.shape[1])]
        raise NoMatch

    def enter(self) -> None:
        if not (isinstance(self.value, TracedImage) and self.value.form == "pillow"):
            raise NoMatch

    def _derived(self, operation: Any, compute: Callable[[], Any]) -> Proxy:
        return self.trace.varying(self.trace.step(self.value, operation, compute), self.tag)


class _Method(Handler):
    """A method of a varying value. Calling it applies the method's pattern."""

    def __init__(self, owner: Varying, pattern: str) -> None:
        self._owner, self._pattern = owner, pattern

    def call(self, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        return self._owner.trace.apply(self._pattern, self._owner, given, named)


def _divided(trace: Trace, subject: Varying, divisor: Any) -> TracedImage:
    try:
        pixels = trace.pixels(subject)
    except NotRecognised:
        raise NoMatch from None
    return images.divided(pixels, divisor)


def _has_methods(items: Listed) -> bool:
    return isinstance(items.items[0], np.ndarray | np.generic | torch.Tensor)


def varies(key: Any) -> bool:
    """Whether a part of a subscript differs from sample to sample."""
    if type(key) is slice:
        key = key.start, key.stop, key.step
    return any(map(varies, key)) if type(key) is tuple else isinstance(handler_of(key), Varying)


def as_key(key: Any) -> Any:
    """A subscript with the handler for each part that varies, and the real value for each other."""

    def part(value: Any) -> Any:
        handler = handler_of(value)
        return value if handler is None else handler if isinstance(handler, Varying) else handler.read()

    return each_part(key, part)
