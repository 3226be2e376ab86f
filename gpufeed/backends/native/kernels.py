"""Compile each kernel when it is first needed, and keep it on disk. Kernels call each other by address."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

from gpufeed.backends import passes
from gpufeed.backends.native import driver, operations, readers, resample, stores, warps
from gpufeed.backends.native.machine import JobRecord, OperationRecord, PassRecord
from gpufeed.backends.passes import Border, Edge, Measure, Operation, Reader
from gpufeed.base.compiling import compiled
from gpufeed.base.pointers import doubles_at, floats_at

_INT = numba.int64
_SOURCES = (Path(passes.__file__), *sorted(Path(__file__).parent.glob("*.py")))
_READERS = {
    Reader.COPY: readers.copy,
    Reader.PICK: readers.copy,
    Reader.RESAMPLE: resample.resample,
    Reader.WARP: warps.nearest_pixels,
    Reader.FILTER: readers.filtering(np.float32, floats_at),
    Reader.EXACT_FILTER: readers.filtering(np.float64, doubles_at),
    Reader.SHARPEN: readers.sharpen,
    Reader.MIX: readers.mix,
}
_HALF_FLOATS = {torch.float16: stores.float16_bits, torch.bfloat16: stores.bfloat16_bits}


def _pointer(dtype: torch.dtype) -> Any:
    name = "uint16" if dtype in _HALF_FLOATS else str(dtype).removeprefix("torch.")
    return numba.types.CPointer(getattr(numba, name))


def _strip(reads: int) -> Any:
    return _pointer(torch.float32 if passes.DTYPES[reads] == torch.uint8 else passes.DTYPES[reads])


def _address(function: Any, *arguments: Any) -> int:
    return compiled(function, arguments, _SOURCES).address


@functools.cache
def entry() -> Callable[..., int]:
    """`driver.run_passes`. ctypes lets go of the GIL for the call."""
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(_address(driver.run_passes, *[_INT] * 5))


@functools.cache
def for_pass(
    measure: int, reader: int, mode: int, border: int, reads: int, writes: int, interleaved: int, large: int
) -> list[int]:
    """The addresses of `machine.KERNELS`. A `large` pass writes planes of floats to a batch that no cache holds."""
    given, strip, target = _pointer(passes.DTYPES[reads]), _strip(reads), passes.DTYPES[writes]
    read = (
        warps.interpolating(Edge(mode)) if reader == Reader.WARP and mode != Edge.NEAREST else _READERS[Reader(reader)]
    )
    measuring = getattr(operations, f"measure_{Measure(measure).name.lower()}", None)
    store = stores.large_planes if large else stores.interleaved if interleaved else stores.planes
    if target in _HALF_FLOATS:
        store = stores.with_half_floats(_HALF_FLOATS[target], store)
    return [
        _address(driver.ask_early, PassRecord, JobRecord) if reader == Reader.COPY else 0,
        _address(driver.extend_frame, PassRecord, JobRecord) if border else 0,
        _address(measuring, PassRecord, given, JobRecord) if measure else 0,
        _address(read, PassRecord, given, strip, JobRecord),
        _address(driver.paint, PassRecord, strip, JobRecord, _INT, _INT) if border == Border.CONSTANT else 0,
        _address(store, PassRecord, strip, _pointer(target), JobRecord, _INT, _INT),
    ]


@functools.cache
def for_operation(code: int, reads: int) -> int:
    function = getattr(operations, Operation(code).name.lower())
    return _address(function, OperationRecord, _strip(reads), PassRecord, JobRecord, _INT, _INT)
