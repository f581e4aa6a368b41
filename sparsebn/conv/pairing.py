"""Finds which input site feeds which output site through each tap.

A site's key is its row-major number in the grid, and its place is its rank among the keys. A tap
never changes the order of two keys, so its pairs ascend by input place and by output place at once.
One list therefore serves a convolution, its gradients and its inverse.

Each kernel runs twice over the same shares of the sites: once to count each tap's pairs, and,
when it is known that they fit in memory and where each share's go, once to write them.
"""

import os
from functools import partial
from math import inf, prod
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sparsebn.conv.geometry import Geometry
from sparsebn.coo.ranking import lowest_one, ones, rank
from sparsebn.coo.sorting import Keys, in_order
from sparsebn.jit import (
    LANES,
    SHARES,
    Crew,
    Integers,
    Kernel,
    Matrix,
    count_below,
    crew_for,
    first_at_least,
    for_each_chunk,
    for_each_item,
    free,
    inlined,
    share_of,
    zeros,
)

MAX_TAPS = 1 << 16
MAX_TAPS_TIMES_ROWS = 1 << 31
# Windows has no sysconf, and needs no limit: it refuses an allocation that it cannot honour.
MAX_BYTES = (
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if hasattr(os, "sysconf") else inf
)

# At the peak of a strided map's construction, with the output's keys and indices.
_BYTES_PER_PAIR, _BYTES_PER_OUTPUT = 24, 80
_MIN_THREADED_WORK = 1 << 15
_BEYOND_ALL_KEYS = np.iinfo(np.int64).max
_GAP = 16  # Between the entries that two shares write often, so that they share no cache line.
_WORD_BITS = 64

START, STOP, SOURCE_SIDE = range(3)
_OTHER_SIDE = np.array([0, 0, 1])


class Routes(NamedTuple):
    """The pairs of every tap, leading from source rows to target rows."""

    places: NDArray[np.int32]
    """[2, pairs]: the places of each pair's two sites."""
    spans: Keys
    """[taps, 3]: the START and STOP of a tap's pairs, and which row of `places` has the sources."""
    source_rows: Keys
    """The row of the site at each place."""
    target_rows: Keys

    @classmethod
    def pointwise(cls, count: int) -> Self:
        """One tap, which leads from each row to itself."""
        rows = np.arange(count)
        return cls(np.array([rows, rows], np.int32), np.array([[0, count, 0]]), rows, rows)

    def reversed(self) -> Self:
        return type(self)(self.places, self.spans ^ _OTHER_SIDE, self.target_rows, self.source_rows)

    @property
    def pair_count(self) -> int:
        return int((self.spans[:, STOP] - self.spans[:, START]).sum())


def find_routes(
    indices: NDArray[Any], shape: tuple[int, ...], geometry: Geometry, threads: int, repeats: bool
) -> tuple[NDArray[Any], Routes]:
    """The output's indices, and the routes to them from `indices` [1 + axes, rows].

    With `repeats`, a site may have several rows, unless the convolution is submanifold.
    """
    taps, rows = prod(geometry.kernel), indices.shape[1]
    if taps > MAX_TAPS or taps * rows > MAX_TAPS_TIMES_ROWS:
        raise ValueError(
            f"{taps:,} taps on {rows:,} rows are too many: "
            f"the limits are {MAX_TAPS:,} taps, and {MAX_TAPS_TIMES_ROWS:,} for taps times rows"
        )
    # With this much room after each axis, no tap wraps round to another line of the grid.
    padded = (
        shape[0],
        *(size + reach for size, reach in zip(shape[1:], geometry.reach, strict=True)),
    )
    output_shape = geometry.output_shape(shape)
    _check_indexable(output_shape)
    sites, keys, order = sorted_sites(indices, shape, repeats and not geometry.submanifold, padded)
    crew = crew_for(taps * rows, threads if taps * rows >= _MIN_THREADED_WORK else 1)
    if geometry.submanifold:
        return indices, _submanifold_routes(crew, keys, order, padded, geometry)
    output_keys, routes = _strided_routes(crew, sites, order, output_shape, geometry)
    dtype = indices.dtype if max(output_shape) < 2**31 else np.int64
    return _indices_of(output_keys, output_shape, dtype), routes


