"""How programs share out an array. It is read as a matrix, in tiles of `height` by `breadth`.

Channels last, a row is the shortest stretch that holds whole periods of the channels and whole
16-byte vectors, so 3 channels get loads as wide as 1024 do. A program takes a block of columns,
and the last program of a block also takes what is left after the last whole row.

Channels first, a program takes one channel, whose runs are cut into rows of one vector each.
"""

from dataclasses import dataclass
from functools import cache
from math import gcd, lcm
from typing import Any, NamedTuple

import triton
import triton.language as tl

from sparsebn.backends.gpu.launch import Dtypes, Form, Step, form_of
from sparsebn.backends.interface import Layout

THREADS = 256

Pattern = tuple[int, bool, int, bool]
"""All that a tiling takes from a layout: (channels, along runs, inner, needs 64-bit offsets)."""

_MOST_LANES, _MIN_RUN = 8, 16
_SUMMING_COLUMNS, _WRITING_COLUMNS = 32, 64
_MOST_WIDENED = 2**13  # Each column has partial sums of its own, which take memory.
_PROGRAMS_PER_PROCESSOR = 2
_MAX_INT32_SIZE = 2**30  # A tile may reach past the end of the array.
# A thread's float32 sums are only as long as their rounding errors allow.
_FEWEST_TERMS, _MOST_TERMS = 8, 32


class Appetite(NamedTuple):
    """What a thread of some kernel asks for at once, from each array that it reads."""

    lanes: int
    """The elements in a load."""
    depth: int
    """The loads in flight."""
    registers: int
    summing: bool


@dataclass(frozen=True, eq=False)
class Tiling:
    """The part of the sharing that is compiled in. Made once for each value, so it hashes fast."""

    channels: int
    along_runs: bool
    inner: int
    width: int
    """The elements in a row."""
    breadth: int
    height: int
    """The rows that one load by every thread covers."""
    depth: int
    blocks: int
    slots: int
    """A channel's columns, each of which gives a partial sum."""
    ragged: bool
    """Whether the array can end in the middle of a row."""
    summing: bool
    """If not, the pass starts at the end, with the rows that the sums have left in the cache."""
    index: Any


