"""The activation's part in the backward: its input is recomputed from x, or read off the output."""

from typing import Any

from sparsebn.backends.cpu.activations import Gate
from sparsebn.backends.cpu.coefficients import Line, line_of
from sparsebn.backends.cpu.normalize import before_activation
from sparsebn.backends.cpu.strips import read
from sparsebn.backends.cpu.walk import Strip
from sparsebn.jit import Matrix, Values, Vector, inlined

Gating = tuple[Gate, Any, Values | None, float, float]
"""The gate, the forward's line or None, the array that was kept or None, the slope, and zero."""


@inlined
def on_strip(
    strip: Strip, gate: Gate, line: Matrix | None, kept: Values | None, slope: float, zero: float
) -> Gating:
    """With the strip's part of the line in registers."""
    return gate, line_of(line, strip) if line is not None else None, kept, slope, zero


@inlined
def gated(
    strip: Strip,
    step: int,
    x: Vector,
    y_grad: Values,
    gate: Gate,
    line: Line | None,
    kept: Values | None,
    slope: float,
    zero: float,
) -> Vector:
    """The gradient of the activation's input, which is recomputed bit for bit."""
    g = read(y_grad, strip, step)
    if line is not None:
        return gate(g, before_activation(strip, step, x, line, kept), slope, zero)
    if kept is not None:  # A ReLU's output has the sign of its input.
        return gate(g, read(kept, strip, step), slope, 0.0)
    return g
