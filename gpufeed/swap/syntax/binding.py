"""Compile what remains of a user's function, if all of it is allowed.

Whatever it reads from outside, such as `self.rows` or a global, is bound to a copy of its present value. So the loop
may change the dataset while a pass is under way, as it may with torch's workers.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from gpufeed.swap.inspecting import NotRecognised, is_installed
from gpufeed.swap.syntax import allowed
from gpufeed.swap.syntax.constants import member
from gpufeed.swap.syntax.residue import File, Residue
from gpufeed.swap.syntax.source import outer_value, refusal, syntax_of

_UNKNOWN = "It is not among the operations that are known to draw nothing and to change nothing."
_WRITES = "It changes something that outlives the sample."
_STATEMENTS = (
    *(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return, ast.If, ast.For, ast.With, ast.Assert),
    *(ast.Raise, ast.Try, ast.Pass, ast.Break, ast.Continue),
)
_NEW = ast.Constant | ast.JoinedStr | ast.BinOp | ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp
_DEEPEST = 12
_VARIES = object()


@dataclass(frozen=True)
class Binding:
    """What a function shares with those that it calls."""

    may_read_files: bool
    #: The copies that were made, by the original's id.
    copies: dict[int, Any] = field(default_factory=dict)


def compiled(residue: Residue, binding: Binding, depth: int = 0) -> Callable[..., Any]:
    """With the user's own file name and line numbers."""
    function, binder = residue.function, _Binder(residue, binding, depth)
    code = function.__code__
    module: Any = ast.parse(f"def {'_' + code.co_name.strip('<>')}({', '.join(binder.parameters)}): pass")
    module.body[0].body = [binder.visit(statement) for statement in binder.body]
    scope = {"__builtins__": {"__import__": __import__}, "__name__": function.__module__, **binder.bound}
    exec(compile(ast.fix_missing_locations(module), code.co_filename, "exec", dont_inherit=True), scope)
    made = scope[module.body[0].name]
    made.__defaults__ = function.__defaults__
    return types.MethodType(made, *residue.receiver) if residue.receiver else made


