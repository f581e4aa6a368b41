"""Numbers the groups that a column's values put the rows in, and lists each group's rows."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sparsebn.backends import NUMPY
from sparsebn.jit import SHARES, Crew, Integers, Kernel, Matrix, for_each_chunk, inlined, share_of

Codes = NDArray[np.uint32]

_MAX_DIRECT_SPAN = 1 << 17
_MIN_CHUNK_ROWS, _MIN_CHUNK_ROWS_PER_GROUP = 1 << 13, 256


class Groups(NamedTuple):
    labels: list[Hashable]
    """Sorted."""
    codes: Codes | None
    """Each row's place among the labels, as [rows, 1]. None if the rows are not grouped."""


ONE_GROUP = Groups([None], None)


class Members(NamedTuple):
    """The rows sorted by group within chunks, each of which fits the cache."""

    rows: Codes
    """[rows, 1], counted from the chunk's first."""
    bounds: NDArray[np.int64]
    """[chunks, groups + 1]: where each group starts among `rows`."""

    @classmethod
    def of(cls, codes: Codes, groups: int) -> Self:
        most = len(codes) // max(_MIN_CHUNK_ROWS, groups * _MIN_CHUNK_ROWS_PER_GROUP)
        bounds = np.zeros((1 << max(most, 1).bit_length() - 1, groups + 1), np.int64)
        codes, rows = np.ascontiguousarray(codes), NUMPY.empty_like(codes, codes.dtype)
        _sort[codes.dtype, rows.dtype, bounds.dtype](NUMPY.crew(len(codes)), codes, rows, bounds)
        return cls(rows, bounds)


def groups_of(column: Any, name: Hashable) -> Groups:
    """`column` is an array or a pandas Series, of numbers or of text."""
    plain_numbers = isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"
    if plain_numbers and (groups := _numbered_directly(np.asarray(column))):
        return groups
    try:
        if hasattr(column, "factorize"):
            codes, found = column.factorize()
            missing = codes < 0
        else:
            found, codes = np.unique(column, return_inverse=True)
            missing = (found != found)[codes]
        labels = found.tolist()
        order = sorted(range(len(labels)), key=labels.__getitem__)
    except TypeError as error:
        raise TypeError(f"by={name!r} must hold only numbers or only text") from error
    if count := np.count_nonzero(missing):
        raise ValueError(f"by={name!r} is missing in {count:,} rows: fill it in, or drop them")
    places = np.argsort(order).astype(np.uint32)
    return Groups([labels[place] for place in order], _looked_up(codes, 0, places))


def _numbered_directly(values: NDArray[Any]) -> Groups | None:
    """Whole numbers that lie close together, as flight lines do, need no sort and no hash."""
    if len(values) == 0 or values.dtype.name in ("bool", "float16") or not values.dtype.isnative:
        return None
    values = np.ascontiguousarray(values)
    low, high = values.min().item(), values.max().item()
    if not (high - low < _MAX_DIRECT_SPAN and abs(low) < 2**52):
        return None
    seen = np.zeros(int(high) - int(low) + 2, np.int64)
    _mark[values.dtype](NUMPY.crew(len(values)), values[:, None], int(low), seen)
    if seen[-1]:
        return None
    labels = (np.flatnonzero(seen) + int(low)).astype(values.dtype).tolist()
    return Groups(labels, _looked_up(values, int(low), (seen.cumsum() - 1).astype(np.uint32)))


def _looked_up(values: NDArray[Any], low: int, places: Codes) -> Codes:
    column = np.ascontiguousarray(values)[:, None]
    codes: Codes = NUMPY.empty_like(column, places.dtype)
    kernel = _look_up[column.dtype, places.dtype, codes.dtype]
    kernel(NUMPY.crew(len(column)), column, low, places[:, None], codes)
    return codes


# In these kernels, unsigned indices spare a check for negative ones.


@Kernel
def _mark(crew: Crew, values: Matrix, low: int, seen: Integers) -> None:
    """Set `seen[value - low]`, or its last entry for a value that is not whole."""
    for_each_chunk(crew, SHARES, False, _mark_share, (values, low, seen))


@inlined
def _mark_share(share: int, values: Matrix, low: int, seen: Integers) -> None:
    first, stop = share_of(len(values), share)
    for row in range(np.uint64(first), np.uint64(stop)):
        whole = np.int64(values[row, 0])
        at = np.uint64(whole - low if whole == values[row, 0] else len(seen) - 1)
        if not seen[at]:  # Threads that only read an entry can all keep it in their caches.
            seen[at] = 1


@Kernel
def _look_up(crew: Crew, values: Matrix, low: int, places: Matrix, codes: Matrix) -> None:
    for_each_chunk(crew, SHARES, False, _look_up_share, (values, low, places, codes))


@inlined
def _look_up_share(share: int, values: Matrix, low: int, places: Matrix, codes: Matrix) -> None:
    first, stop = share_of(len(values), share)
    for row in range(np.uint64(first), np.uint64(stop)):
        codes[row, 0] = places[np.uint64(np.int64(values[row, 0]) - low), 0]


@Kernel
def _sort(crew: Crew, codes: Matrix, rows: Matrix, bounds: Matrix) -> None:
    for_each_chunk(crew, len(bounds), False, _sort_chunk, (codes, rows, bounds))


@inlined
def _sort_chunk(chunk: int, codes: Matrix, rows: Matrix, bounds: Matrix) -> None:
    """A counting sort. A group's entry goes from its count to its end, and back to its start."""
    first, stop = chunk * len(codes) // len(bounds), (chunk + 1) * len(codes) // len(bounds)
    for row in range(np.uint64(first), np.uint64(stop)):
        bounds[chunk, codes[row, 0]] += 1
    end = first
    for group in range(bounds.shape[1]):
        end += bounds[chunk, group]
        bounds[chunk, group] = end
    for row in range(stop - 1, first - 1, -1):
        code = codes[np.uint64(row), 0]
        bounds[chunk, code] = at = bounds[chunk, code] - 1
        rows[np.uint64(at), 0] = row - first
