"""The per-channel step: merge partial moments, guard, and update the running statistics."""

from math import isfinite, sqrt

from sparsebn.backends.cpu.compiler import Kernel, Matrix, Table, inlined
from sparsebn.backends.interface import (
    COUNT,
    INVSTD,
    MEAN_OUT,
    MOMENT_ROWS,
    OFFSET,
    PIVOT,
    TABLE_ROWS,
    USED_INVSTD,
    USED_MEAN,
    USED_VARIANCE,
    VARIANCE,
    VARIANCE_OUT,
)

# This backend's table has three more rows, for the running statistics and the guard's verdict.
RUNNING_MEAN, RUNNING_VARIANCE, REJECTED = range(TABLE_ROWS, CPU_TABLE_ROWS := TABLE_ROWS + 3)


@Kernel
def from_batch(
    parts: Table,
    table: Table,
    report: Matrix,
    epsilon: float,
    tracking: bool,
    keep: float,
    take: float,
    unbiased: bool,
    largest: float,
) -> int:
    """Use the merged `parts`. Counts the channels whose statistics are NaN or above `largest`."""
    rejections = 0
    for channel in range(table.shape[1]):
        count, pivot, offset, variance = _merge(parts, channel)
        table[COUNT, channel] = count
        table[PIVOT, channel] = pivot
        table[OFFSET, channel] = offset
        table[VARIANCE, channel] = variance
        table[INVSTD, channel] = _inverse_deviation(variance + epsilon)

        mean = pivot + offset
        if unbiased and count > 1:
            variance *= count / (count - 1)
        rejected = not isfinite(variance)
        if tracking:
            mean, variance = take * mean, take * variance
            if keep > 0:
                mean += keep * table[RUNNING_MEAN, channel]
                variance += keep * table[RUNNING_VARIANCE, channel]
        rejected = rejected or abs(mean) > largest or variance > largest
        if not tracking or (count > 1 and not rejected):
            table[RUNNING_MEAN, channel] = mean
            table[RUNNING_VARIANCE, channel] = variance
        table[REJECTED, channel] = rejected
        rejections += rejected
        _report(table, report, channel)
    return rejections


@Kernel
def from_running(table: Table, report: Matrix, epsilon: float, inverted: bool) -> int:
    """Use the running statistics. Counts the channels whose variance is negative."""
    rejections = 0
    for channel in range(table.shape[1]):
        variance = table[RUNNING_VARIANCE, channel]
        table[COUNT, channel] = table[OFFSET, channel] = 0.0
        table[PIVOT, channel] = table[RUNNING_MEAN, channel]
        table[VARIANCE, channel] = variance
        table[INVSTD, channel] = variance if inverted else _inverse_deviation(variance + epsilon)
        table[REJECTED, channel] = variance < 0
        rejections += variance < 0
        _report(table, report, channel)
    return rejections


@inlined
def _merge(parts: Table, channel: int) -> tuple[float, float, float, float]:
    """Chan's formula, with every mean taken as an offset from the first pivot."""
    count = pivot = offset = variance = 0.0
    row = 0
    while row < parts.shape[0]:
        added = parts[row + COUNT, channel]
        if count == 0 and added > 0:
            pivot, offset = parts[row + PIVOT, channel], parts[row + OFFSET, channel]
            variance = parts[row + VARIANCE, channel]
        elif added > 0:
            old, new = count / (count + added), added / (count + added)
            gap = (parts[row + PIVOT, channel] - pivot) + (parts[row + OFFSET, channel] - offset)
            offset += new * gap
            variance = old * variance + new * parts[row + VARIANCE, channel] + old * new * gap * gap
        count += added
        row += MOMENT_ROWS
    return count, pivot, offset, variance


@inlined
def _inverse_deviation(variance: float) -> float:
    # Zero makes a constant channel come out as its bias when epsilon is 0 too.
    return 0.0 if variance == 0 else 1.0 / sqrt(variance)


@inlined
def _report(table: Table, report: Matrix, channel: int) -> None:
    report[MEAN_OUT, channel] = table[RUNNING_MEAN, channel]
    report[VARIANCE_OUT, channel] = table[RUNNING_VARIANCE, channel]
    report[USED_MEAN, channel] = table[PIVOT, channel] + table[OFFSET, channel]
    report[USED_INVSTD, channel] = table[INVSTD, channel]
    report[USED_VARIANCE, channel] = table[VARIANCE, channel]
