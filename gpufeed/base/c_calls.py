"""What kernels need to call C libraries, and to share work among threads."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpufeed.base.pointers import from_address, helper

_I32, _I64 = ir.IntType(32), ir.IntType(64)

bytes_at, ints_at = (from_address(types.CPointer(kind)) for kind in (types.uint8, types.int32))


def record_at(fields: Any) -> Any:
    """A function for kernels that turns an address into a record with an int64 for each field of a NamedTuple."""
    return from_address(numba.from_dtype(np.dtype([(name, "i8") for name in fields._fields])))


@intrinsic
def call_for_int(typing: Any, address: Any, arguments: Any) -> Any:
    """As `pointers.call`, for a function that gives a C int."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(_I32, [value.type for value in values])
        return builder.sext(builder.call(builder.inttoptr(args[0], kind.as_pointer()), values), _I64)

    return types.int64(types.int64, arguments), generate


@intrinsic
def fetch_and_add(typing: Any, address: Any, amount: Any) -> Any:
    """Add to the int64 at `address` as one step among all threads, and give what it was before."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], _I64.as_pointer()), args[1], "monotonic")

    return types.int64(types.int64, types.int64), generate


@helper
def own_scratch(address: int, size: int) -> int:
    """This thread's part of the scratch memory that `Workspace.run_kernel` gives."""
    return address + 64 + fetch_and_add(address, size)


@intrinsic
def set_jump(typing: Any, address: Any) -> Any:
    """C's `setjmp`, with 1 KB at `address`. It gives 0, and later 1 if `jump_back` comes here.

    Between the two, no variable that is used afterwards may change, and nothing may be allocated.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_I32, [_I64]), "_setjmp")
        function.attributes.add("returns_twice")
        builder.function.attributes.add("noinline")
        return builder.sext(builder.call(function, args), _I64)

    return types.int64(types.int64), generate


@intrinsic
def jump_back(typing: Any, address: Any) -> Any:
    """C's `longjmp`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [_I64, _I32])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "_longjmp"), [args[0], _I32(1)])

    return types.void(types.int64), generate
