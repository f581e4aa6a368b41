"""Batch norm's line, (x * zoom - centre) * slope + intercept, fitted once for each channel.

As on the CPU, the centre's rounding error goes into the intercept. `zoom` is a power of two near
invstd: it changes no digit, and keeps each step within float32 whatever the data's magnitude.

This backend's table holds the line twice after its own rows, in float64 and then in float32.
"""

from typing import Any

import triton
import triton.language as tl

from sparsebn.backends import tables
from sparsebn.backends.gpu.channels import load_row, own_channels, store_rows

PIVOT, OFFSET = tl.constexpr(tables.PIVOT), tl.constexpr(tables.OFFSET)
INVSTD, SCALE = tl.constexpr(tables.INVSTD), tl.constexpr(tables.SCALE)
BIAS = tl.constexpr(tables.BIAS)

_WIDE_LINE, _NARROW_LINE = tl.constexpr(tables.TABLE_ROWS), tl.constexpr(tables.TABLE_ROWS + 4)
GPU_TABLE_ROWS = tables.TABLE_ROWS + 6


@triton.jit
def power_near(target: tl.tensor, size: tl.tensor) -> Any:
    """A power of two near `target` that float32 holds, also times `size`; and its reciprocal."""
    wanted = (target.to(tl.int64, bitcast=True) >> 52 & 2047) - 1023
    room = 100 - ((size.to(tl.int64, bitcast=True) >> 52 & 2047) - 1023)
    exponent = tl.minimum(tl.maximum(tl.minimum(wanted, room), -126), 126)
    power, reciprocal = (1023 + exponent) << 52, (1023 - exponent) << 52
    return power.to(tl.float64, bitcast=True), reciprocal.to(tl.float64, bitcast=True)


@triton.jit
def centring(pivot: tl.tensor, offset: tl.tensor, invstd: tl.tensor, work: tl.constexpr) -> Any:
    """(zoom, centre, unit, shift), such that x - mean = (x * zoom - centre) * unit + shift."""
    zoom, unit = power_near(invstd, pivot + offset)
    centre = ((pivot + offset) * zoom).to(work).to(tl.float64)
    return zoom, centre, unit, (centre * unit - pivot) - offset


@triton.jit
def store_lines(table: tl.tensor, own: tl.tuple, rows: tl.tuple) -> None:
    """`rows` are the table's pivot, offset, invstd, scale and bias."""
    pivot, offset, invstd, scale, bias = rows
    gain = scale * invstd
    for narrow in tl.static_range(2):
        zoom, centre, unit, shift = centring(
            pivot, offset, invstd, tl.float32 if narrow else tl.float64
        )
        line = zoom, centre, gain * unit, bias + gain * shift
        store_rows(_line_in(table, own[2], tl.float32 if narrow else tl.float64), own, line)


@triton.jit
def fit_lines(table: tl.tensor, channels: tl.int64, block: tl.constexpr) -> None:
    """For a table that came without them."""
    own = own_channels(channels, block)
    pivot, offset = load_row(table, PIVOT, own), load_row(table, OFFSET, own)
    invstd, scale = load_row(table, INVSTD, own), load_row(table, SCALE, own)
    store_lines(table, own, (pivot, offset, invstd, scale, load_row(table, BIAS, own)))


@triton.jit
def load_line(
    table: tl.tensor, channels: tl.constexpr, channel: tl.tensor, work: tl.constexpr
) -> Any:
    return load_coefficients(_line_in(table, channels, work), channels, channel)


@triton.jit
def load_coefficients(matrix: tl.tensor, channels: tl.constexpr, channel: tl.tensor) -> Any:
    """Four rows. Those that go unused compile to nothing."""
    start = matrix + channel
    return (
        tl.load(start),
        tl.load(start + channels),
        tl.load(start + 2 * channels),
        tl.load(start + 3 * channels),
    )


@triton.jit
def _line_in(table: tl.tensor, channels: tl.tensor, work: tl.constexpr) -> Any:
    if work == tl.float64:
        return table + _WIDE_LINE * channels
    else:
        return table.to(tl.pointer_type(tl.float32)) + 2 * _NARROW_LINE * channels
