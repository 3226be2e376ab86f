"""Parse Python's syntax on any thread."""

from __future__ import annotations

import ast
import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from gpufeed.base.process import process


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """For calls that turn a syntax tree into objects or back.

    Python 3.11 counts their depth in one variable for all threads, and raises SystemError if another thread gets a turn
    meanwhile and parses too. It can only get one while the garbage collector runs a finalizer.
    """
    with process.setting_up:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def parse(text: str) -> ast.Module:
    with uninterrupted():
        return ast.parse(text)


def literal_eval(text: str) -> Any:
    with uninterrupted():
        return ast.literal_eval(text)
