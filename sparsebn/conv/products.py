"""The arithmetic of a sparse convolution, and of its weight's gradient.

A thread owns a block of target rows and a panel of their channels. The block's sums stay in its
cache while every tap is added, the source rows are read where they lie, and nothing is multiplied
for an absent neighbour. No sum's order depends on which thread forms it, or on how many there are.

Operands are contiguous float32 or float64 matrices of one dtype. A weight is a view
[taps, source channels, target channels] of a contiguous array, with its axes in any order that
leaves a channel axis last in memory.
"""

from typing import Any, NamedTuple

import numpy as np

from sparsebn.conv.finishing import Finish, Floats
from sparsebn.conv.pairing import SOURCE_SIDE, START, STOP, Routes
from sparsebn.coo.sorting import Keys
from sparsebn.jit import (
    LANES,
    SHARES,
    TILE_ROWS,
    Constant,
    Crew,
    Integers,
    Kernel,
    Matrix,
    Values,
    add_products,
    call,
    crew_for,
    first_at_least,
    for_each_chunk,
    for_each_item,
    free,
    gather,
    inlined,
    load,
    prefetch,
    row_values,
    share_of,
    splat,
    store,
    transpose_square,
    zeros,
)

_PANEL = 4 * LANES  # The most channels that the widest registers' tile holds.
_DEPTH = 128  # The rows of a right factor. With a panel's width, they fit the first cache.
_AHEAD = 3 * TILE_ROWS  # Rows lie anywhere in memory, so each is requested this many pairs early.
_BLOCK_ROWS = 1024
_MIN_BLOCK_ROWS = 128
_ITEMS_PER_THREAD = 4
_MIN_THREADED_PRODUCTS = 1 << 20
_MAX_PARTIAL_BYTES = 4 << 20


class _Sizes(NamedTuple):
    source_channels: int
    target_channels: int
    tap_step: int
    """The weight's strides, in elements."""
    source_step: int
    target_step: int
    panels: int
    block_rows: int


