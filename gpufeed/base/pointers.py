"""What compiled kernels need and Numba lacks: raw pointers, and calls by address."""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

#: Helpers are compiled into the kernels that call them.
helper = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)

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
