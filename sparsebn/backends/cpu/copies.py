"""Threaded copies, for those that NumPy does slowly: between dtypes, from strides, and by rows."""

from math import inf

from sparsebn.backends.cpu.strips import read, should_stream, storing, write
from sparsebn.backends.cpu.walk import STREAMING, Strip, Walker, walk_for
from sparsebn.backends.interface import Layout
from sparsebn.jit import (
    LANES,
    LOOKAHEAD,
    SHARES,
    Constant,
    Crew,
    Integers,
    Kernel,
    Table,
    Values,
    Vector,
    count_true,
    for_each_chunk,
    gather,
    inlined,
    load,
    magnitude,
    prefetch,
    share_of,
    store,
)

MIN_COPIED_ELEMENTS = 1 << 14
"""Below this a copy is not worth compiling."""


@Kernel
def convert(
    walker: Constant[Walker],
    crew: Crew,
    layout: Layout,
    source: Values,
    target: Values,
    largest: float,
    excess: Table,
) -> None:
    walk, arguments = walk_for(layout, False), (source, target, largest, excess)
    if should_stream(walk, target, 2):
        for_each_chunk(crew, walk.chunks, False, walker, (walk, STREAMING, _convert, arguments))
    else:
        for_each_chunk(
            crew, walk.chunks, False, walker, (walk, storing(target), _convert, arguments)
        )


@inlined
def _convert(strip: Strip, source: Values, target: Values, largest: float, excess: Table) -> None:
    for step in range(strip.steps):
        vector = read(source, strip, step)
        flag_excess(vector, largest, excess)
        write(target, strip, step, vector)


@inlined
def flag_excess(vector: Vector, largest: float, excess: Table) -> None:
    """Set `excess[0, 0]` if a finite number is larger than `largest`."""
    size = magnitude(vector)
    if count_true((size > largest) & (size < inf), LANES):
        excess[0, 0] = 1.0


@Kernel
def copy_vector(size: int, source: Values, target: Values) -> None:
    """On one thread, for a few elements."""
    for at in range(0, size, LANES):
        store(target, at, size - at, load(source, at, size - at))


@Kernel
def pack_matrix(
    crew: Crew, shape: tuple[int, int], strides: tuple[int, int], source: Values, target: Values
) -> None:
    """`strides` are the source's, in elements. The target is row-major."""
    for_each_chunk(crew, SHARES, False, _pack_rows, (shape, strides, source, target))


@inlined
def _pack_rows(
    share: int, shape: tuple[int, int], strides: tuple[int, int], source: Values, target: Values
) -> None:
    """Whole vectors are faster than ragged ones, so each may run on into the rows that follow."""
    (rows, columns), (pitch, stride) = shape, strides
    first, stop = share_of(rows, share)
    for row in range(first, stop):
        for column in range(0, columns, LANES):
            at, lanes = row * pitch + column * stride, columns - column
            if stride == 1:
                vector = load(source, at, lanes + max(0, (rows - 1 - row) * pitch))
            else:
                vector = gather(source, at, lanes, stride)
            store(target, row * columns + column, lanes + (stop - 1 - row) * columns, vector)


@Kernel
def move_rows(
    sorting: Constant[bool],
    crew: Crew,
    columns: int,
    source: Values,
    places: Integers,
    target: Values,
) -> None:
    """Move each row to its place if `sorting`, and otherwise back from there."""
    for_each_chunk(crew, SHARES, False, _move_share, (sorting, columns, source, places, target))


@inlined
def _move_share(
    share: int, sorting: bool, columns: int, source: Values, places: Integers, target: Values
) -> None:
    first, stop = share_of(len(places), share)
    for row in range(first, stop):
        place, ahead = places[row], places[min(row + LOOKAHEAD, stop - 1)]
        origin, destination = (row, place) if sorting else (place, row)
        for column in range(0, columns, LANES):
            prefetch(target if sorting else source, ahead * columns + column)
            vector = load(source, origin * columns + column, columns - column)
            store(target, destination * columns + column, columns - column, vector)
