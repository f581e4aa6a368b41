"""The two backward passes. With g the gated y_grad and d = x - mean, over n rows:

    bias_grad = sum(g)          scale_grad = invstd * sum(g * d)
    x_grad = scale * invstd * (g - sum(g) / n - d * invstd**2 * sum(g * d) / n)

An outlier's x_grad magnifies any error in the sums by its distance from the mean. So sum(d)
corrects the mean, and the sums are float64 throughout. Only 16-bit results can afford to add each
strip in float32, and sum(g * g) tells whether they could.
"""

from math import inf

from sparsebn.backends.cpu.compiler import Kernel, Matrix, Table, inlined
from sparsebn.backends.cpu.launch import for_each_chunk
from sparsebn.backends.cpu.normalize import along, line_of, too_large, too_small
from sparsebn.backends.cpu.threads import Crew
from sparsebn.backends.cpu.vectors import (
    Values,
    Vector,
    first_lanes,
    full_like,
    is_narrow,
    multiply_add,
    where_above,
)
from sparsebn.backends.cpu.walk import (
    Strip,
    Walk,
    accumulate,
    channels_to_slots,
    coefficient,
    read,
    slots_apart,
    slots_to_channels,
    visit_strips,
    write,
)
from sparsebn.backends.interface import (
    COUNT,
    INVSTD,
    OFFSET,
    PIVOT,
    SCALE,
    SUM_1,
    SUM_D,
    SUM_G,
    SUM_GD,
)
from sparsebn.dtypes import PRECISIONS

_D, _G, _GD, _GG = range(GRADIENT_SUMS := 4)

# x_grad = GAIN * (g - ((x - centre) * slope + intercept)): a line, as in the forward, and a gain.
_CENTRE, _SLOPE, _INTERCEPT, _GAIN = range(TREND_ROWS := 4)

_HEIGHT = 16
_FLOAT32_NOISE = (4 * 2.0**-24 / PRECISIONS["float16"].tolerance) ** 2
_MAX_FLOAT32_INVSTD = 1e4  # Beyond it, g * d might underflow.


@Kernel
def sum_gradients(
    crew: Crew,
    walk: Walk,
    x: Values,
    y_grad: Values,
    gate_line: Matrix | None,
    gate_output: Values | None,
    threshold: float,
    table: Table,
    means: Matrix,
    partial: Table,
    sums: Table,
    parameter_grads: Matrix,
    recentre: bool,
) -> bool:
    """Sum each strip in the dtype of `means`, and say whether float32 is enough for 16 bits."""
    for channel in range(walk.channels):
        means[0, channel] = table[PIVOT, channel] + table[OFFSET, channel]
    channels_to_slots(walk, means)
    arguments = (x, y_grad, gate_line, gate_output, threshold, means, partial)
    for_each_chunk(crew, walk.chunks, False, visit_strips, (walk, _HEIGHT, _sum_strip, arguments))
    slots_to_channels(walk, partial, GRADIENT_SUMS)

    count = walk.size // walk.channels
    enough = True
    for channel in range(walk.channels):
        invstd, g = table[INVSTD, channel], partial[_G, channel]
        mean = table[PIVOT, channel] + table[OFFSET, channel]
        rounding = means[0, channel * slots_apart(walk)] - mean
        d, gd = partial[_D, channel] + count * rounding, partial[_GD, channel] + g * rounding
        # What is left of g once its mean and its trend in x are taken out, against the most that
        # an outlier, at sqrt(n) deviations, could make of the sums' rounding.
        gg = partial[_GG, channel] * count
        left = gg - g * g - 2 * (gd * invstd) * (gd * invstd)
        noise = gg * max(count, table[COUNT, channel]) * _FLOAT32_NOISE
        enough &= (left >= noise) & (invstd < _MAX_FLOAT32_INVSTD) & (left < inf)
        sums[SUM_1, channel] = count
        sums[SUM_D, channel] = d
        sums[SUM_G, channel] = g
        sums[SUM_GD, channel] = gd
        if recentre and count > 0:
            gd -= g * (d / count)
        parameter_grads[0, channel] = gd * invstd if count > 0 else 0.0
        parameter_grads[1, channel] = g
    return enough


