"""Values that remember where they were written, and the list of what is wrong with them."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpufeed.errors import ConfigError, Key, suggest

MAX_DEPTH = 32
_MOST_PROBLEMS = 50


@dataclass(frozen=True)
class Place:
    """A line of a file, or with no line an override."""

    name: str
    line: int
    #: Where relative paths start.
    folder: Path

    def __str__(self) -> str:
        return f"{self.name}:{self.line}" if self.line else self.name


@dataclass(frozen=True, eq=False)
class Node:
    """A scalar, a list of nodes or a dict of nodes. In a dict, a node's place is its key's."""

    value: Any
    place: Place
    #: The value as it was typed, where YAML would read it as something other than text.
    text: str | None = None

    @classmethod
    def of(cls, value: Any, place: Place, depth: int = 0) -> Node:
        if isinstance(value, Node):
            return value
        if depth > MAX_DEPTH:
            raise ConfigError(f"{place}: the value is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if isinstance(value, Mapping):
            return cls({str(key): cls.of(item, place, depth + 1) for key, item in value.items()}, place)
        if isinstance(value, list | tuple):
            return cls([cls.of(item, place, depth + 1) for item in value], place)
        return cls(value, place)

    @property
    def entries(self) -> dict[str, Node]:
        return self.value if isinstance(self.value, dict) else {}

    def plain(self, *, as_typed: bool = False) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain(as_typed=as_typed) for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain(as_typed=as_typed) for node in self.value]
        return self.text if as_typed and self.text and self.value is not None else self.value

    def brief(self) -> str:
        return "empty" if self.value is None else reprlib.repr(self.plain())

    def find(self, key: Key) -> Node | None:
        """The node at a path of keys and list positions."""
        node: Node | None = self
        for part in key:
            node = node and node._child(part)
        return node

    def nearest(self, key: Key) -> Node:
        """The last node on the way to `key`. A step's name may be left out of the path."""
        node = self
        for part in key:
            child = node._child(part)
            if child is None and len(node.entries) == 1 and node is not self:
                child = next(iter(node.entries.values()))._child(part)
            if child is None:
                break
            node = child
        return node

    def updated(self, entries: Mapping[str, Node]) -> Node:
        return Node({**self.entries, **entries}, self.place)

    def without(self, keys: Collection[str]) -> Node:
        if not isinstance(self.value, dict):
            return self
        return replace(self, value={key: node for key, node in self.value.items() if key not in keys})

    def merged(self, over: Node) -> Node:
        """Mappings merge, and everything else replaces."""
        if not (isinstance(self.value, dict) and isinstance(over.value, dict)):
            return over
        merged = {key: self.value[key].merged(node) if key in self.value else node for key, node in over.value.items()}
        return self.updated(merged)

    def _child(self, part: str | int) -> Node | None:
        if isinstance(self.value, list):
            return self.value[part] if isinstance(part, int) and part < len(self.value) else None
        return self.entries.get(str(part))


class Problems:
    """What is wrong with a file, gathered so that one run reports it all. Splits share lines, so each counts once."""

    def __init__(self) -> None:
        self._found: dict[tuple[Place, str], None] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, place: Place, message: str) -> None:
        self._found[place, message] = None
        if len(self._found) >= _MOST_PROBLEMS:
            raise ConfigError(f"{self.error()}\nReading stopped after {_MOST_PROBLEMS} errors.")

    def error(self) -> ConfigError:
        ordered = sorted(self._found, key=lambda found: (not found[0].line, found[0].line))
        return ConfigError("\n".join(f"{place}: {message}" for place, message in ordered))

    def known(
        self, node: Node, what: str, keys: Collection[str], homes: Mapping[str, str] | None = None
    ) -> dict[str, Node]:
        """The entries of a mapping that are among `keys`. Anything else is a problem.

        `homes` gives, for keys that belong one level further in, the key that they belong under.
        """
        if not isinstance(node.value, dict | None):
            example = next(iter(keys))
            self.add(node.place, f"{what} cannot be {node.brief()}. Give a mapping, such as `{{{example}: ...}}`.")
        for key, child in node.entries.items():
            if key not in keys:
                fix = f"Put it under `{homes[key]}`." if homes and key in homes else advice(key, keys)
                self.add(child.place, f"{what}: unknown key {reprlib.repr(key)}. {fix}")
        return {key: child for key, child in node.entries.items() if key in keys}


def advice(name: str, options: Collection[str]) -> str:
    """What to do about an unknown name. Some slips of syntax end up as one."""
    if re.match(r"\w+[:=]", name):
        return "Write `key: value`, with a colon and a space."
    if name.endswith(")") and "(" not in name:
        return "Write a list in square brackets: [224, 224]."
    if name.isdecimal():
        return "Write fractions with a point, as in 0.5, and lists in square brackets."
    return suggest(name[:100], options)
