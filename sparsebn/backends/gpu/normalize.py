"""The second forward pass: y = max((x * zoom - centre) * slope + intercept + residual, 0).

As on the CPU, the centre's rounding error goes into the intercept. `zoom` is a power of two near
invstd: it changes no digit, and keeps each step within float32 whatever the data's magnitude.
"""

from typing import Any

import triton
import triton.language as tl

from sparsebn.backends.gpu.statistics import Source, lane_statistics
from sparsebn.backends.gpu.tiles import (
    HEIGHT,
    Tiling,
    has_leftovers,
    leftovers,
    row_range,
    store_rounded,
    tile,
)


@triton.jit
def fit_line(
    pivot: tl.tensor,
    offset: tl.tensor,
    invstd: tl.tensor,
    slope: tl.tensor,
    at_mean: tl.tensor,
    work: tl.constexpr,
) -> Any:
    """The coefficients, in `work`, of `(x - (pivot + offset)) * slope + at_mean`."""
    zoom = tl.minimum(invstd, 2.0**100 / tl.abs(pivot + offset))
    zoom = tl.minimum(tl.maximum(zoom, 2.0**-126), 2.0**126)
    zoom = (zoom.to(tl.int64, bitcast=True) >> 52 << 52).to(tl.float64, bitcast=True)
    centre = ((pivot + offset) * zoom).to(work)
    intercept = at_mean - ((pivot - centre.to(tl.float64) / zoom) + offset) * slope
    return zoom.to(work), centre, (slope / zoom).to(work), intercept.to(work)


@triton.jit
def forward_line(statistics: tl.tuple, work: tl.constexpr) -> Any:
    pivot, offset, invstd, scale, bias = statistics
    return fit_line(pivot, offset, invstd, scale * invstd, bias, work)


@triton.jit
def along(line: tl.tuple, x: tl.tensor) -> Any:
    zoom, centre, slope, intercept = line
    zoomed = tl.fma(x.to(zoom.dtype), zoom[None, :], -centre[None, :])
    return tl.fma(zoomed, slope[None, :], intercept[None, :])


@triton.jit(do_not_specialize=["size"])
def normalize(
    x: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    source: Source,
    epsilon: tl.float64,
    tiling: Tiling,
    size: tl.int64,
    relu: tl.constexpr,
    work: tl.constexpr,
) -> None:
    line = forward_line(lane_statistics(source, tiling, epsilon), work)
    first, stop = row_range(tiling, size)
    for row in range(first, stop, HEIGHT):
        offsets, mask = tile(tiling, row, stop)
        _normalize_tile(x, residual, out, offsets, mask, line, relu)
    if has_leftovers(tiling, size):
        offsets, mask = leftovers(tiling, size)
        _normalize_tile(x, residual, out, offsets, mask, line, relu)


@triton.jit
def _normalize_tile(
    x: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    line: tl.tuple,
    relu: tl.constexpr,
) -> None:
    y = along(line, tl.load(x + offsets, mask, 0))
    if residual is not None:
        y += tl.load(residual + offsets, mask, 0).to(y.dtype)
    if relu:
        y = tl.where(y < 0, 0.0, y)  # NaN stays NaN.
    store_rounded(out + offsets, y, mask)
