"""Numbers the distinct keys in order, without hashing or sorting.

A word of 64 bits says which of 64 neighbouring keys occur, and counting the bits below a key's own
gives its rank. Words for a whole grid would not fit in memory, so this goes from the keys' leading
digits down, and each level has words only under the bits that are set in the level above.
"""

import numpy as np
from numpy.typing import NDArray

from sparsebn.backends import NUMPY
from sparsebn.jit import SHARES, Crew, Integers, Kernel, Matrix, for_each_chunk, inlined, share_of

Keys = NDArray[np.int64]

_DIGIT = 6  # The bits of a key that choose a bit in a word.
_WORD, _BEFORE = range(2)  # A level's columns: the word, and the set bits in all words before it.


def rank(keys: Keys, limit: int, crew: Crew | None = None) -> Keys:
    """The distinct keys in order. Each of `keys`, all below `limit`, is replaced by its place."""
    crew, top = crew or NUMPY.crew(4 * len(keys)), 0
    while limit >> (top + _DIGIT) > len(keys) // 2:
        top += _DIGIT
    found = np.arange((limit >> (top + _DIGIT)) + 1)
    for shift in range(top, -1, -_DIGIT):
        level = np.zeros((len(found), 2), np.int64)
        prefixes, found = found, np.empty(_mark[level.dtype](keys, shift, level), np.int64)
        _renumber[level.dtype](crew, keys, shift, level, prefixes, found)
    return found


@Kernel
def _mark(keys: Integers, shift: int, level: Matrix) -> int:
    """Set a bit for each key's bits from `shift` up, and count them."""
    for point in range(len(keys)):
        bit = keys[point] >> (shift & 63)
        level[np.uint64(bit >> _DIGIT), _WORD] |= 1 << (bit & 63)
    total = 0
    for row in range(len(level)):
        level[row, _BEFORE] = total
        total += ones(level[row, _WORD])
    return total


@Kernel
def _renumber(
    crew: Crew, keys: Integers, shift: int, level: Matrix, prefixes: Integers, found: Integers
) -> None:
    """Replace those bits by their rank, and list the original bits that each rank stands for."""
    for_each_chunk(crew, SHARES, False, _renumber_share, (keys, shift, level, prefixes, found))


@inlined
def _renumber_share(
    share: int, keys: Integers, shift: int, level: Matrix, prefixes: Integers, found: Integers
) -> None:
    first, stop = share_of(len(level), share)
    for row in range(first, stop):
        word, place = level[row, _WORD], level[row, _BEFORE]
        while word:
            found[np.uint64(place)] = prefixes[row] << _DIGIT | lowest_one(word)
            word, place = word & (word - 1), place + 1
    first, stop = share_of(len(keys), share)
    for point in range(np.uint64(first), np.uint64(stop)):
        bit, rest = keys[point] >> (shift & 63), keys[point] & ((1 << (shift & 63)) - 1)
        at, below = np.uint64(bit >> _DIGIT), (1 << (bit & 63)) - 1
        keys[point] = (level[at, _BEFORE] + ones(level[at, _WORD] & below)) << (shift & 63) | rest


@inlined
def lowest_one(word: int) -> int:
    """The place of the lowest set bit."""
    return ones(~word & (word - 1))


@inlined
def ones(word: int) -> int:
    """The set bits. LLVM knows this formula, and makes it one instruction."""
    bits = np.uint64(word)
    bits -= bits >> np.uint64(1) & np.uint64(0x5555555555555555)
    pairs = np.uint64(0x3333333333333333)
    bits = (bits & pairs) + (bits >> np.uint64(2) & pairs)
    bits = (bits + (bits >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return np.int64(bits * np.uint64(0x0101010101010101) >> np.uint64(56))  # type: ignore[return-value]
