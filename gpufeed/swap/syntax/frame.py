"""The state of reading one function: its names, and what has had to be left to the user's code."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.pure.lists import Stacker
from gpufeed.swap.syntax.residue import Residue
from gpufeed.swap.syntax.source import outer_value, refusal
from gpufeed.swap.syntax.symbols import Const, holds_pixels, inside
from gpufeed.swap.values import Unknown


@dataclass(eq=False)
class SharedScope:
    """What all the functions that make one sample share."""

    length: int
    stacker: Stacker
    #: From the number of a call that opens a file without converting it, to the channels to assume.
    channels: Callable[[int], int] = lambda site: 3
    openings: int = 0
    #: How many of a library's transforms were applied.
    translated: int = 0
    depth: int = 0
    #: Why the user's code has to run, for each place where it does.
    doubts: list[NotRecognised] = field(default_factory=list)
    #: Dicts and lists that unknown code may have changed.
    escaped: list[Any] = field(default_factory=list)

    def settled(self, value: Any) -> Any:
        return Unknown() if any(value is other for other in self.escaped) else value


class Frame:
    def __init__(self, reading: SharedScope, residue: Residue, names: dict[str, Any]) -> None:
        self.reading, self.residue, self.names = reading, residue, names
        #: Names that code which was not followed may read at any later time.
        self.captured: set[str] = set()

    def refusal(self, node: ast.AST, reason: str | NotRecognised) -> NotRecognised:
        return refusal(self.residue.function, node, reason)

    def look_up(self, name: str) -> Any:
        if name in self.names:
            return self.names[name]
        try:
            return Const(outer_value(self.residue.function, name))
        except KeyError:
            raise NotRecognised("The name is not defined.") from None

    def unknown(self, node: ast.AST, operands: Any, reason: str | NotRecognised) -> Unknown:
        """Leave an operation to the user's code, which is only sound if it sees no image."""
        if holds_pixels(operands):
            raise self.refusal(node, reason)
        self.reading.escaped += [part for part in inside(operands) if type(part) in (dict, list)]
        if not any(isinstance(part, Unknown) for part in inside(operands)):  # that one is the cause
            self.reading.doubts.append(self.refusal(node, reason))
        else:
            self.reading.doubts += self.reading.doubts[-1:] or [self.refusal(node, reason)]
        return Unknown()

    def skip(self, node: ast.AST, reason: str) -> Unknown:
        """Leave a whole piece of code unread."""
        parts = list(ast.walk(node))
        for part in parts:
            if isinstance(part, ast.Return):
                raise self.refusal(node, f"{reason} What is returned depends on it.")
            if isinstance(part, ast.FunctionDef | ast.ClassDef | ast.Yield | ast.YieldFrom | ast.Await | ast.Match):
                raise self.refusal(part, "gpufeed does not follow this kind of code.")
        names = [part for part in parts if isinstance(part, ast.Name)]
        value = self.unknown(node, tuple(self.names.get(name.id) for name in names), reason)
        if any(isinstance(part, ast.Lambda | ast.GeneratorExp) for part in parts):
            self.captured |= {name.id for name in names}
        bound = [name.id for name in names if not isinstance(name.ctx, ast.Load)]
        bound += [(part.asname or part.name).partition(".")[0] for part in parts if isinstance(part, ast.alias)]
        self.names |= dict.fromkeys(bound, value)
        return value
