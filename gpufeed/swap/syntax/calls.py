"""Tell which pattern a called function has, by its identity and not by how it is spelt."""

from __future__ import annotations

import sys
import types
from typing import Any

from gpufeed.swap.inspecting import origin
from gpufeed.swap.pure.openers import is_rgb_loader
from gpufeed.swap.syntax import arrays, images

_FULL_NAMES: dict[str, list[str]] = {}
for _name in {**arrays.PATTERNS, **images.PATTERNS, **images.OPENERS}:
    _FULL_NAMES.setdefault(_name.rpartition(".")[2], []).append(_name)


def pattern_name(function: Any) -> str | None:
    if is_rgb_loader(function):
        return "rgb_loader"
    dispatcher = type(function).__module__ == "numpy"
    if not dispatcher and not isinstance(function, types.FunctionType | types.BuiltinFunctionType | type):
        return None
    for name in _FULL_NAMES.get(getattr(function, "__name__", ""), ()):
        module, _, short = name.rpartition(".")
        # Some packages replace Image.open or cv2.imread with a function of their own.
        patched = origin(function) and origin(function).partition(".")[0] != module.partition(".")[0]
        if getattr(sys.modules.get(module), short, None) is function and not patched:
            return name
    return None
