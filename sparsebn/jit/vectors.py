"""A 16-lane vector for Numba, so that one kernel serves every dtype and instruction set.

A vector is float32 or float64. Mixing the two gives float64, and a number takes the vector's
dtype. Operators work lane by lane, and comparisons give masks, as in NumPy.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from sparsebn.jit.formats import F32, F64, LANES, resize
from sparsebn.jit.primitives import INT32, WORD, Site, define, primitive, suffix

Vector = Any
Mask = Any


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lane: str) -> None:
        super().__init__(f"Vector_{lane}")


NARROW, WIDE, MASK = map(VectorType, ("float32", "float64", "bool"))
_IN_LLVM = {NARROW: F32, WIDE: F64, MASK: ir.VectorType(ir.IntType(1), LANES)}
register_model(VectorType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, _IN_LLVM[kind])
)


def held_in(memory: Any) -> VectorType:
    """The type of the vectors that are loaded from `memory`."""
    return WIDE if str(memory.dtype) == "float64" else NARROW


def _widest(*operands: Any) -> VectorType | None:
    return next((kind for kind in (WIDE, NARROW) if kind in operands), None)


def _promoted(site: Site, *operands: Any) -> list[Any]:
    """A primitive's last operands, vectors and numbers, as vectors of one dtype."""
    kinds = site.types[-len(operands) :]
    vectors = [
        operand
        if isinstance(kind, VectorType)
        else site.splat(site.context.cast(site.builder, operand, kind, types.float64))
        for operand, kind in zip(operands, kinds, strict=True)
    ]
    return [resize(site.builder, vector, _IN_LLVM[_widest(*kinds) or WIDE]) for vector in vectors]


@primitive(lambda number: WIDE if number == types.float64 else NARROW)
def splat(site: Site, number: Any) -> Vector:
    return site.splat(number)


@primitive(lambda vector, number: vector)
def full_like(site: Site, vector: Vector, number: Any) -> Vector:
    return _promoted(site, vector, number)[1]


@primitive(lambda vector, other: other if isinstance(other, VectorType) else held_in(other))
def rounded_like(site: Site, vector: Vector, other: Any) -> Vector:
    """The vector in the dtype of another, or of a float32 or float64 matrix."""
    return resize(site.builder, vector, _IN_LLVM[site.result])


@primitive(lambda vector: types.boolean)
def is_narrow(site: Site, vector: Vector) -> Any:
    """A constant: whether the vector is float32."""
    return cgutils.true_bit if vector.type == F32 else cgutils.false_bit


@primitive(lambda a, b, c: _widest(a, b, c))
def multiply_add(site: Site, a: Vector, b: Vector, c: Vector) -> Vector:
    return _lanewise(site, "fmuladd", *_promoted(site, a, b, c))


@primitive(lambda vector: vector)
def sqrt(site: Site, vector: Vector) -> Vector:
    return _lanewise(site, "sqrt", vector)


@primitive(lambda vector: vector)
def magnitude(site: Site, vector: Vector) -> Vector:
    return _lanewise(site, "fabs", vector)


@primitive(lambda vector: vector)
def nearest_whole(site: Site, vector: Vector) -> Vector:
    return _lanewise(site, "rint", vector)


@primitive(lambda exponent: exponent)
def power_of_two(site: Site, exponent: Vector) -> Vector:
    """Of whole numbers up to 127 in size. -127 gives 0 in float32, and NaN anything."""
    builder = site.builder
    bits, fraction, bias = (32, 23, 127) if exponent.type == F32 else (64, 52, 1023)
    # Beside 2**fraction, a float's last bits are its whole part.
    shifted = builder.fadd(exponent, exponent.type([2.0**fraction + bias] * LANES))
    integers = ir.VectorType(ir.IntType(bits), LANES)
    moved = builder.shl(builder.bitcast(shifted, integers), integers([fraction] * LANES))
    return builder.bitcast(moved, exponent.type)


