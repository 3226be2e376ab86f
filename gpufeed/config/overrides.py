"""Settings given by dotted path, from `overrides` and `--set`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpufeed.config.nodes import MAX_DEPTH, Node, Place, Problems
from gpufeed.config.specs import look_up, settings_of
from gpufeed.config.steps import TRANSFORMS, parts
from gpufeed.errors import ConfigError


@dataclass(frozen=True)
class Override:
    path: tuple[str, ...]
    value: Node
    #: How many of the last parts of `path` were the keys of a mapping, which replaces whatever is not one.
    keys: int = 0

    def apply(self, root: Node, problems: Problems) -> Node:
        try:
            return self._set(root, self.path, "")
        except ConfigError as error:
            problems.add(self.value.place, str(error))
            return root

    def target(self, root: Node) -> Node | None:
        """What it would replace, or the list in which it would replace something."""
        node = root
        for part in self.path:
            if isinstance(node.value, list):
                break
            if part not in node.entries:
                return None
            node = node.entries[part]
        return node

    def _set(self, node: Node, path: tuple[str, ...], name: str) -> Node:
        if not path:
            return self.value
        part, rest = path[0], path[1:]
        if len(path) <= self.keys and not isinstance(node.value, dict):
            node = Node(None, self.value.place)
        if isinstance(node.value, list):
            items = list(node.value)
            if not re.fullmatch(r"-?[0-9]{1,9}", part) or not -len(items) <= int(part) < len(items):
                raise ConfigError(f"`{name}` is a list of {len(items)}, with no item {part!r}. Count its items from 0.")
            item, inner = items[int(part)], "transforms" if name == "views" else part
            items[int(part)] = self._in_step(item, rest) if name == "transforms" else self._set(item, rest, inner)
            return Node(items, node.place)
        if name == "transforms":
            raise ConfigError("there is no list of transforms to change. Set `transforms` to a whole list.")
        if not isinstance(node.value, dict | None):
            raise ConfigError(f"`{name}` is {node.brief()}, which has no {part!r}. Set `{name}` itself.")
        return node.updated({part: self._set(node.entries.get(part, Node(None, self.value.place)), rest, part)})

    def _in_step(self, step: Node, path: tuple[str, ...]) -> Node:
        """The step's name may come before the argument's, or be left out."""
        found = parts(step)
        if not path or found is None:
            return step if path else self.value
        spec, arguments = found
        if path[0] not in settings_of(spec) and (named := look_up(path[0], TRANSFORMS)):
            if named is not spec:
                raise ConfigError(f"that step is {spec.tag}, not {named.tag}. Count the steps from 0.")
            path = path[1:]
        return Node({spec.tag: self._set(arguments, path, spec.tag)}, step.place)


def read_overrides(given: Mapping[str, Any] | None) -> list[Override]:
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"`overrides` cannot be {given!r}. Give a dict, such as {{'source.root': 'data'}}.")
    found: list[Override] = []
    for key, value in (given or {}).items():
        node = Node.of(value, Place(f"overrides[{key!r}]", 0, Path.cwd()))
        path = tuple(re.sub(r"\[(-?\d+)\]", r".\1", str(key)).split("."))
        if not all(path) or len(path) > MAX_DEPTH:
            raise ConfigError(f"{node.place}: this names no setting. Give a dotted path, such as source.root.")
        found += _leaves(path, node)
    return found


def _leaves(path: tuple[str, ...], node: Node, keys: int = 0) -> Iterator[Override]:
    """A mapping merges, as it does in a split. A step is replaced whole."""
    if node.entries and "transforms" not in path and path[-1] not in ("root", "path"):
        for key, child in node.entries.items():
            yield from _leaves((*path, key), child, keys + 1)
    elif len(path) == 3 and path[:2] == ("source", "fields"):
        yield Override((*path, "path"), node, keys and keys + 1)
    else:
        yield Override(path, node, keys)
