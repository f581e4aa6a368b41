"""Memory for outputs. Faulting in fresh pages takes longer than normalizing into them.

malloc keeps freed blocks only up to 32 MB, so the last few larger ones are kept here. They are
marked as free for the system, which takes them back whenever it is short of memory.
"""

import mmap
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.backends.interface import Array
from sparsebn.jit import CACHE_LINE, Kernel, Values, address

MIN_PLACED_BYTES = 1 << 16

_KEPT_SIZES = range(16 << 20, 1 << 30) if hasattr(mmap, "MADV_FREE") else range(0)
_PAGE, _HUGE_PAGE = 4096, 2 << 20

_spares: deque[mmap.mmap] = deque(maxlen=4)

# glibc returns a freed block to the system until it has seen a larger one freed. Showing it the
# largest that it counts, untouched, stops every step of a loop from faulting its outputs in anew.
np.empty(31 << 20, np.uint8)


def placed_beside(array: Array, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An output shaped like `array`, on a cache line, and just behind it within the page.

    A processor compares only that part of two addresses at first. With the output further on,
    loads would wait for earlier stores that merely look alike.
    """
    size = array.nbytes // array.itemsize * dtype.itemsize + _PAGE
    buffer = _kept(size) if size in _KEPT_SIZES else np.empty(size, np.uint8)
    return np.ndarray(array.shape, dtype, buffer, _offset["float32", "float32"](array, buffer))


@Kernel
def _offset(array: Values, buffer: Values) -> Any:
    """Compiled, for any dtype, only because `array.ctypes.data` takes a microsecond."""
    start = (address(array) - 2 * CACHE_LINE) & -CACHE_LINE
    return (start - address(buffer)) % _PAGE


def _kept(size: int) -> NDArray[np.uint8]:
    block = _take_spare(size) or _map(size)
    buffer = np.frombuffer(block, np.uint8, size)
    # Every view of the output holds `buffer`, so the block is idle once `buffer` is gone.
    weakref.finalize(buffer, _keep, block).atexit = False
    return buffer


def _take_spare(size: int) -> mmap.mmap | None:
    for block in reversed(_spares.copy()):
        if size <= len(block) <= 2 * size:
            with suppress(ValueError):  # Another thread was faster.
                _spares.remove(block)
                return block
    with suppress(IndexError):
        _spares.popleft()
    return None


def _map(size: int) -> mmap.mmap:
    # Row counts vary from step to step, and room that is never touched costs nothing.
    roomy = (size + size // 4) // _HUGE_PAGE * _HUGE_PAGE
    try:
        block = mmap.mmap(-1, roomy, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes for the output") from error
    with suppress(AttributeError, OSError):  # Only Linux has huge pages, and may have them off.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _keep(block: mmap.mmap) -> None:
    with suppress(OSError):
        block.madvise(mmap.MADV_FREE)
        _spares.append(block)
