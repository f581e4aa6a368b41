"""Per-channel statistics: measuring them, merging them, and reading them in the other passes.

Sums are float64, about a pivot that each program takes from its own first row. So cancellation is
bounded by one program's share of the rows, and no second attempt has to wait for the first.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsebn.backends import interface
from sparsebn.backends.gpu.tiles import (
    HEIGHT,
    WIDTH,
    Tiling,
    has_leftovers,
    lane_channels,
    leads_channel,
    leftovers,
    row_range,
    store_part,
    store_rounded,
    tile,
    total,
)

# Tuples of rows are in the interface's order.
MOMENT_ROWS = tl.constexpr(interface.MOMENT_ROWS)
PIVOT, OFFSET = tl.constexpr(interface.PIVOT), tl.constexpr(interface.OFFSET)
INVSTD, SCALE = tl.constexpr(interface.INVSTD), tl.constexpr(interface.SCALE)
BIAS = tl.constexpr(interface.BIAS)
PARTS_TILE = tl.constexpr(1024)


class Source(NamedTuple):
    """Where a kernel finds its statistics: in the table, or, given a report, in the parameters."""

    table: Any
    report: Any
    mean: Any
    variance: Any
    scale: Any
    bias: Any


@triton.jit(do_not_specialize=["size"])
def measure(x: tl.tensor, parts: tl.tensor, tiling: Tiling, size: tl.int64) -> None:
    first, stop = row_range(tiling, size)
    offsets, mask = tile(tiling, first, tl.minimum(first + 1, stop))
    if (first == stop) & has_leftovers(tiling, size):
        offsets, mask = leftovers(tiling, size)
    if tiling.width is None:
        mask = mask & (tl.arange(0, WIDTH) == 0)[None, :]
    pivot = total(tiling, tl.load(x + offsets, mask, 0).to(tl.float64))

    counts = tl.zeros([HEIGHT, WIDTH], tl.int32)
    deviations = tl.zeros([HEIGHT, WIDTH], tl.float64)
    squares = tl.zeros([HEIGHT, WIDTH], tl.float64)
    for row in range(first, stop, HEIGHT):
        offsets, mask = tile(tiling, row, stop)
        counts, deviations, squares = _add(x, offsets, mask, pivot, counts, deviations, squares)
    if has_leftovers(tiling, size):
        offsets, mask = leftovers(tiling, size)
        counts, deviations, squares = _add(x, offsets, mask, pivot, counts, deviations, squares)

    count = total(tiling, counts.to(tl.float64))
    offset = total(tiling, deviations) / tl.maximum(count, 1.0)
    variance = total(tiling, squares) / tl.maximum(count, 1.0) - offset * offset
    store_part(parts, tiling, (count, pivot, offset, tl.where(variance < 0, 0.0, variance)))


@triton.jit
def _add(
    x: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    pivot: tl.tensor,
    counts: tl.tensor,
    sums: tl.tensor,
    squares: tl.tensor,
) -> Any:
    value = tl.load(x + offsets, mask, 0).to(tl.float64)
    deviation = tl.where(mask, value - pivot[None, :], 0.0)
    return counts + mask.to(tl.int32), sums + deviation, squares + deviation * deviation


@triton.jit(do_not_specialize=["part_count"])
def from_batch(
    parts: tl.tensor,
    part_count: tl.tensor,
    source: Source,
    channels: tl.tensor,
    epsilon: tl.float64,
    keep: tl.float64,
    take: tl.float64,
    largest: tl.float64,
    unbiased: tl.constexpr,
    in_place: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Merge the parts, guard, and update the running statistics, for `block` channels."""
    channel, exists = block_channels(channels, block)
    count, pivot, offset, variance = _merge(parts, part_count, channels, channel, block)

    mean_out, variance_out = pivot + offset, variance
    if unbiased:
        variance_out = variance * (count / tl.maximum(count - 1, 1.0))
    if source.mean is not None:
        old_mean, old_variance = (
            _vector(source.mean, channel, 0),
            _vector(source.variance, channel, 1),
        )
        mean_out = take * mean_out + tl.where(keep > 0, keep * old_mean, 0.0)
        variance_out = take * variance_out + tl.where(keep > 0, keep * old_variance, 0.0)
        rejected = (variance != variance) | (tl.abs(mean_out) > largest) | (variance_out > largest)
        kept = rejected | (count <= 1)
        mean_out = tl.where(kept, old_mean, mean_out)
        variance_out = tl.where(kept, old_variance, variance_out)
        if in_place:
            tl.debug_barrier()  # Every thread has read the old values before one overwrites them.
            store_rounded(source.mean + channel, mean_out, exists)
            store_rounded(source.variance + channel, variance_out, exists)

    scale, bias = _vector(source.scale, channel, 1), _vector(source.bias, channel, 0)
    rows = (count, pivot, offset, variance, _inverse_deviation(variance + epsilon), scale, bias)
    _publish(source, channels, channel, exists, rows, mean_out, variance_out)