def appetite_for(job: str, itemsize: int, arrays: int, smooth: bool) -> Appetite:
    """For a kernel that reads this many arrays, the widest of which has this itemsize."""
    # Each lane of the gradient sums takes ten registers, so 16-bit data gets twice the loads there.
    lanes = min(16 // itemsize, 4 if job == "sum" else _MOST_LANES)
    depth = max(2, triton.next_power_of_2(triton.cdiv(64, arrays * lanes * itemsize)))
    return Appetite(lanes, depth, 80 if smooth or itemsize == 8 else 64, job != "write")


def pattern_of(layout: Layout) -> Pattern:
    """Along runs, `inner` is the longest vector that divides them."""
    outer, channels, inner = layout
    large = outer * channels * inner > _MAX_INT32_SIZE
    if inner >= _MIN_RUN:
        return channels, True, gcd(inner, _MOST_LANES), large
    return channels, False, inner or 1, large


def for_each_tile(
    kernel: Any, dtypes: Dtypes, constants: tuple[Any, ...], pattern: Pattern, appetite: Appetite
) -> Form:
    channels, along_runs, inner, large = pattern
    inner = min(inner, appetite.lanes) if along_runs else inner
    tiling = _tiling(channels, along_runs, inner, appetite, large)
    return form_of(kernel, dtypes, (tiling, *constants), THREADS, appetite.registers)


def share_out(form: Form, layout: Layout, processors: int) -> tuple[Step, int]:
    """Also gives the number of partial sums that each channel ends up with.

    The numbers are the whole rows, those of one program, those of one run, and the elements left.
    """
    tiling: Any = form.constants[0]
    outer, channels, inner = layout
    if tiling.along_runs:
        run, leftover = inner // tiling.width, 0
        rows = outer * run
    else:
        (rows, leftover), run = divmod(outer * channels * inner, tiling.width), 0
    share = tiling.height * tiling.depth
    if tiling.summing:
        steps = -(-rows * tiling.blocks // (share * processors * _PROGRAMS_PER_PROCESSOR))
        share *= min(max(steps, _FEWEST_TERMS // tiling.depth, 1), _MOST_TERMS // tiling.depth)
    splits = -(-rows // share) or 1
    return (form, splits * tiling.blocks, (rows, share, run, leftover)), splits * tiling.slots


@cache
def _tiling(channels: int, along_runs: bool, inner: int, appetite: Appetite, large: bool) -> Tiling:
    lanes, depth = appetite.lanes, appetite.depth
    if along_runs:
        width, breadth, blocks, slots = inner, inner, channels, 1
        if inner < lanes:
            lanes, depth = inner, min(2 * depth, 8)
    else:
        width = lcm(channels * inner, _MOST_LANES)
        most = _SUMMING_COLUMNS if appetite.summing else _WRITING_COLUMNS
        # In a row of whole blocks, each block's loads lie on the fewest cache lines.
        if width > most and lcm(width, _SUMMING_COLUMNS) <= _MOST_WIDENED:
            width = lcm(width, _SUMMING_COLUMNS)
        breadth = min(triton.next_power_of_2(width), most)
        if width % breadth == breadth // 2:
            breadth //= 2
        blocks, slots = triton.cdiv(width, breadth), width // channels
    height, ragged = THREADS * lanes // breadth, not along_runs and width != channels * inner
    index = tl.int64 if large else tl.int32
    shape = width, breadth, height, depth, blocks, slots, ragged
    return Tiling(channels, along_runs, inner, *shape, appetite.summing, index)


@triton.jit
def own_share(
    tiling: tl.constexpr, rows: tl.tensor, share: tl.tensor, run: tl.tensor, leftover: tl.tensor
) -> Any:
    """This program's first row, the one after its last, a run's rows, and its leftover elements."""
    rows, share = rows.to(tiling.index), share.to(tiling.index)
    program = tl.program_id(0) if tiling.summing else tl.num_programs(0) - 1 - tl.program_id(0)
    first = program // tiling.blocks * share
    stop = tl.minimum(first + share, rows)
    return first, stop, run.to(tiling.index), tl.where(stop == rows, leftover.to(tl.int32), 0)


@triton.jit
def own_columns(tiling: tl.constexpr) -> Any:
    """This program's columns and their channels: a row of each, or along runs a single channel."""
    block = tl.program_id(0) % tiling.blocks
    if tiling.along_runs:
        return tl.arange(0, tiling.breadth)[None, :], block
    else:
        columns = (block * tiling.breadth + tl.arange(0, tiling.breadth))[None, :]
        return columns, columns // tiling.inner % tiling.channels


@triton.jit
def tile(
    tiling: tl.constexpr, own: tl.tuple, columns: tl.tuple, first: tl.tensor, rows: tl.tensor
) -> Any:
    """The offsets of the elements in rows `first + rows`, and which of them are this program's."""
    _, stop, run, _ = own
    column, channel = columns
    rows = rows[:, None]
    mask = rows < stop - first
    if tiling.along_runs:
        rows += first
        rows += (rows // run * (tiling.channels - 1) + channel) * run
        return rows * tiling.width + column, mask
    else:
        if tiling.width % tiling.breadth != 0:
            mask = mask & (column < tiling.width)
        # With the start apart from the rest, the loads of a step share one address register.
        start = tl.cast(first, tl.int64) * tiling.width
        return start + (rows.to(tiling.index) * tiling.width + column), mask


@triton.jit
def leftovers(tiling: tl.constexpr, own: tl.tuple, columns: tl.tuple) -> Any:
    """The same for the partial last row, whose mask would break up the others' wide loads."""
    return own[1] * tiling.width + columns[0], columns[0] < own[3]


@triton.jit
def after_loads(own: tl.tuple, row: tl.tensor) -> Any:
    """True, but the compilers cannot know. So a branch on it starts with every load in flight."""
    return own[2] + row != -1


@triton.jit
def term_count(tiling: tl.constexpr, own: tl.tuple, columns: tl.tuple) -> Any:
    """How many elements are in each of `total`'s sums."""
    first, stop, _, leftover = own
    if tiling.along_runs:
        return ((stop - first) * tiling.width).to(tl.int32)
    elif tiling.ragged:
        return (stop - first).to(tl.int32) + (columns[0] < leftover).to(tl.int32)
    else:
        return (stop - first).to(tl.int32)


@triton.jit
def total(tiling: tl.constexpr, terms: tl.tensor) -> Any:
    """A tile added up for each column, or along runs as a whole."""
    if terms.dtype == tl.float32:  # tl.sum promises no order, and a long chain would lose digits.
        for _ in tl.static_range(3):
            if terms.shape[0] > 8:
                terms = tl.sum(tl.reshape(terms, [terms.shape[0] // 4, 4, terms.shape[1]]), 1)
    if tiling.along_runs:
        return tl.sum(tl.sum(terms, 1), 0)
    else:
        return tl.sum(terms, 0)[None, :]


@triton.jit
def any_column(tiling: tl.constexpr, flags: tl.tensor) -> Any:
    if tiling.along_runs:
        return flags
    else:
        return tl.max(tl.max(flags.to(tl.int32), 1), 0) > 0


@triton.jit
def store_part(
    parts: tl.tensor, tiling: tl.constexpr, columns: tl.tuple, rows: tl.tuple, mask: tl.tensor
) -> None:
    """Write this program's totals, where `mask` says, as parts of `len(rows)` rows each.

    A channel's parts lie together, since one program will read them all.
    """
    column, channel = columns
    part = (tl.program_id(0) // tiling.blocks).to(tl.int64) * tiling.slots
    if not tiling.along_runs:
        part += column // (tiling.inner * tiling.channels) * tiling.inner + column % tiling.inner
        mask = mask & (column < tiling.width)
    part += (tl.num_programs(0) // tiling.blocks).to(tl.int64) * tiling.slots * channel
    for row in tl.static_range(len(rows)):
        tl.store(parts + part * len(rows) + row, rows[row], mask)


@triton.jit
def store_rounded(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Round to 16 bits by way of float32, as the CPU does."""
    if pointers.dtype.element_ty != tl.float64:
        values = values.to(tl.float32)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)
