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
from typing import Any, NamedTuple

from sparsebn.backends.interface import Layout
from sparsebn.jit import LANES, inlined

MIN_CHUNK_ELEMENTS = 1 << 15
_MAX_CHUNKS = 64
_MIN_CHUNK_ROWS = 512  # Or clearing and merging a chunk's sums would rival reading it.
_MIN_TILED_ROWS = 32
_MAX_SUMMED_WIDTH, _MAX_WRITTEN_WIDTH = 1 << 10, 1 << 13
_MAX_STACKED_RUN, _MIN_STACKED_RUNS = 256, 16  # Shorter strips spend their time adding up lanes.
_PREFETCH_ELEMENTS = 1024
_STACKED_PREFETCH = 6 * LANES  # Further on, the runs would push each other out of the first cache.

# What a walk is for, as the vectors in each of its strips. The first bounds the error of a float32
# sum. The others keep close to address order, without which memory beyond the cache is slow.
SUMMING, STORING, STREAMING = 16, 4, 2


class Walk(NamedTuple):
    size: int
    channels: int
    inner: int
    width: int
    """Elements in a row, or 0 to walk along the channels' runs."""
    stacked: bool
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
    streaming: bool


Visit = Callable[..., None]
Walker = Callable[[int, Walk, int, Visit, tuple[Any, ...]], None]
"""Calls `visit(strip, *arguments)` on one chunk's strips.

Whole strips and ragged ends are separate calls, so that only the latter pay for masks.
"""


def walker_for(layout: Layout) -> Walker:
    return _along_runs if layout[2] >= LANES else _down_rows


@inlined
def walk_for(layout: Layout, summing: bool) -> Walk:
    outer, channels, inner = layout
    period = channels * inner
    size = outer * period
    width, slots = 0, channels
    if inner < LANES and size > 0:
        width = period
        while width % LANES:
            width *= 2
        widest = _MAX_SUMMED_WIDTH if summing else _MAX_WRITTEN_WIDTH
        slots = width = period if width > widest or width * _MIN_TILED_ROWS > size else width
    stacked = summing and LANES <= inner < _MAX_STACKED_RUN and outer >= _MIN_STACKED_RUNS

    most = _MAX_CHUNKS
    if summing:
        most = outer // SUMMING if stacked else size // (slots * _MIN_CHUNK_ROWS)
    chunks = 1
    while chunks < _MAX_CHUNKS and 2 * chunks * MIN_CHUNK_ELEMENTS <= size:
        if chunks > 1 and 2 * chunks > most:
            break
        chunks *= 2
    grain = period if stacked else width if width else LANES
    chunk_size = (size + chunks * grain - 1) // (chunks * grain) * grain
    return Walk(size, channels, inner, width, stacked, slots, chunks, chunk_size)


@inlined
def _down_rows(
    chunk: int, walk: Walk, height: int, visit: Visit, arguments: tuple[Any, ...]
) -> None:
    width, streaming = walk.width, height == STREAMING
    at = chunk * walk.chunk_size
    stop = min(at + walk.chunk_size, walk.size)
    while at < stop:
        rows, span, column = height, width, 0
        ahead = at + height * width + _PREFETCH_ELEMENTS
        if at + height * width <= stop:
            while column + LANES <= span:
                vectors = at + column, height, width, LANES
                visit(Strip(chunk, column, False, *vectors, ahead, LANES, streaming), *arguments)
                column, ahead = column + LANES, ahead + LANES * height
        else:
            span = min(width, stop - at)
            rows = (stop - at) // span
        while column < span:
            vectors = at + column, rows, width, span - column
            visit(Strip(chunk, column, False, *vectors, ahead, LANES, False), *arguments)
            column += LANES
        at += rows * span


@inlined
def _along_runs(
    chunk: int, walk: Walk, height: int, visit: Visit, arguments: tuple[Any, ...]
) -> None:
    at = chunk * walk.chunk_size
    stop = min(at + walk.chunk_size, walk.size)
    if at >= stop:
        return
    run, period = at // walk.inner, walk.channels * walk.inner
    channel, run_end = run % walk.channels, (run + 1) * walk.inner
    stacked, streaming = height == SUMMING and walk.stacked, height == STREAMING
    rows = min(SUMMING, (stop - at) // period) if stacked else 1
    stride, lead = (period, _STACKED_PREFETCH) if stacked else (LANES, _PREFETCH_ELEMENTS)
    while at < stop:
        end = min(run_end, stop)
        while at + LANES <= end:
            count = (end - at) // LANES
            if height == SUMMING:
                count = 1 if stacked else min(count, height)
            vectors, ahead = (at, rows * count, stride, LANES), at + lead
            visit(Strip(chunk, channel, True, *vectors, ahead, stride, streaming), *arguments)
            at += count * LANES
        if at < end:
            vectors, ahead = (at, rows, stride, end - at), at + lead
            visit(Strip(chunk, channel, True, *vectors, ahead, stride, False), *arguments)
        at, channel = end, channel + 1
        if channel == walk.channels:
            channel, at = 0, at + (rows - 1) * period
            rows = min(rows, (stop - at) // period) if stacked else 1
        run_end = at + walk.inner
