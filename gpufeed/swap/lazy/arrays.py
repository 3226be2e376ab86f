"""A stand-in for a NumPy array, and the check that it may be handed out.

Compiled code such as OpenCV's takes only real arrays, and a `try` would hide its error. So the user's code gets one
only if all that it does with it, up to the finished sample, can be seen to go through NumPy, torch or a transform.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import operator
import sys
import types
import weakref
from typing import Any

import numpy as np
import torch

from gpufeed.base.nested import replaced
from gpufeed.swap.inspecting import NotRecognised, attribute
from gpufeed.swap.lazy.hooks import this_thread
from gpufeed.swap.lazy.tensors import shape_of
from gpufeed.swap.lazy.values import Lazy, Value, real_of, value_of
from gpufeed.swap.source import definition_of
from gpufeed.swap.translate import library_of

TENSOR_MAKERS = ("from_numpy", "tensor", "as_tensor")
_UNKNOWN = object()
_PASSING = ast.Tuple | ast.List | ast.Dict | ast.IfExp | ast.BinOp | ast.UnaryOp | ast.Compare | ast.keyword


class LazyArray(Lazy, np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, value: Value) -> None:
        self._value, value.handle = value, weakref.ref(self)

    def __getattr__(self, name: str) -> Any:
        value, run = self._value, this_thread.run
        if value.pending and run is not None:
            if name in ("transpose", "astype", "copy", "squeeze"):
                return lambda *given, **named: self._apply(f".{name}", getattr(np.ndarray, name), given, named)
            if name in ("shape", "ndim") and (shape := shape_of(run, value)):
                return shape if name == "shape" else len(shape)
        return getattr(value.real(), name)

    def __array_function__(self, function: Any, types: Any, given: Any, named: Any) -> Any:
        if given and given[0] is self:
            return self._apply(f"numpy.{function.__name__}", function, given[1:], named)
        return function(*replaced(given, real_of), **replaced(named, real_of))

    def __array_ufunc__(self, function: Any, method: str, *given: Any, **named: Any) -> Any:
        if function is np.true_divide and method == "__call__" and given[0] is self and not named:
            return self._apply("/", function, given[1:], named)
        return getattr(function, method)(*replaced(given, real_of), **replaced(named, real_of))

    def __getitem__(self, key: Any) -> Any:
        return self._apply("[]", operator.getitem, (key,), {})

    def __setitem__(self, key: Any, values: Any) -> None:
        self._value.real()[replaced(key, real_of)] = real_of(values)

    def __len__(self) -> int:
        return len(self._value.real())

    def _apply(self, name: str, function: Any, given: Any, named: Any) -> Any:
        if (run := this_thread.run) and (after := run.operation(self._value, name, given, named, function)):
            return LazyArray(after)
        return function(self._value.real(), *replaced(given, real_of), **replaced(named, real_of))


def real_array(thing: Any) -> Any:
    return real_of(thing) if type(thing) is LazyArray else thing


def stays_in_sight(frame: Any) -> bool:
    """Whether the function that is running in `frame` only passes on the result of the call that it is making."""
    code = frame.f_code
    if code.co_name in ("<listcomp>", "<dictcomp>") or sys.version_info < (3, 11):  # 3.10 knows only the line
        return False
    _, line, _, column = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
    definition = definition_of(code)
    return definition is not None and _Uses(definition, frame, (line, column)).are_safe()


class _Uses:
    def __init__(self, definition: ast.FunctionDef | ast.Lambda, frame: types.FrameType, end: tuple[int, int]) -> None:
        """The call that is under way ends at the line and the column `end`."""
        self._frame = frame
        self._nodes: list[Any] = list(ast.walk(definition))
        self._parents = {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}
        calls = (node for node in self._nodes if isinstance(node, ast.Call | ast.Subscript))
        self._held: list[Any] = [node for node in calls if (node.end_lineno, node.end_col_offset) == end][-1:]
        loops = (node for node in self._nodes if isinstance(node, ast.For | ast.While))
        #: Code before this place has run already.
        self._first = min([end, *((loop.lineno, 0) for loop in loops if end[0] <= (loop.end_lineno or 0))])
        self._names: set[str] = set()

    def are_safe(self) -> bool:
        if any(isinstance(node, ast.Global | ast.Nonlocal | ast.Yield) for node in self._nodes):
            return False
        return bool(self._held) and all(map(self._is_passed_on, self._held))  # the list grows meanwhile

    def _is_passed_on(self, node: ast.AST) -> bool:
        """`node` is a lazy array, or a container of some."""
        parent: Any = self._parents[node]
        if isinstance(parent, ast.Return | ast.Lambda | ast.Expr):
            return True
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.AugAssign):
            return all(map(self._takes, parent.targets if isinstance(parent, ast.Assign) else [parent.target]))
        if isinstance(parent, ast.Call) and node is not parent.func:
            callee = self._meaning(parent.func)
            if isinstance(parent.func, ast.Attribute) and self._meaning(parent.func.value) is torch:
                return parent.func.attr in TENSOR_MAKERS and parent.args[:1] == [node]  # a tensor may go anywhere
            with_numpy = callable(callee) and getattr(callee, "__module__", "") == "numpy"
            if not (callee is None or with_numpy or library_of(callee) == "albumentations"):
                return False
        elif isinstance(parent, ast.Attribute) and parent.attr in ("shape", "ndim", "dtype", "long", "float"):
            return True
        elif not isinstance(parent, _PASSING | ast.Call | ast.Attribute | ast.Subscript):
            return False
        return isinstance(getattr(parent, "ctx", None), ast.Store) or self._is_passed_on(parent)

    def _takes(self, target: Any) -> bool:
        """Only a variable may hold it, or a dict that the function has made."""
        if isinstance(target, ast.Tuple | ast.List):
            return all(map(self._takes, target.elts))
        if isinstance(target, ast.Subscript) and isinstance(name := getattr(target.value, "id", None), str):
            made = [one.value for one in self._nodes if isinstance(one, ast.Assign) and _assigns(one, name)]
            own = name in self._names or (made and all(isinstance(value, ast.Dict) for value in made))
            return bool(own) and self._takes(target.value)
        if isinstance(target, ast.Name) and target.id not in self._names:
            self._names.add(target.id)
            uses = (one for one in self._nodes if isinstance(one, ast.Name) and one.id == target.id)
            self._held += [
                one for one in uses if isinstance(one.ctx, ast.Load) and (one.lineno, one.col_offset) >= self._first
            ]
        return isinstance(target, ast.Name)

    def _meaning(self, node: Any) -> Any:
        if isinstance(node, ast.Name):
            if any(
                isinstance(one, ast.Name) and one.id == node.id and isinstance(one.ctx, ast.Store)
                for one in self._nodes
            ):
                return _UNKNOWN
            scopes = self._frame.f_locals, self._frame.f_globals, self._frame.f_builtins
            return next((scope[node.id] for scope in scopes if node.id in scope), _UNKNOWN)
        if (
            isinstance(node, ast.Attribute)
            and (owner := self._meaning(node.value)) is not _UNKNOWN
            and not value_of(owner)
        ):
            with contextlib.suppress(NotRecognised):
                return (
                    vars(owner).get(node.attr, _UNKNOWN)
                    if isinstance(owner, types.ModuleType)
                    else attribute(owner, node.attr)
                )
        return _UNKNOWN


def _assigns(statement: ast.Assign, name: str) -> bool:
    return any(getattr(target, "id", None) == name for target in statement.targets)
