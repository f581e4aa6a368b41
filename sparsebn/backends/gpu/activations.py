"""Everything between x and y, for both directions: the line, the residual and the activation."""

from dataclasses import dataclass
from math import pi, sqrt
from typing import Any

import triton
import triton.language as tl

_HALF_ROOT, _PEAK_DENSITY = tl.constexpr(sqrt(0.5)), tl.constexpr(1 / sqrt(2 * pi))
_LINEAR, _CUBIC = tl.constexpr(2 * sqrt(2 / pi)), tl.constexpr(2 * sqrt(2 / pi) * 0.044715)


@dataclass(frozen=True, eq=False)
class Fusion:
    """A signature, as the kernels are compiled for it."""

    activation: str | None
    slope: float
    smooth: bool
    zero: float
    """The largest input of the activation that is stored as zero."""
    kept: str | None
    work: Any
    """The dtype of the forward's arithmetic."""


@triton.jit
def before_activation(x: tl.tensor, residual: tl.tensor, line: tl.tuple) -> Any:
    zoom, centre, slope, intercept = line
    z = tl.fma(tl.fma(x.to(zoom.dtype), zoom, -centre), slope, intercept)
    if residual is not None:
        z += residual  # In float64, if either is.
    return z


@triton.jit
def activate(z: tl.tensor, fusion: tl.constexpr) -> Any:
    if fusion.activation is None:
        return z
    elif fusion.activation == "relu":
        return tl.where(z < 0, 0.0, z)  # NaN stays NaN.
    elif fusion.activation == "leaky_relu":
        return tl.where(z > 0, z, z * fusion.slope)
    else:
        return z * _share(z, fusion)[0]


@triton.jit
def gated(g: tl.tensor, x: tl.tensor, kept: tl.tensor, line: tl.tuple, fusion: tl.constexpr) -> Any:
    """The gradient of the activation's input, which is recomputed bit for bit."""
    if g.dtype != tl.float64:
        g = g.to(line[0].dtype)
    if fusion.activation is None:
        return g
    elif fusion.kept == "y":  # A ReLU's output has the sign of its input.
        return tl.where(kept > 0, g, 0.0)
    else:
        z = before_activation(x, kept, line)
        if fusion.activation == "relu":
            return tl.where(z > tl.full([], fusion.zero, z.dtype), g, 0.0)
        elif fusion.activation == "leaky_relu":
            return tl.where(z > tl.full([], fusion.zero, z.dtype), g, g * fusion.slope)
        else:
            share, rate = _share(z, fusion)
            return g * tl.fma(z, rate, share)


@triton.jit
def _share(z: tl.tensor, fusion: tl.constexpr) -> Any:
    """A smooth activation is z times a share of it. Gives that share, and its derivative."""
    if fusion.activation == "gelu":
        return _normal(z)
    elif fusion.activation == "gelu_tanh":
        square = tl.minimum(z * z, 1e4)  # Or infinity would meet a derivative of 0.
        share, rate = _sigmoid(z * (square * _CUBIC + _LINEAR))
        return share, rate * (square * (3 * _CUBIC) + _LINEAR)
    else:
        return _sigmoid(z)


@triton.jit
def _normal(z: tl.tensor) -> Any:
    """The normal distribution function, and its density."""
    bell = tl.exp(z * z * -0.5)
    if z.dtype == tl.float64:
        return tl.erf(z * _HALF_ROOT) * 0.5 + 0.5, bell * _PEAK_DENSITY
    else:  # Abramowitz and Stegun's 7.1.26 is within 1e-7, at half of erf's instructions.
        t = 1.0 / tl.fma(tl.abs(z), 0.3275911 * _HALF_ROOT, 1.0)
        tail = tl.fma(tl.fma(t, 1.061405429, -1.453152027), t, 1.421413741)
        tail = tl.fma(tl.fma(tail, t, -0.284496736), t, 0.254829592) * t * bell
        return tl.where(z > 0, tl.fma(tail, -0.5, 1.0), tail * 0.5), bell * _PEAK_DENSITY


@triton.jit
def _sigmoid(z: tl.tensor) -> Any:
    """The logistic function, and its derivative."""
    odds = tl.exp(-tl.abs(z))
    larger = 1.0 / (1.0 + odds)
    smaller = odds * larger
    return tl.where(z > 0, larger, smaller), larger * smaller
