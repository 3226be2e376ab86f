"""The `source` mapping of a pipeline file, and the paths in it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpufeed import sources
from gpufeed.config.nodes import Node, Problems, advice
from gpufeed.config.specs import WRONG, build, by_tag, look_up, settings_of
from gpufeed.errors import ConfigError
from gpufeed.io.locations import Location, location
from gpufeed.io.urls import URL_START
from gpufeed.sources.base import Source, existing
from gpufeed.sources.listing.scan import is_pattern
from gpufeed.sources.tables.base import TARGET_KEYS, TableSource

SOURCES: dict[str, type[Source]] = by_tag(sources)


def type_of(node: Node) -> type[Source] | None:
    name = node.entries.get("type")
    return look_up(name.value, SOURCES) if name and isinstance(name.value, str) else None


def merge_source(base: Node, over: Node) -> Node:
    """Merge as usual, except that another `type` inherits only the settings that it has."""
    spec = type_of(over)
    if spec is not None and spec is not type_of(base):
        base = base.without(base.entries.keys() - settings_of(spec).keys())
    return base.merged(spelt_out(over))


def spelt_out(source: Node) -> Node:
    """With each array's bare path as a mapping, so that another file for it keeps the field's `kind`."""
    fields = source.entries.get("fields")
    if fields is None or not fields.entries:
        return source
    bare = {name: node for name, node in fields.entries.items() if not isinstance(node.value, dict)}
    mappings = {name: Node({"path": node}, node.place) for name, node in bare.items()}
    return source.updated({"fields": fields.updated(mappings)})


def build_source(node: Node, problems: Problems, *, needed: bool) -> Source | None:
    """The source, or None once `problems` says why not. Unless it is `needed`, its paths are left as they are."""
    spec, name = type_of(node), node.entries.get("type")
    if spec is None:
        if name is not None:
            problems.add(name.place, f"unknown source type {name.brief()}. {advice(str(name.plain()), SOURCES)}")
        elif isinstance(node.value, dict):
            problems.add(node.place, f"`source` needs a `type`. Choose from: {', '.join(SOURCES)}.")
        else:
            example = "`{type: image_folder, root: data}`"
            problems.add(node.place, f"`source` cannot be {node.brief()}. Give a mapping, such as {example}.")
        return None
    if "target" in node.entries and node.entries["target"].value is None:
        node = node.without(TARGET_KEYS)
    resolved, wrong = {}, {}
    for key in node.entries.keys() & {*spec.path_keys, "storage_options"}:
        try:
            resolved[key] = _with_paths(node.entries[key], key, needed, issubclass(spec, TableSource))
        except _BadPath as error:
            problems.add(error.node.place, f"{spec.tag}: {error}")
            wrong[key] = WRONG
    return build(spec, node.without(["type"]).updated(resolved), problems, wrong)


def missing_paths(node: Node) -> Iterator[tuple[Node, str]]:
    """The paths that opening the source would not find, with their messages."""
    spec = type_of(node)
    # A download makes its folder, and shards are named by patterns.
    if spec is None or spec in (sources.Torchvision, sources.WebDataset):
        return
    for key in node.entries.keys() & spec.path_keys:
        try:
            if isinstance(path := _with_paths(node.entries[key], key, True).value, Path) and not is_pattern(path):
                existing(path, key)
        except _BadPath:
            continue
        except ConfigError as error:
            yield node.entries[key], str(error)


def storage_options(node: Node) -> dict[str, Any] | None:
    """With their variables filled in."""
    try:
        return _with_paths(node, "storage_options", True).plain()
    except _BadPath as error:
        raise ConfigError(str(error)) from None


class _BadPath(Exception):
    def __init__(self, node: Node, message: str) -> None:
        super().__init__(message)
        self.node = node


def _with_paths(node: Node, key: str, needed: bool, of_table: bool = False) -> Node:
    if of_table and key == "path" and isinstance(node.value, list) and node.value:
        return Node([_path(item, key, needed) for item in node.value], node.place)
    if key == "storage_options":
        if not isinstance(node.value, dict | None):
            raise _BadPath(node, "`storage_options` must be a mapping, such as {anon: true}.")
        return _with_variables(node, key) if needed else node
    if key != "fields":
        return _path(node, key, needed)
    fields = {}
    for name, field in node.entries.items():
        inner = {own: _path(field.entries[own], name, needed) for own in field.entries.keys() & {"path", "data"}}
        fields[name] = field.updated(inner)
    return node.updated(fields) if fields else node


def _path(node: Node, key: str, needed: bool) -> Node:
    text: Any = node.text if node.text and (node.value is not None or node.text == "~") else node.value
    if isinstance(text, list | dict):
        fix = "Give one path, in quotes if it starts with a bracket or a brace."
        raise _BadPath(node, f"`{key}` cannot be {node.brief()}. {fix}")
    if not isinstance(text, str | os.PathLike):
        return node
    text = os.fspath(text)
    if not text or "\0" in text or len(text) > 2**15:
        raise _BadPath(node, f"`{key}` cannot be {node.brief()}. Give a path, or `.` for this folder.")
    return Node(_resolve(text, node, key) if needed else text, node.place)


def _with_variables(node: Node, key: str) -> Node:
    """So that a file need hold no credentials."""
    if isinstance(node.value, dict):
        return node.updated({name: _with_variables(entry, key) for name, entry in node.entries.items()})
    return Node(_filled_in(node.value, node, key), node.place) if isinstance(node.value, str) else node


def _filled_in(text: str, node: Node, key: str) -> str:
    def value(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):
            raise _BadPath(node, f"`{key}` uses {match[0]}, but that environment variable is not set. Set it.")
        return os.environ[match[1]]

    return re.sub(r"\$\{(\w+)\}", value, text)


def _resolve(text: str, node: Node, key: str) -> Location:
    text = _filled_in(text, node, key)
    if URL_START.match(text):
        return location(text)
    if os.name != "nt" and not os.path.exists(node.place.folder / os.path.expanduser(text)):
        if re.match(r"[A-Za-z]:[\\/]|\\\\", text):
            raise _BadPath(node, f"`{key}` is {text}, which only Windows can find. Give its path on this machine.")
        text = text.replace("\\", "/")
    return Path(os.path.abspath(node.place.folder / os.path.expanduser(text)))
