"""What the core's passes cannot do: skip missing values, and keep groups of rows apart.

A block is a contiguous matrix of floats.
"""

from math import gcd, inf, nan
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.backends import NUMPY
from sparsebn.jit import (
    LANES,
    SHARES,
    SOLO,
    Constant,
    Crew,
    Kernel,
    Matrix,
    Table,
    Values,
    Vector,
    at_least,
    at_most,
    for_each_chunk,
    free,
    get,
    inlined,
    lane_sum,
    load,
    multiply_add,
    prefetch,
    put,
    share_of,
    splat,
    store,
    where,
    zeros,
)
from sparsebn.scaler.groups import Codes, Members

Block = NDArray[Any]
Sums = tuple[Vector, Vector, Vector, Vector, Vector]

# Of the values that are not NaN: their count, the sums of d = value - pivot and d * d, extremes.
PRESENT, DEVIATIONS, SQUARES, LOWEST, HIGHEST = range(_SUMS := 5)
_NO_SUMS = np.array([0, 0, 0, inf, -inf])

_MIN_CHUNK_ELEMENTS = 1 << 15
_MIN_ROWS_PER_SUM = 64
_STRIP_ELEMENTS = 1 << 11
_WIDE_ROW = 4 * LANES
_GATHERED = 256


def sums_about(pivots: NDArray[np.float64], block: Block, members: Members | None) -> NDArray[Any]:
    """The five sums of each group and channel, as [5, groups, channels]."""
    parts = _sum_all(pivots, block) if members is None else _sum_groups(pivots, block, members)
    sums: NDArray[Any] = parts.sum(axis=1)
    sums[LOWEST], sums[HIGHEST] = parts[LOWEST].min(axis=0), parts[HIGHEST].max(axis=0)
    return sums


def along_lines(lines: NDArray[np.float64], block: Block, codes: Codes, out: Block) -> None:
    """`out = (block - centre) * slope + intercept`, where `lines` is [groups, channels, 3]."""
    kernel = _along_lines[block.shape[1] == 1, block.dtype, codes.dtype, out.dtype]
    block, codes, out = (array.reshape(1, -1) for array in (block, codes, out))
    kernel(NUMPY.crew(block.size), block, codes, lines.reshape(-1, 3).copy(), out)


