"""The order in which every pass visits an array: chunks, made of strips, made of vectors.

A strip is a few vectors whose lanes hold the same channels, so its coefficients and sums stay in
registers. They live in matrices with one column for each *slot*.

Channels last, the array is read as rows of `width` elements, a multiple of both C and 16, so that
3 channels vectorize as well as 64. A strip runs down the rows, and each column is a slot.
Channels first, a strip runs along one channel's elements, and each channel is a slot.

Chunks are the unit of threading. The shape alone fixes them, so any number of threads adds the
same numbers in the same order.
"""

from collections.abc import Callable
from functools import lru_cache
from math import lcm
from typing import Any, NamedTuple

from sparsebn.backends.cpu.compiler import Matrix, Table, inlined
from sparsebn.backends.cpu.formats import LANES
from sparsebn.backends.cpu.vectors import (
    Values,
    Vector,
    lane_sum,
    load,
    prefetch,
    splat,
    store,
    stream,
)
from sparsebn.backends.interface import Layout

_MAX_TILED_WIDTH = 1024
_MAX_CHUNKS = 64
_MIN_CHUNK_ELEMENTS = 1 << 15
_MIN_CHUNK_ROWS = 512  # Or clearing and merging a chunk's sums would rival reading it.
_PREFETCH_ELEMENTS = 512


class Walk(NamedTuple):
    size: int
    channels: int
    inner: int
    width: int
    """Elements in a row, or 0 to walk along the channels' runs."""
    slots: int
    chunks: int
    chunk_size: int


class Strip(NamedTuple):
    chunk: int
    start: int
    steps: int
    stride: int
    lanes: int
    slot: int
    one_channel: bool
    ahead: int
    """Where prefetching starts. It goes through memory in order, whatever the stride."""


@lru_cache(maxsize=256)
def plan(layout: Layout) -> Walk:
    outer, channels, inner = layout
    period = channels * inner
    size = outer * period
    if inner >= LANES or size == 0:
        width, slots = 0, channels
    else:
        tiled = lcm(period, LANES)
        width = slots = tiled if tiled <= _MAX_TILED_WIDTH else period

    affordable = max(2, size // (slots * _MIN_CHUNK_ROWS))
    chunks = max(1, min(_MAX_CHUNKS, size // _MIN_CHUNK_ELEMENTS, affordable))
    chunks = 1 << (chunks.bit_length() - 1)
    grain = width or LANES
    return Walk(size, channels, inner, width, slots, chunks, -(-size // (chunks * grain)) * grain)


@inlined
def visit_strips(
    chunk: int, walk: Walk, height: int, visit: Callable[..., None], arguments: tuple[Any, ...]
) -> None:
    """Call `visit(strip, *arguments)` on one chunk's strips, each at most `height` vectors.

    Whole vectors and ragged ends are separate calls, so that only the latter pay for masks.
    """
    at = chunk * walk.chunk_size
    stop = min(at + walk.chunk_size, walk.size)
    width = walk.width
    if width:
        while at < stop:
            rows, span = height, width
            if at + rows * span > stop:
                span = min(width, stop - at)
                rows = (stop - at) // span
            ahead = at + rows * span + _PREFETCH_ELEMENTS
            column = 0
            while height == 1 and column + LANES <= span:  # A constant 1 spares the inner loop.
                visit(Strip(chunk, at + column, 1, width, LANES, column, False, ahead), *arguments)
                column += LANES
                ahead += LANES
            while column + LANES <= span:
                visit(
                    Strip(chunk, at + column, rows, width, LANES, column, False, ahead), *arguments
                )
                column += LANES
                ahead += LANES * rows
            if column < span:
                lanes = span - column
                visit(
                    Strip(chunk, at + column, rows, width, lanes, column, False, ahead), *arguments
                )
            at += rows * span
    elif at < stop:
        run = at // walk.inner
        channel, run_end = run % walk.channels, (run + 1) * walk.inner
        while at < stop:
            left = min(run_end, stop) - at
            ahead = at + 2 * _PREFETCH_ELEMENTS
            if left >= LANES:
                steps = min(height, left // LANES)
                visit(Strip(chunk, at, steps, LANES, LANES, channel, True, ahead), *arguments)
                at += steps * LANES
            else:
                visit(Strip(chunk, at, 1, LANES, left, channel, True, ahead), *arguments)
                at += left
            if at == run_end:
                run_end += walk.inner
                channel = channel + 1 if channel + 1 < walk.channels else 0


@inlined
def read(values: Values, strip: Strip, step: int) -> Vector:
    prefetch(values, strip.ahead + step * LANES)
    return load(values, strip.start + step * strip.stride, strip.lanes)


@inlined
def write(values: Values, strip: Strip, step: int, vector: Vector, streaming: bool) -> None:
    at = strip.start + step * strip.stride
    if streaming and strip.lanes == LANES:
        stream(values, at, vector)
    else:
        prefetch(values, strip.ahead + step * LANES)
        store(values, at, strip.lanes, vector)


@inlined
def coefficient(slots: Matrix, row: int, strip: Strip) -> Vector:
    if strip.one_channel:
        return splat(slots[row, strip.slot])
    return load(slots, (row, strip.slot), strip.lanes)


@inlined
def accumulate(sums: Table, row: int, rows: int, strip: Strip, vector: Vector) -> None:
    """Add to one of the `rows` rows of sums that the strip's chunk has to itself."""
    at = (strip.chunk * rows + row, strip.slot)
    if strip.one_channel:
        sums[at] += lane_sum(vector)
    else:
        store(sums, at, strip.lanes, load(sums, at, strip.lanes) + vector)


@inlined
def channels_to_slots(walk: Walk, matrix: Matrix) -> None:
    """Copy each channel's column, among the first C, to all of that channel's slots."""
    if walk.slots == walk.channels:
        return
    period = walk.channels * walk.inner
    for row in range(matrix.shape[0]):
        if walk.inner > 1:
            for slot in range(period - 1, 0, -1):
                matrix[row, slot] = matrix[row, slot // walk.inner]
        for slot in range(period, walk.slots):
            matrix[row, slot] = matrix[row, slot - period]


@inlined
def slots_to_channels(walk: Walk, sums: Table, rows: int) -> None:
    """Add up `rows` rows of sums from each chunk, leaving each channel's in `sums[:rows, :C]`."""
    for row in range(rows):
        for chunk in range(1, walk.chunks):
            for slot in range(0, walk.slots, LANES):
                lanes = walk.slots - slot
                addend = load(sums, (chunk * rows + row, slot), lanes)
                store(sums, (row, slot), lanes, load(sums, (row, slot), lanes) + addend)
        if walk.slots > walk.channels:
            period = walk.channels * walk.inner
            for slot in range(walk.slots - 1, period - 1, -1):
                sums[row, slot - period] += sums[row, slot]
            if walk.inner > 1:
                for slot in range(1, period):
                    addend_of_slot, sums[row, slot] = sums[row, slot], 0.0
                    sums[row, slot // walk.inner] += addend_of_slot