def polynomial(narrow: Sequence[float], wide: Sequence[float]) -> Callable[[Vector], Vector]:
    """A function for kernels, from the coefficients for each dtype, the constant first."""

    def horner(site: Site, x: Vector) -> Vector:
        *others, total = (x.type([c] * LANES) for c in (narrow if x.type == F32 else wide))
        for coefficient in reversed(others):
            total = _lanewise(site, "fmuladd", total, x, coefficient)
        return total

    return primitive(lambda x: x)(horner)


@primitive(lambda mask, chosen, other: _widest(chosen, other) or WIDE)
def where(site: Site, mask: Mask, chosen: Vector, other: Vector) -> Vector:
    return site.builder.select(mask, *_promoted(site, chosen, other))


@primitive(lambda a, b: _widest(a, b))
def at_least(site: Site, a: Vector, b: Vector) -> Vector:
    """The larger, or `a` if either is NaN."""
    a, b = _promoted(site, a, b)
    return site.builder.select(site.builder.fcmp_ordered(">", b, a), b, a)


@primitive(lambda a, b: _widest(a, b))
def at_most(site: Site, a: Vector, b: Vector) -> Vector:
    """The smaller, or `a` if either is NaN."""
    a, b = _promoted(site, a, b)
    return site.builder.select(site.builder.fcmp_ordered("<", b, a), b, a)


@primitive(lambda vector, lanes: vector)
def first_lanes(site: Site, vector: Vector, lanes: Any) -> Vector:
    """`vector` in its first lanes, and zero in the others."""
    return site.builder.select(site.mask(lanes), vector, ir.Constant(vector.type, None))


@primitive(lambda mask, lanes: types.intp)
def count_true(site: Site, mask: Mask, lanes: Any) -> Any:
    """Among the first `lanes`."""
    bits = site.builder.bitcast(site.builder.and_(mask, site.mask(lanes)), ir.IntType(LANES))
    return site.builder.zext(site.builder.ctpop(bits), WORD)


@primitive(lambda vector: types.float64)
def lane_sum(site: Site, vector: Vector) -> Any:
    """The lanes added in float64, pairwise in a fixed order."""
    builder = site.builder
    vector = resize(builder, vector, F64)
    while vector.type.count > 1:
        vector = builder.fadd(*site.halves(vector))
    return builder.extract_element(vector, INT32(0))


def _lanewise(site: Site, intrinsic: str, *vectors: Any) -> Vector:
    kind = vectors[0].type
    return site.call(f"llvm.{intrinsic}.{suffix(kind)}", kind, *vectors)


_PAIRS = (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)


def _define_arithmetic(operation: Callable[..., Any], instruction: str) -> None:
    def emit(site: Site, a: Any, b: Any) -> Vector:
        return getattr(site.builder, instruction)(*_promoted(site, a, b))

    define(operation, lambda a, b: _widest(a, b), emit, *_PAIRS)


def _define_comparison(operation: Callable[..., Any], symbol: str) -> None:
    def emit(site: Site, a: Any, b: Any) -> Mask:
        return site.builder.fcmp_ordered(symbol, *_promoted(site, a, b))

    define(operation, lambda a, b: MASK if _widest(a, b) else None, emit, *_PAIRS)


def _define_logic(operation: Callable[..., Any], instruction: str) -> None:
    def emit(site: Site, a: Mask, b: Mask) -> Mask:
        return getattr(site.builder, instruction)(a, b)

    define(operation, lambda a, b: MASK if a == b == MASK else None, emit, _PAIRS[0])


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.iadd, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")
_define_comparison(operator.lt, "<")
_define_comparison(operator.le, "<=")
_define_comparison(operator.gt, ">")
_define_comparison(operator.eq, "==")
_define_logic(operator.and_, "and_")
_define_logic(operator.or_, "or_")
define(
    operator.invert,
    lambda mask: MASK if mask == MASK else None,
    lambda site, mask: site.builder.not_(mask),
    (VectorType,),
)
