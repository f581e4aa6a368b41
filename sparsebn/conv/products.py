"""The arithmetic of a sparse convolution.

A thread owns a block of target rows and a panel of their channels. The block's sums stay in its
cache while every tap is added, the source rows are read where they lie, and nothing is multiplied
for an absent neighbour. No sum's order depends on which thread forms it, or on how many there are.
"""

from math import gcd
from typing import Any

import numpy as np

from sparsebn.conv.finishing import Finish, Floats
from sparsebn.conv.pairing import Routes
from sparsebn.conv.panels import (
    ITEMS_PER_THREAD,
    PANEL,
    Sizes,
    clear,
    crew_of,
    pairs_into,
    panel_of,
    pieces,
)
from sparsebn.coo.sorting import Keys
from sparsebn.jit import (
    LANES,
    TILE_REACH,
    TILE_ROWS,
    Constant,
    Crew,
    Integers,
    Kernel,
    Matrix,
    Values,
    add_products,
    call,
    for_each_item,
    free,
    gather,
    inlined,
    load,
    row_values,
    store,
    transpose_square,
    values_from,
    zeros,
)

_DEPTH = 256  # The source channels that a tile adds up in registers.
_BLOCK_ROWS = 1024
_MIN_BLOCK_ROWS = 128


def convolve(
    routes: Routes, source: Floats, weight: Floats, finish: Finish | None, out: Floats, threads: int
) -> None:
    """Fill `out` with the finished sum of `source[row] @ weight[tap]` over the routes to a row."""
    crew, rows = crew_of(routes, weight, threads), len(routes.target_rows)
    sizes = Sizes.of(weight, rows, _blocks(rows, pieces(weight.shape[2], PANEL), crew.threads))
    finish = finish or Finish.plain(weight.shape[2], weight.dtype)
    kernel = _convolve[weight.dtype.type, "int32", "int64", *[weight.dtype] * 4]
    kernel(crew, sizes, *routes, source, weight, finish.address, finish.terms, finish.slope, out)


def _blocks(rows: int, panels: int, threads: int) -> int:
    """Smaller blocks balance the threads, but each block copies the weight once more."""
    fewest = pieces(rows, _BLOCK_ROWS) or 1
    if threads == 1:
        return fewest
    wanted, even = (
        max(fewest, pieces(ITEMS_PER_THREAD * threads, panels)),
        threads // gcd(threads, panels),
    )
    return max(fewest, min(pieces(wanted, even) * even, rows // _MIN_BLOCK_ROWS))


@Kernel
def _convolve(
    work: Constant[type],
    crew: Crew,
    sizes: Sizes,
    places: Matrix,
    spans: Matrix,
    source_rows: Integers,
    target_rows: Integers,
    source: Values,
    weight: Values,
    finish: int,
    terms: Matrix,
    slope: float,
    out: Values,
) -> None:
    widest = min(PANEL, pieces(sizes.target_channels, LANES) * LANES)
    deepest = min(_DEPTH, sizes.source_channels)
    floats = zeros(work, crew.threads, (sizes.block_rows + 1 + deepest) * widest)
    lists = zeros(np.int64, crew.threads * 2, sizes.block_rows + TILE_REACH)
    items = pieces(len(target_rows), sizes.block_rows) * sizes.panels
    routes = places, spans, source_rows, target_rows
    operands = source, weight, finish, terms, slope, out
    for_each_item(crew, items, _convolve_block, (sizes, routes, operands, floats, lists))
    free(floats)
    free(lists)


@inlined
def _convolve_block(
    item: int, worker: int, sizes: Sizes, routes: Any, operands: Any, floats: Floats, lists: Keys
) -> None:
    places, spans, source_rows, target_rows = routes
    source, weight, finish, terms, slope, out = operands
    column, columns, width = panel_of(sizes, item % sizes.panels)
    sums, starts, ends = row_values(floats, worker), lists[2 * worker], lists[2 * worker + 1]
    factor = values_from(sums, (sizes.block_rows + 1) * width)
    first = item // sizes.panels * sizes.block_rows
    rows = min(sizes.block_rows, len(target_rows) - first)

    clear(sums, (rows + 1) * width)
    for tap in range(len(spans)):
        sources, targets = pairs_into(places, spans, tap, first, rows)
        for pair in range(0, len(sources), rows):  # More than once only where source sites repeat.
            count = min(len(sources) - pair, rows)
            for each in range(count):
                at = np.uintp(pair + each)
                starts[each] = source_rows[np.uintp(sources[at])] * sizes.source_channels
                ends[each] = (targets[at] - first) * width
            for each in range(TILE_ROWS):  # Earlier starts fill the last tile, for a spare row.
                ends[np.uintp(count + each)] = rows * width
            for channel in range(0, sizes.source_channels, _DEPTH):
                depth = min(_DEPTH, sizes.source_channels - channel)
                corner = tap * sizes.tap_step + channel * sizes.source_step
                corner += column * sizes.target_step
                _copy_factor(weight, corner, sizes, depth, columns, factor, width)
                left = values_from(source, channel)
                for tile in range(0, count, TILE_ROWS):
                    add_products(left, starts, 1, factor, sums, ends, (tile, depth, columns, width))
    call(finish, sums, (first, rows), (column, columns, width), target_rows, terms, slope, out)


@inlined
def _copy_factor(
    weight: Values, corner: int, sizes: Sizes, depth: int, columns: int, factor: Values, width: int
) -> None:
    """Copy a piece of one tap's weight. It costs as much as a few pairs, so none is kept."""
    down, across = sizes.source_step, sizes.target_step
    for lane in range(0, columns, LANES):
        start, lanes = corner + lane * across, columns - lane
        squared = depth & -LANES if (across != 1) & (lanes >= LANES) else 0
        for row in range(0, squared, LANES):
            transpose_square(weight, start + row, across, factor, row * width + lane, width)
        for row in range(squared, depth):
            at = start + row * down
            vector = load(weight, at, lanes) if across == 1 else gather(weight, at, lanes, across)
            store(factor, row * width + lane, LANES, vector)
