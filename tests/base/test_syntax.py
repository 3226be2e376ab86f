"""Parsing is safe beside another thread that parses."""

import ast
import gc

from gpufeed.base import syntax


def test_no_finalizer_runs_while_a_tree_is_built():
    """A finalizer is where another thread gets its turn. This one parses by itself, as that thread would."""

    def parse_too(phase, info):
        ast.parse("x")

    text = "x = [[[[1, 2]]]]\n" * 500
    gc.callbacks.append(parse_too)
    try:
        tree = syntax.parse(text)
    finally:
        gc.callbacks.remove(parse_too)
    assert ast.dump(tree) == ast.dump(ast.parse(text))
    assert gc.isenabled()
