"""Sorts sites by their keys: their row-major numbers in a grid."""

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.int64]


def sort_keys(keys: Keys, limit: int) -> tuple[Keys, Keys]:
    """Keys below `limit` in stable order, and the place each came from. `keys` is overwritten."""
    bits = len(keys).bit_length()
    if limit << bits >= 2**63:
        order = np.argsort(keys, kind="stable")
        return keys[order], order
    # With its place in the low bits, a key sorts several times faster than by argsort.
    keys <<= bits
    keys |= np.arange(len(keys))
    keys.sort()
    order = keys & ((1 << bits) - 1)
    keys >>= bits
    return keys, order


def first_of_each(sorted_keys: Keys) -> NDArray[np.bool]:
    is_first = np.ones(len(sorted_keys), bool)
    np.not_equal(sorted_keys[1:], sorted_keys[:-1], out=is_first[1:])
    return is_first
