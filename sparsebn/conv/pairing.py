"""Finds which input site feeds which output site through each tap.

A site's key is its row-major number in the grid, and its place is its rank among the keys. A tap
never changes the order of two keys, so its pairs ascend by input place and by output place at once.
One list therefore serves a convolution, its gradients and its inverse.

Each kernel runs twice over the same shares of the sites: once to count each tap's pairs, and,
when it is known that they fit in memory and where each share's go, once to write them.
"""

import os
from math import inf, prod
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sparsebn.conv.geometry import Geometry
from sparsebn.coo.ranking import rank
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
    inlined,
    share_of,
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

START, STOP, SOURCE_SIDE = range(3)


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
        return type(self)(self.places, self.spans ^ (0, 0, 1), self.target_rows, self.source_rows)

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
    cursors, heads = np.zeros((2, SHARES, len(distances) + _GAP), np.int64)
    match, spare = _match["int64", "int64", "int32"], SHARES * _GAP
    match(crew, keys, distances, cursors, heads, np.empty((2, spare), np.int32))
    spans = _lay_out(cursors, len(distances))
    pairs = int(spans[-1, STOP])
    _check_memory(8 * pairs, pairs, geometry)
    places = np.empty((2, pairs + spare), np.int32)
    match(crew, keys, distances, cursors, heads, places)
    spans = spans[shared]
    spans[:, SOURCE_SIDE] = shifts > 0
    return Routes(places, spans, order, order)


@Kernel
def _match(
    crew: Crew, keys: Integers, distances: Integers, cursors: Matrix, heads: Matrix, places: Matrix
) -> None:
    for_each_chunk(crew, SHARES, False, _match_share, (keys, distances, cursors, heads, places))


@inlined
def _match_share(
    share: int, keys: Keys, distances: Keys, cursors: Keys, heads: Keys, places: NDArray[np.int32]
) -> None:
    """Merge the keys with themselves at all distances in step, so that the searches overlap.

    To spare a branch, a miss is written too, to a spare entry of the share's own.
    """
    count, room = len(keys) - LANES, places.shape[1] - SHARES * _GAP
    start, stop = share_of(count, share)
    own_heads, own_cursors = heads[share], cursors[share]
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
            if room:
                at = np.uintp(cursor if found else room + share * _GAP)
                places[0, at], places[1, at] = place, head
            own_cursors[tap], head, adjacent = cursor + found, head + found, distances[tap] + 1


def _strided_routes(
    crew: Crew, sites: Keys, order: Keys, shape: tuple[int, ...], geometry: Geometry
) -> tuple[Keys, Routes]:
    """The keys of the output sites that some tap reaches, in order, and the routes to them."""
    taps = prod(geometry.kernel)
    leaps = np.divmod(geometry.dilation, geometry.stride)
    axes = np.array(
        [shape[1:], geometry.kernel, geometry.stride, geometry.padding, *leaps], np.int64
    )
    cursors, *partial = np.zeros((3, SHARES, taps + _GAP), np.int64)
    sites, land = sites.take(order, axis=1), _land[*["int64"] * 5, "int32"]
    land(crew, sites, axes, cursors, *partial, np.empty((2, 0), np.int32), order[:0])
    spans = _lay_out(cursors, taps)
    pairs = int(spans[-1, STOP])
    needed = _BYTES_PER_PAIR * pairs + _BYTES_PER_OUTPUT * min(pairs, prod(shape))
    _check_memory(needed, pairs, geometry)
    places, keys = np.empty((2, pairs), np.int32), np.empty(pairs, np.int64)
    land(crew, sites, axes, cursors, *partial, places, keys)
    outputs = rank(keys, prod(shape), crew)
    places[1] = keys
    return outputs, Routes(places, spans, order, np.arange(len(outputs)))


@Kernel
def _land(
    crew: Crew,
    sites: Matrix,
    axes: Matrix,
    cursors: Matrix,
    partial_taps: Matrix,
    partial_keys: Matrix,
    places: Matrix,
    keys: Integers,
) -> None:
    arguments = sites, axes, cursors, partial_taps, partial_keys, places, keys
    for_each_chunk(crew, SHARES, False, _land_share, arguments)


@inlined
def _land_share(
    share: int,
    sites: Keys,
    axes: Keys,
    cursors: Keys,
    partial_taps: Keys,
    partial_keys: Keys,
    places: NDArray[np.int32],
    keys: Keys,
) -> None:
    """List the taps through which each site lands on the output's grid, an axis at a time."""
    taps, reached = partial_taps[share], partial_keys[share]
    start, stop = share_of(sites.shape[1], share)
    for place in range(start, stop):
        count, taps[0], reached[0] = 1, 0, sites[0, place]
        for axis in range(axes.shape[1]):
            size, kernel, stride = axes[0, axis], axes[1, axis], axes[2, axis]
            shifted = sites[axis + 1, place] + axes[3, axis]
            site = shifted // stride
            beyond, total, tap_term, key_term = shifted - site * stride, 0, 0, 0
            for position in range(kernel):
                if (beyond == 0) & (site >= 0) & (site < size):
                    # The first landing rewrites the list in place, and later ones extend it.
                    tap_scale, key_scale = (kernel, size) if total == 0 else (1, 1)
                    for each in range(count):
                        at = np.uintp(total + each)
                        taps[at] = taps[each] * tap_scale + position - tap_term
                        reached[at] = reached[each] * key_scale + site - key_term
                    tap_term, key_term = (position, site) if total == 0 else (tap_term, key_term)
                    total += count
                # Step back by the dilation, without another division.
                borrow = beyond < axes[5, axis]
                site, beyond = (
                    site - axes[4, axis] - borrow,
                    beyond - axes[5, axis] + borrow * stride,
                )
            count = total
        for each in range(count):
            tap = np.uintp(taps[each])
            cursor = cursors[share, tap]
            cursors[share, tap] = cursor + 1
            if cursor < len(keys):
                places[0, cursor], keys[cursor] = place, reached[each]
