"""Look at a user's objects without running their code, and refuse those that cannot be taken over."""

from __future__ import annotations

import importlib.util
import os
import sysconfig
import types
from typing import Any

from gpufeed.base import private
from gpufeed.swap.recording.hooks import Hook

_MISSING = object()
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
#: The packages that every dataset leads into count wherever they lie, as after `pip install --target` or a build.
_INSTALLED = (
    "<frozen",
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(
        os.path.join(folder, "")
        for spec in map(importlib.util.find_spec, ("torch", "torchvision", "numpy", "PIL"))
        for folder in getattr(spec, "submodule_search_locations", ())
    ),
)


class NotRecognised(Exception):
    """The dataset has to run as it is. The message says what blocks the fast engines, and how to unblock them."""

    #: Whether the message names a line of the user's code already.
    placed = False


def origin(function: Any) -> str:
    """The full name under which a function was defined. A patch or a `functools.wraps` cannot borrow it."""
    if not isinstance(function, types.FunctionType):
        return ""
    return f"{function.__globals__.get('__name__')}.{function.__qualname__}"


def is_installed(file: str) -> bool:
    """Whether a source file is a library's, and not the user's own."""
    return file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def is_written_in_python(kind: type) -> bool:
    """Whether a class was made by a `class` statement, and not by compiled code."""
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def place_of(thing: Any) -> str:
    """The file and line of a function, or of an object that is called, in brackets after a space."""
    candidates = thing, *(on_class(thing, name) for name in ("forward", "__call__"))
    code = next((found.__code__ for found in candidates if hasattr(found, "__code__")), None)
    return f" ({code.co_filename}:{code.co_firstlineno})" if code else ""


def on_class(thing: Any, name: str, default: Any = None) -> Any:
    """What the object's class holds under `name`, found without running any of its code."""
    for kind in type(thing).__mro__:
        if name in kind.__dict__:
            found = kind.__dict__[name]
            return found.original if type(found) is Hook else found
    return default


def entry_point(thing: Any) -> types.MethodType | None:
    """The Python method that calling an object runs: its `__call__`, or a torch Module's `forward`."""
    method = on_class(thing, "__call__")
    if origin(method).startswith("torch.nn.modules.module."):
        method = on_class(thing, "forward")
    return types.MethodType(method, thing) if isinstance(method, types.FunctionType) else None


def attribute(thing: Any, name: str) -> Any:
    """`thing.name`, if it is plainly stored.

    Anything that would compute it is refused, as that could give another value for each sample.
    """
    what = f"`{type(thing).__name__}.{name}`"
    if isinstance(on_class(thing, "__getattribute__"), types.FunctionType):
        raise NotRecognised(f"{what} goes through `__getattribute__`, which may compute anything.")
    shared, own = on_class(thing, name, _MISSING), getattr(thing, "__dict__", {})
    if isinstance(shared, types.MemberDescriptorType) and hasattr(thing, name):
        return getattr(thing, name)
    if name in own and on_class(shared, "__set__") is None:
        return own[name]
    if isinstance(shared, types.FunctionType | staticmethod | classmethod):
        return shared.__get__(thing, type(thing))
    if shared is not _MISSING and on_class(shared, "__get__") is None:
        return shared
    if shared is _MISSING and origin(on_class(thing, "__getattr__")) == "torch.nn.modules.module.Module.__getattr__":
        members = private.module_members(thing)
        if name in members:
            return members[name]
    raise NotRecognised(
        f"{what} is not a stored value, and may differ from one sample to the next. Store it in `__init__`."
    )


def require_unpatched(thing: Any) -> None:
    """Refuse an object on which one of its class's methods has been replaced."""
    for name, value in getattr(thing, "__dict__", {}).items():
        if callable(value) and isinstance(on_class(thing, name), types.FunctionType | staticmethod):
            raise NotRecognised(
                f"`{name}` was replaced on this {type(thing).__name__}{place_of(value)}. Remove the patch."
            )