class _Binder(ast.NodeTransformer):
    def __init__(self, residue: Residue, binding: Binding, depth: int) -> None:
        self._residue, self._binding, self._copies, self._depth = residue, binding, binding.copies, depth
        self._methods = (
            allowed.METHODS | allowed.CHANGES | (allowed.READING_METHODS if binding.may_read_files else set())
        )
        code = residue.function.__code__
        self.body, self.parameters = residue.body(), code.co_varnames[: code.co_argcount]
        self.bound: dict[str, Any] = {}
        nodes = [node for statement in self.body for node in ast.walk(statement)]
        stores = [node for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)]
        self._assigned = {node.id for node in stores}
        fresh = [target for node in nodes for target in _newly_made(node)]
        #: Variables that only ever hold what the function has made itself.
        self._own = self._assigned - {node.id for node in stores if node not in fresh} - set(self.parameters)
        for name in self._assigned & residue.known.keys():
            allowed.own_copy(residue.known[name])

    def visit(self, node: Any) -> Any:
        """It changes no node, so that a refusal can quote the code as it was written."""
        try:
            unlisted = isinstance(node, ast.stmt) and not isinstance(node, _STATEMENTS)
            if unlisted or isinstance(node, ast.Lambda | ast.Yield | ast.YieldFrom | ast.Await):
                raise NotRecognised(_UNKNOWN)
            if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                self._require_own(node.value)
            elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                if not isinstance(getattr(node.value, "value", None), str):  # on a tensor or an array it works in place
                    self._require_own(node.target)
            elif isinstance(node, ast.AnnAssign):
                plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
                return self.visit(ast.copy_location(plain, node))
            elif isinstance(node, ast.Call):
                return self._call(node)
            elif (thing := self._meaning(node)) is not _VARIES:
                return self._bind(node, thing if allowed.is_allowed(thing) else self._copy(thing))
            lists = {name: list(parts) for name, parts in ast.iter_fields(node) if isinstance(parts, list)}
            vars(duplicate := copy.copy(node)).update(lists)
            return self.generic_visit(duplicate)
        except NotRecognised as reason:
            raise (refusal(self._residue.function, node, reason) if hasattr(node, "lineno") else reason) from None

    def _call(self, node: ast.Call) -> ast.expr:
        if any(word.arg in ("out", "inplace", "copy", "key", None) for word in node.keywords):
            raise NotRecognised(_UNKNOWN)
        name = getattr(node.func, "id", "")
        if name in self._residue.helpers:
            callee = self._bind(node.func, compiled(self._residue.helpers[name], self._binding, self._depth + 1))
            named = [ast.keyword(word.arg, self._for_helper(word.value)) for word in node.keywords]
            return ast.copy_location(ast.Call(callee, list(map(self._for_helper, node.args)), named), node)
        thing, given = File.of if name == "_gpufeed_file" else self._meaning(node.func), node.args
        if thing is len and given and isinstance(sized := self._meaning(given[0]), torch.utils.data.Dataset):
            return self._bind(node, len(sized))  # type: ignore[arg-type]
        modes = [*given[1:2], *(word.value for word in node.keywords if word.arg == "mode")] if thing is open else []
        if any(getattr(mode, "value", None) not in ("r", "rb", "rt") for mode in modes):
            raise NotRecognised(_WRITES)
        if thing is not _VARIES:
            callee = self._bind(node.func, thing if name == "_gpufeed_file" or thing is map else self._function(thing))
        elif isinstance(node.func, ast.Attribute) and node.func.attr in self._methods:
            if node.func.attr in allowed.CHANGES:
                self._require_own(node.func.value)
            callee = self.visit(node.func)
        else:
            raise NotRecognised(_UNKNOWN)
        first = [self._bind(given[0], self._function(self._meaning(given[0])))] if thing is map and given else []
        parts = [*first, *map(self.visit, given[len(first) :])], list(map(self.visit, node.keywords))
        return ast.copy_location(ast.Call(callee, *parts), node)

    def _for_helper(self, node: ast.expr) -> ast.expr:
        """A helper binds by itself what is the same for every sample, so it needs no `self`."""
        if (thing := self._meaning(node)) is _VARIES:
            return self.visit(node)
        with contextlib.suppress(NotRecognised):
            return self._bind(node, self._copy(thing))
        return self._bind(node, None)

    def _function(self, thing: Any) -> Any:
        """One on the list, or else the user's own, compiled in the same way."""
        if allowed.is_allowed(thing) or (self._binding.may_read_files and allowed.reads_files(thing)):
            return thing
        receiver = (thing.__self__,) if isinstance(thing, types.MethodType) else ()
        function = thing.__func__ if receiver else thing
        if not isinstance(function, types.FunctionType) or self._depth >= _DEEPEST:
            raise NotRecognised(_UNKNOWN)
        if (
            is_installed(function.__code__.co_filename)
            and function.__globals__ is not self._residue.function.__globals__
        ):
            raise NotRecognised(_UNKNOWN)
        definition = syntax_of(function)
        if definition.args.vararg or definition.args.kwarg or definition.args.kwonlyargs:
            raise NotRecognised(_UNKNOWN)
        allowed.own_copy(function.__defaults__)
        known = dict(zip(function.__code__.co_varnames, receiver, strict=False))
        return compiled(Residue(function, definition, known, receiver), self._binding, self._depth + 1)

    def _meaning(self, node: Any) -> Any:
        """What a dotted name means, as far as it leads through modules, classes and the user's own objects."""
        if isinstance(node, ast.Name) and node.id not in self._assigned:
            with contextlib.suppress(KeyError):
                known = self._residue.known
                return known[node.id] if node.id in known else outer_value(self._residue.function, node.id)
        owner = self._meaning(node.value) if isinstance(node, ast.Attribute) else _VARIES
        return _VARIES if owner is _VARIES or allowed.is_data(owner) else member(owner, node.attr)

    def _copy(self, thing: Any) -> Any:
        if id(thing) not in self._copies:
            self._copies[id(thing)] = thing, allowed.own_copy(thing)
        return self._copies[id(thing)][1]

    def _bind(self, node: ast.expr, value: Any) -> ast.expr:
        name = f"_gpufeed_{len(self.bound)}"
        self.bound[name] = value
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def _require_own(self, node: Any) -> None:
        if not (node.id in self._own if isinstance(node, ast.Name) else _is_new(node)):
            raise NotRecognised(_WRITES)


def _newly_made(node: ast.AST) -> list[ast.expr]:
    """The targets to which a statement gives something new, or leaves what they hold."""
    if isinstance(node, ast.Assign | ast.AnnAssign) and _is_new(node.value):
        return node.targets if isinstance(node, ast.Assign) else [node.target]
    return [node.target] if isinstance(node, ast.AugAssign) else []


def _is_new(node: Any) -> bool:
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", getattr(node.func, "id", "")) in allowed.MAKERS
    return isinstance(node, _NEW)
