"""The order in which every pass visits an array: chunks, made of strips, made of vectors.

A strip is a few vectors whose lanes hold the same channels, so its coefficients and sums stay in
registers. They live in matrices with one column for each *slot*.

Channels last, the array is read as rows of `width` elements, a multiple of both C and 16, so that
3 channels vectorize as well as 64. A strip runs down the rows, and each column is a slot.
Channels first, a strip stays within one channel's runs of elements, and each channel is a slot.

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
_MAX_STACKED_RUN, _MIN_STACKED_RUNS = 256, 16  # Shorter strips spend their time adding up lanes.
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
    stacked: int
    """Whether strips go across short runs, one above the other, rather than along each."""
    slots: int
    chunks: int
    chunk_size: int


class Strip(NamedTuple):
    chunk: int
    slot: int
    one_channel: bool
    start: int
    steps: int
    stride: int
    lanes: int
    ahead: int
    """Where prefetching starts. Down rows, it still goes through memory in order."""
    ahead_stride: int


@lru_cache(maxsize=256)
def plan(layout: Layout, summing: bool) -> Walk:
    outer, channels, inner = layout
    period = channels * inner
    size = outer * period
    if inner >= LANES or size == 0:
        width, slots = 0, channels
    else:
        tiled = lcm(period, LANES)
        width = slots = tiled if tiled <= _MAX_TILED_WIDTH else period
    stacked = summing and not width and 0 < inner < _MAX_STACKED_RUN and outer >= _MIN_STACKED_RUNS

    chunks = min(_MAX_CHUNKS, size // _MIN_CHUNK_ELEMENTS)
    if stacked:
        chunks = min(chunks, max(2, outer // 16))
    elif summing:
        chunks = min(chunks, max(2, size // (slots * _MIN_CHUNK_ROWS)))
    chunks = 1 << (max(1, chunks).bit_length() - 1)
    grain = period if stacked else width or LANES
    chunk_size = -(-size // (chunks * grain)) * grain
    return Walk(size, channels, inner, width, int(stacked), slots, chunks, chunk_size)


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
                strip = Strip(chunk, column, False, at + column, 1, width, LANES, ahead, LANES)
                visit(strip, *arguments)
                column, ahead = column + LANES, ahead + LANES
            while column + LANES <= span:
                strip = Strip(chunk, column, False, at + column, rows, width, LANES, ahead, LANES)
                visit(strip, *arguments)
                column, ahead = column + LANES, ahead + LANES * rows
            if column < span:
                lanes = span - column
                strip = Strip(chunk, column, False, at + column, rows, width, lanes, ahead, LANES)
                visit(strip, *arguments)
            at += rows * span
    elif at < stop:
        run, period = at // walk.inner, walk.channels * walk.inner
        channel, run_end = run % walk.channels, (run + 1) * walk.inner
        rows = min(height, (stop - at) // period) if walk.stacked else 1
        while at < stop:
            left = min(run_end, stop) - at
            vectors = 1 if walk.stacked else max(1, min(height, left // LANES))
            steps, stride = rows * vectors, period if walk.stacked else LANES
            ahead = at + _PREFETCH_ELEMENTS
            if left >= LANES:
                strip = Strip(chunk, channel, True, at, steps, stride, LANES, ahead, stride)
                visit(strip, *arguments)
                at += vectors * LANES
            else:
                strip = Strip(chunk, channel, True, at, steps, stride, left, ahead, stride)
                visit(strip, *arguments)
                at += left
            if at == run_end:
                channel += 1
                if channel == walk.channels:
                    channel, at = 0, at + (rows - 1) * period
                    rows = min(rows, (stop - at) // period) if walk.stacked else 1
                run_end = at + walk.inner


@inlined
def read(values: Values, strip: Strip, step: int) -> Vector:
    prefetch(values, strip.ahead + step * strip.ahead_stride)
    return load(values, strip.start + step * strip.stride, strip.lanes)


@inlined
def write(values: Values, strip: Strip, step: int, vector: Vector, streaming: bool) -> None:
    at = strip.start + step * strip.stride
    if streaming and strip.lanes == LANES:
        stream(values, at, vector)
    else:
        prefetch(values, strip.ahead + step * strip.ahead_stride)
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
def slots_apart(walk: Walk) -> int:
    """From one channel's first slot to the next one's."""
    return walk.inner if walk.width else 1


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
def add_into(
    target: Matrix, at: tuple[int, int], source: Matrix, start: tuple[int, int], lanes: int
) -> None:
    if lanes >= LANES:  # Without AVX-512, masks are slow.
        store(target, at, LANES, load(target, at, LANES) + load(source, start, LANES))
    else:
        store(target, at, lanes, load(target, at, lanes) + load(source, start, lanes))


@inlined
def slots_to_channels(walk: Walk, sums: Table, rows: int) -> None:
    """Add up `rows` rows of sums from each chunk, leaving each channel's in `sums[:rows, :C]`."""
    for row in range(rows):
        for chunk in range(1, walk.chunks):
            for slot in range(0, walk.slots, LANES):
                add_into(sums, (row, slot), sums, (chunk * rows + row, slot), walk.slots - slot)
        if walk.slots > walk.channels:
            period = walk.channels * walk.inner
            for slot in range(walk.slots - 1, period - 1, -1):
                sums[row, slot - period] += sums[row, slot]
            if walk.inner > 1:
                for slot in range(1, period):
                    addend_of_slot, sums[row, slot] = sums[row, slot], 0.0
                    sums[row, slot // walk.inner] += addend_of_slot
