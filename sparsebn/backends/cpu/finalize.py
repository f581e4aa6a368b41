"""The per-channel step: merge partial moments, guard, and update the running statistics."""

from math import inf

from sparsebn.backends.tables import (
    BIAS,
    COUNT,
    INVSTD,
    MEAN_OUT,
    MOMENT_ROWS,
    OFFSET,
    PIVOT,
    SCALE,
    TABLE_ROWS,
    USED_INVSTD,
    USED_MEAN,
    USED_VARIANCE,
    VARIANCE,
    VARIANCE_OUT,
)
from sparsebn.dtypes import PRECISIONS
from sparsebn.jit import (
    LANES,
    Kernel,
    Mask,
    Matrix,
    Parameter,
    Table,
    Vector,
    address,
    count_true,
    get,
    inlined,
    is_narrow,
    load,
    magnitude,
    put,
    splat,
    sqrt,
    store,
    views,
    where,
)

# This backend's table has three more rows, for the running statistics and the guard's verdict.
_RUNNING_MEAN, _RUNNING_VARIANCE, REJECTED = range(TABLE_ROWS, CPU_TABLE_ROWS := TABLE_ROWS + 3)
_LARGEST_FLOAT32, _LARGEST_FLOAT64 = PRECISIONS["float32"].largest, PRECISIONS["float64"].largest

Parameters = tuple[Parameter, Parameter, Parameter, Parameter]
Settings = tuple[float, float, bool, bool, float]
"""An `Update`."""
Moments = tuple[Vector, Vector, Vector, Vector]


@Kernel
def from_batch(
    parts: Table,
    part_count: int,
    parameters: Parameters,
    table: Table,
    report: Matrix,
    epsilon: float,
    update: Settings,
    expected: int,
) -> int:
    """Use the merged `parts`. Counts the channels whose statistics are NaN or too large to store.

    The running statistics are written only if that count is the one `expected`. A single part may
    lie in the table itself.
    """
    keep, take, unbiased, in_place, largest = update
    tracking = _is_given(parameters[0])
    if in_place and tracking:
        narrow = address(views(parameters[0])[0]) | address(views(parameters[1])[0]) != 0
    else:
        narrow = is_narrow(get(report, 0, 0))
    largest = min(largest, _LARGEST_FLOAT32 if narrow else _LARGEST_FLOAT64)
    rejections, channels = 0, table.shape[1]
    for channel in range(0, channels, LANES):
        lanes = channels - channel
        count, pivot, offset, variance = moments = _merge(parts, part_count, channel)
        invstd = _inverse_deviation(variance + epsilon)

        mean = pivot + offset
        if unbiased:
            variance = where(count > 1.0, variance * (count / (count - 1.0)), variance)
        rejected = ~(variance < inf)
        old_mean = _given(parameters[0], channel, lanes, 0.0)
        old_variance = _given(parameters[1], channel, lanes, 0.0)
        if tracking:
            mean, variance = take * mean, take * variance
            if keep != 0:
                mean, variance = mean + keep * old_mean, variance + keep * old_variance
        rejected = rejected | (magnitude(mean) > largest) | (variance > largest)
        if tracking:
            kept = rejected | (count <= 1.0)
            mean, variance = where(kept, old_mean, mean), where(kept, old_variance, variance)
        put(table, _RUNNING_MEAN, channel, mean)
        put(table, _RUNNING_VARIANCE, channel, variance)
        running = mean, variance
        rejections += _record(
            table, report, channel, parameters, moments, invstd, running, rejected
        )

    if in_place and rejections == expected:
        for channel in range(0, channels, LANES):
            _overwrite(parameters[0], channel, table, _RUNNING_MEAN)
            _overwrite(parameters[1], channel, table, _RUNNING_VARIANCE)
    return rejections