def sorted_sites(
    indices: NDArray[Any], shape: tuple[int, ...], repeats: bool, room: tuple[int, ...] = ()
) -> tuple[Keys, Keys, Keys]:
    """The indices as int64, their keys in order, and the row of each key.

    The keys number a grid of the size `room`, if given. Indices may have been edited since a
    constructor saw them, so they are checked here, before any kernel trusts them.
    """
    sites = np.ascontiguousarray(indices, np.int64)
    keys = np.zeros(sites.shape[1], np.int64)
    _check_indexable(room or shape)
    for axis, (along, size, pitch) in enumerate(zip(sites, shape, room or shape, strict=True)):
        if len(along) and not 0 <= (furthest := along[along.view(np.uint64).argmax()]) < size:
            raise ValueError(
                f"indices reach {furthest} on axis {axis}, outside the batch and grid of {shape}"
            )
        keys *= pitch
        keys += along
    keys, order = (keys, np.arange(len(keys))) if (keys[1:] >= keys[:-1]).all() else in_order(keys)
    if not repeats and (repeated := keys[1:] == keys[:-1]).any():
        first, second = order[repeated.argmax() :][:2]
        raise ValueError(
            f"indices hold repeated sites, as in rows {first} and {second}, which cannot be kept "
            "apart here: merge their rows first, as SparseCOO.coalesce does"
        )
    return sites, keys, order


def _check_indexable(shape: tuple[int, ...]) -> None:
    if prod(max(size, 1) for size in shape) >= 2**62:
        raise ValueError(f"a grid of {shape} sites is too large to index")


