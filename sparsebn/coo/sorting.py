"""Groups and sorts sites by their keys: their row-major numbers in a grid.

`np.unique` and `np.argsort` compare keys, which takes several times as long as reading digits.
"""

from math import prod
from typing import Any

import numpy as np

from sparsebn.coo.ranking import Keys as Keys
from sparsebn.coo.ranking import rank
from sparsebn.jit import Integers, Kernel

_DIGIT_BITS = 11


def site_keys(indices: Any, grid: tuple[int, ...]) -> Keys:
    """Keys for indices [sparse_dim, nnz]. In a grid too large to number they are only ranks."""
    if 0 < prod(grid) < 2**63:
        return np.asarray(np.ravel_multi_index(tuple(indices), grid))
    return np.unique(indices, axis=1, return_inverse=True)[1].ravel()


def distinct(keys: Keys) -> tuple[Keys, Keys]:
    """The distinct keys in order, and each key's place among them. `keys` is overwritten."""
    if (keys[1:] > keys[:-1]).all():
        return keys, np.arange(len(keys))
    return rank(keys, int(keys.max()) + 1), keys


def in_order(keys: Keys) -> tuple[Keys, Keys]:
    """The keys sorted, and where each came from. `keys` is overwritten."""
    order = np.arange(len(keys))
    spare_keys, spare_order = np.empty((2, len(keys)), np.int64)
    for shift in range(0, int(keys.max(initial=0)).bit_length(), _DIGIT_BITS):
        starts = np.zeros(1 << _DIGIT_BITS, np.int64)
        _sort_by_digit[()](keys, order, shift, starts, spare_keys, spare_order)
        keys, order, spare_keys, spare_order = spare_keys, spare_order, keys, order
    return keys, order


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
