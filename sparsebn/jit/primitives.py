"""How a few lines of LLVM become something that kernels can call.

Unlike an overload, a primitive does not go through a compiler pipeline of its own, which keeps
the first call short.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from sparsebn.jit.formats import I32, LANES

BYTE_POINTER = ir.IntType(8).as_pointer()
INT32, WORD = ir.IntType(32), ir.IntType(64)

DEFINITIONS: dict[Any, list[tuple[Any, ...]]] = {}
"""What `define` was told about each name, for the keys of the kernel cache."""


class Site:
    """The place in an LLVM function where a primitive is being emitted."""

    def __init__(self, context: Any, builder: Any, signature: Any) -> None:
        self.context, self.builder = context, builder
        self.types, self.result = signature.args, signature.return_type

    def call(self, name: str, result: Any, *operands: Any) -> Any:
        return call(self.builder, name, result, *operands)

    def splat(self, scalar: Any) -> Any:
        blank = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
        first = self.builder.insert_element(blank, scalar, INT32(0))
        return self.builder.shuffle_vector(first, blank, ir.Constant(I32, None))

    def halves(self, vector: Any) -> tuple[Any, Any]:
        half = vector.type.count // 2
        low, high = (ir.VectorType(INT32, half)([*range(at, at + half)]) for at in (0, half))
        shuffle = self.builder.shuffle_vector
        return shuffle(vector, vector, low), shuffle(vector, vector, high)

    def mask(self, lanes: Any) -> Any:
        """True in the first `lanes` lanes."""
        limit = self.builder.trunc(self.call("llvm.smin.i64", WORD, lanes, WORD(LANES)), INT32)
        return self.builder.icmp_signed("<", I32(list(range(LANES))), self.splat(limit))


def primitive(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `emit(site, *operands)` callable from kernels as `emit(*operands)`.

    `result` maps the operands' types to the result's.
    """

    def declare(emit: Callable[..., Any]) -> Callable[..., Any]:
        define(emit, result, emit, (types.VarArg(types.Any),))
        return emit

    return declare


def define(
    name: Any, result: Callable[..., Any], emit: Callable[..., Any], *patterns: tuple[Any, ...]
) -> None:
    """Give `name`, a function or an operator, a meaning for operands that fit a pattern."""
    DEFINITIONS.setdefault(name, []).append((result, emit, patterns))

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        value = emit(Site(context, builder, signature), *operands)
        return context.get_dummy_value() if value is None else value

    type_callable(name)(lambda context: result)
    for pattern in patterns:
        lower_builtin(name, *pattern)(lower)


def call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Call an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def suffix(kind: Any) -> str:
    """How an intrinsic's name spells a vector type."""
    return f"v{LANES}{kind.element.intrinsic_name}"
