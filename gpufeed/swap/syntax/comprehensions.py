"""The pattern for a loop over a few stored fields, as in `tuple(field[i] for field in self.fields)`."""

from __future__ import annotations

import ast
import collections
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.pure.huggingface import as_dict
from gpufeed.swap.syntax.symbols import Const, NoMatch, plain

_MOST_FIELDS = 64
_DICTS = (dict, collections.OrderedDict)


@dataclass(frozen=True)
class Comprehension:
    #: What it makes: a tuple, a list or a dict.
    kind: type
    target: ast.expr
    source: ast.expr
    #: What is worked out for each entry: a value, or a key and a value.
    parts: tuple[ast.expr, ...]

    def entries(self, value: Callable[[ast.expr], Any]) -> list[Const]:
        match self.source:
            case ast.Call(ast.Attribute(owner, "items" | "keys" | "values" as view), [], []):
                stored = as_dict(plain(value(owner)))
                found = getattr(stored, view)() if type(stored) in _DICTS else None
            case _:
                stored = as_dict(plain(value(self.source)))
                found = stored if type(stored) in (tuple, list, *_DICTS) else None
        if found is None or len(found) > _MOST_FIELDS:
            raise NoMatch
        return [Const(entry) for entry in found]

    def collected(self, results: list[tuple[Any, ...]]) -> Any:
        if self.kind is dict:
            return {plain(key): part for key, part in results}
        return self.kind(part for (part,) in results)


def comprehension(node: Any, look_up: Callable[[str], Any]) -> Comprehension | None:
    """For one `for` without an `if`. A generator counts only where `tuple` or `list` uses it up at once."""
    kind: Any = None
    parts: tuple[ast.expr, ...] = ()
    loops: list[ast.comprehension] = []
    match node:
        case ast.ListComp(part, loops):
            kind, parts = list, (part,)
        case ast.DictComp(key, part, loops):
            kind, parts = dict, (key, part)
        case ast.Call(ast.Name(name), [ast.GeneratorExp(part, loops) | ast.ListComp(part, loops)], []):
            with contextlib.suppress(NotRecognised):
                called = plain(look_up(name))
                kind, parts = called if called is tuple or called is list else None, (part,)
    match loops:
        case [ast.comprehension(ast.Name() | ast.Tuple() as target, source, [], 0)] if kind:
            return Comprehension(kind, target, source, parts)
    return None
