"""The backward passes. The formulas are those of the CPU backend."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsebn.backends.gpu.normalize import along, fit_line, forward_line
from sparsebn.backends.gpu.statistics import (
    INVSTD,
    PARTS_TILE,
    Source,
    block_channels,
    lane_statistics,
    load_parts,
    store_rows,
)
from sparsebn.backends.gpu.tiles import (
    HEIGHT,
    WIDTH,
    Tiling,
    has_leftovers,
    lane_channels,
    leftovers,
    row_range,
    store_part,
    store_rounded,
    tile,
    total,
)


class Operands(NamedTuple):
    x: Any
    y_grad: Any
    gate_output: Any
    """The forward's output, if a ReLU's gate is to be read from it."""


@triton.jit
def _gate_line(statistics: tl.tuple, gate_work: tl.constexpr) -> Any:
    """The forward's coefficients, bit for bit. Unused, they compile to nothing."""
    work: tl.constexpr = tl.float32 if gate_work is None else gate_work
    return forward_line(statistics, work)


@triton.jit
def _read(
    operands: Operands,
    offsets: tl.tensor,
    mask: tl.tensor,
    line: tl.tuple,
    threshold: tl.tensor,
    gate_work: tl.constexpr,
) -> Any:
    """x, and y_grad where the ReLU, if any, let its input through."""
    x, g = tl.load(operands.x + offsets, mask, 0), tl.load(operands.y_grad + offsets, mask, 0)
    if g.dtype != tl.float64:
        g = g.to(tl.float32)
    if gate_work is not None:
        g = tl.where(along(line, x) > tl.full([], threshold, gate_work), g, 0.0)
    if operands.gate_output is not None:
        g = tl.where(tl.load(operands.gate_output + offsets, mask, 0) > 0, g, 0.0)
    return x, g


@triton.jit(do_not_specialize=["size"])
def sum_gradients(
    operands: Operands,
    parts: tl.tensor,
    source: Source,
    epsilon: tl.float64,
    threshold: tl.float64,
    tiling: Tiling,
    size: tl.int64,
    gate_work: tl.constexpr,
) -> None:
    statistics = lane_statistics(source, tiling, epsilon)
    mean, line = statistics[0] + statistics[1], _gate_line(statistics, gate_work)
    zeros = tl.zeros([HEIGHT, WIDTH], tl.float64)
    sums = (zeros, zeros, zeros)
    first, stop = row_range(tiling, size)
    for row in range(first, stop, HEIGHT):
        offsets, mask = tile(tiling, row, stop)
        sums = _add(sums, _read(operands, offsets, mask, line, threshold, gate_work), mask, mean)
    if has_leftovers(tiling, size):
        offsets, mask = leftovers(tiling, size)
        sums = _add(sums, _read(operands, offsets, mask, line, threshold, gate_work), mask, mean)
    d, g, gd = total(tiling, sums[0]), total(tiling, sums[1]), total(tiling, sums[2])
    store_part(parts, tiling, (tl.zeros_like(d), d, g, gd))


@triton.jit
def _add(sums: tl.tuple, values: tl.tuple, mask: tl.tensor, mean: tl.tensor) -> Any:
    d = tl.where(mask, values[0].to(tl.float64) - mean[None, :], 0.0)
    g = values[1].to(tl.float64)
    return sums[0] + d, sums[1] + g, sums[2] + g * d


@triton.jit(do_not_specialize=["part_count", "rows"])
def merge_gradients(
    parts: tl.tensor,
    part_count: tl.tensor,
    table: tl.tensor,
    sums: tl.tensor,
    parameter_grads: tl.tensor,
    channels: tl.tensor,
    rows: tl.int64,
    recentre: tl.constexpr,
    block: tl.constexpr,
) -> None:
    channel, exists = block_channels(channels, block)
    zeros = tl.zeros([PARTS_TILE // block, block], tl.float64)
    all_d, all_g, all_gd = zeros, zeros, zeros
    for first in range(0, part_count, PARTS_TILE // block):
        part = load_parts(parts, first, part_count, channels, channel, block)
        all_d, all_g, all_gd = all_d + part[1], all_g + part[2], all_gd + part[3]

    d, g, gd = tl.sum(all_d, 0), tl.sum(all_g, 0), tl.sum(all_gd, 0)
    count = tl.zeros_like(d) + rows
    store_rows(sums, channels, channel, exists, (count, d, g, gd))
    if recentre:
        gd -= g * (d / count)
    scale_grad = tl.where(count > 0, gd * tl.load(table + INVSTD * channels + channel), 0.0)
    store_rows(parameter_grads, channels, channel, exists, (scale_grad, g))


@triton.jit(do_not_specialize=["size"])
def propagate(
    operands: Operands,
    sums: tl.tensor,
    x_grad: tl.tensor,
    residual_grad: tl.tensor,
    source: Source,
    epsilon: tl.float64,
    threshold: tl.float64,
    tiling: Tiling,
    size: tl.int64,
    gate_work: tl.constexpr,
    work: tl.constexpr,
) -> None:
    statistics = lane_statistics(source, tiling, epsilon)
    pivot, offset, invstd, scale, _ = statistics
    line, gain = _gate_line(statistics, gate_work), (scale * invstd).to(work)
    trend = None
    if sums is not None:
        start, channels = sums + lane_channels(tiling), tiling.channels
        count = tl.load(start)
        mean_error, mean_g = (
            tl.load(start + channels) / count,
            tl.load(start + 2 * channels) / count,
        )
        correlation = (tl.load(start + 3 * channels) / count - mean_g * mean_error) * invstd
        trend = fit_line(pivot + offset, mean_error, invstd, correlation * invstd, mean_g, work)

    first, stop = row_range(tiling, size)
    for row in range(first, stop, HEIGHT):
        offsets, mask = tile(tiling, row, stop)
        values = _read(operands, offsets, mask, line, threshold, gate_work)
        _write(values, trend, gain, x_grad, residual_grad, offsets, mask)
    if has_leftovers(tiling, size):
        offsets, mask = leftovers(tiling, size)
        values = _read(operands, offsets, mask, line, threshold, gate_work)
        _write(values, trend, gain, x_grad, residual_grad, offsets, mask)


@triton.jit
def _write(
    values: tl.tuple,
    trend: tl.tuple,
    gain: tl.tensor,
    x_grad: tl.tensor,
    residual_grad: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
) -> None:
    x, g = values
    if residual_grad is not None:
        store_rounded(residual_grad + offsets, g, mask)
    if trend is not None:
        g = g - along(trend, x)
    store_rounded(x_grad + offsets, gain[None, :] * g, mask)
