"""`gpufeed schema`."""

from __future__ import annotations

from gpufeed.tools.cli import common


def schema(as_json: common.Json = False, debug: common.Debug = False) -> None:
    """Print the JSON Schema of a pipeline file, for editors."""
    from gpufeed.config.schema import json_schema

    common.say_json(json_schema())
