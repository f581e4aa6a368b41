"""Each activation on vectors, and its derivative. `z` is the activation's input.

The smooth ones are within about two units in the last place of 1, relative to max(1, |z|).
"""

from collections.abc import Callable
from math import erfc, exp, log, pi, sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from sparsebn.jit import (
    Vector,
    at_least,
    at_most,
    inlined,
    magnitude,
    multiply_add,
    nearest_whole,
    polynomial,
    power_of_two,
    where,
)

Function = Callable[[Vector, float], Vector]
"""Takes z and the slope."""
Gate = Callable[[Vector, Vector, float, float], Vector]
"""Takes the output's gradient, z, the slope, and the largest z that is stored as zero."""


class Formula(NamedTuple):
    function: Function
    gate: Gate


def _fitted(function: Callable[[float], float], domain: tuple[float, float], *degrees: int) -> Any:
    """Polynomials for float32 and float64, which agree with `function` at Chebyshev's points."""
    fits: Any = [Chebyshev.interpolate(np.vectorize(function), n, domain) for n in degrees]
    return polynomial(*(tuple(fit.convert(kind=Polynomial).coef.tolist()) for fit in fits))


_LOG2_E = 1 / log(2)
_exp2_of_fraction = _fitted(lambda f: 2**f, (-0.5, 0.5), 5, 10)

# The normal distribution's tail beyond a is exp(-a**2 / 2) times a tame function of 1 / (a + 4).
_TAIL_SHIFT, _TAIL_END = 4.0, 9.0


def _tail_over_bell(u: float) -> float:
    a = 2 * _TAIL_SHIFT / (u + 1) - _TAIL_SHIFT
    return erfc(a / sqrt(2)) / 2 * exp(a * a / 2)


_tail = _fitted(_tail_over_bell, (2 * _TAIL_SHIFT / (_TAIL_END + _TAIL_SHIFT) - 1, 1), 8, 16)
_PEAK_DENSITY = 1 / sqrt(2 * pi)
_LINEAR, _CUBIC = 2 * sqrt(2 / pi), 2 * sqrt(2 / pi) * 0.044715


@inlined
def _exp2(power: Vector) -> Vector:
    """For a power that is not positive. Below -100 it is 0, so that nothing is subnormal."""
    whole = nearest_whole(power)
    return where(power < -100.0, 0.0, _exp2_of_fraction(power - whole) * power_of_two(whole))


@inlined
def _normal(z: Vector) -> tuple[Vector, Vector]:
    """The normal distribution function, and exp(-z**2 / 2)."""
    bell = _exp2(z * z * (-0.5 * _LOG2_E))
    tail = bell * _tail(2 * _TAIL_SHIFT / (at_most(magnitude(z), _TAIL_END) + _TAIL_SHIFT) - 1.0)
    return where(z > 0.0, 1.0 - tail, tail), bell


@inlined
def _sigmoid(z: Vector) -> tuple[Vector, Vector]:
    """The logistic function, and its derivative."""
    odds = _exp2(magnitude(z) * -_LOG2_E)
    larger = 1.0 / (1.0 + odds)
    smaller = odds * larger
    return where(z > 0.0, larger, smaller), larger * smaller


@inlined
def _identity(z: Vector, slope: float) -> Vector:
    return z


@inlined
def _relu(z: Vector, slope: float) -> Vector:
    return at_least(z, 0.0)


@inlined
def _relu_gate(g: Vector, z: Vector, slope: float, zero: float) -> Vector:
    return where(z > zero, g, 0.0)


@inlined
def _leaky_relu(z: Vector, slope: float) -> Vector:
    return where(z > 0.0, z, z * slope)


@inlined
def _leaky_relu_gate(g: Vector, z: Vector, slope: float, zero: float) -> Vector:
    return where(z > zero, g, g * slope)


@inlined
def _gelu(z: Vector, slope: float) -> Vector:
    return z * _normal(z)[0]


@inlined
def _gelu_gate(g: Vector, z: Vector, slope: float, zero: float) -> Vector:
    probability, bell = _normal(z)
    return g * multiply_add(z * _PEAK_DENSITY, bell, probability)


@inlined
def _gelu_tanh(z: Vector, slope: float) -> Vector:
    return z * _sigmoid(z * multiply_add(z * z, _CUBIC, _LINEAR))[0]


@inlined
def _gelu_tanh_gate(g: Vector, z: Vector, slope: float, zero: float) -> Vector:
    square = at_most(z * z, 1e4)  # Or infinity would meet a derivative of 0.
    sigmoid, derivative = _sigmoid(z * multiply_add(square, _CUBIC, _LINEAR))
    return g * multiply_add(z * derivative, multiply_add(square, 3 * _CUBIC, _LINEAR), sigmoid)


@inlined
def _silu(z: Vector, slope: float) -> Vector:
    return z * _sigmoid(z)[0]


@inlined
def _silu_gate(g: Vector, z: Vector, slope: float, zero: float) -> Vector:
    sigmoid, derivative = _sigmoid(z)
    return g * multiply_add(z, derivative, sigmoid)


@inlined
def _open_gate(g: Vector, z: Vector, slope: float, zero: float) -> Vector:
    return g


FORMULAS = {
    None: Formula(_identity, _open_gate),
    "relu": Formula(_relu, _relu_gate),
    "leaky_relu": Formula(_leaky_relu, _leaky_relu_gate),
    "gelu": Formula(_gelu, _gelu_gate),
    "gelu_tanh": Formula(_gelu_tanh, _gelu_tanh_gate),
    "silu": Formula(_silu, _silu_gate),
}
