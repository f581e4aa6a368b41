"""What the PTX instructions in sparsebn's kernels compute, on arrays with an element a thread.

The approximate exponential and division are given errors of about the size that a device's have.
"""

import ctypes
import operator
from ctypes.util import find_library

import numba
import numpy as np
from ml_dtypes import bfloat16

TYPES = {"pred": np.dtype(bool), "bf16": np.dtype(bfloat16)} | {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in {"b": "u", "u": "u", "s": "i", "f": "f"}.items()
    for size in (1, 2, 4, 8)
    if (letter, size) != ("f", 1)
}
TYPES |= {"f16x2": TYPES["b32"], "bf16x2": TYPES["b32"]}


def _fused(name, number):
    function = ctypes.CFUNCTYPE(*[number] * 4)((name, ctypes.CDLL(find_library("m"))))
    return numba.vectorize(lambda a, b, c: function(a, b, c))


_FMA = {"f32": _fused("fmaf", ctypes.c_float), "f64": _fused("fma", ctypes.c_double)}
_PLAIN = {
    "abs": abs,
    "add": operator.add,
    "and": operator.and_,
    "max": np.fmax,
    "min": np.fmin,
    "mov": lambda a: a,
    "neg": operator.neg,
    "not": operator.invert,
    "or": operator.or_,
    "rcp": np.reciprocal,
    "selp": lambda a, b, first: np.where(first, a, b),
    "shl": operator.lshift,
    "shr": operator.rshift,
    "sqrt": np.sqrt,
    "sub": operator.sub,
    "xor": operator.xor,
}


def compute(name, modifiers, values):
    """The result of `name.modifiers` on operands that have been given their types."""
    if name in _PLAIN:
        return _PLAIN[name](*values)
    if name == "fma":
        return _FMA[modifiers[-1]](*values)
    return _OTHERS[name](modifiers, *values)


def _multiply(modifiers, a, b, addend=None):
    if modifiers[0] == "hi":
        product = (a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)
    elif modifiers[0] == "wide":
        product = a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b
    else:
        product = a * b
    return product if addend is None else product + addend


def _divide(modifiers, a, b):
    if a.dtype.kind != "f":
        return (a - np.fmod(a, b)) // b
    return a / b if modifiers[0] == "rn" else _approximately(a.astype(np.float64) / b)


def _approximately(exact):
    """Off by up to 2**-22 of the result, as its low bits choose."""
    error = (exact.view(np.int64) % 7 - 3) * 2.0**-24
    return np.where(exact == exact.astype(np.float32), exact, exact * (1 + error)).astype("f4")


def _compare(modifiers, a, b):
    test, unordered = modifiers[0], (a != a) | (b != b)
    if test in ("nan", "num"):
        return unordered == (test == "nan")
    holds = getattr(operator, test[:2])(a, b)
    return holds | unordered if test.endswith("u") else holds & ~unordered


def _convert(modifiers, *values):
    if len(values) == 2:
        high, low = (value.astype(TYPES[modifiers[-2][:-2]]).view(np.uint16) for value in values)
        return high.astype(np.uint32) << 16 | low
    assert set(modifiers[:-2]) <= {"rn", "rni"}, modifiers
    return (np.rint(*values) if "rni" in modifiers else values[0]).astype(TYPES[modifiers[-2]])


def _permute(modifiers, a, b, selector):
    assert not (selector & 0x8888).any(), "prmt copies a sign"
    both = b.astype(np.uint64) << 32 | a
    picked = ((both >> 8 * (selector >> 4 * at & 7) & 255) << 8 * at for at in range(4))
    return sum(picked).astype(np.uint32)


_OTHERS = {
    "bfe": lambda _, a, start, length: (
        a << 8 * a.itemsize - start - length >> 8 * a.itemsize - length
    ),
    "cvt": _convert,
    "div": _divide,
    "ex2": lambda _, a: _approximately(np.exp2(a.astype(np.float64))),
    "mad": _multiply,
    "mul": _multiply,
    "prmt": _permute,
    "rem": lambda _, a, b: np.fmod(a, b),
    "setp": _compare,
}
