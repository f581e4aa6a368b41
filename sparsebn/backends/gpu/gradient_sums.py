"""The first backward pass: each program sums d = x * zoom - centre, g, and g * d.

An error in these sums reaches an outlier's gradient multiplied by its distance from the mean, which
can be the root of the row count. Plain float32 would break the bound there, so each sum is a pair
of float32 numbers, the second of which collects the first's rounding errors. A program whose sums
leave float32's range makes them again in float64.
"""

from typing import Any

import triton
import triton.language as tl

from sparsebn.backends.gpu.activations import gated
from sparsebn.backends.gpu.coefficients import load_line
from sparsebn.backends.gpu.tiles import (
    THREADS,
    after_loads,
    any_column,
    leftovers,
    own_columns,
    own_share,
    store_part,
    term_count,
    tile,
    total,
)

_THREADS = tl.constexpr(THREADS)
_TINY = tl.constexpr(2.0**-80)  # The rounding errors of smaller sums may underflow.


@triton.jit
def sum_gradients(
    x: tl.tensor,
    y_grad: tl.tensor,
    kept: tl.tensor,
    table: tl.tensor,
    parts: tl.tensor,
    rows: tl.int64,
    share: tl.int64,
    run: tl.int64,
    leftover: tl.int64,
    tiling: tl.constexpr,
    fusion: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    work: tl.constexpr = tl.float64 if wide else tl.float32
    own, columns = own_share(tiling, rows, share, run, leftover), own_columns(tiling)
    sums = _sums(
        x, y_grad, kept, table, tiling, own, columns, fusion, work, tiling.height, tiling.depth
    )
    if wide:
        store_part(parts, tiling, columns, sums, True)
    else:
        size = tl.abs(sums[2].to(tl.float32)) + tl.abs(sums[3].to(tl.float32))
        size += sums[1].to(tl.float32) * 0
        sound = (size == 0) | ((size > _TINY) & (size < float("inf")))
        store_part(parts, tiling, columns, sums, sound)
        if any_column(tiling, ~sound):
            # An element for each thread, so that the rare case does not set the register count.
            height: tl.constexpr = _THREADS // tiling.breadth
            again = _sums(
                x, y_grad, kept, table, tiling, own, columns, fusion, tl.float64, height, 1
            )
            store_part(parts, tiling, columns, again, ~sound)


@triton.jit
def _sums(
    x: tl.tensor,
    y_grad: tl.tensor,
    kept: tl.tensor,
    table: tl.tensor,
    tiling: tl.constexpr,
    own: tl.tuple,
    columns: tl.tuple,
    fusion: tl.constexpr,
    work: tl.constexpr,
    height: tl.constexpr,
    depth: tl.constexpr,
) -> Any:
    """The sums of 1, d, g and g * d, in float64."""
    line = load_line(table, tiling.channels, columns[1], fusion.work)
    # Zero, since runs leave nothing over and rows are in no run. Given a literal, AMD's compiler
    # waits after every load.
    fill = (own[3] if tiling.along_runs else own[2]).to(tl.float32)
    zero = tl.zeros([height, columns[0].shape[1]], work)
    sums = zero, zero, zero, zero, zero, zero
    for row in range(own[0], own[1], height * depth):
        loaded = ()  # type: Any
        for step in tl.static_range(depth):
            place = tile(tiling, own, columns, row + step * height, tl.arange(0, height))
            loaded += (_read(x, y_grad, kept, place, fill),)
        if after_loads(own, row):
            for step in tl.static_range(depth):
                sums = _add(sums, loaded[step], line, fusion)
    d, g, gd = _totals(tiling, sums)
    if tiling.ragged:
        nothing = tl.zeros(columns[0].shape, work)
        last = _read(x, y_grad, kept, leftovers(tiling, own, columns), fill)
        more = _totals(tiling, _add((nothing,) * 6, last, line, fusion))
        d, g, gd = d + more[0], g + more[1], gd + more[2]
    return term_count(tiling, own, columns).to(tl.float64), d, g, gd


@triton.jit
def _read(
    x: tl.tensor, y_grad: tl.tensor, kept: tl.tensor, place: tl.tuple, fill: tl.tensor
) -> Any:
    offsets, mask = place
    values, g = tl.load(x + offsets, mask, fill), tl.load(y_grad + offsets, mask, fill)
    return values, g, (values if kept is None else tl.load(kept + offsets, mask, fill)), mask


@triton.jit
def _add(sums: tl.tuple, loaded: tl.tuple, line: tl.tuple, fusion: tl.constexpr) -> Any:
    """`sums` holds the high and the low part of each sum."""
    d_high, d_low, g_high, g_low, gd_high, gd_low = sums
    x, y_grad, kept, mask = loaded
    work: tl.constexpr = d_high.dtype
    g = gated(y_grad, x, None if fusion.kept is None else kept, line, fusion)
    if fusion.smooth:  # Past the end, the derivative may be NaN.
        g = tl.where(mask, g, 0.0)
    g = g.to(work)
    zoom, centre = line[0].to(work), line[1].to(work)
    d = tl.where(mask, tl.fma(x.to(work), zoom, -centre), 0.0)
    if work == tl.float64:
        return d_high + d, d_low, g_high + g, g_low, tl.fma(g, d, gd_high), gd_low
    else:
        if x.dtype == tl.float32:
            zoomed = d + centre
            lost = tl.where(mask, tl.fma(x, zoom, -zoomed) + ((zoomed - d) - centre), 0.0)
            d_low, gd_low = d_low + lost, tl.fma(g, lost, gd_low)
            g_high, g_low = _accumulate(g_high, g_low, g, 1.0)
        else:  # These two roundings are far below that of a 16-bit gradient.
            g_high += g
        d_high, d_low = _accumulate(d_high, d_low, d, 1.0)
        gd_high, gd_low = _accumulate(gd_high, gd_low, g, d)
        return d_high, d_low, g_high, g_low, gd_high, gd_low


@triton.jit
def _accumulate(high: tl.tensor, low: tl.tensor, a: tl.tensor, b: tl.tensor) -> Any:
    """Add a * b by Knuth's two-sum. The fma recovers the product's rounding error as well."""
    new = high + a * b
    taken = new - high
    return new, low + ((high - (new - taken)) + tl.fma(a, b, -taken))


@triton.jit
def _totals(tiling: tl.constexpr, sums: tl.tuple) -> Any:
    return (
        total(tiling, sums[0].to(tl.float64) + sums[1].to(tl.float64)),
        total(tiling, sums[2].to(tl.float64) + sums[3].to(tl.float64)),
        total(tiling, sums[4].to(tl.float64) + sums[5].to(tl.float64)),
    )
