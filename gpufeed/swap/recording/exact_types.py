"""Find code for which a recorded tensor cannot pass: a test `type(x) is torch.Tensor`, and a subclass made from one."""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
import linecache
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from gpufeed.base import generators
from gpufeed.swap.inspecting import is_installed

_BLOCKER = "It asks for an exact type, so nothing is recorded. Use `isinstance`."


def exact_type_test(dataset: Any) -> str | None:
    """A note that names the first such test or subclass in the user's code that the dataset reaches, or None."""
    for thing in generators.reachable(dataset):
        if issubclass(type(thing), type) and _is_users_tensor(thing):
            return f"It uses {thing.__name__}, a subclass of torch's Tensor, so nothing is recorded."
    for code in _users_code(dataset):
        if code.co_name != "__init__" and (line := _line_of_test(code)):
            text = linecache.getline(code.co_filename, line).strip()
            return f"{code.co_filename}:{line}: `{text}`. {_BLOCKER}"
    return None


def _is_users_tensor(kind: type) -> bool:
    """Whether it is the user's subclass of Tensor. One of torchvision's TVTensor has a constructor that we follow."""
    if not issubclass(kind, torch.Tensor) or any(base.__name__ == "TVTensor" for base in kind.__mro__):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return not is_installed(file) and not kind.__module__.startswith("gpufeed.")


def _users_code(dataset: Any) -> Iterator[types.CodeType]:
    """The code of the user's own functions that the dataset can reach.

    It follows a name such as `helpers.function` into the user's own modules too.
    """
    seen: set[int] = set()
    for owner in (owners := [dataset]):
        for function in generators.reachable(owner):
            if type(function) is not types.FunctionType or id(function) in seen:
                continue
            seen.add(id(function))
            if is_installed(function.__code__.co_filename) or str(function.__module__).partition(".")[0] == "gpufeed":
                continue
            for code in _with_inner(function.__code__):
                yield code
                held = [*generators.used_by(function), *map(sys.modules.get, code.co_names)]
                owners += _named_members(held, code.co_names)


def _named_members(held: list[Any], names: tuple[str, ...]) -> list[Any]:
    """What the `names` mean in the user's modules among `held`, and in their submodules."""
    members, modules = [], list(dict.fromkeys(one for one in held if _is_users_module(one)))
    for module in modules:
        for member in (vars(module)[name] for name in names if name in vars(module)):
            if not _is_users_module(member):
                members.append(member)
            elif member not in modules:
                modules.append(member)
    return members


def _is_users_module(thing: Any) -> bool:
    if type(thing) is not types.ModuleType or thing.__name__.partition(".")[0] == "gpufeed":
        return False
    places = [vars(thing).get("__file__") or "", *vars(thing).get("__path__", ())]
    return any(place and not is_installed(place) for place in places)


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


@functools.lru_cache(maxsize=1024)
def _line_of_test(code: types.CodeType) -> int | None:
    """The line on which code may test for an exact type, or None.

    That is an `is` with anything but a constant or one of Python's own classes, in code that calls `type`.
    """
    if "type" not in code.co_names:
        return None
    steps = list(dis.get_instructions(code))
    if not any(step.argval == "type" and step.opname == "LOAD_GLOBAL" for step in steps):
        return None
    for before, step in itertools.pairwise(steps):
        harmless = before.opname == "LOAD_CONST" or (
            before.opname == "LOAD_GLOBAL" and hasattr(builtins, before.argval)
        )
        if step.opname == "IS_OP" and not harmless:
            return max(line for start, line in dis.findlinestarts(code) if start <= step.offset and line)
    return None
