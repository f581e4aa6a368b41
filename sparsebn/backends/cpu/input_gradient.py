"""The second backward pass. With g the gated y_grad and d = x - mean, over n rows:

x_grad = scale * invstd * (g - sum(g) / n - d * invstd**2 * sum(g * d) / n)
"""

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
from sparsebn.backends.cpu.gates import gated
from sparsebn.backends.cpu.slots import channels_to_slots, coefficient
from sparsebn.backends.cpu.strips import read, should_stream, storing, write
from sparsebn.backends.cpu.walk import STREAMING, Strip, Walk, Walker, plan
from sparsebn.backends.interface import (
    INVSTD,
    OFFSET,
    PIVOT,
    SCALE,
    SUM_1,
    SUM_D,
    SUM_G,
    SUM_GD,
    Layout,
)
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
    get,
    inlined,
    is_narrow,
    put,
    rounded_like,
    zeros,
)

# x_grad = gain * (g - trend(x)), where the trend is a line, as in the forward.
_GAIN = LINE_ROWS


@Kernel
def propagate(
    walker: Constant[Walker],
    work: Constant[type],
    gate_work: Constant[type | None],
    frozen: Constant[bool],
    crew: Crew,
    layout: Layout,
    x: Values,
    y_grad: Values,
    output: Values | None,
    threshold: float,
    table: Table,
    sums: Table,
    x_grad: Values,
    residual_grad: Values | None,
) -> bool:
    """Says whether the dtypes were wide enough. If not, nothing was written.

    With `frozen` statistics, `sums` is not read.
    """
    walk = plan(layout, False)
    gate, trend = zeros(gate_work, LINE_ROWS, walk.slots), zeros(work, _GAIN + 1, walk.slots)
    fits = fit_line(walk, table, gate) and _fit_trend(walk, table, sums, frozen, trend)
    visit = _propagate_strip
    arguments = (x, y_grad, gate, output, threshold, trend, frozen, x_grad, residual_grad)
    if fits and should_stream(walk, x_grad, 3) and should_stream(walk, residual_grad, 3):
        for_each_chunk(crew, walk.chunks, True, walker, (walk, STREAMING, visit, arguments))
    elif fits:
        for_each_chunk(crew, walk.chunks, True, walker, (walk, storing(x_grad), visit, arguments))
    free(gate)
    free(trend)
    return fits


@inlined
def _fit_trend(walk: Walk, table: Table, sums: Table, frozen: bool, trend: Matrix) -> bool:
    misfits = 0
    for channel in range(0, walk.channels, LANES):
        invstd = get(table, INVSTD, channel)
        mean = get(table, PIVOT, channel) + get(table, OFFSET, channel)
        gain = get(table, SCALE, channel) * invstd
        put(trend, _GAIN, channel, gain)
        misfit = out_of_reach(gain)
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
def _propagate_strip(
    strip: Strip,
    x: Values,
    y_grad: Values,
    gate_line: Matrix | None,
    output: Values | None,
    threshold: float,
    trend: Matrix,
    frozen: bool,
    x_grad: Values,
    residual_grad: Values | None,
) -> None:
    gate = line_of(gate_line, strip) if gate_line is not None else None
    line, gain = line_of(trend, strip), coefficient(trend, _GAIN, strip)
    for step in range(strip.steps):
        value = read(x, strip, step)
        g = gated(strip, step, value, y_grad, gate, output, threshold)
        if residual_grad is not None:
            write(residual_grad, strip, step, g)
        # Frozen statistics leave x out altogether: a zero slope would let its NaN in.
        gradient = gain * g if frozen else gain * (g - along(line, value))
        write(x_grad, strip, step, gradient)
