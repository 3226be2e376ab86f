"""How kernels find the numbers in the table."""

from __future__ import annotations

import triton
import triton.language as tl

from gpufeed.backends import passes

_PLACES = {
    kind: {name: offset // dtype.itemsize for name, (dtype, offset, *_) in (passes.flat(layout).fields or {}).items()}
    for kind, layout in {"pass": passes.PASS, "operation": passes.OPERATION}.items()
}
_CODES = {
    f"{kind.__name__}.{member.name}": member.value
    for kind in (passes.Reader, passes.Filter, passes.Edge, passes.Border, passes.Operation, passes.Measure)
    for member in kind
}
#: Kernels take it as an argument, because Triton's cache would not notice a change in the table's layout.
LAYOUT = repr((_PLACES, _CODES))
#: The int32s in one record.
PASS_WORDS, OPERATION_WORDS = (tl.constexpr(layout.itemsize // 4) for layout in (passes.PASS, passes.OPERATION))


@triton.constexpr_function
def at(name: str) -> int:
    """The place of a pass's field, counted in numbers of the field's own size."""
    return _PLACES["pass"][name]


@triton.constexpr_function
def in_operation(name: str) -> int:
    return _PLACES["operation"][name]


@triton.constexpr_function
def code(name: str) -> int:
    """The number of a member of one of the table's enums, such as "Reader.WARP"."""
    return _CODES[name]
