"""What the kernels need and Numba lacks: the table's records, and explicit vectors of eight floats.

LLVM maps the vectors to whatever the processor has. Its own vectoriser cannot transpose, and gives up on short rows.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from gpufeed.backends import passes
from gpufeed.base.pointers import from_address, helper, larger, smaller

#: The addresses of the kernels that a pass needs, in the order in which they run. Most may be 0, for none.
KERNELS = np.dtype([(name, "i8") for name in ("ask_early", "extend_frame", "measure", "read", "paint", "store")])
#: What all passes of one call share. All but `capacity` are addresses. The last two belong to the pass under way.
JOB = np.dtype(
    [(name, "i8") for name in ("operations", "constants", "fills", "functions", "rows", "columns", "capacity")]
    + [("kernels", "i8"), ("allocated", "i8")]
)
PassRecord, OperationRecord, JobRecord = map(
    numba.from_dtype, (passes.flat(passes.PASS), passes.flat(passes.OPERATION), JOB)
)

_I32, _I64, _FLOATS = ir.IntType(32), ir.IntType(64), ir.VectorType(ir.FloatType(), 8)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="gpufeed.Lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


_LANES = _Lanes()


pass_at, operation_at, job_at = map(from_address, (PassRecord, OperationRecord, JobRecord))
kernels_at = from_address(numba.from_dtype(KERNELS))


@intrinsic
def bits_of(typing: Any, value: Any) -> Any:
    return types.uint32(types.float32), lambda context, builder, _, args: builder.bitcast(args[0], _I32)


@intrinsic
def floor(typing: Any, value: Any) -> Any:
    return types.float32(types.float32), lambda context, builder, _, args: _llvm(builder, "floor.f32", *args)


@intrinsic
def nearest(typing: Any, value: Any) -> Any:
    """Ties go to the even number."""
    return types.float32(types.float32), lambda context, builder, _, args: _llvm(builder, "rint.f32", *args)


@helper
def clamp(value: Any, low: Any, high: Any) -> Any:
    """A NaN stays."""
    return smaller(larger(value, low), high)


def _llvm(builder: Any, name: str, *values: Any) -> Any:
    kind = ir.FunctionType(values[0].type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), values)


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(order)), order))


def _vector_at(context: Any, builder: Any, kind: Any, pointer: Any, at: Any, count: int = 8) -> Any:
    return builder.bitcast(
        builder.gep(pointer, [at]), ir.VectorType(context.get_data_type(kind.dtype), count).as_pointer()
    )


def _widened(builder: Any, values: Any, kind: Any) -> Any:
    """Bytes become floats, and all else stays."""
    return (
        builder.sitofp(builder.zext(values, ir.VectorType(_I32, 8)), _FLOATS) if kind.dtype == types.uint8 else values
    )


def _eight_bit(builder: Any, values: Any) -> Any:
    values = builder.fadd(values, _FLOATS([0.5] * 8))
    for comparison, bound in ((">", _FLOATS([0.0] * 8)), ("<", _FLOATS([255.0] * 8))):
        values = builder.select(builder.fcmp_ordered(comparison, values, bound), values, bound)
    return builder.fptosi(values, ir.VectorType(_I32, 8))


@intrinsic
def zeros(typing: Any) -> Any:
    return _LANES(), lambda *_: _FLOATS([0.0] * 8)


def _load(context: Any, builder: Any, kind: Any, pointer: Any, at: Any) -> Any:
    return _widened(builder, builder.load(_vector_at(context, builder, kind, pointer, at), align=1), kind)


def _store(context: Any, builder: Any, kind: Any, pointer: Any, at: Any, values: Any) -> None:
    if kind.dtype == types.uint8:
        values = builder.trunc(_eight_bit(builder, values), ir.VectorType(ir.IntType(8), 8))
    builder.store(values, _vector_at(context, builder, kind, pointer, at), align=1)


@intrinsic
def load(typing: Any, pointer: Any, at: Any) -> Any:
    """Eight bytes or floats."""
    return _LANES(pointer, types.int64), lambda context, builder, _, args: _load(context, builder, pointer, *args)


@intrinsic
def store(typing: Any, pointer: Any, at: Any, lanes: Any) -> Any:
    """As floats, or rounded to bytes."""
    signature = types.void(pointer, types.int64, _LANES)
    return signature, lambda context, builder, _, args: _store(context, builder, pointer, *args)


@intrinsic
def store_past_caches(typing: Any, pointer: Any, at: Any, lanes: Any) -> Any:
    """Eight floats, to a multiple of 32 bytes. Other threads are sure to see them only after `fence`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = builder.store(args[2], _vector_at(context, builder, pointer, *args[:2]), align=32)
        stored.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    return types.void(pointer, types.int64, _LANES), generate


