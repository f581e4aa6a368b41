"""Groups and sorts sites by their keys: their row-major numbers in a grid.

A hash table finds the distinct keys, and a radix sort orders only those. `np.unique` sorts every
key, which takes several times as long.
"""

import os
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.jit import LOOKAHEAD, Integers, Kernel, Matrix, inlined, prefetch

Keys = NDArray[np.int64]

_FIRST_TABLE_BITS = 17
_DIGIT_BITS = 11
_GOLDEN = -0x61C8864680B583EB  # 2**64 over the golden ratio, as an int64.
_NEAR_PROBES = 16
_SALT = int.from_bytes(os.urandom(8), signed=True)  # No result depends on it.


def site_keys(indices: Any, grid: tuple[int, ...]) -> Keys:
    """Keys for indices [sparse_dim, nnz]. In a grid too large to number they are only ranks."""
    if 0 < prod(grid) < 2**63:
        return np.asarray(np.ravel_multi_index(tuple(indices), grid))
    return np.unique(indices, axis=1, return_inverse=True)[1].ravel()


def distinct(keys: Keys) -> tuple[Keys, Keys]:
    """The distinct keys in order, and each key's place among them. `keys` is overwritten."""
    if (keys[1:] > keys[:-1]).all():
        return keys, np.arange(len(keys))
    found, order = in_order(number(keys))
    return found, places_in(order).take(keys, out=keys, mode="wrap")


def number(keys: Keys) -> Keys:
    """The distinct keys as they first appear. Each of `keys` is replaced by its place there."""
    found = np.empty(len(keys), np.int64)
    bits, done, count = min(_FIRST_TABLE_BITS, len(keys).bit_length() + 1), 0, 0
    while done < len(keys):
        table = np.zeros((1 << bits, 2), np.int64)
        done, count = _number_keys[table.dtype](keys, done, found, count, table, bits, _SALT)
        bits += 2
    return found[:count]


def in_order(keys: Keys) -> tuple[Keys, Keys]:
    """The keys sorted, and where each came from. `keys` is overwritten."""
    order = np.arange(len(keys))
    spare_keys, spare_order = np.empty((2, len(keys)), np.int64)
    for shift in range(0, int(keys.max(initial=0)).bit_length(), _DIGIT_BITS):
        starts = np.zeros(1 << _DIGIT_BITS, np.int64)
        _sort_by_digit[()](keys, order, shift, starts, spare_keys, spare_order)
        keys, order, spare_keys, spare_order = spare_keys, spare_order, keys, order
    return keys, order


def places_in(order: Keys) -> Keys:
    """The inverse of a permutation."""
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places


@Kernel
def _number_keys(
    keys: Integers, start: int, found: Integers, count: int, table: Matrix, bits: int, salt: int
) -> tuple[int, int]:
    """Replace keys by their places in `found`, until the table is half full. Says where."""
    for place in range(count):
        slot = _slot(found[place], table, bits, salt)
        table[slot, 0], table[slot, 1] = found[place] + 1, place
    for position in range(start, len(keys)):
        prefetch(table, (_home(keys[min(position + LOOKAHEAD, len(keys) - 1)], bits), 0))
        key = keys[position]
        slot = _slot(key, table, bits, salt)
        if table[slot, 0] == 0:
            if 2 * count >= len(table):
                return position, count
            table[slot, 0], table[slot, 1], found[count] = key + 1, count, key
            count += 1
        keys[position] = table[slot, 1]
    return len(keys), count


@inlined
def _home(key: int, bits: int) -> int:
    return (key * _GOLDEN >> (64 - bits)) & ((1 << bits) - 1)


@inlined
def _slot(key: int, table: Matrix, bits: int, salt: int) -> int:
    """The row that holds the key plus one and its place, or the empty row where they would go.

    A grid's keys rarely share a home, but some spacings send all keys to the same few. So after a
    few neighbouring rows, the search goes on in leaps whose length no input can foresee.
    """
    slot, probes = _home(key, bits), 0
    while (table[slot, 0] != 0) & (table[slot, 0] != key + 1):
        leap, probes = 1, probes + 1
        if probes >= _NEAR_PROBES:
            mixed = (key ^ salt) * _GOLDEN
            leap = _home(mixed ^ (mixed >> 32), bits) | 1
        slot = (slot + leap) & (len(table) - 1)
    return slot


@Kernel
def _sort_by_digit(
    keys: Integers,
    origins: Integers,
    shift: int,
    starts: Integers,
    sorted_keys: Integers,
    sorted_origins: Integers,
) -> None:
    mask = len(starts) - 1
    for position in range(len(keys)):
        starts[keys[position] >> shift & mask] += 1
    total = 0
    for digit in range(len(starts)):
        starts[digit], total = total, total + starts[digit]
    for position in range(len(keys)):
        digit = keys[position] >> shift & mask
        sorted_keys[starts[digit]], sorted_origins[starts[digit]] = (
            keys[position],
            origins[position],
        )
        starts[digit] += 1
