"""Carry the swap into new Python processes, through their environment."""

from __future__ import annotations

import json
import os
import sys
from typing import Literal, NamedTuple

#: startup/sitecustomize.py reads it.
_VARIABLE = "GPUFEED_PATCH"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class Options(NamedTuple):
    device: str | int | None = None
    cache: bool | Literal["disk"] = False
    #: Each process prints a line for each of its loaders when it ends.
    reports: bool = False
    #: The process is the script's own, so it also says if it had no loader.
    expects_loaders: bool = False


def variables(options: Options) -> dict[str, str]:
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != _STARTUP]
    return {
        _VARIABLE: json.dumps({"prefix": sys.prefix, "options": options._asdict()}),
        "PYTHONPATH": os.pathsep.join([_STARTUP, *(paths if any(paths) else ())]),
    }
