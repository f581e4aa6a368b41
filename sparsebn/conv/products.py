"""The arithmetic of a sparse convolution.

A thread owns a block of target rows and a panel of their channels. The block's sums stay in its
cache while every tap is added, the source rows are read where they lie, and nothing is multiplied
for an absent neighbour. No sum's order depends on which thread forms it, or on how many there are.
"""

from math import gcd
from typing import Any

import numpy as np

from sparsebn.backends.interface import Array
from sparsebn.conv.finishing import Finish
from sparsebn.conv.pairing import Routes
from sparsebn.conv.panels import (
    ITEMS_PER_THREAD,
    Sizes,
    clear,
    copy_matrix,
    crew_of,
    pairs_into,
    panel_of,
    pieces,
    widest_panel,
)
from sparsebn.conv.skipping import unskippable
from sparsebn.coo.sorting import Keys
from sparsebn.dtypes import numpy_dtype
from sparsebn.jit import (
    LANES,
    MARKS,
    SHARES,
    TILE_REACH,
    TILE_ROWS,
    Constant,
    Crew,
    Integers,
    Kernel,
    Matrix,
    Values,
    add_marked_products,
    add_products,
    call,
    for_each_chunk,
    for_each_item,
    free,
    full_like,
    inlined,
    load,
    marks_of,
    prefetch,
    row_values,
    share_of,
    values_from,
    zeros,
)

_DEPTH = 256  # The source channels that a tile adds up in registers.
_AHEAD = 6  # How many rows early a skipping kernel requests one. It is below TILE_REACH.
_BLOCK_ROWS = 1024
_MIN_BLOCK_ROWS = 128


def convolve(
    routes: Routes, source: Array, weight: Array, finish: Finish | None, out: Array, threads: int
) -> None:
    """Fill `out` with the finished sum of `source[row] @ weight[tap]` over the routes to a row."""
    sizes, dtype, rows = Sizes.of(source, weight), numpy_dtype(out.dtype), len(routes.target_rows)
    crew = crew_of(routes, sizes, threads)
    block_rows = pieces(rows, _blocks(rows, sizes.panels, crew.threads)) or 1
    finish = finish or Finish.plain(sizes.target_channels, dtype)
    operands = source, weight, finish.address, finish.terms, finish.slope, out
    kernel = _convolve[dtype.type, "int32", "int64", *[dtype] * 4]
    kernel(crew, sizes, block_rows, *routes, *operands)


def _blocks(rows: int, panels: int, threads: int) -> int:
    """Smaller blocks balance the threads, but each block copies the weight once more."""
    fewest = pieces(rows, _BLOCK_ROWS) or 1
    if threads == 1:
        return fewest
    wanted = max(fewest, pieces(ITEMS_PER_THREAD * threads, panels))
    even = threads // gcd(threads, panels)  # A multiple of this gives each thread as many items.
    return max(fewest, min(pieces(wanted, even) * even, rows // _MIN_BLOCK_ROWS))


@Kernel
def _convolve(
    work: Constant[type],
    crew: Crew,
    sizes: Sizes,
    block_rows: int,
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
    deepest = min(_DEPTH, sizes.source_channels)
    floats = zeros(work, crew.threads, (block_rows + 1 + deepest) * widest_panel(sizes))
    lists = zeros(np.int64, crew.threads * 2, block_rows + TILE_REACH)
    marks = zeros(np.int64, sizes.skipping * pieces(sizes.source_channels, MARKS), len(source_rows))
    if sizes.skipping:
        for_each_chunk(crew, SHARES, False, _mark_rows, (source, sizes.source_channels, marks))
    items = pieces(len(target_rows), block_rows) * sizes.panels
    routes = places, spans, source_rows, target_rows
    operands = source, weight, finish, terms, slope, out
    arguments = sizes, block_rows, routes, operands, (floats, lists, marks)
    for_each_item(crew, items, _convolve_block, arguments)
    free(floats)
    free(lists)
    free(marks)


@inlined
def _mark_rows(share: int, source: Values, channels: int, marks: Keys) -> None:
    start, stop = share_of(marks.shape[1], share)
    for row in range(start, stop):
        for word in range(len(marks)):
            found, first = 0, word * MARKS
            for at in range(first, min(first + MARKS, channels), LANES):
                found |= marks_of(load(source, row * channels + at, channels - at)) << (at - first)
            marks[word, row] = found


@inlined
def _convolve_block(
    item: int, worker: int, sizes: Sizes, block_rows: int, routes: Any, operands: Any, scratch: Any
) -> None:
    (places, spans, source_rows, target_rows), (floats, lists, marks) = routes, scratch
    source, weight, finish, terms, slope, out = operands
    column, columns, width = panel_of(sizes, item % sizes.panels)
    sums, starts, ends = row_values(floats, worker), lists[2 * worker], lists[2 * worker + 1]
    factor = values_from(sums, (block_rows + 1) * width)
    first = item // sizes.panels * block_rows
    rows = min(block_rows, len(target_rows) - first)
    # A skipping kernel lists rows by their numbers, since it needs their marks too.
    deepest, unit = (MARKS, 1) if sizes.skipping else (_DEPTH, sizes.source_channels)
    steps = sizes.source_step, sizes.target_step

    clear(sums, (rows + 1) * width)
    for tap in range(len(spans)):
        sources, targets = pairs_into(places, spans, tap, first, rows)
        for pair in range(0, len(sources), rows):  # More than once only where source sites repeat.
            count = min(len(sources) - pair, rows)
            for each in range(count):
                at = np.uintp(pair + each)
                starts[each] = source_rows[np.uintp(sources[at])] * unit
                ends[each] = (targets[at] - first) * width
            for each in range(TILE_ROWS):  # Earlier starts fill the last tile, for a spare row.
                ends[np.uintp(count + each)] = rows * width
            for channel in range(0, sizes.source_channels, deepest):
                depth = min(deepest, sizes.source_channels - channel)
                corner = tap * sizes.tap_step + channel * steps[0] + column * steps[1]
                copy_matrix(values_from(weight, corner), steps, (depth, columns), factor, width)
                left = values_from(source, channel)
                if sizes.skipping:
                    marked = left, sizes.source_channels, marks, channel // MARKS
                    _add_skipping(marked, starts, factor, sums, ends, (count, depth, width))
                    continue
                for tile in range(0, count, TILE_ROWS):
                    add_products(left, starts, 1, factor, sums, ends, (tile, depth, columns, width))
    call(finish, sums, (first, rows), (column, columns, width), target_rows, terms, slope, out)


@inlined
def _add_skipping(
    marked: Any, rows: Keys, factor: Values, sums: Values, ends: Keys, sizes: tuple[int, int, int]
) -> None:
    (left, channels, marks, word), (count, depth, width) = marked, sizes
    total = full_like(load(factor, 0, LANES), 0.0)
    for at in range(0, depth * width, LANES):
        total += load(factor, at, LANES)
    always = unskippable(total, depth)
    for each in range(count):
        row, later = rows[each], rows[np.uintp(each + _AHEAD)]
        prefetch(marks, (word, later))
        for lane in range(0, MARKS, LANES):
            prefetch(left, later * channels + lane)
        terms, needed = values_from(left, row * channels), marks[word, np.uintp(row)] | always
        add_marked_products(terms, 1, needed, factor, values_from(sums, ends[each]), width)
