"""Find a function's syntax tree, and prove that it is the code that runs."""

from __future__ import annotations
import __future__

import ast
import functools
import linecache
import types
import warnings
from collections.abc import Iterator
from typing import Any

from gpufeed.swap.inspecting import NotRecognised, place_of

Definition = ast.FunctionDef | ast.Lambda


def syntax_of(function: Any) -> Definition:
    if not isinstance(function, types.FunctionType):
        raise NotRecognised(f"It calls a {type(function).__name__}, which is not a Python function that can be read.")
    found = definition_of(function.__code__)
    if hasattr(function, "__wrapped__") or getattr(found, "decorator_list", None):
        inner = getattr(function, "__wrapped__", function)
        decorators = {ast.unparse(node) for node in getattr(found, "decorator_list", ())}
        if inner is not function or decorators - {"staticmethod", "classmethod", "property"}:
            raise NotRecognised(
                f"`{function.__name__}`{place_of(inner)} has a decorator, which may do anything. Remove it."
            )
    if found is None:
        raise NotRecognised(
            f"The source of `{function.__name__}`{place_of(function)} is missing, or is not the code that runs. "
            "Define it in a file or a notebook cell, and restart after editing it."
        )
    return found


def definition_of(code: types.CodeType) -> Definition | None:
    return _find(code, code.co_filename)


@functools.lru_cache(maxsize=512)
def _find(code: types.CodeType, file: str) -> Definition | None:
    """Code objects from different files can be equal, so `file` is part of the key."""
    linecache.checkcache(file)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has reported them once already
            module = ast.parse("".join(linecache.getlines(file)))
            found = [node for node in ast.walk(module) if _starts_like(node, code)]
            # A notebook compiles each statement alone, which can give other bytecode than compiling the whole cell.
            around = [top for top in module.body if any(node in found for node in ast.walk(top))]
            units = (ast.Module(around, []), module)
            if len(found) == 1 and any(code in _compiled(unit, code) for unit in units):
                return found[0]  # type: ignore[return-value]
    except (SyntaxError, ValueError, RecursionError):
        pass
    return None


def _starts_like(node: ast.AST, code: types.CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
    if not isinstance(node, ast.FunctionDef):
        return False
    line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
    return (code.co_name, code.co_firstlineno) == (node.name, line)


def _compiled(module: ast.Module, like: types.CodeType) -> Iterator[types.CodeType]:
    flags = like.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    pending = [compile(module, like.co_filename, "exec", flags, dont_inherit=True)]
    while pending:
        yield (code := pending.pop())
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]


def outer_value(function: types.FunctionType, name: str) -> Any:
    """What a name that is not local means now, or a KeyError."""
    code = function.__code__
    if name in code.co_varnames or name in code.co_cellvars:
        raise KeyError(name)
    if name in code.co_freevars:
        try:
            return (function.__closure__ or ())[code.co_freevars.index(name)].cell_contents
        except ValueError:
            raise KeyError(name) from None
    return function.__globals__[name] if name in function.__globals__ else function.__builtins__[name]  # type: ignore[attr-defined]


def quote(function: types.FunctionType, node: Any) -> str:
    """The place and the start of a piece of code."""
    text = ast.unparse(node).splitlines()[0]
    return f"{function.__code__.co_filename}:{node.lineno}: `{text if len(text) <= 70 else text[:67] + '...'}`"


def refusal(function: types.FunctionType, node: Any, reason: str | NotRecognised) -> NotRecognised:
    if isinstance(reason, NotRecognised) and reason.placed:
        return reason
    placed = NotRecognised(f"{quote(function, node)}. {reason}")
    placed.placed = True
    return placed
