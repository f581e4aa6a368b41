"""The backward's per-channel step, in float64: merge the sums, and fit the gradient's trend.

The input's gradient is what is left of g after its trend, the line through g against x:

    x_grad = (g * lift - level - d * tilt) * gain,  where d = x * zoom - centre

`lift` is a power of two that keeps each step within float32, as `zoom` does.
"""

import triton
import triton.language as tl

from sparsebn.backends.gpu.channels import (
    PARTS_TILE,
    load_parts,
    load_row,
    own_channels,
    store_rows,
)
from sparsebn.backends.gpu.coefficients import INVSTD, OFFSET, PIVOT, SCALE, centring, power_near

TREND_ROWS = 4


@triton.jit
def merge_gradients(
    parts: tl.tensor,
    table: tl.tensor,
    sums: tl.tensor,
    scale_grad: tl.tensor,
    bias_grad: tl.tensor,
    trend: tl.tensor,
    part_count: tl.int64,
    channels: tl.int64,
    fusion: tl.constexpr,
    recentre: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Fill the outputs that are given.

    The parts are sums of the d of `fusion`'s line, or without one of x - mean.
    """
    own = own_channels(channels, block)
    count = tl.zeros([PARTS_TILE // block, block], tl.float64)
    d, g, gd = count, count, count
    for first in range(0, part_count, PARTS_TILE // block):
        part = load_parts(parts, first, part_count, own)
        count, d, g, gd = count + part[0], d + part[1], g + part[2], gd + part[3]
    count, d, g, gd = tl.sum(count, 0), tl.sum(d, 0), tl.sum(g, 0), tl.sum(gd, 0)

    pivot, offset = load_row(table, PIVOT, own), load_row(table, OFFSET, own)
    invstd = load_row(table, INVSTD, own)
    if fusion is not None:
        _, _, unit, shift = centring(pivot, offset, invstd, fusion.work)
        d, gd = d * unit + count * shift, gd * unit + g * shift
    if sums is not None:
        store_rows(sums, own, (count, d, g, gd))

    mean_error, mean_g = d / count, g / count
    if recentre:
        gd -= g * mean_error
    if scale_grad is not None:
        store_rows(scale_grad, own, (tl.where(count > 0, gd * invstd, 0.0),))
        store_rows(bias_grad, own, (g,))
    if trend is not None:
        _, _, unit, shift = centring(pivot, offset, invstd, trend.dtype.element_ty)
        correlation, gain = gd / count * invstd, load_row(table, SCALE, own) * invstd
        # Lifting is for gradients that float32 holds badly, so a mildly small gain is left alone.
        wanted = tl.maximum(tl.abs(gain), tl.minimum(tl.abs(gain) * 2.0**60, 1.0))
        lift, drop = power_near(wanted, tl.maximum(tl.abs(mean_g), tl.abs(correlation)))
        rate = correlation * invstd
        level = mean_g + rate * (shift - mean_error)
        store_rows(trend, own, (lift, level * lift, rate * unit * lift, gain * drop))
