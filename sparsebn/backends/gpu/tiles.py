"""How programs share out an array: in tiles of HEIGHT rows by WIDTH contiguous elements.

Channels last, the array is read as rows of `width` elements, a multiple of both C and 16, so that
3 channels get 16-byte loads as well as 1024. A program takes one block of columns, and whatever
is left after the last whole row is a tile of its own. Channels first, a program takes one channel,
whose runs are cut into rows.

A block's rows are split among programs by the shape alone, so sums keep their order.
"""

from functools import lru_cache
from math import lcm
from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsebn.backends.interface import Layout

HEIGHT, WIDTH = tl.constexpr(32), tl.constexpr(64)

_MIN_RUN = 16
_MAX_TILED_WIDTH = 2048
_MAX_SUMMING_PROGRAMS, _MAX_WRITING_PROGRAMS = 512, 4096
_MIN_TILES = 4


class Tiling(NamedTuple):
    """The part of a plan that does not change with the row count."""

    channels: Any
    inner: Any
    width: Any
    """None to go along the channels' runs."""


class Plan(NamedTuple):
    grid: tuple[int, int]
    """Blocks, and programs for each."""
    tiling: Tiling
    size: int
    parts: int
    """How many partial sums each channel ends up with."""


@lru_cache(maxsize=256)
def plan(layout: Layout, summing: bool) -> Plan:
    outer, channels, inner = layout if layout[2] else (0, layout[1], 1)
    period = channels * inner
    if inner >= _MIN_RUN:
        width, blocks, slots = None, channels, 1
        rows = outer * triton.cdiv(inner, WIDTH.value)
    else:
        tiled = lcm(period, WIDTH.value)
        width = tiled if tiled <= _MAX_TILED_WIDTH else lcm(period, 16)
        blocks, slots = triton.cdiv(width, WIDTH.value), width // channels
        rows = outer * period // width
    most = _MAX_SUMMING_PROGRAMS if summing else _MAX_WRITING_PROGRAMS
    splits = max(1, min(most // blocks, rows // (HEIGHT.value * _MIN_TILES)))
    return Plan((blocks, splits), Tiling(channels, inner, width), outer * period, splits * slots)


@triton.jit
def _columns() -> Any:
    return tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def lane_channels(tiling: Tiling) -> Any:
    """The channel in each of this program's WIDTH lanes."""
    if tiling.width is None:
        return tl.program_id(0) + tl.zeros([WIDTH], tl.int64)
    else:
        return _columns() // tiling.inner % tiling.channels


@triton.jit
def leads_channel(tiling: Tiling) -> Any:
    """True in one lane of one program for each channel."""
    if tiling.width is None:
        place = tl.arange(0, WIDTH)
    else:
        place = _columns() % tiling.inner + _columns() // tiling.inner // tiling.channels
    return place + tl.program_id(1) == 0


@triton.jit
def row_range(tiling: Tiling, size: tl.tensor) -> Any:
    """This program's first row, and the one after its last."""
    if tiling.width is None:
        rows = size // tiling.channels // tiling.inner * tl.cdiv(tiling.inner, WIDTH)
    else:
        rows = size // tiling.width
    split, splits = tl.program_id(1), tl.num_programs(1)
    return rows * split // splits, rows * (split + 1) // splits


@triton.jit
def tile(tiling: Tiling, first: tl.tensor, stop: tl.tensor) -> Any:
    """The offsets of the tile that starts at row `first`, and which of them exist."""
    rows = (first + tl.arange(0, HEIGHT))[:, None]
    if tiling.width is None:
        pieces = tl.cdiv(tiling.inner, WIDTH)
        along = rows % pieces * WIDTH + tl.arange(0, WIDTH)[None, :]
        run = rows // pieces * tiling.channels + tl.program_id(0)
        return run * tiling.inner + along, (rows < stop) & (along < tiling.inner)
    else:
        columns = _columns()[None, :]
        return rows * tiling.width + columns, (rows < stop) & (columns < tiling.width)


@triton.jit
def has_leftovers(tiling: Tiling, size: tl.tensor) -> Any:
    if tiling.width is None:
        return False
    else:
        return (tl.program_id(1) == 0) & (size % tiling.width > 0)


@triton.jit
def leftovers(tiling: Tiling, size: tl.tensor) -> Any:
    """The partial last row. Its mask would break up the main loop's wide loads."""
    row = size // (1 if tiling.width is None else tiling.width)
    offsets, mask = tile(tiling, row, row + 1)
    return offsets, mask & (offsets < size)


@triton.jit
def total(tiling: Tiling, sums: tl.tensor) -> Any:
    """A tile of running sums, added up for each lane, or over all lanes of one channel."""
    lanes = tl.sum(sums, 0)
    if tiling.width is None:
        lanes = tl.sum(lanes) + tl.zeros_like(lanes)
    return lanes


@triton.jit
def store_part(parts: tl.tensor, tiling: Tiling, rows: tl.tuple) -> None:
    """Write this program's totals as parts of `len(rows)` rows each."""
    if tiling.width is None:
        part, mask = tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH) == 0
    else:
        columns, inner = _columns(), tiling.inner
        slot = columns // inner // tiling.channels * inner + columns % inner
        part, mask = (
            tl.program_id(1) * (tiling.width // tiling.channels) + slot,
            columns < tiling.width,
        )
    for row in tl.static_range(len(rows)):
        at = (part * len(rows) + row) * tiling.channels + lane_channels(tiling)
        tl.store(parts + at, rows[row], mask)


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Round to 16 bits by way of float32, as the CPU does."""
    if pointers.dtype.element_ty != tl.float64:
        values = values.to(tl.float32)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)
