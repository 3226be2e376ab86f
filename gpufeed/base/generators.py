"""The random generators that a user's objects hold: find them, seed them, and store their states."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator

_MOST_OBJECTS, _DEEPEST, _LONG = 20_000, 24, 64
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_DATA = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor, types.ModuleType, DataLoader)


def shared() -> list[Generator]:
    """The global generators of torch, Python and NumPy."""
    return [torch.default_generator, random.random.__self__, np.random.rand.__self__]  # type: ignore[attr-defined]


def held_by(*owners: Any, but: tuple[type, ...] = ()) -> dict[Generator, bool]:
    """The other generators that `owners` can reach without passing a `but`, in an order that every run agrees on.

    Each maps to whether albumentations made it.
    """
    found: dict[Generator, bool] = {}
    seen: dict[int, Any] = {id(one): one for one in shared()}

    def visit(value: Any, depth: int, augments: bool) -> None:
        if issubclass(type(value), _DATA + but) or id(value) in seen or len(seen) > _MOST_OBJECTS or depth > _DEEPEST:
            return
        seen[id(value)] = value
        if issubclass(type(value), Generator):
            if not isinstance(value, random.SystemRandom) and str(getattr(value, "device", "cpu")) == "cpu":
                found[value] = augments
            return
        augments, before = augments or _package(type(value)) == "albumentations", len(found)
        for number, part in enumerate(_parts(value)):
            if number == _LONG and len(found) == before and issubclass(type(value), list | tuple | dict):
                break  # it holds samples
            visit(part, depth + 1, augments)

    for owner in owners:
        visit(owner, 0, False)
    return found


def reachable(owner: Any) -> list[Any]:
    """The objects and the modules that it holds or that its code names, the nearest first, but not its samples."""
    found = {id(owner): owner}
    for value in (queue := [owner]):
        if len(found) > _MOST_OBJECTS:
            break
        parts = () if issubclass(type(value), _DATA) else _parts(value)
        for part in itertools.islice(parts, _LONG if issubclass(type(value), list | tuple | dict) else None):
            if id(part) not in found:
                queue.append(found.setdefault(id(part), part))
    return queue


def is_unseeded(generator: Generator) -> bool:
    """Whether it can be seen that nobody has chosen its seed."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed() == torch.Generator().initial_seed()
    if isinstance(generator, random.Random):
        return _has_system_key(np.array(generator.getstate()[1], np.uint32))
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state(legacy=False)["state"]
        return state.get("pos") == 623 and state["key"][0] == 2**31  # a seed leaves it at 624
    entropy = getattr(generator.bit_generator.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**64


def seed(generator: Generator, key: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state  # type: ignore[call-arg]
    else:
        generator.seed(key if isinstance(generator, random.Random) else key % 2**32)


def state_of(generator: Generator) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.bit_generator.state if isinstance(generator, np.random.Generator) else generator.get_state(False)


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.as_tensor(state, dtype=torch.uint8, device="cpu"))
    else:
        generator.set_state(state)


def _has_system_key(words: np.ndarray) -> bool:
    """Python spreads a seed over the state by repeating it, and fills all 624 words from the system without one.

    Undoing the two rounds of MT19937's `init_by_array` shows which it was, as long as nothing has been drawn.
    """
    if (words[0], words[624]) != (2**31, 624):
        return False
    start: Any = np.random.RandomState(19650218).get_state()
    earlier = words[3:623]
    first = (words[4:624] + np.arange(4, 624, dtype=np.uint32)) ^ ((earlier ^ (earlier >> 30)) * np.uint32(1566083941))
    key = first[1:] - (start[1][5:] ^ ((first[:-1] ^ (first[:-1] >> 30)) * np.uint32(1664525)))
    return len(np.unique(key)) > 600


def _package(value: Any) -> str:
    return str(value.__module__).partition(".")[0]


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)  # `isinstance` would ask a proxy for its `__class__`, and so run it
    if issubclass(kind, list | tuple):
        return list.__iter__(value) if issubclass(kind, list) else tuple.__iter__(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if issubclass(kind, functools.partial):
        return value.func, value.args, value.keywords
    if kind in (types.MethodType, types.BuiltinMethodType):
        return value.__self__, getattr(value, "__func__", None)
    if kind is types.FunctionType:
        return used_by(value)
    if issubclass(kind, type):
        return () if _package(value) in ("builtins", "gpufeed", "torch") else (*_members(value), *value.__bases__)
    slots = (slot for base in kind.__mro__ for slot in vars(base).values() if type(slot) is types.MemberDescriptorType)
    return itertools.chain(_attributes(value, slots), [kind])


def _members(kind: type) -> Iterable[Any]:
    """A library's methods lead to all the rest of it, which would take a tenth of a second to search."""
    file = getattr(sys.modules.get(str(kind.__module__)), "__file__", None) or ""
    if not file.startswith(_LIBRARIES):
        return vars(kind).values()
    return [member for member in vars(kind).values() if issubclass(type(member), Generator)]


def _attributes(value: Any, slots: Iterable[Any]) -> Iterator[Any]:
    with contextlib.suppress(AttributeError):
        yield from list(object.__getattribute__(value, "__dict__").values())
    for slot in slots:
        with contextlib.suppress(AttributeError):
            yield slot.__get__(value)


def used_by(function: types.FunctionType) -> Iterator[Any]:
    """Its closure and, if the user wrote it, the globals that it names, such as a transform at the top of a script."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            yield cell.cell_contents
    yield function.__defaults__
    if function.__code__.co_filename.startswith(_LIBRARIES) or _package(function) == "gpufeed":
        return
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
        yield from (function.__globals__.get(name) for name in code.co_names)
