"""Refuse code that would behave differently once it runs in our threads: it draws, or it keeps state."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from gpufeed.swap.opaque import Opaque, on_class
from gpufeed.swap.syntax.constants import member
from gpufeed.swap.syntax.residue import Residue
from gpufeed.swap.syntax.source import outer_value, refusal, syntax_of
from gpufeed.swap.translate import library_of

_DRAWS = "It draws random numbers, which have to come from the stock loader's generators. Make it a transform."
_WRITES = "It changes something that outlives the sample. Do that in `__init__`."

_RANDOM_CALL = re.compile(
    r"rand(n|om|int|range|perm)?(_.*)?|choices?|shuffle|sample|uniform_?|normal_?|gauss|multinomial|bernoulli_?"
    r"|permutation|integers|dropout|uuid4|urandom|(.*_)?(seed|rng)(_.*)?|[gs]et_?state"
)
_RANDOM_MODULE = re.compile(
    r"(_?random|secrets|numpy\.random|torch\.(random|distributions)|albumentations|imgaug)(\..*)?"
)
_WAITING_MODULE = re.compile(r"(time|requests|urllib\.request|urllib3|httpx|boto3|botocore|sqlite3)(\..*)?")
_UNSEEN = {"eval", "exec", "globals", "locals", "vars", "get_worker_info", "getattr"}
_MUTATORS = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear", "update", "add"),
    *("setdefault", "discard", "sort", "reverse", "put", "fill", "write", "__setitem__", "__setattr__"),
}
_MAKERS = {
    *("list", "dict", "set", "int", "float", "str", "len", "sorted", "split", "join", "tolist", "to_dict", "item"),
    *("zeros", "ones", "full", "empty", "zeros_like", "tensor", "array", "copy", "deepcopy", "clone", "astype"),
}
_NEW = ast.Constant | ast.JoinedStr | ast.BinOp | ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")} | {"<frozen"})
_NOTHING = object()


def require_harmless(residue: Residue) -> None:
    _Check(residue.function, residue.body(), residue.known, set()).run()
    for helper in residue.helpers.values():
        require_harmless(helper)


def is_installed(function: types.FunctionType) -> bool:
    file = function.__code__.co_filename
    return file.startswith(_INSTALLED) or "site-packages" in file or "dist-packages" in file


class _Check:
    """One function's statements, and through them those of the user's other functions that they reach."""

    def __init__(self, function: types.FunctionType, body: list[Any], known: Mapping[str, Any], seen: set[Any]) -> None:
        self._function, self._known, self._seen = function, known, seen
        self._nodes = [node for statement in body for node in ast.walk(statement)]

    def run(self) -> None:
        for node in self._nodes:
            try:
                self._look_at(node)
            except Opaque as reason:
                raise refusal(self._function, node, reason) from None

    def _look_at(self, node: Any) -> None:
        if isinstance(node, ast.Global | ast.Nonlocal):
            raise Opaque(_WRITES)
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            self._require_own(node.value)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            if not isinstance(getattr(node.value, "value", None), str):  # on a tensor or an array it works in place
                self._require_own(node.target)
        elif isinstance(node, ast.Call):
            self._look_at_call(node)
        elif isinstance(node, ast.Name | ast.Attribute) and (thing := self._meaning(node)) is not _NOTHING:
            self._look_at_object(thing)
        if isinstance(node, ast.Subscript) and (thing := self._meaning(node.value)) is not _NOTHING:
            if isinstance(thing, torch.utils.data.Dataset):
                raise Opaque("It reads another dataset, whose code may do anything.")
            self._follow(on_class(thing, "__getitem__"), thing)
            self._follow(on_class(thing, "__missing__"), thing)

    def _look_at_call(self, node: ast.Call) -> None:
        name, callee = getattr(node.func, "attr", getattr(node.func, "id", "")), self._meaning(node.func)
        if _RANDOM_CALL.fullmatch(name):
            raise Opaque(_DRAWS)
        if name in _UNSEEN or name == "__getitem__" or not name:
            raise Opaque("What it does cannot be told from its source.")
        if name in ("setattr", "delattr", "next") or any(word.arg in ("out", "inplace") for word in node.keywords):
            raise Opaque(_WRITES)
        in_place = name in _MUTATORS or (name.endswith("_") and not name.endswith("__"))
        if in_place and isinstance(node.func, ast.Attribute):
            if not isinstance(self._meaning(node.func.value), types.ModuleType):
                self._require_own(node.func.value)
        elif callee is _NOTHING and isinstance(node.func, ast.Name) and not name.startswith("_gpufeed_"):
            raise Opaque("It calls a variable, which may hold any function. Call the function by its own name.")
        if callee is not _NOTHING and not isinstance(callee, type | types.FunctionType | types.MethodType):
            self._follow(on_class(callee, "__call__"), callee)
            self._follow(on_class(callee, "forward"), callee)

    def _look_at_object(self, thing: Any) -> None:
        owner = getattr(thing, "__self__", None) if isinstance(thing, types.BuiltinMethodType) else None
        named = isinstance(thing, type | types.FunctionType | types.MethodType)
        module = getattr(thing, "__module__", None) if named else type(thing if owner is None else owner).__module__
        module = next((part.__name__ for part in (thing, owner) if isinstance(part, types.ModuleType)), module) or ""
        if _RANDOM_MODULE.fullmatch(module) or isinstance(thing, torch.Generator):
            raise Opaque(_DRAWS)
        if library_of(thing) or (isinstance(thing, type) and module.startswith("torchvision.transforms")):
            raise Opaque("It uses a transform on something that is not known to be an image, or builds one anew.")
        if _WAITING_MODULE.fullmatch(module):
            raise Opaque("It uses the clock, the network or a database, which is better done in worker processes.")
        if on_class(thing, "__next__") is not None:
            raise Opaque(_WRITES)
        if isinstance(thing, types.MethodType):
            self._follow(thing.__func__, thing.__self__)
        elif isinstance(thing, functools.partial):
            self._look_at_object(thing.func)
        elif isinstance(thing, type):
            self._follow(vars(thing).get("__init__"))
        else:
            self._follow(thing)

    def _follow(self, function: Any, *receiver: Any) -> None:
        """Check a function of the user's own."""
        key = (id(function), *map(id, receiver))
        if not isinstance(function, types.FunctionType) or key in self._seen:
            return
        self._seen.add(key)
        generated = function.__name__ == "__init__" and function.__code__.co_filename == "<string>"  # a dataclass's
        if not generated and (not is_installed(function) or function.__globals__ is self._function.__globals__):
            body = syntax_of(function).body
            known = dict(zip(function.__code__.co_varnames, receiver, strict=False))
            _Check(function, body if isinstance(body, list) else [body], known, self._seen).run()

    def _meaning(self, node: Any) -> Any:
        """The object that a dotted name means, where that is known."""
        if isinstance(node, ast.Name):
            with contextlib.suppress(KeyError):
                return self._known[node.id] if node.id in self._known else outer_value(self._function, node.id)
        elif isinstance(node, ast.Call) and self._meaning(node.func) is super:
            raise Opaque("It calls the parent class, whose code may do anything.")
        elif isinstance(node, ast.Attribute) and (owner := self._meaning(node.value)) is not _NOTHING:
            try:
                return member(owner, node.attr)
            except Opaque:
                if node.attr.startswith("__") and not node.attr.endswith("__"):
                    raise
                computed = on_class(owner, node.attr)
                for function in (getattr(computed, "fget", None), getattr(computed, "func", None)):
                    self._follow(function, owner)
                for name in ("__getattr__", "__getattribute__"):
                    self._follow(on_class(owner, name), owner)
        return _NOTHING

    def _require_own(self, node: Any) -> None:
        """It has to be something that the function has made itself."""
        if isinstance(node, ast.Name):
            stores = [one for one in self._nodes if _is_store(one, node.id)]
            made = [target for target, value in self._assignments() if target in stores and _is_new(value)]
            code = self._function.__code__
            if stores and len(made) == len(stores) and node.id not in code.co_varnames[: code.co_argcount]:
                return
        elif _is_new(node):
            return
        raise Opaque(_WRITES)

    def _assignments(self) -> Iterator[tuple[Any, Any]]:
        for node in self._nodes:
            if isinstance(node, ast.Assign):
                yield from ((target, node.value) for target in node.targets)
            elif isinstance(node, ast.AnnAssign | ast.AugAssign):
                yield node.target, ast.Constant(0) if isinstance(node, ast.AugAssign) else node.value


def _is_store(node: Any, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Load)


def _is_new(node: Any) -> bool:
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", getattr(node.func, "id", "")) in _MAKERS
    return isinstance(node, _NEW)