def convolve(
    routes: Routes, source: Floats, weight: Floats, finish: Finish | None, out: Floats, threads: int
) -> None:
    """Fill `out` with the finished sum of `source[row] @ weight[tap]` over the routes to a row."""
    crew, rows, panels = _crew(routes, weight, threads), len(out), _panels(weight)
    # Smaller blocks balance the threads, but each block copies the weight once more.
    blocks = min(_pieces(_ITEMS_PER_THREAD * crew.threads, panels), rows // _MIN_BLOCK_ROWS)
    blocks = max(blocks if crew.threads > 1 else 1, _pieces(rows, _BLOCK_ROWS), 1)
    sizes = _sizes(weight, rows, blocks)
    finish = finish or Finish.plain(weight.shape[2], out.dtype)
    kernel = _convolve[out.dtype.type, "int32", "int64", *[out.dtype] * 4]
    kernel(crew, sizes, *routes, source, weight, finish.address, finish.terms, finish.slope, out)


def weight_gradient(
    routes: Routes, source: Floats, target: Floats, out: Floats, threads: int
) -> None:
    """Fill `out`, laid out as a weight, with each tap's sum of `outer(source[i], target[j])`."""
    if _steps(out)[2] != 1:
        routes, source, target, out = routes.reversed(), target, source, out.transpose(0, 2, 1)
    # Each block of rows has sums of its own, so the blocks must not depend on the threads.
    blocks = max(1, min(len(target) // _BLOCK_ROWS, _MAX_PARTIAL_BYTES // out.nbytes))
    partials = out if blocks == 1 else np.empty((blocks, out.size), out.dtype)
    crew, sizes = _crew(routes, out, threads), _sizes(out, len(target), blocks)
    kernel = _correlate[out.dtype.type, "int32", "int64", *[out.dtype] * 4]
    kernel(crew, sizes, blocks, *routes, source, target, partials, out)


def _crew(routes: Routes, weight: Floats, threads: int) -> Crew:
    products = routes.pair_count * weight.shape[1] * max(weight.shape[2], LANES)
    return crew_for(products // LANES, threads if products >= _MIN_THREADED_PRODUCTS else 1)


def _sizes(weight: Floats, rows: int, blocks: int) -> _Sizes:
    _, source_channels, target_channels = weight.shape
    block_rows = max(1, _pieces(rows, blocks))
    return _Sizes(source_channels, target_channels, *_steps(weight), _panels(weight), block_rows)


def _panels(weight: Floats) -> int:
    return _pieces(weight.shape[2], _PANEL)


def _steps(weight: Floats) -> tuple[int, int, int]:
    """An axis of one element may have any stride, and counts as contiguous."""
    tap, source, target = (
        stride // weight.itemsize if size > 1 else 1
        for size, stride in zip(weight.shape, weight.strides, strict=True)
    )
    return tap, source, target


@inlined
def _pieces(count: int, size: int) -> int:
    return (count + size - 1) // size


@inlined
def _panel(sizes: _Sizes, panel: int) -> tuple[int, int, int]:
    """Its first channel, how many it has, and their number rounded up to whole vectors."""
    vectors = _pieces(sizes.target_channels, LANES)
    start = panel * vectors // sizes.panels * LANES
    stop = (panel + 1) * vectors // sizes.panels * LANES
    return start, min(stop, sizes.target_channels) - start, stop - start


@inlined
def _clear(sums: Values, count: int) -> None:
    for at in range(0, count, LANES):
        store(sums, at, LANES, splat(0.0))


@inlined
def _request(values: Values, start: int, count: int) -> None:
    for at in range(start, start + count, LANES):
        prefetch(values, at)


@Kernel
def _convolve(
    work: Constant[type],
    crew: Crew,
    sizes: _Sizes,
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
    widest = min(_PANEL, _pieces(sizes.target_channels, LANES) * LANES)
    floats = zeros(work, crew.threads * (_DEPTH + sizes.block_rows), widest)
    lists = zeros(np.int64, crew.threads * 2, sizes.block_rows + LANES)
    items = _pieces(len(target_rows), sizes.block_rows) * sizes.panels
    routes = places, spans, source_rows, target_rows
    operands = source, weight, finish, terms, slope, out
    for_each_item(crew, items, _convolve_block, (sizes, routes, operands, floats, lists))
    free(floats)
    free(lists)


@inlined
def _convolve_block(
    item: int, worker: int, sizes: _Sizes, routes: Any, operands: Any, floats: Floats, lists: Keys
) -> None:
    places, spans, source_rows, target_rows = routes
    source, weight, finish, terms, slope, out = operands
    factor = row_values(floats, worker * (_DEPTH + sizes.block_rows))
    sums = row_values(floats, worker * (_DEPTH + sizes.block_rows) + _DEPTH)
    starts, targets = lists[2 * worker], lists[2 * worker + 1]
    column, columns, width = _panel(sizes, item % sizes.panels)
    first = item // sizes.panels * sizes.block_rows
    rows = min(sizes.block_rows, len(target_rows) - first)

    _clear(sums, rows * width)
    for tap in range(len(spans)):
        side, stop = spans[tap, SOURCE_SIDE], spans[tap, STOP]
        source_places, target_places = places[side], places[1 - side]
        pair = first_at_least(target_places, spans[tap, START], stop, first)
        stop = first_at_least(target_places, pair, stop, first + rows)
        while pair < stop:  # More than once only where source sites repeat.
            count = min(stop - pair, rows)
            for each in range(count):
                at = np.uintp(pair + each)
                starts[each] = source_rows[np.uintp(source_places[at])] * sizes.source_channels
                targets[each] = target_places[at] - first
            for channel in range(0, sizes.source_channels, _DEPTH):
                depth = min(_DEPTH, sizes.source_channels - channel)
                corner = tap * sizes.tap_step + channel * sizes.source_step
                corner += column * sizes.target_step
                _copy_factor(weight, corner, sizes, depth, columns, factor, width)
                for tile in range(0, count, TILE_ROWS):
                    for each in range(tile + _AHEAD, min(tile + _AHEAD + TILE_ROWS, count)):
                        _request(source, starts[each] + channel, depth)
                    tile_sizes = tile, count, depth, width
                    add_products(source, starts, channel, factor, sums, targets, tile_sizes)
            pair += count
    call(finish, sums, (first, rows), (column, columns, width), target_rows, terms, slope, out)


@inlined
def _copy_factor(
    weight: Values, corner: int, sizes: _Sizes, depth: int, columns: int, factor: Values, width: int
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


@Kernel
def _correlate(
    work: Constant[type],
    crew: Crew,
    sizes: _Sizes,
    blocks: int,
    places: Matrix,
    spans: Matrix,
    source_rows: Integers,
    target_rows: Integers,
    source: Values,
    target: Values,
    partials: Values,
    out: Values,
) -> None:
    floats = zeros(work, crew.threads * (_DEPTH + sizes.source_channels), _PANEL)
    lists = zeros(np.int64, crew.threads + 1, max(_DEPTH, sizes.source_channels) + LANES)
    for channel in range(sizes.source_channels):
        lists[crew.threads, channel] = channel
    routes, operands = (places, spans, source_rows, target_rows), (source, target, partials)
    items = blocks * len(spans) * sizes.panels
    for_each_item(crew, items, _correlate_block, (sizes, routes, operands, floats, lists))
    size = len(spans) * sizes.source_channels * sizes.target_channels
    if blocks > 1:
        for_each_chunk(crew, SHARES, False, _add_blocks, (partials, blocks, size, out))
    free(floats)
    free(lists)


@inlined
def _correlate_block(
    item: int, worker: int, sizes: _Sizes, routes: Any, operands: Any, floats: Floats, lists: Keys
) -> None:
    """One tap's sums over one block. Here the pairs are the depth, and channels the rows."""
    places, spans, source_rows, target_rows = routes
    source, target, partials = operands
    height = sizes.source_channels
    factor = row_values(floats, worker * (_DEPTH + height))
    sums = row_values(floats, worker * (_DEPTH + height) + _DEPTH)
    starts, channels = lists[worker], lists[len(lists) - 1]
    column, columns, width = _panel(sizes, item % sizes.panels)
    block, tap = divmod(item // sizes.panels, len(spans))
    side, stop = spans[tap, SOURCE_SIDE], spans[tap, STOP]
    source_places, target_places = places[side], places[1 - side]
    first = first_at_least(target_places, spans[tap, START], stop, block * sizes.block_rows)
    stop = first_at_least(target_places, first, stop, (block + 1) * sizes.block_rows)

    _clear(sums, height * width)
    # While one batch of pairs is multiplied, the rows of the next are requested, a few at a time.
    batch = _DEPTH if height >= _DEPTH else _DEPTH // 2
    per_tile = _pieces(batch, _pieces(height, TILE_ROWS))
    for pair in range(first, stop, batch):
        depth = min(batch, stop - pair)
        for each in range(depth):
            at = np.uintp(pair + each)
            starts[each] = source_rows[np.uintp(source_places[at])] * height
            start = target_rows[np.uintp(target_places[at])] * sizes.target_channels + column
            for lane in range(0, columns, LANES):
                store(
                    factor, each * width + lane, LANES, load(target, start + lane, columns - lane)
                )
        coming = pair + depth
        for tile in range(0, height, TILE_ROWS):
            until = min(stop, coming + per_tile)
            for each in range(coming, until):
                at = np.uintp(each)
                if column == 0:  # Later panels find these rows in the cache.
                    _request(source, source_rows[np.uintp(source_places[at])] * height, height)
                start = target_rows[np.uintp(target_places[at])] * sizes.target_channels + column
                _request(target, start, columns)
            coming = until
            add_products(
                source, channels, starts, factor, sums, channels, (tile, height, depth, width)
            )

    corner = block * len(spans) * height * sizes.target_channels + tap * sizes.tap_step + column
    for row in range(height):
        for lane in range(0, columns, LANES):
            total = load(sums, row * width + lane, LANES)
            store(partials, corner + row * sizes.source_step + lane, columns - lane, total)


@inlined
def _add_blocks(share: int, partials: Values, blocks: int, size: int, out: Values) -> None:
    start, stop = share_of(_pieces(size, LANES), share)
    for at in range(start * LANES, stop * LANES, LANES):
        total = splat(0.0)
        for block in range(blocks):
            total += load(partials, block * size + at, size - at)
        store(out, at, size - at, total)
