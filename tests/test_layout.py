"""Imports point down, and what has one home stays there."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "gpufeed"
#: The commands and pipeline files build loaders, so they stand above the entry points. Any module may raise errors.
LAYERS = [
    *("__main__", "tools", "config", "loader", "pipeline", "runtime", "planning", "swap", "recipes", "order"),
    *("sources", "columns", "memory", "decoders", "backends", "transforms", "primitives", "io", "base"),
]
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def imported_parts(path):
    for node in ast.walk(ast.parse((PACKAGE / path).read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("gpufeed."))


def test_every_module_is_in_a_layer():
    assert {path.parts[0].removesuffix(".py") for path in MODULES} == {*LAYERS, "__init__", "errors"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    allowed = {*LAYERS[LAYERS.index(layer) :], "errors", "__version__"}
    paths = [path for path in MODULES if path.parts[0].removesuffix(".py") == layer]
    assert [(str(path), part) for path in paths for part in imported_parts(path) if part not in allowed] == []


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (r"register_at_fork|getpid\(\) *[!=]=|[!=]= *os\.getpid", {"base/process.py"}),
        (r"torch\.[\w.]*\b_[A-Za-z]|\._shutdown", {"base/private.py"}),
        (r"(from|import) nvidia", {"decoders/dali/graph.py"}),
    ],
)
def test_it_has_one_home(pattern, homes):
    code = {path: re.sub(r'f?"[^"\n]*"', "", (PACKAGE / path).read_text("utf-8")) for path in MODULES}
    assert {path.as_posix() for path in MODULES if re.search(pattern, code[path])} == homes
