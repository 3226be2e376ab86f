"""Compile a function with Numba when it is first needed, and keep it on disk."""

from __future__ import annotations

import functools
import types
import zlib
from pathlib import Path
from typing import Any

import numba

from gpufeed.base import pointers
from gpufeed.base.process import process
from gpufeed.base.progress import activity
from gpufeed.errors import warn_once


@functools.cache
def compiled(function: Any, arguments: tuple[Any, ...], sources: tuple[Path, ...]) -> Any:
    """`function` as a C function that takes `arguments` and gives an int64. Its `address` is what callers need.

    `sources` are the files of all that it uses, as Numba only notices a change in the function's own.
    """
    # Each variant gets a name, and so a file, of its own: processes that add to one file at once can mix them up.
    own = types.FunctionType(function.__code__, function.__globals__)
    pointed = "_".join(str(kind.dtype) for kind in arguments if isinstance(kind, numba.types.CPointer))
    own.__qualname__ = f"{function.__name__}_{pointed}_{_fingerprint(sources)}"
    build = functools.partial(numba.cfunc, numba.int64(*arguments), error_model="numpy")
    with process.compiling, activity(f"gpufeed compiles its {function.__name__} kernel, once for this machine"):
        try:
            return build(cache=True)(own)
        except (OSError, RuntimeError) as error:
            warn_once(f"Compiled kernels cannot be kept ({type(error).__name__}). Point NUMBA_CACHE_DIR at a folder.")
            return build()(own)


@functools.cache
def _fingerprint(sources: tuple[Path, ...]) -> str:
    files = (*sources, Path(pointers.__file__))
    return f"{zlib.crc32(b''.join(file.read_bytes() for file in files)):08x}"
