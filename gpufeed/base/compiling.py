"""Compile a function with Numba when it is first needed, in one process for all, and keep it on disk."""

from __future__ import annotations

import functools
import types
import zlib
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler import Compiler

from gpufeed.base import numba_pipeline, pointers
from gpufeed.base.turns import COMPILING, compiling_alone, say_once, turn_among_processes
from gpufeed.errors import warn_once

#: No kernel takes this long, so a process that keeps its turn longer has been suspended.
_PATIENCE_S = 60


@functools.cache
def compiled(function: Any, arguments: tuple[Any, ...], sources: tuple[Path, ...]) -> Any:
    """`function` as a C function that takes `arguments` and gives an int64. Its `address` is what callers need.

    `sources` are the files of all that it uses, as Numba only notices a change in the function's own. It may be a
    closure over helpers and plain values. `numba_pipeline` says what it may do.
    """
    with compiling_alone():
        return _load_or_compile(function, arguments, sources)


@functools.cache  # for the threads that asked while the first was compiling
def _load_or_compile(function: Any, arguments: tuple[Any, ...], sources: tuple[Path, ...]) -> Any:
    own = _named_variant(function, arguments, sources)
    build = functools.partial(numba_pipeline.c_function, own, numba.int64(*arguments))
    try:
        try:
            return build(_Refusing, cache=True)
        except _NotKept:
            with turn_among_processes(Path(FunctionCache(own).cache_path, "gpufeed.lock"), _PATIENCE_S):
                return build(_Announcing, cache=True)
    except (OSError, RuntimeError) as error:
        warn_once(f"Compiled kernels cannot be kept ({type(error).__name__}). Point NUMBA_CACHE_DIR at a folder.")
        return build(_Announcing, cache=False)


class _NotKept(Exception):
    pass


class _Refusing(Compiler):
    """Numba makes a compiler only for a function that it has not found on disk."""

    def __init__(self, *arguments: Any) -> None:
        raise _NotKept


class _Announcing(numba_pipeline.KernelCompiler):
    def __init__(self, *arguments: Any) -> None:
        say_once(COMPILING)
        super().__init__(*arguments)


def _named_variant(function: Any, arguments: tuple[Any, ...], sources: tuple[Path, ...]) -> Any:
    """A copy with a name, and so a file, for this variant alone. Numba can mix up those that share a file."""
    own = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    enclosed = [getattr(cell.cell_contents, "__name__", cell.cell_contents) for cell in function.__closure__ or ()]
    pointed = [kind.dtype for kind in arguments if isinstance(kind, numba.types.CPointer)]
    own.__qualname__ = "_".join(map(str, [function.__name__, *enclosed, *pointed, _fingerprint(sources)]))
    return own


@functools.cache
def _fingerprint(sources: tuple[Path, ...]) -> str:
    files = (*sources, Path(pointers.__file__), Path(numba_pipeline.__file__))
    return f"{zlib.crc32(b''.join(file.read_bytes() for file in files)):08x}"
