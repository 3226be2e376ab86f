"""Tell whether spawned workers can start. Unlike forked ones, they run the script again and unpickle the dataset."""

from __future__ import annotations

import ast
import contextlib
import linecache
import multiprocessing
import pickle
import re
import sys
import threading
import traceback
import types
from typing import Any

import torch
from torch.utils import data

from gpufeed.base import syntax

_GUARD = re.compile("__name__|process")


def cannot_start_workers(loader: data.DataLoader[Any]) -> bool:
    """Whether the loader's workers would be spawned, and would fail to start."""
    context = loader.multiprocessing_context
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    if not loader.num_workers or (method or multiprocessing.get_all_start_methods()[0]) == "fork":
        return False
    return _is_unguarded() or not _is_importable(loader.dataset)


def _is_unguarded() -> bool:
    """Whether this call comes from outside the script's `__main__` guard, so that a worker would repeat it."""
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    if file is None or getattr(main.__spec__, "name", "").rpartition(".")[2] == "__main__":  # these do not run again
        return False
    stack = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
    lines = [line for frame, line in stack if frame.f_globals is vars(main) and frame.f_code.co_filename == file]
    with contextlib.suppress(SyntaxError, ValueError):
        tree = syntax.parse("".join(linecache.getlines(file)))
        tests = [node for node in ast.walk(tree) if isinstance(node, ast.If) and _GUARD.search(ast.unparse(node.test))]
        guarded = any(test.lineno <= line <= (test.end_lineno or 0) for test in tests for line in lines)
        return bool(lines and tree.body) and not guarded
    return False


class _ImportChecker(pickle.Pickler):
    """A pickler that only looks for what a spawned worker could not import, and raises `_NotImportable` there.

    That is a lambda, or a class or function that was defined inside a function or in a notebook.
    """

    def __init__(self) -> None:
        super().__init__(types.SimpleNamespace(write=len), 5, buffer_callback=lambda buffer: False)
        self._has_script = hasattr(sys.modules["__main__"], "__file__")

    def reducer_override(self, thing: Any) -> Any:
        named = issubclass(type(thing), type | types.FunctionType)
        if named and ("<" in thing.__qualname__ or (thing.__module__ == "__main__" and not self._has_script)):
            raise _NotImportable
        return (str, ()) if issubclass(type(thing), torch.Tensor) else NotImplemented


class _NotImportable(Exception):
    """A spawned worker could not import one of the dataset's classes or functions."""

    pass


def _is_importable(dataset: Any) -> bool:
    """Whether a worker finds all its classes and functions by name. Some objects pickle only as a worker starts."""
    try:
        _ImportChecker().dump(dataset)
    except Exception as error:
        return not isinstance(error, _NotImportable)
    return True
