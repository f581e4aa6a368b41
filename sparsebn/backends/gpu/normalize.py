"""The second forward pass. A program writes one tile, all of whose loads are in flight at once."""

import triton
import triton.language as tl

from sparsebn.backends.gpu.activations import activate, before_activation
from sparsebn.backends.gpu.coefficients import load_line
from sparsebn.backends.gpu.tiles import leftovers, own_columns, own_share, store_rounded, tile


@triton.jit
def normalize(
    x: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    table: tl.tensor,
    rows: tl.int64,
    share: tl.int64,
    run: tl.int64,
    leftover: tl.int64,
    tiling: tl.constexpr,
    fusion: tl.constexpr,
) -> None:
    own, columns = own_share(tiling, rows, share, run, leftover), own_columns(tiling)
    place = tile(tiling, own, columns, own[0], tl.arange(0, tiling.height * tiling.depth))
    _write(x, residual, y, table, place, tiling.channels, columns[1], fusion)
    if tiling.ragged and own[3] > 0:
        last = leftovers(tiling, own, columns)
        _write(x, residual, y, table, last, tiling.channels, columns[1], fusion)


@triton.jit
def _write(
    x: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    table: tl.tensor,
    place: tl.tuple,
    channels: tl.constexpr,
    channel: tl.tensor,
    fusion: tl.constexpr,
) -> None:
    offsets, mask = place
    values = tl.load(x + offsets, mask)
    addend = None if residual is None else tl.load(residual + offsets, mask)
    z = before_activation(values, addend, load_line(table, channels, channel, fusion.work))
    store_rounded(y + offsets, activate(z, fusion), mask)
