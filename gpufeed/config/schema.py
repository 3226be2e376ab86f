"""The JSON Schema of a pipeline file, from the classes that validate it."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

from gpufeed.base.spec import Spec, adapters
from gpufeed.config.document import VERSION
from gpufeed.config.loader_keys import LoaderKeys
from gpufeed.config.source import SOURCES
from gpufeed.config.specs import is_required, settings_of
from gpufeed.config.steps import TRANSFORMS
from gpufeed.recipes.output import Output
from gpufeed.sources.splitting.splits import Holdout

Schema = dict[str, Any]

_STEPS = {"$ref": "#/$defs/transforms"}
#: The settings that hold steps.
_OF_STEPS: dict[str, Schema] = {"transforms": _STEPS, "views": {"type": "array", "minItems": 1, "items": _STEPS}}
#: The arguments that a step needs unless it has a `field` to fit them on.
_UNLESS_FITTED = {"normalize": ["mean", "std"]}


def json_schema() -> Schema:
    shared: Schema = {}
    # A split gives only what differs, so a source has to be complete only in a file without splits.
    sources = [_mapping(spec, shared, type={"const": tag}) for tag, spec in SOURCES.items()]
    complete = [{"properties": {"type": {"const": tag}}, "required": _required(spec)} for tag, spec in SOURCES.items()]
    shared["source"] = {"type": "object", "properties": {"type": {"enum": list(SOURCES)}}, "anyOf": sources}
    shared["transforms"] = {"type": ["array", "null"], "items": _step(shared)}
    shared["loader"] = _mapping(LoaderKeys, shared)
    shared["output"] = _mapping(Output, shared)
    sections = {name: {"$ref": f"#/$defs/{name}"} for name in ("source", "transforms", "loader", "output")}
    split = _mapping(Holdout, shared, **sections)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "gpufeed pipeline",
        "type": "object",
        "properties": {
            "version": {"const": VERSION},
            **sections,
            "splits": {"type": ["object", "null"], "additionalProperties": split},
        },
        "required": ["version"],
        "additionalProperties": False,
        "if": {"required": ["splits"]},
        "else": {"required": ["source"], "properties": {"source": {"required": ["type"], "anyOf": complete}}},
        "$defs": shared,
    }


def _step(shared: Schema) -> Schema:
    bare, named = [], {}
    for tag, spec in TRANSFORMS.items():
        arguments = _mapping(spec, shared)
        first = next(iter(arguments["properties"].values()))
        if required := _required(spec) or _UNLESS_FITTED.get(tag, []):
            either = [{"required": required}, *[{"required": ["field"]}] * (tag in _UNLESS_FITTED)]
            arguments |= {"type": "object", **(either[0] if len(either) == 1 else {"anyOf": either})}
        else:
            bare += [tag, spec.__name__]
        shared[tag] = {"description": arguments["description"], "anyOf": [arguments, first][: 1 + (len(required) < 2)]}
        named[tag] = named[spec.__name__] = {"$ref": f"#/$defs/{tag}"}
    one = {"type": "object", "properties": named, "additionalProperties": False, "minProperties": 1, "maxProperties": 1}
    return {"anyOf": [{"enum": bare}, one]}


def _mapping(spec: type[Spec], shared: Schema, **more: Schema) -> Schema:
    properties = dict(more)
    for name, field in settings_of(spec).items():
        own = dict(_OF_STEPS[name]) if name in _OF_STEPS else adapters(spec)[name].json_schema()
        shared.update(own.pop("$defs", {}))
        if field.default is not dataclasses.MISSING:
            own["default"] = list(field.default) if isinstance(field.default, tuple) else field.default
        properties[name] = own
    return {
        "description": " ".join((inspect.getdoc(spec) or "").partition("\n\n")[0].split()),
        "type": ["object", "null"],
        "properties": properties,
        "additionalProperties": False,
    }


def _required(spec: type[Spec]) -> list[str]:
    return [name for name, field in settings_of(spec).items() if is_required(field)]
