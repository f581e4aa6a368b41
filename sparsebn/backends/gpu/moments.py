"""The first forward pass: each program sums deviations from a pivot, and their squares.

The host never hears whether float32 was enough, so a program makes its own second attempts. Its
pivot is the mean of rows spread over its share. Where the sums show that to be more than a
deviation off, it sums again about the mean that it found. Where they overflow, it uses float64.
"""

from typing import Any

import triton
import triton.language as tl

from sparsebn.backends.gpu.tiles import (
    THREADS,
    after_loads,
    any_column,
    leftovers,
    own_columns,
    own_share,
    store_part,
    term_count,
    tile,
    total,
)

_THREADS = tl.constexpr(THREADS)


@triton.jit
def measure(
    x: tl.tensor,
    parts: tl.tensor,
    rows: tl.int64,
    share: tl.int64,
    run: tl.int64,
    leftover: tl.int64,
    tiling: tl.constexpr,
    wide: tl.constexpr,
) -> None:
    work: tl.constexpr = tl.float64 if wide else tl.float32
    own, columns = own_share(tiling, rows, share, run, leftover), own_columns(tiling)
    sums = _settled_sums(x, tiling, own, columns, work, tiling.height, tiling.depth)
    if wide:
        _store(parts, tiling, own, columns, sums, True)
    else:
        finite = sums[2] < float("inf")
        _store(parts, tiling, own, columns, sums, finite)
        if any_column(tiling, ~finite):
            # An element for each thread, so that the rare case does not set the register count.
            again = _settled_sums(
                x, tiling, own, columns, tl.float64, _THREADS // tiling.breadth, 1
            )
            _store(parts, tiling, own, columns, again, ~finite)


@triton.jit
def _settled_sums(
    x: tl.tensor,
    tiling: tl.constexpr,
    own: tl.tuple,
    columns: tl.tuple,
    work: tl.constexpr,
    height: tl.constexpr,
    depth: tl.constexpr,
) -> Any:
    """(pivot, deviations, squares), where at most half of the squares is the pivot's doing."""
    first, stop, _, _ = own
    spread = tl.arange(0, height) * (stop - first) // height
    offsets, mask = tile(tiling, own, columns, first, spread)
    weight: tl.constexpr = 1 / (height * tiling.width if tiling.along_runs else height)
    pivot = total(tiling, tl.load(x + offsets, mask, 0).to(work) * weight)
    count = tl.maximum(term_count(tiling, own, columns), 1).to(tl.float32)

    # A step, not a next pivot: Triton drops a loop's `a = b` if the two start as one value.
    step, deviations, squares = tl.zeros_like(pivot), tl.zeros_like(pivot), tl.zeros_like(pivot)
    attempts = 2
    while attempts > 0:
        pivot += step
        deviations, squares = _sums(x, tiling, own, columns, pivot, height, depth)
        offset = deviations * (1 / count)
        near = squares - 2 * offset * deviations >= 0
        step = tl.where(near, 0.0, offset)
        attempts = tl.where(any_column(tiling, ~near), attempts - 1, 0)
    return pivot, deviations, squares


@triton.jit
def _sums(
    x: tl.tensor,
    tiling: tl.constexpr,
    own: tl.tuple,
    columns: tl.tuple,
    pivot: tl.tensor,
    height: tl.constexpr,
    depth: tl.constexpr,
) -> Any:
    deviations = tl.zeros([height, columns[0].shape[1]], pivot.dtype)
    squares = deviations
    for row in range(own[0], own[1], height * depth):
        loaded = ()  # type: Any
        for step in tl.static_range(depth):
            offsets, mask = tile(tiling, own, columns, row + step * height, tl.arange(0, height))
            loaded += ((tl.load(x + offsets, mask, 0), mask),)
        if after_loads(own, row):
            # Adding a few terms up first shortens the chain of roundings.
            few = tl.where(loaded[0][1], loaded[0][0].to(pivot.dtype) - pivot, 0.0)
            few_squares = few * few
            for step in tl.static_range(1, depth):
                d = tl.where(loaded[step][1], loaded[step][0].to(pivot.dtype) - pivot, 0.0)
                few, few_squares = few + d, tl.fma(d, d, few_squares)
            deviations, squares = deviations + few, squares + few_squares
    all_deviations, all_squares = total(tiling, deviations), total(tiling, squares)
    if tiling.ragged:
        at, exists = leftovers(tiling, own, columns)
        last = tl.where(exists, tl.load(x + at, exists, 0).to(pivot.dtype) - pivot, 0.0)
        all_deviations, all_squares = all_deviations + last, tl.fma(last, last, all_squares)
    return all_deviations, all_squares


@triton.jit
def _store(
    parts: tl.tensor,
    tiling: tl.constexpr,
    own: tl.tuple,
    columns: tl.tuple,
    sums: tl.tuple,
    mask: tl.tensor,
) -> None:
    pivot, deviations, squares = sums
    count = term_count(tiling, own, columns)
    weight = 1 / tl.maximum(count, 1).to(tl.float64)
    offset = deviations.to(tl.float64) * weight
    variance = squares.to(tl.float64) * weight - offset * offset
    moments = (
        count.to(tl.float64),
        pivot.to(tl.float64),
        offset,
        tl.where(variance < 0, 0.0, variance),
    )
    store_part(parts, tiling, columns, moments, mask)