def _indices_of(keys: Keys, shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """`np.unravel_index`, which takes several times as long. A site's indices lie together."""
    indices = np.empty((len(keys), len(shape)), dtype).T
    for axis in reversed(range(len(shape))):
        outer = keys // max(shape[axis], 1)
        indices[axis], keys = keys - outer * shape[axis], outer
    return indices


def _lay_out(cursors: Keys, taps: int) -> Keys:
    """Turn each share's counts into where it starts writing, and give the taps' spans."""
    counts = cursors[:, :taps].T
    stops = counts.cumsum().reshape(counts.shape)
    counts[...] = stops - counts
    return np.stack([counts[:, 0], stops[:, -1], np.zeros(taps, np.int64)], axis=1)


def _check_memory(needed: int, pairs: int, geometry: Geometry) -> None:
    if needed > MAX_BYTES:
        raise ValueError(
            f"a kernel of size {geometry.kernel} makes too many pairs of rows: its {pairs:,} would "
            f"take {needed / 2**30:.1f} GiB to map, which is over half of this machine's memory"
        )


def _submanifold_routes(
    crew: Crew, keys: Keys, order: Keys, padded: tuple[int, ...], geometry: Geometry
) -> Routes:
    """A tap shifts every key by the same distance, and opposite taps share their pairs."""
    steps = [prod(padded[axis + 1 :]) for axis in range(1, len(padded))]
    taps = np.indices(geometry.kernel).reshape(len(steps), -1).T
    shifts = (taps * geometry.dilation - geometry.padding) @ steps
    distances, shared = np.unique(abs(shifts), return_inverse=True)

    keys = np.concatenate([keys, np.full(LANES, _BEYOND_ALL_KEYS)])
    cursors, stops, heads = np.zeros((3, SHARES, len(distances) + _GAP), np.int64)
    match = partial(_match[*["int64"] * 3, "int32"], crew, keys, distances, cursors, stops, heads)
    match(np.empty((2, 0), np.int32))
    counts, spans = cursors.copy(), _lay_out(cursors, len(distances))
    pairs, stops[...] = int(spans[-1, STOP]), cursors + counts
    _check_memory(8 * pairs, pairs, geometry)
    match(places := np.empty((2, pairs), np.int32))
    spans = spans[shared]
    spans[:, SOURCE_SIDE] = shifts > 0
    return Routes(places, spans, order, order)


@Kernel
def _match(
    crew: Crew,
    keys: Integers,
    distances: Integers,
    cursors: Matrix,
    stops: Matrix,
    heads: Matrix,
    places: Matrix,
) -> None:
    arguments = keys, distances, (cursors, stops, heads), places
    for_each_chunk(crew, SHARES, False, _match_share, arguments)


@inlined
def _match_share(
    share: int, keys: Keys, distances: Keys, state: Any, places: NDArray[np.int32]
) -> None:
    """Merge the keys with themselves at all distances in step, so that the searches overlap.

    To spare a branch on the data, a miss is written too, and the next hit overwrites it.
    """
    count = len(keys) - LANES
    start, stop = share_of(count, share)
    own_cursors, own_stops, own_heads = state[0][share], state[1][share], state[2][share]
    for tap in range(len(distances) if start < stop else 0):
        own_heads[tap] = first_at_least(keys, start, count, keys[start] + distances[tap])
    for place in range(start, stop):
        key, head, adjacent = keys[place], place, 0
        for tap in range(len(distances)):
            wanted = key + distances[tap]
            if distances[tap] != adjacent:  # Along the last axis, the previous tap has led here.
                head, passed = own_heads[tap], LANES
                while passed == LANES:
                    passed = count_below(keys, head, wanted)
                    head += passed
                own_heads[tap] = head
            found, cursor = keys[np.uintp(head)] == wanted, own_cursors[tap]
            if cursor < own_stops[tap]:
                places[0, np.uintp(cursor)], places[1, np.uintp(cursor)] = place, head
            own_cursors[tap], head, adjacent = cursor + found, head + found, distances[tap] + 1


def _strided_routes(
    crew: Crew, sites: Keys, order: Keys, shape: tuple[int, ...], geometry: Geometry
) -> tuple[Keys, Routes]:
    """The keys of the output sites that some tap reaches, in order, and the routes to them."""
    taps, axes = prod(geometry.kernel), len(geometry.kernel)
    pitches = [prod(shape[axis + 2 :]) for axis in range(axes)]
    settings = np.array([shape[1:], *geometry[:4]], np.int64)
    positions = np.indices(geometry.kernel).reshape(axes, -1).T
    # Wherever a tap lands at all, it is this far before the key of `(site + padding) // stride`.
    shifts = (positions * geometry.dilation // geometry.stride) @ pitches
    # Each tap's positions, numbered through all the axes.
    lines = np.ascontiguousarray(positions + np.cumsum([0, *geometry.kernel[:-1]]))
    cursors, land = np.zeros((SHARES, taps + _GAP), np.int64), _land[*["int64"] * 4, "int32"]
    land = partial(land, crew, sites, order, settings, lines, shifts, cursors)
    land(np.empty((2, 0), np.int32), order[:0])
    spans = _lay_out(cursors, taps)
    pairs = int(spans[-1, STOP])
    needed = _BYTES_PER_PAIR * pairs + _BYTES_PER_OUTPUT * min(pairs, prod(shape))
    _check_memory(needed, pairs, geometry)
    places, keys = np.empty((2, pairs), np.int32), np.empty(pairs, np.int64)
    land(places, keys)
    outputs = rank(keys, prod(shape), crew)
    places[1] = keys
    return outputs, Routes(places, spans, order, np.arange(len(outputs)))


@Kernel
def _land(
    crew: Crew,
    sites: Matrix,
    order: Integers,
    settings: Matrix,
    lines: Matrix,
    shifts: Integers,
    cursors: Matrix,
    places: Matrix,
    keys: Integers,
) -> None:
    scratch = zeros(np.int64, crew.threads, 3 * _WORD_BITS + lines[-1, -1] + _GAP)
    arguments = (sites, order, settings), (lines, shifts), scratch, cursors, places, keys
    for_each_item(crew, SHARES, _land_share, arguments)
    free(scratch)


@inlined
def _land_share(
    share: int,
    worker: int,
    inputs: Any,
    taps: Any,
    scratch: Keys,
    cursors: Keys,
    places: NDArray[np.int32],
    keys: Keys,
) -> None:
    """A tap lands a site on the output's grid if its position along every axis does."""
    (sites, order, settings), (lines, shifts), own = inputs, taps, scratch[worker]
    corners, landings = own[:_WORD_BITS], own[3 * _WORD_BITS :]
    start, stop = share_of(len(order), share)
    for first in range(start, stop, _WORD_BITS):
        _find_landings(sites, order[first : min(first + _WORD_BITS, stop)], settings, own)
        for tap in range(len(lines)):
            word, cursor = -1, cursors[share, tap]
            for axis in range(lines.shape[1]):
                word &= landings[lines[tap, axis]]
            cursors[share, tap] = cursor + ones(word)
            while word and cursor < len(keys):
                at, bit = np.uintp(cursor), lowest_one(word)
                places[0, at], keys[at] = first + bit, corners[np.uintp(bit)] - shifts[tap]
                word, cursor = word & (word - 1), cursor + 1


@inlined
def _find_landings(sites: Keys, rows: Keys, settings: Keys, own: Keys) -> None:
    """For each position along each axis, make a word with a bit for each row that it lands.

    `own` holds each row's key before a tap's shift, two lists for this function, then the words.
    """
    corners, quotients, remainders = own, own[_WORD_BITS:], own[2 * _WORD_BITS :]
    line = 3 * _WORD_BITS
    for bit in range(len(rows)):
        corners[bit] = sites[0, np.uintp(rows[bit])]
    for axis in range(settings.shape[1]):
        size, kernel, stride = settings[0, axis], settings[1, axis], settings[2, axis]
        for bit in range(len(rows)):
            shifted = sites[axis + 1, np.uintp(rows[bit])] + settings[3, axis]
            quotient = np.int64(np.uint64(shifted) // np.uint64(stride))
            quotients[bit], remainders[bit] = quotient, shifted - quotient * stride
            corners[bit] = corners[bit] * size + quotient
        for position in range(kernel):
            (leap, remainder), word = divmod(position * settings[4, axis], stride), 0
            for bit in range(len(rows)):
                inside = np.uint64(quotients[bit] - leap) < np.uint64(size)
                word |= (inside & (remainders[bit] == remainder)) << bit
            own[line], line = word, line + 1
