"""Batch norm's line, (x - centre) * slope + intercept, with coefficients for each slot.

`x * slope + intercept` would cancel on data far from zero. Subtracting a centre near the mean
does not, and the centre's own rounding error goes into the intercept.
"""

from sparsebn.backends.cpu.slots import channels_to_slots, coefficient
from sparsebn.backends.cpu.walk import Strip, Walk
from sparsebn.backends.tables import BIAS, INVSTD, OFFSET, PIVOT, SCALE
from sparsebn.jit import (
    LANES,
    Mask,
    Matrix,
    Table,
    Vector,
    count_true,
    get,
    inlined,
    is_narrow,
    magnitude,
    multiply_add,
    put,
    rounded_like,
)

CENTRE, SLOPE, INTERCEPT = range(LINE_ROWS := 3)

Line = tuple[Vector, Vector, Vector]

# Coefficients within this factor of 1 neither lose digits nor overflow a step in float32.
_FLOAT32_REACH = 1e30


@inlined
def fit_line(walk: Walk, table: Table, line: Matrix | None) -> bool:
    """Fill in the forward's coefficients, and say whether their dtype can work with them."""
    if line is None:
        return True
    misfits = 0
    for channel in range(0, walk.channels, LANES):
        pivot, offset = get(table, PIVOT, channel), get(table, OFFSET, channel)
        centre = rounded_like(pivot + offset, line)
        slope = get(table, SCALE, channel) * get(table, INVSTD, channel)
        intercept = get(table, BIAS, channel) - ((pivot - centre) + offset) * slope
        put(line, CENTRE, channel, centre)
        put(line, SLOPE, channel, slope)
        put(line, INTERCEPT, channel, intercept)
        if is_narrow(centre):
            misfit = too_large(pivot + offset) | too_large(intercept) | out_of_reach(slope)
            misfits += count_true(misfit, walk.channels - channel)
    channels_to_slots(walk, line)
    return misfits == 0


@inlined
def too_large(term: Vector) -> Mask:
    return magnitude(term) > _FLOAT32_REACH


@inlined
def out_of_reach(factor: Vector) -> Mask:
    size = magnitude(factor)
    return (size > _FLOAT32_REACH) | ((size > 0.0) & (size < 1 / _FLOAT32_REACH))


@inlined
def line_of(line: Matrix, strip: Strip) -> Line:
    return (
        coefficient(line, CENTRE, strip),
        coefficient(line, SLOPE, strip),
        coefficient(line, INTERCEPT, strip),
    )


@inlined
def along(line: Line, x: Vector) -> Vector:
    centre, slope, intercept = line
    return multiply_add(x - centre, slope, intercept)
