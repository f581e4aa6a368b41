"""The per-channel step, in float64: choose the statistics, and fit the line to them."""

from typing import Any

import triton
import triton.language as tl

from sparsebn.backends.gpu.channels import PARTS_TILE, load_parts, own_channels, store_rows
from sparsebn.backends.gpu.coefficients import store_lines


@triton.jit
def from_batch(
    parts: tl.tensor,
    table: tl.tensor,
    report: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    counter: tl.tensor,
    part_count: tl.int64,
    channels: tl.int64,
    epsilon: tl.float64,
    keep: tl.float64,
    take: tl.float64,
    largest: tl.float64,
    unbiased: tl.constexpr,
    in_place: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Merge the parts, guard, and update the running statistics."""
    own = own_channels(channels, block)
    count, pivot, offset, variance = _merge(parts, part_count, own, block)
    if counter is not None:  # Atomic, so that only one of the program's threads adds.
        tl.atomic_add(counter, 1, tl.program_id(0) == 0, sem="relaxed")

    mean_out, variance_out = pivot + offset, variance
    if unbiased:
        variance_out = variance * (count / tl.maximum(count - 1, 1.0))
    if running_mean is not None:
        old_mean, old_variance = _given(running_mean, own, 0), _given(running_variance, own, 1)
        mean_out = mean_out * take + tl.where(keep != 0, old_mean * keep, 0.0)
        variance_out = variance_out * take + tl.where(keep != 0, old_variance * keep, 0.0)
        rejected = (variance != variance) | (tl.abs(mean_out) > largest) | (variance_out > largest)
        kept = rejected | (count <= 1)
        mean_out = tl.where(kept, old_mean, mean_out)
        variance_out = tl.where(kept, old_variance, variance_out)
        if in_place:
            tl.debug_barrier()  # Every thread has read the old values before one overwrites them.
            store_rows(running_mean, own, (mean_out,))
            store_rows(running_variance, own, (variance_out,))

    moments, invstd = (count, pivot, offset, variance), _inverse_deviation(variance + epsilon)
    _record(table, report, scale, bias, own, moments, invstd, (mean_out, variance_out))


@triton.jit
def from_running(
    table: tl.tensor,
    report: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    channels: tl.int64,
    epsilon: tl.float64,
    inverted: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Use the running statistics. An `inverted` variance is an inverse deviation already."""
    own = own_channels(channels, block)
    mean, variance = _given(running_mean, own, 0), _given(running_variance, own, 1)
    invstd = variance if inverted else _inverse_deviation(variance + epsilon)
    zero = tl.zeros([block], tl.float64)
    _record(table, report, scale, bias, own, (zero, mean, zero, variance), invstd, (mean, variance))


@triton.jit
def _merge(parts: tl.tensor, part_count: tl.tensor, own: tl.tuple, block: tl.constexpr) -> Any:
    """Chan's formula for many parts, with each mean taken as an offset from one of the pivots."""
    counts, pivots, _, _ = load_parts(parts, 0, part_count, own)
    pivot = tl.max(tl.where(counts > 0, pivots, -float("inf")), 0)
    pivot = tl.where(pivot > -float("inf"), pivot, 0.0)

    total = tl.zeros_like(counts)
    gaps, squares = total, total
    for first in range(0, part_count, PARTS_TILE // block):
        counts, pivots, offsets, _variances = load_parts(parts, first, part_count, own)
        total += counts
        gaps += tl.where(counts > 0, counts * ((pivots - pivot[None, :]) + offsets), 0.0)
    count = tl.sum(total, 0)
    weight = 1 / tl.maximum(count, 1.0)
    offset = tl.sum(gaps, 0) * weight

    for first in range(0, part_count, PARTS_TILE // block):
        counts, pivots, offsets, variances = load_parts(parts, first, part_count, own)
        gap = (pivots - pivot[None, :]) + (offsets - offset[None, :])
        squares += tl.where(counts > 0, counts * tl.fma(gap, gap, variances), 0.0)
    variance = tl.sum(squares, 0) * weight
    nan_unless_finite = variance - variance
    return count, pivot, offset + nan_unless_finite, variance + nan_unless_finite


@triton.jit
def _given(vector: tl.tensor, own: tl.tuple, default: tl.constexpr) -> Any:
    if vector is None:
        return tl.full(own[0].shape, default, tl.float64)
    else:
        return tl.load(vector + own[0]).to(tl.float64)


@triton.jit
def _inverse_deviation(variance: tl.tensor) -> Any:
    # Zero makes a constant channel come out as its bias when epsilon is 0 too.
    return tl.where(variance == 0, 0.0, 1.0 / tl.sqrt(variance))


@triton.jit
def _record(
    table: tl.tensor,
    report: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    own: tl.tuple,
    moments: tl.tuple,
    invstd: tl.tensor,
    running: tl.tuple,
) -> None:
    """Fill the table and the report, whose rows are listed here in their order."""
    count, pivot, offset, variance = moments
    scales, biases = _given(scale, own, 1), _given(bias, own, 0)
    store_rows(table, own, (count, pivot, offset, variance, invstd, scales, biases))
    store_lines(table, own, (pivot, offset, invstd, scales, biases))
    if report is not None:
        store_rows(report, own, (running[0], running[1], pivot + offset, invstd, variance))