def _chunks(block: Block, min_rows: int) -> tuple[Crew, int]:
    """The chunks depend on the shape alone, so any number of threads gives the same bits."""
    most = min(SHARES, block.size // _MIN_CHUNK_ELEMENTS, len(block) // min_rows)
    if most < 2:
        return SOLO, 1
    return NUMPY.crew(block.size), 1 << most.bit_length() - 1


def _sum_all(pivots: NDArray[np.float64], block: Block) -> NDArray[Any]:
    """Narrow rows are taken several at a time, so that they fill whole vectors."""
    channels = block.shape[1]
    together = LANES // gcd(channels, LANES) if channels < _WIDE_ROW else 1
    rows, spare = divmod(len(block), together)
    crew, chunks = _chunks(block, together * _MIN_ROWS_PER_SUM)
    pivots = pivots.repeat(together, axis=0).reshape(1, -1)
    sums = np.empty((chunks, _SUMS, pivots.size))
    sums[:] = _NO_SUMS[:, None]
    kernel, table = _sum_vectors[block.dtype], sums.reshape(-1, pivots.size)
    kernel(crew, chunks, rows, block, pivots, table)
    if spare:
        last = np.full((together, channels), nan, block.dtype)
        last[:spare] = block[-spare:]
        kernel(SOLO, 1, 1, last, pivots, table)
    by_channel = sums.reshape(chunks, _SUMS, together, channels).transpose(1, 3, 0, 2)
    return by_channel.reshape(_SUMS, 1, channels, -1).transpose(0, 3, 1, 2)


def _sum_groups(pivots: NDArray[np.float64], block: Block, members: Members) -> NDArray[Any]:
    rows, bounds = members
    sums = np.tile(_NO_SUMS, (len(bounds) * pivots.size, 1))
    kernel = _sum_members[block.dtype, rows.dtype, bounds.dtype]
    kernel(NUMPY.crew(block.size), block, rows, bounds, np.ascontiguousarray(pivots), sums)
    return sums.reshape(-1, *pivots.shape, _SUMS).transpose(3, 0, 1, 2)


@inlined
def _with_value(sums: Sums, value: Vector, pivot: Vector) -> Sums:
    present, deviations, squares, lowest, highest = sums
    is_present = value == value
    deviation = where(is_present, value - pivot, 0.0)
    return (
        present + where(is_present, 1.0, 0.0),
        deviations + deviation,
        multiply_add(deviation, deviation, squares),
        at_most(lowest, value),
        at_least(highest, value),
    )


@Kernel
def _sum_vectors(crew: Crew, chunks: int, rows: int, x: Values, pivots: Table, sums: Table) -> None:
    for_each_chunk(crew, chunks, False, _sum_chunk_of_vectors, (chunks, rows, x, pivots, sums))


@inlined
def _sum_chunk_of_vectors(
    chunk: int, chunks: int, rows: int, x: Values, pivots: Table, sums: Table
) -> None:
    width, mine = pivots.shape[1], chunk * _SUMS
    height, stop = max(8, _STRIP_ELEMENTS // width), (chunk + 1) * rows // chunks
    for top in range(chunk * rows // chunks, stop, height):
        for column in range(0, width, LANES):
            pivot = get(pivots, 0, column)
            lowest, highest = get(sums, mine + LOWEST, column), get(sums, mine + HIGHEST, column)
            strip = splat(0.0), splat(0.0), splat(0.0), lowest, highest
            for row in range(top, min(top + height, stop)):
                prefetch(x, (row + height) * width + column)
                value = load(x, row * width + column, width - column) * splat(1.0)
                strip = _with_value(strip, value, pivot)
            present, deviations, squares, lowest, highest = strip
            put(sums, mine + PRESENT, column, get(sums, mine + PRESENT, column) + present)
            put(sums, mine + DEVIATIONS, column, get(sums, mine + DEVIATIONS, column) + deviations)
            put(sums, mine + SQUARES, column, get(sums, mine + SQUARES, column) + squares)
            put(sums, mine + LOWEST, column, lowest)
            put(sums, mine + HIGHEST, column, highest)


@Kernel
def _sum_members(
    crew: Crew, x: Matrix, rows: Matrix, bounds: Matrix, pivots: Table, sums: Table
) -> None:
    for_each_chunk(crew, len(bounds), False, _sum_chunk_of_members, (x, rows, bounds, pivots, sums))


@inlined
def _sum_chunk_of_members(
    chunk: int, x: Matrix, rows: Matrix, bounds: Matrix, pivots: Table, sums: Table
) -> None:
    """A group's values are gathered a strip at a time, and summed as vectors."""
    (groups, channels), top = pivots.shape, np.uint64(bounds[chunk, 0])
    ahead = bounds[chunk, groups] - bounds[chunk, 0]  # The next chunk is fetched meanwhile.
    strip = zeros(np.float64, 1, _GATHERED + LANES)
    for group in range(groups):
        first, stop = bounds[chunk, group], bounds[chunk, group + 1]
        for channel in range(np.uint64(channels if stop > first else 0)):
            pivot = splat(pivots[group, channel])
            totals = splat(0.0), splat(0.0), splat(0.0), splat(inf), splat(-inf)
            for start in range(first, stop, _GATHERED):
                count = min(_GATHERED, stop - start)
                for place in range(np.uint64(count)):
                    strip[0, place] = x[top + rows[np.uint64(start) + place, 0], channel]
                store(strip, (0, count), LANES, splat(nan))
                for at in range(0, count, LANES):
                    prefetch(x, (start + at + ahead, np.int64(channel)))
                    prefetch(x, (start + at + ahead + LANES // 2, np.int64(channel)))
                    totals = _with_value(totals, load(strip, (0, at), LANES), pivot)
            _record(totals, strip, sums, (chunk * groups + group) * channels + np.int64(channel))
    free(strip)


@inlined
def _record(totals: Sums, scratch: Table, sums: Table, row: int) -> None:
    present, deviations, squares, lowest, highest = totals
    sums[row, PRESENT], sums[row, DEVIATIONS] = lane_sum(present), lane_sum(deviations)
    store(scratch, (0, 0), LANES, lowest)
    store(scratch, (0, LANES), LANES, highest)
    low, high = inf, -inf
    for lane in range(LANES):
        low, high = min(low, scratch[0, lane]), max(high, scratch[0, LANES + lane])
    sums[row, SQUARES], sums[row, LOWEST], sums[row, HIGHEST] = lane_sum(squares), low, high


@Kernel
def _along_lines(
    one_channel: Constant[bool], crew: Crew, x: Matrix, codes: Matrix, lines: Table, out: Matrix
) -> None:
    """`x`, `codes` and `out` are flattened to one row, so that LLVM can see their strides."""
    for_each_chunk(crew, SHARES, True, _share_along_lines, (one_channel, x, codes, lines, out))


@inlined
def _share_along_lines(
    share: int, one_channel: bool, x: Matrix, codes: Matrix, lines: Table, out: Matrix
) -> None:
    channels = np.uint64(1 if one_channel else x.size // codes.size)
    first, stop = share_of(codes.size, share)
    for start in range(first, stop, _GATHERED):
        top, bottom = np.uint64(start), np.uint64(min(start + _GATHERED, stop))
        if one_channel and _is_one_group(codes, top, bottom):  # As most of a flight line is.
            line = codes[0, top]
            centre, slope, intercept = lines[line, 0], lines[line, 1], lines[line, 2]
            for row in range(top, bottom):
                out[0, row] = (x[0, row] - centre) * slope + intercept
            continue
        for row in range(top, bottom):
            for channel in range(channels):
                at, line = row * channels + channel, codes[0, row] * channels + channel
                out[0, at] = (x[0, at] - lines[line, 0]) * lines[line, 1] + lines[line, 2]


@inlined
def _is_one_group(codes: Matrix, top: Any, bottom: Any) -> bool:
    if codes[0, top] != codes[0, bottom - np.uint64(1)]:
        return False
    same = True
    for row in range(top, bottom):
        same &= codes[0, row] == codes[0, top]
    return same