@triton.jit
def block_channels(channels: tl.tensor, block: tl.constexpr) -> Any:
    """This program's channels, and which exist. The others repeat the last, so loads are safe."""
    channel = tl.program_id(0) * block + tl.arange(0, block)
    return tl.minimum(channel, channels - 1), channel < channels


@triton.jit
def _merge(
    parts: tl.tensor,
    part_count: tl.tensor,
    channels: tl.tensor,
    channel: tl.tensor,
    block: tl.constexpr,
) -> Any:
    """Chan's formula for many parts, with each mean taken as an offset from one of the pivots."""
    counts, pivots, _, _ = load_parts(parts, 0, part_count, channels, channel, block)
    pivot = tl.max(tl.where(counts > 0, pivots, -float("inf")), 0)
    pivot = tl.where(tl.max(counts, 0) > 0, pivot, 0.0)

    all_counts, gaps, squares = tl.zeros_like(counts), tl.zeros_like(counts), tl.zeros_like(counts)
    for first in range(0, part_count, PARTS_TILE // block):
        counts, pivots, offsets, _variances = load_parts(
            parts, first, part_count, channels, channel, block
        )
        all_counts += counts
        gaps += tl.where(counts > 0, counts * ((pivots - pivot[None, :]) + offsets), 0.0)
    count = tl.sum(all_counts, 0)
    offset = tl.sum(gaps, 0) / tl.maximum(count, 1.0)

    for first in range(0, part_count, PARTS_TILE // block):
        counts, pivots, offsets, variances = load_parts(
            parts, first, part_count, channels, channel, block
        )
        gap = (pivots - pivot[None, :]) + (offsets - offset[None, :])
        squares += tl.where(counts > 0, counts * (variances + gap * gap), 0.0)
    variance = tl.sum(squares, 0) / tl.maximum(count, 1.0)
    nan_unless_finite = variance - variance
    return count, pivot, offset + nan_unless_finite, variance + nan_unless_finite


@triton.jit
def load_parts(
    parts: tl.tensor,
    first: tl.tensor,
    part_count: tl.tensor,
    channels: tl.tensor,
    channel: tl.tensor,
    block: tl.constexpr,
) -> Any:
    """The four rows of a tile of parts, each [parts, block], with zeros past the last part."""
    part = (first + tl.arange(0, PARTS_TILE // block))[:, None].to(tl.int64)
    start, mask = parts + part * MOMENT_ROWS * channels + channel[None, :], part < part_count
    return (
        tl.load(start, mask, 0),
        tl.load(start + channels, mask, 0),
        tl.load(start + 2 * channels, mask, 0),
        tl.load(start + 3 * channels, mask, 0),
    )


@triton.jit
def lane_statistics(source: Source, tiling: Tiling, epsilon: tl.tensor) -> Any:
    """(pivot, offset, invstd, scale, bias) for each lane.

    Running statistics need no launch of their own: the first pass to use them fills the table.
    A negative epsilon says that their variance is an inverse standard deviation already.
    """
    channel, channels = lane_channels(tiling), tiling.channels
    if source.report is None:
        start = source.table + channel
        return (
            tl.load(start + PIVOT * channels),
            tl.load(start + OFFSET * channels),
            tl.load(start + INVSTD * channels),
            tl.load(start + SCALE * channels),
            tl.load(start + BIAS * channels),
        )
    else:
        mean, variance = _vector(source.mean, channel, 0), _vector(source.variance, channel, 1)
        scale, bias = _vector(source.scale, channel, 1), _vector(source.bias, channel, 0)
        invstd = tl.where(epsilon < 0, variance, _inverse_deviation(variance + epsilon))
        zero = tl.zeros_like(mean)
        rows = (zero, mean, zero, variance, invstd, scale, bias)
        _publish(source, channels, channel, leads_channel(tiling), rows, mean, variance)
        return mean, zero, invstd, scale, bias


@triton.jit
def _vector(vector: tl.tensor, channel: tl.tensor, default: tl.constexpr) -> Any:
    if vector is None:
        return tl.full(channel.shape, default, tl.float64)
    else:
        return tl.load(vector + channel).to(tl.float64)


@triton.jit
def _inverse_deviation(variance: tl.tensor) -> Any:
    return tl.where(variance == 0, 0.0, 1.0 / tl.sqrt(variance))


@triton.jit
def _publish(
    source: Source,
    channels: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    rows: tl.tuple,
    mean_out: tl.tensor,
    variance_out: tl.tensor,
) -> None:
    _, pivot, offset, variance, invstd, _, _ = rows
    store_rows(source.table, channels, channel, mask, rows)
    report = (mean_out, variance_out, pivot + offset, invstd, variance)
    store_rows(source.report, channels, channel, mask, report)


@triton.jit
def store_rows(
    matrix: tl.tensor, channels: tl.tensor, channel: tl.tensor, mask: tl.tensor, rows: tl.tuple
) -> None:
    for row in tl.static_range(len(rows)):
        store_rounded(matrix + row * channels + channel, rows[row], mask)
