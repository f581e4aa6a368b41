"""The second backward pass. With g the gated y_grad and d = x - mean, over n rows:

x_grad = scale * invstd * (g - sum(g) / n - d * invstd**2 * sum(g * d) / n)

Where several channels are `pooled` in a group, the sums are the group's, of scale * g:

x_grad = invstd * (scale * g - sum(g) / n - d * invstd**2 * sum(g * d) / n)
"""

from sparsebn.backends.cpu.activations import Gate
from sparsebn.backends.cpu.coefficients import (
    CENTRE,
    INTERCEPT,
    LINE_ROWS,
    SLOPE,
    along,
    fit_line,
    line_of,
    out_of_reach,
    too_large,
)
from sparsebn.backends.cpu.gates import Gating, gated, on_strip
from sparsebn.backends.cpu.slots import channels_to_slots, coefficient
from sparsebn.backends.cpu.strips import read, should_stream, storing, write
from sparsebn.backends.cpu.walk import STREAMING, Strip, Walk, Walker, walk_for
from sparsebn.backends.interface import Layout
from sparsebn.backends.tables import INVSTD, OFFSET, PIVOT, SCALE, SUM_1, SUM_D, SUM_G, SUM_GD
from sparsebn.jit import (
    LANES,
    Constant,
    Crew,
    Kernel,
    Matrix,
    Table,
    Values,
    count_true,
    for_each_chunk,
    free,
    full_like,
    get,
    inlined,
    is_narrow,
    put,
    rounded_like,
    zeros,
)

# x_grad = gain * (weight * g - trend(x)), where the trend is a line, as in the forward.
_GAIN, _WEIGHT = range(LINE_ROWS, _TREND_ROWS := LINE_ROWS + 2)


@Kernel
def input_gradient(
    walker: Constant[Walker],
    work: Constant[type],
    gate_work: Constant[type | None],
    gate: Constant[Gate],
    frozen: Constant[bool],
    pooled: Constant[bool],
    crew: Crew,
    layout: Layout,
    x: Values,
    y_grad: Values,
    kept: Values | None,
    slope: float,
    zero: float,
    table: Table,
    sums: Table,
    x_grad: Values,
    residual_grad: Values | None,
) -> int:
    """Gives 1, with nothing written, if a dtype is too narrow. `frozen` leaves `sums` unread."""
    walk = walk_for(layout, False)
    line, trend = (
        zeros(gate_work, LINE_ROWS, walk.slots),
        zeros(work, _TREND_ROWS - (not pooled), walk.slots),
    )
    fits = fit_line(walk, table, line) and _fit_trend(walk, table, sums, frozen, pooled, trend)
    visit, gating = _gradient_strip, (gate, line, kept, slope, zero)
    arguments = (x, y_grad, gating, trend, frozen, pooled, x_grad, residual_grad)
    if fits and should_stream(walk, x_grad, 3) and should_stream(walk, residual_grad, 3):
        for_each_chunk(crew, walk.chunks, True, walker, (walk, STREAMING, visit, arguments))
    elif fits:
        for_each_chunk(crew, walk.chunks, True, walker, (walk, storing(x_grad), visit, arguments))
    free(line)
    free(trend)
    return not fits


@inlined
def _fit_trend(
    walk: Walk, table: Table, sums: Table, frozen: bool, pooled: bool, trend: Matrix
) -> bool:
    misfits = 0
    for channel in range(0, walk.channels, LANES):
        invstd = get(table, INVSTD, channel)
        mean = get(table, PIVOT, channel) + get(table, OFFSET, channel)
        scale = get(table, SCALE, channel)
        gain = invstd if pooled else scale * invstd
        put(trend, _GAIN, channel, gain)
        misfit = out_of_reach(gain)
        if pooled:
            put(trend, _WEIGHT, channel, scale)
            misfit = misfit | out_of_reach(scale)
        if not frozen:
            count = sums[SUM_1, 0]
            mean_error = get(sums, SUM_D, channel) / count
            mean_g = get(sums, SUM_G, channel) / count
            correlation = (get(sums, SUM_GD, channel) / count - mean_g * mean_error) * invstd
            centre, slope = rounded_like(mean + mean_error, trend), correlation * invstd
            put(trend, CENTRE, channel, centre)
            put(trend, SLOPE, channel, slope)
            put(trend, INTERCEPT, channel, mean_g - ((mean - centre) + mean_error) * slope)
            misfit = misfit | too_large(mean) | too_large(correlation)
            misfit = misfit | out_of_reach(slope) | out_of_reach(mean_g)
        if is_narrow(rounded_like(gain, trend)):
            misfits += count_true(misfit, walk.channels - channel)
    channels_to_slots(walk, trend)
    return misfits == 0


@inlined
def _gradient_strip(
    strip: Strip,
    x: Values,
    y_grad: Values,
    gating: Gating,
    trend: Matrix,
    frozen: bool,
    pooled: bool,
    x_grad: Values,
    residual_grad: Values | None,
) -> None:
    gate = on_strip(strip, *gating)
    line, gain = line_of(trend, strip), coefficient(trend, _GAIN, strip)
    weight = coefficient(trend, _WEIGHT, strip) if pooled else full_like(gain, 1.0)
    for step in range(strip.steps):
        value = read(x, strip, step)
        g = gated(strip, step, value, y_grad, *gate)
        if residual_grad is not None:
            write(residual_grad, strip, step, g)
        # Frozen statistics leave x out altogether: a zero slope would let its NaN in.
        gradient = gain * g if frozen else gain * (weight * g - along(line, value))
        write(x_grad, strip, step, gradient)
