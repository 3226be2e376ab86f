"""Compile each kernel when it is first needed, and keep it on disk. Kernels call each other by address."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch

from gpufeed.backends import passes
from gpufeed.backends.native import driver, operations, readers, resample, warps
from gpufeed.backends.native.machine import JobRecord, OperationRecord, PassRecord
from gpufeed.backends.passes import Edge, Measure, Operation, Reader
from gpufeed.base.compiling import compiled

_INT = numba.int64
_SOURCES = (Path(passes.__file__), *sorted(Path(__file__).parent.glob("*.py")))
_READERS = {
    Reader.COPY: readers.copy,
    Reader.PICK: readers.copy,
    Reader.RESAMPLE: resample.resample,
    Reader.WARP: warps.interpolated,
    Reader.FILTER: readers.filtered,
    Reader.SHARPEN: readers.sharpen,
    Reader.MIX: readers.mix,
}
_STORES = {torch.float16: driver.store_float16, torch.bfloat16: driver.store_bfloat16}


def _pointer(dtype: torch.dtype) -> Any:
    return numba.types.CPointer(getattr(numba, "uint16" if dtype in _STORES else str(dtype).removeprefix("torch.")))


def _strip(reads: int) -> Any:
    return _pointer(torch.float32 if passes.DTYPES[reads] == torch.uint8 else passes.DTYPES[reads])


def _compiled(function: Any, *arguments: Any) -> Any:
    return compiled(function, arguments, _SOURCES)


@functools.cache
def entry() -> Callable[..., int]:
    """`driver.run_passes`. ctypes lets go of the GIL for the call."""
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(_compiled(driver.run_passes, *[_INT] * 5).address)


@functools.cache
def for_pass(measure: int, reader: int, mode: int, reads: int, writes: int) -> list[int]:
    """The addresses of the kernels that measure, read, finish and store."""
    source, target = passes.DTYPES[reads], passes.DTYPES[writes]
    given, strip = _pointer(source), _strip(reads)
    read = warps.nearest_pixels if (reader, mode) == (Reader.WARP, Edge.NEAREST) else _READERS[Reader(reader)]
    measuring = getattr(operations, f"measure_{Measure(measure).name.lower()}", None)
    return [
        _compiled(measuring, PassRecord, given, JobRecord).address if measure else 0,
        _compiled(read, PassRecord, given, strip, JobRecord).address,
        _compiled(driver.finish, PassRecord, strip, JobRecord, _INT, _INT).address,
        _compiled(
            _STORES.get(target, driver.store), PassRecord, strip, _pointer(target), JobRecord, _INT, _INT
        ).address,
    ]


@functools.cache
def for_large_batch() -> int:
    floats = _pointer(torch.float32)
    return _compiled(driver.store_large, PassRecord, floats, floats, JobRecord, _INT, _INT).address


@functools.cache
def for_operation(code: int, reads: int) -> int:
    function = getattr(operations, Operation(code).name.lower())
    return _compiled(function, OperationRecord, _strip(reads), PassRecord, JobRecord, _INT, _INT).address