@intrinsic
def fence(typing: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> Any:
        builder.fence("seq_cst")

    return types.void(), generate


@intrinsic
def prefetch(typing: Any, pointer: Any, at: Any) -> Any:
    """Ask for memory that will soon be read. It reads nothing, so any address will do."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(2), _I32(1)])

    return types.void(pointer, types.int64), generate


@intrinsic
def rounded(typing: Any, lanes: Any, wanted: Any) -> Any:
    """To whole numbers from 0 to 255, if that is `wanted`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[1], builder.sitofp(_eight_bit(builder, args[0]), _FLOATS), args[0])

    return _LANES(_LANES, types.boolean), generate


def _plus_times(context: Any, builder: Any, kind: Any, total: Any, weight: Any, pointer: Any, at: Any) -> Any:
    single = builder.insert_element(_FLOATS(ir.Undefined), weight, _I32(0))
    lanes = _load(context, builder, kind, pointer, at)
    return _llvm(builder, "fmuladd.v8f32", _shuffle(builder, single, single, [0] * 8), lanes, total)


@intrinsic
def plus_times(typing: Any, total: Any, weight: Any, pointer: Any, at: Any) -> Any:
    """total + weight * the eight values at `at`."""
    signature = _LANES(_LANES, types.float32, pointer, types.int64)
    return signature, lambda context, builder, _, args: _plus_times(context, builder, pointer, *args)


@intrinsic
def plus_tap(typing: Any, total: Any, weight: Any, pointer: Any, at: Any, careful: Any) -> Any:
    """Like `plus_times`. If it is `careful`, a weight of zero adds nothing even where it meets a NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        unused = builder.and_(args[4], builder.fcmp_ordered("==", args[1], args[1].type(0)))
        return builder.select(unused, args[0], _plus_times(context, builder, pointer, *args[:4]))

    return _LANES(_LANES, types.float32, pointer, types.int64, types.boolean), generate


#: Three rounds of shuffles turn rows into columns: how far apart the partners are, and what each pair gives.
_TRANSPOSING = [
    (1, [0, 8, 2, 10, 4, 12, 6, 14], [1, 9, 3, 11, 5, 13, 7, 15]),
    (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
    (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
]


@intrinsic
def transpose(typing: Any, target: Any, apart: Any, source: Any, starts: Any) -> Any:
    """Take eight values from each of the eight `starts`, a tuple, and store their columns as rows that lie `apart`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [_load(context, builder, source, args[2], at) for at in cgutils.unpack_tuple(builder, args[3])]
        for distance, low, high in _TRANSPOSING:
            for first in (place for place in range(8) if not place & distance):
                pair = values[first], values[first + distance]
                values[first], values[first + distance] = _shuffle(builder, *pair, low), _shuffle(builder, *pair, high)
        for number, column in enumerate(values):
            _store(context, builder, target, args[0], builder.mul(args[1], _I64(number)), column)

    return types.void(target, types.int64, source, types.UniTuple(types.int64, 8)), generate


@intrinsic(prefer_literal=True)
def copy_eight(typing: Any, target: Any, to: Any, source: Any, at: Any, stride: Any) -> Any:
    """Copy the values at `at`, `at + stride` and so on. `stride` is a constant. Nothing beyond the eight is read."""
    if not isinstance(stride, types.IntegerLiteral):
        return None
    places = [place * stride.literal_value for place in range(8)]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start, count = builder.add(args[3], _I64(min(places))), max(places) - min(places) + 1
        run = builder.load(_vector_at(context, builder, source, args[2], start, count), align=1)
        values = _widened(builder, _shuffle(builder, run, run, [place - min(places) for place in places]), source)
        builder.store(values, _vector_at(context, builder, target, *args[:2]), align=1)

    return types.void(target, types.int64, source, types.int64, stride), generate
