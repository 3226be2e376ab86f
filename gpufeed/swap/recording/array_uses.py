"""Decide whether the user's code may be given a recorded array in place of a real one.

Compiled code such as OpenCV's takes only real arrays, and a `try` would hide its error. So the source has to show that
the array, up to the finished sample, only meets NumPy and the functions that we intercept.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any

from gpufeed.swap.source import definition_of

_UNKNOWN = object()
_PASSING = ast.Tuple | ast.List | ast.Dict | ast.BinOp | ast.UnaryOp | ast.keyword
#: NumPy's own callables that take a buffer, and so do not ask an array for its values.
_READING_MEMORY = ("frombuffer", "ndarray", "recarray")
_MOST_PLACES = 256
#: For each call in the user's code: whether it may get one, and what the names meant on which that rests.
_verdicts: dict[tuple[types.CodeType, str, int], tuple[bool, list[tuple[ast.AST, Any]]]] = {}


def takes_arrays(intercept: Callable[..., Any], gives_one: bool) -> Callable[..., Any]:
    """Declare that an intercept can be given a recorded array, and whether its result may be one too."""
    vars(intercept)["gives_recorded_array"] = gives_one
    return intercept


def may_give_array() -> bool:
    """Whether the call that is being intercepted may return a recorded array.

    Each function from its caller up to the dataset's own `__getitem__` has to use the result in safe ways only.
    """
    frame: Any = sys._getframe()
    while _module(frame).startswith("gpufeed.swap.recording."):
        frame = frame.f_back
    while not _module(frame).startswith("gpufeed."):
        if not (_only_returns_it(frame) or _passes_it_on(frame)):
            return False
        frame = frame.f_back
    return _module(frame) == "gpufeed.sources.fetching"


def _module(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _only_returns_it(frame: types.FrameType) -> bool:
    """Whether a library's function just returns the result of its call.

    torch's Subset and ConcatDataset do, and so does torchvision's Compose at its last step.
    """
    if (_module(frame), frame.f_code.co_name) == ("torchvision.transforms.transforms", "__call__"):
        steps, step = getattr(frame.f_locals["self"], "transforms", None), frame.f_locals.get("t")
        return type(steps) is list and [one is step for one in steps] == [False] * (len(steps) - 1) + [True]
    return _module(frame) == "torch.utils.data.dataset"


def _passes_it_on(frame: types.FrameType) -> bool:
    """Whether a function's source shows that it uses the result of its current call in safe ways only."""
    code = frame.f_code
    if code.co_name in ("<listcomp>", "<dictcomp>") or sys.version_info < (3, 11):  # 3.10 knows only the line
        return False
    found = _verdicts.get(key := (code, code.co_filename, frame.f_lasti))
    if found is None or any(_meaning(node, frame) is not value for node, value in found[1]):
        if len(_verdicts) > _MOST_PLACES:
            _verdicts.clear()
        uses = None if (definition := definition_of(code)) is None else _Uses(definition, frame)
        found = _verdicts[key] = (False, []) if uses is None else (uses.are_safe(), uses.meanings)
    return found[0]


