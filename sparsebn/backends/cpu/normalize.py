"""The second forward pass: y = max((x - centre) * slope + intercept + residual, floor).

`x * slope + intercept` would cancel on data far from zero. Subtracting a centre near the mean
does not, and the centre's own rounding error goes into the intercept.
"""

from math import inf

from sparsebn.backends.cpu.compiler import Kernel, Matrix, Table, inlined
from sparsebn.backends.cpu.launch import for_each_chunk
from sparsebn.backends.cpu.threads import Crew
from sparsebn.backends.cpu.vectors import Values, Vector, at_least, full_like, multiply_add
from sparsebn.backends.cpu.walk import (
    Strip,
    Walk,
    channels_to_slots,
    coefficient,
    read,
    visit_strips,
    write,
)
from sparsebn.backends.interface import BIAS, INVSTD, OFFSET, PIVOT, SCALE

CENTRE, SLOPE, INTERCEPT = range(LINE_ROWS := 3)

# Coefficients within this factor of 1 neither lose digits nor overflow a step in float32.
_FLOAT32_REACH = 1e30


@Kernel
def fit_line(walk: Walk, table: Table, line: Matrix) -> bool:
    """Fill each slot's coefficients, and say whether float32 can work with them."""
    fits = True
    for channel in range(walk.channels):
        pivot, offset = table[PIVOT, channel], table[OFFSET, channel]
        slope = table[SCALE, channel] * table[INVSTD, channel]
        line[CENTRE, channel] = pivot + offset
        line[SLOPE, channel] = slope
        intercept = table[BIAS, channel] - ((pivot - line[CENTRE, channel]) + offset) * slope
        line[INTERCEPT, channel] = intercept
        if too_large(pivot + offset) | too_large(intercept) | too_large(slope) | too_small(slope):
            fits = False
    channels_to_slots(walk, line)
    return fits


@inlined
def too_large(number: float) -> bool:
    return abs(number) > _FLOAT32_REACH


@inlined
def too_small(factor: float) -> bool:
    return (abs(factor) < 1 / _FLOAT32_REACH) & (factor != 0)


@inlined
def line_of(line: Matrix, strip: Strip) -> tuple[Vector, Vector, Vector]:
    return (
        coefficient(line, CENTRE, strip),
        coefficient(line, SLOPE, strip),
        coefficient(line, INTERCEPT, strip),
    )


@inlined
def along(line: tuple[Vector, Vector, Vector], x: Vector) -> Vector:
    centre, slope, intercept = line
    return multiply_add(x - centre, slope, intercept)


@Kernel
def normalize(
    crew: Crew,
    walk: Walk,
    x: Values,
    line: Matrix,
    residual: Values | None,
    out: Values,
    relu: bool,
    height: int,
    streaming: bool,
) -> None:
    arguments = (x, line, residual, out, 0.0 if relu else -inf, streaming)
    for_each_chunk(
        crew, walk.chunks, True, visit_strips, (walk, height, _normalize_strip, arguments)
    )


@inlined
def _normalize_strip(
    strip: Strip,
    x: Values,
    line: Matrix,
    residual: Values | None,
    out: Values,
    floor: float,
    streaming: bool,
) -> None:
    coefficients = line_of(line, strip)
    for step in range(strip.steps):
        y = along(coefficients, read(x, strip, step))
        if residual is not None:
            y_plus = y + read(residual, strip, step)
            write(out, strip, step, at_least(y_plus, full_like(y_plus, floor)), streaming)
        else:
            write(out, strip, step, at_least(y, full_like(y, floor)), streaming)