@Kernel
def from_running(
    parameters: Parameters, table: Table, report: Matrix, epsilon: float, inverted: bool
) -> int:
    """Use the running statistics. Counts the channels whose variance is negative."""
    rejections, channels = 0, table.shape[1]
    for channel in range(0, channels, LANES):
        mean = _given(parameters[0], channel, channels - channel, 0.0)
        variance = _given(parameters[1], channel, channels - channel, 1.0)
        invstd = variance if inverted else _inverse_deviation(variance + epsilon)
        moments, running = (splat(0.0), mean, splat(0.0), variance), (mean, variance)
        rejections += _record(
            table, report, channel, parameters, moments, invstd, running, variance < 0.0
        )
    return rejections


@inlined
def _merge(parts: Table, part_count: int, channel: int) -> Moments:
    """Chan's formula, with every mean taken as an offset from the first pivot."""
    count = pivot = offset = variance = splat(0.0)
    for row in range(0, part_count * MOMENT_ROWS, MOMENT_ROWS):
        added, part_pivot = get(parts, row + COUNT, channel), get(parts, row + PIVOT, channel)
        part_offset = get(parts, row + OFFSET, channel)
        part_variance = get(parts, row + VARIANCE, channel)
        first, later = (count == 0.0) & (added > 0.0), (count > 0.0) & (added > 0.0)
        if row > 0:
            old, new = count / (count + added), added / (count + added)
            gap = (part_pivot - pivot) + (part_offset - offset)
            merged = old * variance + new * part_variance + old * new * gap * gap
            offset, variance = (
                where(later, offset + new * gap, offset),
                where(later, merged, variance),
            )
        pivot, offset = where(first, part_pivot, pivot), where(first, part_offset, offset)
        count, variance = count + added, where(first, part_variance, variance)
    return count, pivot, offset, variance


@inlined
def _inverse_deviation(variance: Vector) -> Vector:
    # Zero makes a constant channel come out as its bias when epsilon is 0 too.
    return where(variance == 0.0, 0.0, 1.0 / sqrt(variance))


@inlined
def _record(
    table: Table,
    report: Matrix,
    channel: int,
    parameters: Parameters,
    moments: Moments,
    invstd: Vector,
    running: tuple[Vector, Vector],
    rejected: Mask,
) -> int:
    """Fill a vector's columns of the table and the report, and count the rejected among them."""
    count, pivot, offset, variance = moments
    lanes = table.shape[1] - channel
    put(table, COUNT, channel, count)
    put(table, PIVOT, channel, pivot)
    put(table, OFFSET, channel, offset)
    put(table, VARIANCE, channel, variance)
    put(table, INVSTD, channel, invstd)
    put(table, SCALE, channel, _given(parameters[2], channel, lanes, 1.0))
    put(table, BIAS, channel, _given(parameters[3], channel, lanes, 0.0))
    put(table, REJECTED, channel, where(rejected, 1.0, 0.0))
    put(report, MEAN_OUT, channel, running[0])
    put(report, VARIANCE_OUT, channel, running[1])
    put(report, USED_MEAN, channel, pivot + offset)
    put(report, USED_INVSTD, channel, invstd)
    put(report, USED_VARIANCE, channel, variance)
    rejections: int = count_true(rejected, lanes)
    return rejections


@inlined
def _is_given(parameter: Parameter) -> bool:
    narrow, wide = views(parameter)
    return bool(address(narrow) | address(wide))


@inlined
def _given(parameter: Parameter, channel: int, lanes: int, default: float) -> Vector:
    narrow, wide = views(parameter)
    if address(narrow):
        return load(narrow, channel, lanes) * splat(1.0)
    return load(wide, channel, lanes) if address(wide) else splat(default)


@inlined
def _overwrite(parameter: Parameter, channel: int, table: Table, row: int) -> None:
    narrow, wide = views(parameter)
    if address(narrow):
        store(narrow, channel, table.shape[1] - channel, get(table, row, channel))
    elif address(wide):
        store(wide, channel, table.shape[1] - channel, get(table, row, channel))
