"""The second backward pass. A program writes one tile, all of whose loads are in flight at once."""

import triton
import triton.language as tl

from sparsebn.backends.gpu.activations import gated
from sparsebn.backends.gpu.coefficients import load_coefficients, load_line
from sparsebn.backends.gpu.tiles import leftovers, own_columns, own_share, store_rounded, tile

_SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def input_gradient(
    x: tl.tensor,
    y_grad: tl.tensor,
    kept: tl.tensor,
    table: tl.tensor,
    trend: tl.tensor,
    x_grad: tl.tensor,
    residual_grad: tl.tensor,
    rows: tl.int64,
    share: tl.int64,
    run: tl.int64,
    leftover: tl.int64,
    tiling: tl.constexpr,
    fusion: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    """Without a trend the statistics are constants."""
    work: tl.constexpr = tl.float64 if wide else tl.float32
    own, columns = own_share(tiling, rows, share, run, leftover), own_columns(tiling)
    place = tile(tiling, own, columns, own[0], tl.arange(0, tiling.height * tiling.depth))
    _write(
        x, y_grad, kept, table, trend, x_grad, residual_grad,
        place, tiling.channels, columns[1], fusion, work,
    )  # fmt: skip
    if tiling.ragged and own[3] > 0:
        _write(
            x, y_grad, kept, table, trend, x_grad, residual_grad,
            leftovers(tiling, own, columns), tiling.channels, columns[1], fusion, work,
        )  # fmt: skip


@triton.jit
def _write(
    x: tl.tensor,
    y_grad: tl.tensor,
    kept: tl.tensor,
    table: tl.tensor,
    trend: tl.tensor,
    x_grad: tl.tensor,
    residual_grad: tl.tensor,
    place: tl.tuple,
    channels: tl.constexpr,
    channel: tl.tensor,
    fusion: tl.constexpr,
    work: tl.constexpr,
) -> None:
    offsets, mask = place
    values, g = tl.load(x + offsets, mask), tl.load(y_grad + offsets, mask)
    other = None if kept is None else tl.load(kept + offsets, mask)
    g = gated(g, values, other, load_line(table, channels, channel, fusion.work), fusion)

    zoom, centre, slope, _ = load_line(table, channels, channel, work)
    if trend is None:
        gain = slope * zoom
        whole = (tl.abs(gain) >= _SMALLEST_NORMAL) & (tl.abs(gain) < float("inf"))
        gradient = g * tl.where(whole, gain, slope) * tl.where(whole, 1.0, zoom)
    else:
        lift, level, tilt, gain = load_coefficients(trend, channels, channel)
        d = tl.fma(values.to(work), zoom, -centre)
        gradient = tl.fma(-d, tilt, tl.fma(g, lift, -level)) * gain
    store_rounded(x_grad + offsets, gradient, mask)
    if residual_grad is not None:
        store_rounded(residual_grad + offsets, g, mask)
