"""Calls from one kernel to a compiled variant of another, by address.

A driver that chains passes this way needs no variants of its own, and compiles no pass again.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic


@intrinsic  # type: ignore[untyped-decorator]
def call(typing: Any, address: Any, *operands: Any) -> Any:
    """In a kernel, run the variant at a `Kernel.address` and return its int, or raise what it does.

    The operands are the callee's, less those annotated `Constant`. Nothing checks them, so an int
    is no float here. `Values` of any dtype, None and an address stand in for each other.
    """
    kinds = [types.intp if isinstance(kind, types.Integer) else kind for kind in operands]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, packed = values
        arguments = [builder.extract_value(packed, index) for index in range(len(kinds))]
        return emit_call(context, builder, address, kinds, arguments)

    return types.intp(types.intp, types.StarArgTuple.from_types(kinds)), emit


def emit_call(context: Any, builder: Any, address: Any, kinds: list[Any], arguments: Any) -> Any:
    convention = context.call_conv
    callee = builder.inttoptr(address, convention.get_function_type(types.intp, kinds).as_pointer())
    status, result = convention.call_function(builder, callee, types.intp, kinds, arguments)
    with builder.if_then(status.is_error, likely=False):
        convention.return_status_propagate(builder, status)
    return result
