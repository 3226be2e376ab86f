"""What traced code gets in place of real objects. All that it does to one goes to a Handler, which may refuse."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpufeed.swap.inspecting import NotRecognised

if TYPE_CHECKING:
    from gpufeed.swap.tracing.trace import Trace


class NoMatch(NotRecognised):
    """No pattern covers an operation."""

    def __init__(self, message: str = "It is not an operation that gpufeed knows.") -> None:
        super().__init__(message)


class Handler:
    """Answers for one proxy. By default it refuses everything."""

    trace: Trace

    def attribute(self, name: str) -> Any:
        raise NoMatch

    def item(self, key: Any) -> Any:
        raise NoMatch

    def set_item(self, key: Any, value: Any) -> None:
        raise NotRecognised(WRITES)

    def call(self, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        raise NoMatch

    def operate(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        """Apply an operator, of whose `operands` its proxy is one."""
        raise NoMatch

    def operate_in_place(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        raise NotRecognised(WRITES)

    def convert(self, function: Callable[..., Any], *more: Any) -> Any:
        """Answer `bool`, `len`, `str` and the like, for which Python wants a real value."""
        raise NoMatch("It depends on the sample.")

    def parts(self) -> list[Any]:
        """What a loop over it gives."""
        raise NoMatch

    def enter(self) -> None:
        """Called by `with`. The proxy itself is bound, and no exception is ever swallowed."""
        raise NoMatch

    def leave(self) -> None:
        pass


WRITES = "It changes something that outlives the sample. Do that in `__init__`."
#: The special attributes that traced code may name.
SPECIAL_METHODS = ("__getitem__", "__len__")


class Proxy:
    """Takes the place of an object in traced code, and passes all that is done to it on to its handler.

    Every attribute is that of the object which it stands for, so only `handler_of` gives its own.
    """

    __slots__ = ("handler",)
    __array_ufunc__ = None  # NumPy's numbers then leave their operators to ours

    def __init__(self, handler: Handler) -> None:
        _set_handler(self, handler)

    def __getattribute__(self, name: str) -> Any:
        if name.endswith("__") and name not in SPECIAL_METHODS:  # Python or a library asks, and never the traced code
            return object.__getattribute__(self, name)
        return _handler(self).attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise NotRecognised(WRITES)

    def __getitem__(self, key: Any) -> Any:
        return _handler(self).item(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _handler(self).set_item(key, value)

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        return _handler(self).call(given, named)

    def __iter__(self) -> Any:
        return iter(_handler(self).parts())

    def __enter__(self) -> Proxy:
        _handler(self).enter()
        return self

    def __exit__(self, *error: object) -> None:
        _handler(self).leave()


_handler: Callable[[Proxy], Handler] = vars(Proxy)["handler"].__get__
_set_handler = vars(Proxy)["handler"].__set__


def _operator(function: Callable[..., Any], reflected: bool, self: Proxy, *others: Any) -> Any:
    return _handler(self).operate(function, (*others, self) if reflected else (self, *others))


def _in_place(function: Callable[..., Any], self: Proxy, other: Any) -> Any:
    return _handler(self).operate_in_place(function, (self, other))


def _conversion(function: Callable[..., Any], self: Proxy, *more: Any) -> Any:
    return _handler(self).convert(function, *more)


def _forward(name: str, target: Callable[..., Any], *fixed: Any) -> None:
    """Give Proxy a special method that calls `target`."""
    bound = functools.partial(target, *fixed)
    setattr(Proxy, f"__{name}__", lambda self, *given: bound(self, *given))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    _forward(_name, _operator, getattr(operator, f"__{_name}__"), False)
    _forward(f"r{_name}", _operator, getattr(operator, f"__{_name}__"), True)
    _forward(f"i{_name}", _in_place, getattr(operator, f"__i{_name}__"))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert"):
    _forward(_name, _operator, getattr(operator, _name), False)
_forward("divmod", _operator, divmod, False)
_forward("round", _operator, round, False)
_CONVERSIONS: list[Any] = [bool, len, str, repr, hash, format, float, operator.index, operator.contains]
for _function in _CONVERSIONS:
    _forward(_function.__name__, _conversion, _function)


def handler_of(value: Any) -> Any:
    """The handler of a proxy, and None for any other value."""
    return _handler(value) if type(value) is Proxy else None


def each_part(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to all that is in its tuples, lists, dicts and slices."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([each_part(part, change) for part in value])
    if kind is dict:
        return {change(key): each_part(part, change) for key, part in value.items()}
    if kind is slice:
        return slice(change(value.start), change(value.stop), change(value.step))
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return kind._make(each_part(part, change) for part in value)
    return change(value)
