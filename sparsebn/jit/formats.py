"""LLVM code that converts vectors between their stored format and float32 or float64.

16-bit floats are stored as i16. Without F16C, LLVM would convert `half` by calling a runtime
library that Numba does not link, so there the conversion is spelled out in integers.
"""

from typing import Any

from llvmlite import ir

LANES = 16

I16, I32, HALF, F32, F64 = (
    ir.VectorType(element, LANES)
    for element in (ir.IntType(16), ir.IntType(32), ir.HalfType(), ir.FloatType(), ir.DoubleType())
)
STORED = {"float16": I16, "bfloat16": I16, "float32": F32, "float64": F64}
BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}

_MAGNITUDE = 0x7FFF_FFFF
_INFINITY = 0x7F80_0000
_HALF_BIAS = (127 - 15) << 23


def widen(context: Any, builder: Any, stored: Any, name: str) -> Any:
    """A stored vector as float32, or as float64 if it is that already. Exact."""
    if name == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(stored, I32), _each(16)), F32)
    if name != "float16":
        return stored
    if _converts_half(context):
        return builder.fpext(builder.bitcast(stored, HALF), F32)
    return _widen_half(builder, builder.zext(stored, I32))


def narrow(context: Any, builder: Any, vector: Any, name: str) -> Any:
    """A vector in the stored format `name`, rounded to nearest even."""
    vector = resize(builder, vector, F64 if name == "float64" else F32)
    if name == "bfloat16":
        return builder.trunc(_narrow_bfloat(builder, vector), I16)
    if name != "float16":
        return vector
    if _converts_half(context):
        return builder.bitcast(builder.fptrunc(vector, HALF), I16)
    return builder.trunc(_narrow_half(builder, vector), I16)


def resize(builder: Any, vector: Any, kind: Any) -> Any:
    """A float32 or float64 vector as either."""
    if vector.type == kind:
        return vector
    return builder.fpext(vector, kind) if kind == F64 else builder.fptrunc(vector, kind)


def has_masks(context: Any) -> bool:
    """Whether the target's masked loads and stores are as fast as whole ones."""
    return {"+avx512bw", "+avx512vl"} <= set(context.codegen().magic_tuple()[2].split(","))


def _converts_half(context: Any) -> bool:
    triple, _, features = context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or {"+avx", "+f16c"} <= set(features.split(","))


def _each(number: float, kind: Any = I32) -> Any:
    return ir.Constant(kind, [number] * LANES)


def _round_off(builder: Any, bits: Any, dropped: int) -> Any:
    odd = builder.and_(builder.lshr(bits, _each(dropped)), _each(1))
    nudged = builder.add(builder.add(bits, _each((1 << (dropped - 1)) - 1)), odd)
    return builder.lshr(nudged, _each(dropped))


def _narrow_bfloat(builder: Any, vector: Any) -> Any:
    is_nan, bits = builder.fcmp_unordered("uno", vector, vector), builder.bitcast(vector, I32)
    return _round_off(builder, builder.select(is_nan, _each(0x7FC0_0000), bits), 16)


def _widen_half(builder: Any, bits: Any) -> Any:
    magnitude = builder.and_(bits, _each(0x7FFF))
    normal = builder.add(builder.shl(magnitude, _each(13)), _each(_HALF_BIAS))
    special = builder.or_(normal, _each(_INFINITY))
    subnormal = builder.fmul(builder.sitofp(magnitude, F32), _each(2.0**-24, F32))

    wide = builder.select(builder.icmp_signed(">=", magnitude, _each(0x7C00)), special, normal)
    is_subnormal = builder.icmp_signed("<", magnitude, _each(0x0400))
    wide = builder.select(is_subnormal, builder.bitcast(subnormal, I32), wide)
    sign = builder.shl(builder.xor(bits, magnitude), _each(16))
    return builder.bitcast(builder.or_(wide, sign), F32)


def _narrow_half(builder: Any, vector: Any) -> Any:
    bits = builder.bitcast(vector, I32)
    magnitude = builder.and_(bits, _each(_MAGNITUDE))
    half = _round_off(builder, builder.sub(magnitude, _each(_HALF_BIAS)), 13)
    # Beside 0.5, float32's last place is worth 2**-24: the addition rounds as float16 would.
    aligned = builder.fadd(builder.bitcast(magnitude, F32), _each(0.5, F32))
    subnormal = builder.and_(builder.bitcast(aligned, I32), _each(0x7FF))

    for comparison, bound, replacement in (
        ("<", (127 - 14) << 23, subnormal),
        (">=", (127 + 16) << 23, _each(0x7C00)),
        (">", _INFINITY, _each(0x7E00)),
    ):
        applies = builder.icmp_signed(comparison, magnitude, _each(bound))
        half = builder.select(applies, replacement, half)
    return builder.or_(half, builder.lshr(builder.xor(bits, magnitude), _each(16)))
