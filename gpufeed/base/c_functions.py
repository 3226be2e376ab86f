"""Find the functions that run without the GIL: those of C libraries, and our own compiled kernels.

Each gives None on a system that lacks what is asked for. The caller then takes a plain way to the same result.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from gpufeed.base.turns import compiling_alone
from gpufeed.errors import warn_once


@functools.cache
def addresses(module: str | None, *names: str) -> list[int] | None:
    """Of C functions in an extension module or in a library that it links to. Without a module, of the system's."""
    if os.name != "posix" or sys.maxsize < 2**63 - 1:
        return None
    try:
        library = ctypes.CDLL(module and importlib.import_module(module).__file__)
        return [address_of(getattr(library, name)) for name in names]
    except (ImportError, OSError, AttributeError):
        return None


def address_of(function: Any) -> int:
    """Where a function of ctypes lies, for a kernel to call it."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def kernel(module: str, name: str) -> Callable[..., int] | None:
    """A function of a module of kernels, compiled. It takes and gives int64s, and lets go of the GIL while it runs."""
    try:
        with compiling_alone():
            import numba

            from gpufeed.base.compiling import compiled

            kernels = importlib.import_module(module)
        if numba.config.DISABLE_JIT:
            return None
        count = getattr(kernels, name).__code__.co_argcount
        address = compiled(getattr(kernels, name), (numba.int64,) * count, kernels.SOURCES).address
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        warn_once(f"Files are read and decoded one by one, which is slower, as Numba does not work here ({cause}).")
        return None
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + count))(address)
