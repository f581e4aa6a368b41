"""Tells whether a block that was computed twice came out the same, as fast as it can be read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.jit import Kernel, Matrix


def checksum(block: NDArray[Any]) -> int:
    """Each word is weighted by its place, so rows in another order give another sum."""
    words = np.ascontiguousarray(block).reshape(1, -1).view(np.uint16)
    return int(_weighted_sum[words.dtype](words))


@Kernel
def _weighted_sum(words: Matrix) -> int:
    total = np.uint32(0)
    for place in range(words.shape[1]):
        total = np.uint32(total + np.uint32(words[0, place]) * np.uint32(2 * place + 1))
    return np.int64(total)  # type: ignore[return-value]
