"""What compiled kernels need and Numba lacks: raw pointers, and calls by address."""

from __future__ import annotations

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpufeed.base.numba_pipeline import helper as helper
from gpufeed.base.numba_pipeline import unrolled as unrolled

_I64 = ir.IntType(64)


def from_address(kind: Any) -> Any:
    """A function for kernels that turns an address into a pointer or a record of this type."""

    @intrinsic
    def cast(typing: Any, address: Any) -> Any:
        return kind(types.int64), lambda context, builder, _, args: builder.inttoptr(
            args[0], context.get_value_type(kind)
        )

    return cast


floats_at, doubles_at, longs_at = (
    from_address(types.CPointer(kind)) for kind in (types.float32, types.float64, types.int64)
)


@intrinsic
def like(typing: Any, pointer: Any, address: Any) -> Any:
    """A pointer of the same type to `address`."""
    return pointer(pointer, types.int64), lambda context, builder, _, args: builder.inttoptr(args[1], args[0].type)


@intrinsic
def shifted(typing: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


@intrinsic
def bytes_of(typing: Any, pointer: Any) -> Any:
    """The size of what it points to."""
    return types.int64(pointer), lambda *_: _I64(pointer.dtype.bitwidth // 8)


@intrinsic
def call(typing: Any, address: Any, arguments: Any) -> Any:
    """Call a kernel with a tuple of pointers, records and int64s. It gives 1, or 0 if it has raised."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(_I64, [value.type for value in values])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.int64(types.int64, arguments), generate


def _choosing(comparison: Any) -> Any:
    @intrinsic
    def choose(typing: Any, first: Any, second: Any) -> Any:
        kind = typing.unify_types(first, second)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            compare = context.get_function(comparison, types.boolean(kind, kind))
            return builder.select(compare(builder, args[::-1]), args[1], args[0])

        return kind(kind, kind), generate

    return choose


#: `min` and `max` of two numbers. Numba would compile a function for each pair of types that those are given.
smaller, larger = _choosing(operator.lt), _choosing(operator.gt)


@intrinsic
def set_bytes(typing: Any, pointer: Any, count: Any, byte: Any) -> Any:
    """Set each byte of `count` values."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cgutils.memset(builder, args[0], builder.mul(args[1], _I64(pointer.dtype.bitwidth // 8)), args[2])

    return types.void(pointer, types.int64, types.uint8), generate


#: The address of some bytes, or 0, and giving them back. They need no GIL, and unlike `np.empty` nothing is compiled.
malloc = types.ExternalFunction("PyMem_RawMalloc", types.intp(types.intp))
free = types.ExternalFunction("PyMem_RawFree", types.void(types.intp))