class _Uses:
    """Follows the result of the call that a function is making, through that function's syntax tree."""

    def __init__(self, definition: ast.AST, frame: Any) -> None:
        _, line, _, column = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        self._frame, end = frame, (line, column)
        self._nodes: list[Any] = list(ast.walk(definition))
        self._parents = {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}
        calls = (node for node in self._nodes if isinstance(node, ast.Call | ast.Subscript))
        self._held: list[Any] = [node for node in calls if (node.end_lineno, node.end_col_offset) == end][-1:]
        loops = (node for node in self._nodes if isinstance(node, ast.For | ast.While))
        #: Code before this place has run already.
        self._first = min([end, *((loop.lineno, 0) for loop in loops if end[0] <= (loop.end_lineno or 0))])
        self._names: set[str] = set()
        self.meanings: list[tuple[ast.AST, Any]] = []

    def are_safe(self) -> bool:
        """Whether every use of the result can take a recorded array."""
        if not self._held or any(isinstance(node, ast.Global | ast.Nonlocal | ast.Yield) for node in self._nodes):
            return False
        if isinstance(self._held[0], ast.Call) and not _is_python(self._meaning(self._held[0].func)):
            return False  # compiled code stands between, such as `lru_cache`, which may keep the result
        return all(map(self._is_passed_on, self._held))  # the list grows meanwhile

    def _is_passed_on(self, node: ast.AST) -> bool:
        """Whether the use of `node` is safe. `node` gives a recorded array, or a container of some."""
        parent: Any = self._parents[node]
        if isinstance(parent, ast.Return | ast.Lambda | ast.Expr):
            return True
        if isinstance(parent, ast.Assign | ast.AnnAssign | ast.AugAssign):
            return all(map(self._takes, parent.targets if isinstance(parent, ast.Assign) else [parent.target]))
        if isinstance(parent, ast.Compare):
            return all(isinstance(sign, ast.Is | ast.IsNot) for sign in parent.ops)
        if isinstance(parent, ast.Attribute) and parent.attr in ("shape", "ndim", "dtype", "long", "float"):
            return True
        if isinstance(parent, ast.Call) and node is not parent.func:
            # Our intercepts take an array as their first argument, and albumentations' by its keyword.
            gives_one = _gives_array(self._callee(parent.func), parent.args[:1] == [node])
            return gives_one is False or (gives_one is True and self._is_passed_on(parent))
        if isinstance(parent, ast.Subscript | ast.IfExp):
            if node is (parent.slice if isinstance(parent, ast.Subscript) else parent.test):
                return False
        elif not isinstance(parent, _PASSING | ast.Call | ast.Attribute):
            return False
        return isinstance(getattr(parent, "ctx", None), ast.Store) or self._is_passed_on(parent)

    def _takes(self, target: Any) -> bool:
        """Whether a recorded array may be assigned to `target`, whose later uses are then checked too.

        Only a variable may hold it, or a dict that the function has made.
        """
        if isinstance(target, ast.Tuple | ast.List):
            return all(map(self._takes, target.elts))
        if isinstance(target, ast.Subscript) and isinstance(name := getattr(target.value, "id", None), str):
            made = [one.value for one in self._nodes if isinstance(one, ast.Assign) and _assigns(one, name)]
            return bool(made) and all(isinstance(value, ast.Dict) for value in made) and self._takes(target.value)
        if not isinstance(target, ast.Name) or target.id in self._frame.f_code.co_cellvars:
            return False
        if target.id not in self._names:
            self._names.add(target.id)
            uses = (one for one in self._named(target.id, ast.Load) if (one.lineno, one.col_offset) >= self._first)
            self._held += uses
        return True

    def _named(self, name: str, use: type) -> list[ast.Name]:
        return [one for one in self._nodes if isinstance(one, ast.Name) and one.id == name and isinstance(one.ctx, use)]

    def _callee(self, node: ast.AST) -> Any:
        """What a later call will go to, which the function must not be about to change."""
        names = [one.id for one in ast.walk(node) if isinstance(one, ast.Name)]
        stores = {one.attr for one in self._nodes if isinstance(one, ast.Attribute) and type(one.ctx) is ast.Store}
        changes = any(self._named(name, ast.Store) for name in names) or getattr(node, "attr", None) in stores
        return _UNKNOWN if changes else self._meaning(node)

    def _meaning(self, node: ast.AST) -> Any:
        self.meanings.append((node, value := _meaning(node, self._frame)))
        return value


def _meaning(node: ast.AST, frame: types.FrameType) -> Any:
    """What a dotted name stands for, found without running any of the user's code."""
    if isinstance(node, ast.Name):
        scopes = frame.f_locals, frame.f_globals, frame.f_builtins
        return next((scope[node.id] for scope in scopes if node.id in scope), _UNKNOWN)
    if not isinstance(node, ast.Attribute) or (owner := _meaning(node.value, frame)) is _UNKNOWN:
        return _UNKNOWN
    if issubclass(type(owner), types.ModuleType):
        return getattr(owner, node.attr) if node.attr in vars(owner) else _UNKNOWN
    return inspect.getattr_static(owner, node.attr, _UNKNOWN)


def _is_python(callee: Any) -> bool:
    kind = type(callee)
    return kind in (types.FunctionType, staticmethod, classmethod) or type(kind.__call__) is types.FunctionType


def _gives_array(callee: Any, is_first: bool) -> bool | None:
    """Whether a call with a recorded array may return one too. None if the call cannot take one."""
    if type(callee) is types.FunctionType and "gives_recorded_array" in vars(callee):
        return vars(callee)["gives_recorded_array"] if is_first else None
    if callee is None or (callable(callee) and getattr(callee, "__module__", "") == "numpy"):
        return None if getattr(callee, "__name__", "") in _READING_MEMORY else True
    return getattr(type(callee).__call__, "gives_recorded_array", None)


def _assigns(statement: ast.Assign, name: str) -> bool:
    return any(getattr(target, "id", None) == name for target in statement.targets)
