"""Memory for outputs. Faulting in fresh pages takes longer than normalizing into them.

malloc hands large freed blocks back to the system, so a few of NumPy's outputs are kept here for
the next call. Tensors always own their memory, since PyTorch may resize, free or share it.
"""

import ctypes
import mmap
import weakref
from collections import deque
from contextlib import suppress
from functools import cache
from sys import is_finalizing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.backends.interface import Array
from sparsebn.jit import CACHE_LINE, Kernel, Values, address

MIN_PLACED_BYTES = 1 << 16
MIN_HUGE_BYTES = 32 << 20  # From here on, malloc always maps fresh pages.
MIN_SPARE_BYTES, MAX_SPARE_BYTES = 1 << 20, 384 << 20

_PAGE, _MIN_RECLAIMABLE_BYTES = 4096, 32 << 20

_spares: deque[NDArray[np.uint8]] = deque(maxlen=4)
_loans: dict[int, tuple[weakref.ref[Any], NDArray[np.uint8]]] = {}


def row_major_like(array: Array, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An output with the shape of a NumPy array, in the machine's byte order."""
    dtype = dtype if dtype.isnative else dtype.newbyteorder()
    if array.nbytes < MIN_PLACED_BYTES:
        return np.empty(array.shape, dtype)
    return placed_beside(array, dtype)


def placed_beside(array: Array, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An output shaped like `array`, on a cache line, and just behind it within the page.

    A processor compares only that part of two addresses at first. With the output further on,
    loads would wait for earlier stores that merely look alike.
    """
    size = array.nbytes // array.itemsize * dtype.itemsize + _PAGE
    buffer = _lent(size) if MIN_SPARE_BYTES <= size <= MAX_SPARE_BYTES else _allocate(size)
    return np.ndarray(array.shape, dtype, buffer, _offset["float32", "float32"](array, buffer))


def ask_for_huge_pages(start: int, size: int) -> None:
    """As NumPy does for its large arrays: a fault then brings in 2 MB rather than 4 kB."""
    _advise(start, size, "MADV_HUGEPAGE")


def _advise(start: int, size: int, advice: str) -> None:
    if hasattr(mmap, advice):
        gap = -start % mmap.PAGESIZE
        pages = ctypes.c_void_p(start + gap), ctypes.c_size_t((size - gap) & -mmap.PAGESIZE)
        _c_library().madvise(*pages, getattr(mmap, advice))


@cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@Kernel
def _offset(array: Values, buffer: Values) -> int:
    """Compiled, for any dtype, only because `array.ctypes.data` takes a microsecond."""
    start = (address(array) - 2 * CACHE_LINE) & -CACHE_LINE
    return (start - address(buffer)) % _PAGE  # type: ignore[no-any-return]


def _allocate(size: int) -> NDArray[np.uint8]:
    try:
        return np.empty(size, np.uint8)
    except MemoryError:
        _spares.clear()
        return np.empty(size, np.uint8)


def _lent(size: int) -> NDArray[np.uint8]:
    """A buffer whose block becomes a spare once no view of the buffer is left."""
    block = _take_spare(size)
    buffer = np.frombuffer(block.data, np.uint8, size)
    loan = weakref.ref(buffer, _keep)  # `weakref.finalize` takes microseconds.
    _loans[id(loan)] = loan, block
    return buffer


def _take_spare(size: int) -> NDArray[np.uint8]:
    try:
        for _ in range(len(_spares)):
            block = _spares.pop()
            if size <= len(block) <= 2 * size:
                return block
            _spares.appendleft(block)
        # Row counts vary from step to step, and room that is never touched costs nothing.
        return np.empty(size + size // 8, np.uint8)
    except (IndexError, MemoryError):  # The first if another thread took the last spare.
        return _allocate(size)


def _keep(loan: weakref.ref[Any]) -> None:
    if is_finalizing():  # NumPy may be gone by now.
        return
    _, block = _loans.pop(id(loan))
    if len(block) >= _MIN_RECLAIMABLE_BYTES:  # The system may take it back when it is short.
        _advise(block.ctypes.data, len(block), "MADV_FREE")
    _spares.append(block)
    while sum(map(len, _spares.copy())) > MAX_SPARE_BYTES:
        with suppress(IndexError):
            _spares.popleft()
