"""What remains of a user's function once its images are left to the engines."""

from __future__ import annotations

import ast
import copy
import os
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from gpufeed.swap.syntax.source import Definition

#: From a function that rewrites any node, to what replaces this one.
Edit = Callable[[Callable[[Any], Any]], Any]


@dataclass(frozen=True)
class File:
    """Stands for an image in the user's code: its path, or its bytes."""

    content: str | bytearray

    @classmethod
    def of(cls, given: Any) -> File:
        if isinstance(given, str | bytes | os.PathLike):
            return cls(os.fsdecode(given))
        if isinstance(given, torch.Tensor):
            return cls(bytearray(given.numpy()))
        given.seek(0)  # as Pillow does
        return cls(bytearray(given.read()))

    def __enter__(self) -> File:
        return self

    def __exit__(self, *error: object) -> None:
        pass


@dataclass(eq=False)
class Residue:
    """A function with edits to its syntax tree. The function itself is left as it is."""

    function: types.FunctionType
    definition: Definition
    #: The arguments that are the same for every sample, such as `self`.
    known: Mapping[str, Any]
    #: What the function is bound to, if it is a method.
    receiver: tuple[Any, ...] = ()
    edits: dict[ast.AST, Edit] = field(default_factory=dict)
    #: The functions that the edits call, by the names that they use.
    helpers: dict[str, Residue] = field(default_factory=dict)

    def keep_only(self, node: ast.AST, part: Any) -> None:
        """Replace `node` by a part of it: an expression, or a list of statements."""
        self.edits[node] = lambda rewrite: rewrite(part)

    def keep_as_entry(self, node: ast.AST, key: str, part: ast.expr) -> None:
        self.edits[node] = lambda rewrite: ast.Dict([ast.Constant(key)], [rewrite(part)])

    def leave_unopened(self, node: ast.AST, path: ast.expr) -> None:
        self.edits[node] = lambda rewrite: ast.Call(ast.Name("_gpufeed_file", ast.Load()), [rewrite(path)], [])

    def call_instead(self, node: ast.AST, helper: Residue, given: list[ast.expr], named: list[ast.keyword]) -> None:
        name = f"_gpufeed_helper_{len(self.helpers)}"
        self.helpers[name] = helper
        self.edits[node] = lambda rewrite: ast.Call(ast.Name(name, ast.Load()), rewrite(given), rewrite(named))

    def body(self) -> list[ast.stmt]:
        if isinstance(self.definition, ast.Lambda):
            return [ast.copy_location(ast.Return(self._rewritten(self.definition.body)), self.definition.body)]
        return self._rewritten(self.definition.body)

    def _rewritten(self, node: Any) -> Any:
        if isinstance(node, list):
            parts = [self._rewritten(part) for part in node]
            return [one for part in parts for one in (part if isinstance(part, list) else [part])]
        if not isinstance(node, ast.AST):
            return node
        if node in self.edits:
            new = self.edits[node](self._rewritten)
            if isinstance(new, list):
                return new or [ast.copy_location(ast.Pass(), node)]
            return new if hasattr(new, "lineno") else ast.copy_location(new, node)
        new = copy.copy(node)
        for name, value in ast.iter_fields(node):
            setattr(new, name, self._rewritten(value))
        return new
