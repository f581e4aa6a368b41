"""The backward of a fused ReLU: its gate is read from the output, recomputed, or absent."""

from sparsebn.backends.cpu.coefficients import Line, along
from sparsebn.backends.cpu.strips import read
from sparsebn.backends.cpu.walk import Strip
from sparsebn.jit import Values, Vector, inlined, where


@inlined
def gated(
    strip: Strip,
    step: int,
    x: Vector,
    y_grad: Values,
    line: Line | None,
    output: Values | None,
    threshold: float,
) -> Vector:
    """y_grad where the ReLU, if any, let its input through. `along` repeats the forward's bits."""
    g = read(y_grad, strip, step)
    if line is not None:
        g = where(along(line, x) > threshold, g, 0.0)
    if output is not None:
        g = where(read(output, strip, step) > threshold, g, 0.0)
    return g
