"""The first backward pass. With g the gated y_grad and d = x - mean:

    bias_grad = sum(g)          scale_grad = invstd * sum(g * d)

An outlier's x_grad magnifies any error in the sums by its distance from the mean. So sum(d)
corrects the mean, and the sums are float64 throughout. Only 16-bit results can afford to add each
strip in float32, and sum(g * g) tells whether they could.
"""

from math import inf

import numpy as np

from sparsebn.backends.cpu.activations import Gate
from sparsebn.backends.cpu.coefficients import LINE_ROWS, fit_line
from sparsebn.backends.cpu.gates import Gating, gated, on_strip
from sparsebn.backends.cpu.slots import (
    accumulate,
    channels_to_slots,
    coefficient,
    slots_to_channels,
)
from sparsebn.backends.cpu.strips import read, write
from sparsebn.backends.cpu.walk import SUMMING, Strip, Walker, walk_for
from sparsebn.backends.interface import Layout
from sparsebn.backends.tables import COUNT, INVSTD, OFFSET, PIVOT, SUM_1, SUM_D, SUM_G, SUM_GD
from sparsebn.dtypes import PRECISIONS
from sparsebn.jit import (
    LANES,
    Constant,
    Crew,
    Kernel,
    Matrix,
    Table,
    Values,
    count_true,
    first_lanes,
    for_each_chunk,
    free,
    full_like,
    get,
    inlined,
    is_narrow,
    magnitude,
    multiply_add,
    put,
    rounded_like,
    splat,
    zeros,
)

_D, _G, _GD, _GG = range(_SUMS := 4)

_FLOAT32_NOISE = (4 * 2.0**-24 / PRECISIONS["float16"].tolerance) ** 2
_MAX_FLOAT32_INVSTD = 1e4  # Beyond it, g * d might underflow.


@Kernel
def sum_gradients(
    walker: Constant[Walker],
    work: Constant[type],
    gate_work: Constant[type | None],
    gate: Constant[Gate],
    crew: Crew,
    layout: Layout,
    x: Values,
    y_grad: Values,
    kept: Values | None,
    slope: float,
    zero: float,
    table: Table,
    sums: Table,
    parameter_grads: Matrix,
    recentre: bool,
    staged: Values | None,
) -> int:
    """Gives 1 if `work` or the gate's dtype was too narrow. g is left in `staged`."""
    walk = walk_for(layout, True)
    line, means = zeros(gate_work, LINE_ROWS, walk.slots), zeros(work, 1, walk.slots)
    partial = zeros(np.float64, walk.chunks * _SUMS, walk.slots)
    enough = fit_line(walk, table, line)
    if enough:
        for channel in range(0, walk.channels, LANES):
            put(means, 0, channel, get(table, PIVOT, channel) + get(table, OFFSET, channel))
        channels_to_slots(walk, means)
        arguments = (x, y_grad, (gate, line, kept, slope, zero), means, partial, staged)
        for_each_chunk(crew, walk.chunks, False, walker, (walk, SUMMING, _sum_strip, arguments))
        slots_to_channels(walk, partial, _SUMS)
        count = float(layout[0] * layout[2])
        enough = _finish_sums(table, means, partial, count, sums, parameter_grads, recentre)
    free(line)
    free(means)
    free(partial)
    return not enough


@inlined
def _sum_strip(
    strip: Strip,
    x: Values,
    y_grad: Values,
    gating: Gating,
    means: Matrix,
    partial: Table,
    staged: Values | None,
) -> None:
    mean = coefficient(means, 0, strip)
    gate = on_strip(strip, *gating)
    sum_d = sum_g = sum_gd = sum_gg = full_like(mean, 0.0)
    for step in range(strip.steps):
        value = read(x, strip, step)
        g = gated(strip, step, value, y_grad, *gate)
        if staged is not None:
            write(staged, strip, step, g)
        d = first_lanes(value - mean, strip.lanes)
        sum_d += d
        sum_g += g
        sum_gd = multiply_add(g, d, sum_gd)
        sum_gg = multiply_add(g, g, sum_gg)
    if is_narrow(mean):
        accumulate(partial, _GG, _SUMS, strip, sum_gg)
    accumulate(partial, _D, _SUMS, strip, sum_d)
    accumulate(partial, _G, _SUMS, strip, sum_g)
    accumulate(partial, _GD, _SUMS, strip, sum_gd)


@inlined
def _finish_sums(
    table: Table,
    means: Matrix,
    partial: Table,
    count: float,
    sums: Table,
    parameter_grads: Matrix,
    recentre: bool,
) -> bool:
    doubts, channels = 0, table.shape[1]
    for channel in range(0, channels, LANES):
        invstd, g = get(table, INVSTD, channel), get(partial, _G, channel)
        mean = get(table, PIVOT, channel) + get(table, OFFSET, channel)
        rounded = rounded_like(mean, means)
        d = get(partial, _D, channel) + count * (rounded - mean)
        gd = get(partial, _GD, channel) + g * (rounded - mean)
        if is_narrow(rounded):
            # What is left of g once its mean and its trend in x are taken out, against the most
            # that an outlier, at sqrt(n) deviations, could make of the sums' rounding.
            gg = get(partial, _GG, channel) * count
            left = gg - g * g - 2.0 * (gd * invstd) * (gd * invstd)
            noise = gg * (max(count, table[COUNT, 0]) * _FLOAT32_NOISE)
            sure = (noise <= left) & (left < inf) & (invstd < _MAX_FLOAT32_INVSTD)
            sure = sure & (magnitude(d) < inf)
            doubts += count_true(~sure, channels - channel)
        put(sums, SUM_1, channel, splat(count))
        put(sums, SUM_D, channel, d)
        put(sums, SUM_G, channel, g)
        put(sums, SUM_GD, channel, gd)
        if recentre:
            gd = gd - g * (d / count)
        put(parameter_grads, 0, channel, gd * invstd if count > 0 else splat(0.0))
        put(parameter_grads, 1, channel, g)
    return doubts == 0
