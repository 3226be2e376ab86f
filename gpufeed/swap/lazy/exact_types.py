"""`type(image)` is the one question that a lazy value cannot answer, so code that may ask it is given none."""

from __future__ import annotations

import ast
import builtins
import types
from collections.abc import Iterator
from typing import Any

from gpufeed.base import generators
from gpufeed.swap.inspecting import is_installed
from gpufeed.swap.source import definition_of, quote

_NO_IMAGES = ("self", "cls", "i", "idx", "index")


def exact_type_test(dataset: Any) -> str | None:
    """The blocker, in words."""
    for function in generators.reachable(dataset):
        code = function.__code__ if type(function) is types.FunctionType else None
        if code is None or code.co_name == "__init__" or is_installed(code.co_filename):
            continue
        asks = any({"type", "__class__"} & set(one.co_names) for one in _with_inner(code))
        if asks and (definition := definition_of(code)) and (node := next(_questions(definition), None)):
            return f"{quote(function, node)}. It asks for an exact type, so nothing is put off. Use `isinstance`."
    return None


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


def _questions(node: ast.AST) -> Iterator[ast.AST]:
    """Those in a message about a failure are harmless, and so is a comparison with Python's own types."""
    match node:
        case ast.Raise() | ast.ExceptHandler():
            return
        case ast.Assert(test):
            yield from _questions(test)
            return
        case ast.Compare(comparators=[other]) if _is_builtin(other):
            return
        case ast.Call(ast.Name("type"), [subject]) | ast.Attribute(subject, "__class__"):
            if getattr(subject, "id", None) not in _NO_IMAGES:
                yield node
    for child in ast.iter_child_nodes(node):
        yield from _questions(child)


def _is_builtin(node: ast.AST) -> bool:
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return all(map(_is_builtin, node.elts))
    return isinstance(node, ast.Name) and hasattr(builtins, node.id)
