"""Build frozen descriptions from nodes, and report each wrong setting at its line."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeVar

from pydantic import TypeAdapter
from pydantic_core import PydanticOmit

from gpufeed.base.spec import Spec, adapters, validate
from gpufeed.config.nodes import Node, Problems
from gpufeed.errors import ConfigError
from gpufeed.transforms.base import Transform

S = TypeVar("S", bound=Spec)

#: What people type for these, though YAML 1.2 reads it as text.
_MEANT = {"yes": True, "on": True, "no": False, "off": False, "none": None}
#: In place of a setting that has been reported as wrong already.
WRONG = object()


def by_tag(module: ModuleType, *left_out: type) -> dict[str, Any]:
    """The classes that a module exports, by their names in YAML."""
    classes = (getattr(module, name) for name in module.__all__)
    return {spec.tag: spec for spec in classes if spec not in (Transform, *left_out)}


def look_up(name: object, classes: Mapping[str, type[S]]) -> type[S] | None:
    """The class of that name, whatever its letter case, `_` and `-`."""
    wanted = re.sub("[-_]", "", str(name).lower())
    return next((spec for tag, spec in classes.items() if tag.replace("_", "") == wanted), None)


def settings_of(spec: type[Spec]) -> dict[str, dataclasses.Field[Any]]:
    """The fields that a file can set, those that Python takes by position first."""
    fields = sorted(dataclasses.fields(spec), key=lambda field: bool(field.kw_only))
    known = adapters(spec)
    return {field.name: field for field in fields if field.name == "transforms" or _has_schema(known[field.name])}


def is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def build(spec: type[S], node: Node, problems: Problems, ready: Mapping[str, Any] | None = None) -> S | None:
    """The description that a mapping gives, or None once `problems` says why not. `ready` replaces some entries."""
    settings, ready = settings_of(spec), ready or {}
    entries = problems.known(node, spec.tag, settings)
    values = {name: ready[name] if name in ready else _value(spec, name, entries[name], problems) for name in entries}
    missing = [name for name, field in settings.items() if is_required(field) and name not in entries]
    # An unknown key is most often the missing one, misspelt.
    if missing and len(entries) == len(node.entries):
        problems.add(node.place, f"{spec.tag} needs {' and '.join(f'`{name}`' for name in missing)}. Add it.")
    if missing or any(value is WRONG for value in values.values()):
        return None
    try:
        return spec(**values)
    except ConfigError as error:
        problems.add(node.nearest(error.key).place, str(error))
        return None


def _value(spec: type[Spec], name: str, node: Node, problems: Problems) -> Any:
    """The first reading that the setting takes: as YAML has it, as the text that was typed, or as a word."""
    readings = [node.plain(), node.plain(as_typed=True)]
    if isinstance(node.value, str) and node.value.lower() in _MEANT:
        readings.append(_MEANT[node.value.lower()])
    complaints = []
    for reading in readings:
        values, wrong = validate(spec, {name: reading})
        if isinstance(reading, bool) and not wrong and not isinstance(values[name], bool):  # it would count as 0 or 1
            wrong = {name: f"`{name}` cannot be {node.text or node.value}: it is not a flag. Give it a value."}
        if not wrong:
            return reading
        complaints.append(wrong[name])
    listed = isinstance(node.value, str) and "," in node.value
    hint = " Write a list in square brackets, and a fraction with a point." if listed else ""
    problems.add(node.place, f"{spec.tag}: {complaints[0]}{hint}")
    return WRONG


@functools.cache
def _has_schema(adapter: TypeAdapter[Any]) -> bool:
    try:
        adapter.json_schema()
    except PydanticOmit:
        return False
    return True
