"""The gradient of a sparse convolution's weight.

For one tap it is a matrix product whose depth is the tap's pairs. A thread owns that product over
one block of target rows, for a band of the source channels. It copies both rows of a batch of
pairs into its first cache, and multiplies them there. The blocks' sums are then added in order.
"""

from typing import Any

import numpy as np

from sparsebn.backends.interface import Array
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
    TILE_ROWS,
    Constant,
    Crew,
    Integers,
    Kernel,
    Matrix,
    Values,
    Vector,
    add_marked_products,
    add_products,
    for_each_chunk,
    for_each_item,
    free,
    full_like,
    inlined,
    load,
    mark_columns,
    row_values,
    share_of,
    splat,
    store,
    values_from,
    zeros,
)

_BATCH = 96
_BLOCK_ROWS = 2048
_MAX_PARTIAL_BYTES = 4 << 20
_MIN_BAND, _MAX_BAND = 4 * TILE_ROWS, 64 * TILE_ROWS


def weight_gradient(routes: Routes, source: Array, target: Array, out: Array, threads: int) -> None:
    """Fill `out`, laid out as a weight, with each tap's sum of `outer(source[i], target[j])`."""
    sizes, dtype, (taps, channels, _) = Sizes.of(source, out), numpy_dtype(out.dtype), out.shape
    crew, rows = crew_of(routes, sizes, threads), len(routes.target_rows)
    # Each block has sums of its own, so the blocks must not depend on the threads. Bands may.
    blocks = max(1, min(rows // _BLOCK_ROWS, _MAX_PARTIAL_BYTES // out.nbytes))
    wanted = pieces(ITEMS_PER_THREAD * crew.threads, blocks * taps) if crew.threads > 1 else 1
    bands = max(min(wanted, channels // _MIN_BAND), pieces(channels, _MAX_BAND))
    band = pieces(channels, bands * TILE_ROWS) * TILE_ROWS
    partials = out if blocks == 1 else np.empty((blocks, *out.shape), dtype)
    kernel = _correlate[dtype.type, "int32", "int64", *[dtype] * 4]
    kernel(crew, sizes, blocks, band, *routes, source, target, partials, out)


@Kernel
def _correlate(
    work: Constant[type],
    crew: Crew,
    sizes: Sizes,
    blocks: int,
    band: int,
    places: Matrix,
    spans: Matrix,
    source_rows: Integers,
    target_rows: Integers,
    source: Values,
    target: Values,
    partials: Values,
    out: Values,
) -> None:
    # Rows an odd number of vectors apart use the whole cache, and not only a few of its sets.
    pitch = (pieces(band, LANES) | 1) * LANES
    widest = widest_panel(sizes)
    floats = zeros(work, crew.threads, _BATCH * (pitch + widest) + sizes.panels * band * widest)
    lists = zeros(np.int64, crew.threads * 3, max(_BATCH, pitch))
    routes, operands = (places, spans, source_rows, target_rows), (source, target, partials)
    items = blocks * len(spans) * pieces(sizes.source_channels, band)
    cuts = pieces(len(target_rows), blocks), band, pitch
    for_each_item(crew, items, _correlate_block, (sizes, cuts, routes, operands, (floats, lists)))
    size = len(spans) * sizes.source_channels * sizes.target_channels
    if blocks > 1:
        for_each_chunk(crew, SHARES, False, _add_blocks, (partials, blocks, size, out))
    free(floats)
    free(lists)


@inlined
def _correlate_block(
    item: int, worker: int, sizes: Sizes, cuts: Any, routes: Any, operands: Any, scratch: Any
) -> None:
    places, spans, source_rows, target_rows = routes
    (source, target, partials), (block_rows, band, pitch), (floats, lists) = operands, cuts, scratch
    source_starts, target_starts = lists[3 * worker], lists[3 * worker + 1]
    left, marks = row_values(floats, worker), lists[3 * worker + 2]
    right = values_from(left, _BATCH * pitch)
    sums = values_from(right, _BATCH * widest_panel(sizes))
    item, channel = divmod(item, pieces(sizes.source_channels, band))
    (block, tap), channel = divmod(item, len(spans)), channel * band
    height, batch = min(band, sizes.source_channels - channel), MARKS if sizes.skipping else _BATCH
    sources, targets = pairs_into(places, spans, tap, block * block_rows, block_rows)

    clear(sums, band * pieces(sizes.target_channels, LANES) * LANES)
    for pair in range(0, len(sources), batch):
        depth = min(batch, len(sources) - pair)
        for each in range(depth):
            at = np.uintp(pair + each)
            source_starts[each] = source_rows[np.uintp(sources[at])] * sizes.source_channels
            target_starts[each] = target_rows[np.uintp(targets[at])] * sizes.target_channels
        _copy_rows(values_from(source, channel), source_starts, (depth, height), left, pitch)
        for row in range(0, height * sizes.skipping, LANES):
            mark_columns(values_from(left, row), depth, pitch, marks[row:])
        for panel in range(sizes.panels):
            column, columns, width = panel_of(sizes, panel)
            own, rows = values_from(sums, column * band), values_from(target, column)
            total = _copy_rows(rows, target_starts, (depth, columns), right, width)
            if sizes.skipping:
                always = unskippable(total, depth)
                for row in range(height):
                    terms, totals = values_from(left, row), values_from(own, row * width)
                    add_marked_products(terms, pitch, marks[row] | always, right, totals, width)
            else:
                for tile in range(0, height, TILE_ROWS):
                    add_products(left, 1, pitch, right, own, width, (tile, depth, columns, width))

    corner = block * len(spans) * sizes.source_channels * sizes.target_channels
    corner += tap * sizes.tap_step + channel * sizes.source_step
    for panel in range(sizes.panels):
        column, columns, width = panel_of(sizes, panel)
        steps, shape, apart = (width, 1), (height, columns), sizes.source_step
        if sizes.target_step != 1:
            steps, shape, apart = (1, width), (columns, height), sizes.target_step
        part = values_from(partials, corner + column * sizes.target_step)
        copy_matrix(values_from(sums, column * band), steps, shape, part, apart)


@inlined
def _copy_rows(
    values: Values, starts: Keys, shape: tuple[int, int], copy: Values, pitch: int
) -> Vector:
    """A vector from each row at a time, so that the waits for memory overlap. Gives their sum."""
    (count, columns), total = shape, full_like(load(copy, 0, LANES), 0.0)
    whole = columns & -LANES
    for lane in range(0, whole, LANES):
        for row in range(count):
            vector = load(values, starts[row] + lane, LANES)
            store(copy, row * pitch + lane, LANES, vector)
            total += vector
    for row in range(count if whole < columns else 0):
        vector = load(values, starts[row] + whole, columns - whole)
        store(copy, row * pitch + whole, LANES, vector)
        total += vector
    return total


@inlined
def _add_blocks(share: int, partials: Values, blocks: int, size: int, out: Values) -> None:
    start, stop = share_of(pieces(size, LANES), share)
    for at in range(start * LANES, stop * LANES, LANES):
        total = splat(0.0)
        for block in range(blocks):
            total += load(partials, block * size + at, size - at)
        store(out, at, size - at, total)