@inlined
def _sum_strip(
    strip: Strip,
    x: Values,
    y_grad: Values,
    gate_line: Matrix | None,
    gate_output: Values | None,
    threshold: float,
    means: Matrix,
    partial: Table,
) -> None:
    mean = coefficient(means, 0, strip)
    gate = line_of(gate_line, strip) if gate_line is not None else None
    sum_d = sum_g = sum_gd = sum_gg = full_like(mean, 0.0)
    for step in range(strip.steps):
        value = read(x, strip, step)
        g = _gated(strip, step, value, y_grad, gate, gate_output, threshold)
        d = first_lanes(value - mean, strip.lanes)
        sum_d += d
        sum_g += g
        sum_gd = multiply_add(g, d, sum_gd)
        if is_narrow(mean):
            sum_gg = multiply_add(g, g, sum_gg)
    if is_narrow(mean):
        accumulate(partial, _GG, GRADIENT_SUMS, strip, sum_gg)
    accumulate(partial, _D, GRADIENT_SUMS, strip, sum_d)
    accumulate(partial, _G, GRADIENT_SUMS, strip, sum_g)
    accumulate(partial, _GD, GRADIENT_SUMS, strip, sum_gd)


@inlined
def _gated(
    strip: Strip,
    step: int,
    x: Vector,
    y_grad: Values,
    line: tuple[Vector, Vector, Vector] | None,
    output: Values | None,
    threshold: float,
) -> Vector:
    """y_grad where the ReLU, if any, let its input through. `along` repeats the forward's bits."""
    g = read(y_grad, strip, step)
    if line is not None:
        g = where_above(g, along(line, x), threshold)
    if output is not None:
        g = where_above(g, read(output, strip, step), threshold)
    return g


@Kernel
def fit_trend(walk: Walk, table: Table, sums: Matrix | None, trend: Matrix) -> bool:
    """Fill each slot's coefficients, and say whether float32 can work with them."""
    fits = True
    for channel in range(walk.channels):
        invstd = table[INVSTD, channel]
        gain = table[SCALE, channel] * invstd
        trend[_GAIN, channel] = gain
        if too_large(gain) | too_small(gain):
            fits = False
        if sums is not None:
            count = sums[SUM_1, channel]
            mean = table[PIVOT, channel] + table[OFFSET, channel]
            mean_error, mean_g = sums[SUM_D, channel] / count, sums[SUM_G, channel] / count
            correlation = (sums[SUM_GD, channel] / count - mean_g * mean_error) * invstd
            slope = correlation * invstd
            trend[_CENTRE, channel] = mean + mean_error
            trend[_SLOPE, channel] = slope
            centre_error = (mean - trend[_CENTRE, channel]) + mean_error
            trend[_INTERCEPT, channel] = mean_g - centre_error * slope
            if too_large(mean) | too_large(mean_g) | too_large(correlation) | too_large(slope):
                fits = False
            if too_small(slope) | too_small(mean_g):
                fits = False
    channels_to_slots(walk, trend)
    return fits


@Kernel
def propagate(
    crew: Crew,
    walk: Walk,
    x: Values,
    y_grad: Values,
    gate_line: Matrix | None,
    gate_output: Values | None,
    threshold: float,
    trend: Matrix,
    frozen: bool,
    x_grad: Values,
    residual_grad: Values | None,
    height: int,
    streaming: bool,
) -> None:
    operands = (x, y_grad, gate_line, gate_output, threshold)
    arguments = (*operands, trend, frozen, x_grad, residual_grad, streaming)
    for_each_chunk(
        crew, walk.chunks, True, visit_strips, (walk, height, _propagate_strip, arguments)
    )


@inlined
def _propagate_strip(
    strip: Strip,
    x: Values,
    y_grad: Values,
    gate_line: Matrix | None,
    gate_output: Values | None,
    threshold: float,
    trend: Matrix,
    frozen: bool,
    x_grad: Values,
    residual_grad: Values | None,
    streaming: bool,
) -> None:
    gate = line_of(gate_line, strip) if gate_line is not None else None
    line, gain = line_of(trend, strip), coefficient(trend, _GAIN, strip)
    for step in range(strip.steps):
        value = read(x, strip, step)
        g = _gated(strip, step, value, y_grad, gate, gate_output, threshold)
        if residual_grad is not None:
            write(residual_grad, strip, step, g, False)
        # Frozen statistics leave x out altogether: a zero slope would let its NaN in.
        gradient = gain * g if frozen else gain * (g - along(line, value))
        write(x_grad, strip, step, gradient, streaming)
