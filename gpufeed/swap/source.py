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

from gpufeed.base.syntax import uninterrupted

Definition = ast.FunctionDef | ast.Lambda


def definition_of(code: types.CodeType) -> Definition | None:
    """The syntax tree of a function's code, or None if its source is missing or has been edited since."""
    return _find(code, code.co_filename)


@functools.lru_cache(maxsize=512)
def _find(code: types.CodeType, file: str) -> Definition | None:
    """Parse the file, and return the one definition that compiles to `code`.

    Code objects from different files can be equal, so `file` is part of the key.
    """
    linecache.checkcache(file)
    try:
        with uninterrupted(), warnings.catch_warnings():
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
    """Whether a node defines a function with the name and the first line of `code`."""
    if isinstance(node, ast.Lambda):
        return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno)
    if not isinstance(node, ast.FunctionDef):
        return False
    line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
    return (code.co_name, code.co_firstlineno) == (node.name, line)


def _compiled(module: ast.Module, like: types.CodeType) -> Iterator[types.CodeType]:
    """Compile a module with the flags of `like`, and give all the code objects in it."""
    flags = like.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    pending = [compile(module, like.co_filename, "exec", flags, dont_inherit=True)]
    while pending:
        yield (code := pending.pop())
        pending += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]


def quote(function: types.FunctionType, node: Any) -> str:
    """The place and the start of a piece of code."""
    text = ast.unparse(node).splitlines()[0]
    return f"{function.__code__.co_filename}:{node.lineno}: `{text if len(text) <= 70 else text[:67] + '...'}`"
