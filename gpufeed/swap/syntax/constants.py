"""Patterns for what is the same for every sample: tests on `self`, and arithmetic on the index."""

from __future__ import annotations

import ast
import operator
import types
from typing import Any

import numpy as np
import torch

from gpufeed.swap.inspecting import attribute, on_class
from gpufeed.swap.pure.huggingface import as_dict
from gpufeed.swap.syntax.symbols import Const, Index, NoMatch, is_simple, plain, whole
from gpufeed.swap.translate import library_of

_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.truediv,
}
_ORDERINGS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_COMPARISONS = {
    **_ORDERINGS,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


def member(thing: Any, name: str) -> Any:
    """`thing.name`, if that is stored and not computed."""
    if name.startswith("__") and not name.endswith("__"):
        raise NoMatch("Its name starts with two underscores, which Python rewrites. Use one.")
    if isinstance(thing, types.ModuleType | type | super) and hasattr(thing, name):
        found = getattr(thing, name)
        if not isinstance(thing, super) or isinstance(found, types.MethodType):
            return found
    if name == "shape" and type(thing) in (np.ndarray, np.memmap, torch.Tensor):
        return tuple(thing.shape)
    if (entries := as_dict(thing)) is not thing and name in entries and on_class(thing, name) is None:
        return entries[name]
    return attribute(thing, name)


def truth(value: Any) -> bool | None:
    if not isinstance(value, Const):
        return None
    thing = value.value
    always = on_class(thing, "__bool__") is None and on_class(thing, "__len__") is None
    return bool(thing) if always or library_of(thing) or is_simple(thing) or type(thing) in (list, dict) else None


def arithmetic(op: ast.operator, left: Any, right: Any) -> Any:
    if type(op) not in _ARITHMETIC:
        raise NoMatch
    apply = _ARITHMETIC[type(op)]
    if isinstance(left, Const) and isinstance(right, Const):
        if not all(isinstance(side.value, int | float | np.number) for side in (left, right)):
            raise NoMatch
        return Const(apply(left.value, right.value))
    first, second = (side if isinstance(side, Index) else Index(0, whole(plain(side))) for side in (left, right))
    table = first.table if first.scale else second.table
    if first.scale and second.scale and not first.counts_like(second):
        raise NoMatch
    if isinstance(op, ast.Add | ast.Sub):
        return Index(apply(first.scale, second.scale), apply(first.offset, second.offset), table)
    if not isinstance(op, ast.Mult) or (first.scale and second.scale):
        raise NoMatch
    return Index(first.scale * second.offset + second.scale * first.offset, first.offset * second.offset, table)


def comparison(op: ast.cmpop, left: Any, right: Any, length: int) -> bool:
    """A test of the index counts if it gives one answer for all `length` samples, as a check of its bounds does."""
    if isinstance(left, Index) or isinstance(right, Index):
        gap = arithmetic(ast.Sub(), left, right)
        lowest, highest = (0, length - 1) if gap.table is None else (int(gap.table.min()), int(gap.table.max()))
        ends = gap.offset + gap.scale * lowest, gap.offset + gap.scale * highest
        if type(op) not in _ORDERINGS or len(answers := {_ORDERINGS[type(op)](end, 0) for end in ends}) > 1:
            raise NoMatch
        return answers.pop()
    first, second = plain(left), plain(right)
    if isinstance(op, ast.Is | ast.IsNot):
        return (first is second) == isinstance(op, ast.Is)
    by_identity = isinstance(op, ast.Eq | ast.NotEq) and second is None and on_class(first, "__eq__") is object.__eq__
    if not by_identity and not (is_simple(first) and is_simple(second)):
        raise NoMatch
    return bool(_COMPARISONS[type(op)](first, second))


def builtin(function: Any, values: list[Any]) -> Any:
    """`len` of stored data, and questions about the index's type, which is `int`."""
    if function is len and len(values) == 1:
        thing = plain(values[0])
        if isinstance(thing, list | tuple | np.ndarray | torch.Tensor | torch.utils.data.Dataset):
            return Const(len(thing))  # type: ignore[arg-type]
    if values and isinstance(values[0], Index) and values[0].table is None:
        if function is isinstance and len(values) == 2:
            return Const(isinstance(0, plain(values[1])))
        if function in (torch.is_tensor, int) and len(values) == 1:
            return values[0] if function is int else Const(False)
    raise NoMatch
