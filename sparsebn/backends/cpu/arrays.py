"""How the CPU backend holds NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsebn.backends.cpu.compiler import Kernel
from sparsebn.backends.cpu.memory import allocate
from sparsebn.backends.cpu.vectors import Values, address
from sparsebn.backends.interface import Array, Order, Overlap, order_by_strides
from sparsebn.dtypes import Precision, numpy_dtype

_CACHE_LINE = 64
_PAGE = 4096
_ANY = "float32"
_MIN_PLACED_BYTES = 1 << 16


class NumpyArrays:
    def adopt(self, array: Any, role: str) -> Array:
        if type(array) is np.ndarray:
            return array
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{role} is a masked array, whose mask would be ignored: drop it first")
        if getattr(getattr(array, "device", None), "type", "cpu") != "cpu":
            raise ValueError(f"{role} is on {array.device} but the values are on the CPU")
        if hasattr(array, "nnz"):
            raise TypeError(f"{role} is a {type(array).__name__}, but must be a dense array")
        return np.asarray(array)

    adopt_vector = adopt

    def adopt_target(self, array: Any, role: str) -> Array:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{role} is written to, so it must be an array, not {type(array)}")
        if not array.flags.writeable:
            raise ValueError(f"{role} is written to, but it is read-only")
        if not array.flags.c_contiguous and 0 in _footprint(array)[-1]:
            raise ValueError(f"{role} is written to, but it is broadcast along an axis")
        return self.adopt(array, role)

    def release(self, array: Array) -> Array:
        return array

    def memory_order(self, array: Array) -> Order:
        return None if array.flags.c_contiguous else order_by_strides(array.strides)

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array.transpose(order)

    def is_packed(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous and array.dtype.isnative)

    def pack(self, array: Array) -> Array:
        if array.flags.c_contiguous and array.dtype.isnative:
            return array
        packed = self.empty_like(array, array.dtype)
        packed[...] = array
        return packed

    def empty_like(self, array: Array, dtype: Any) -> Array:
        if not dtype.isnative:
            dtype = dtype.newbyteorder()
        size = array.size * dtype.itemsize
        if size < _MIN_PLACED_BYTES:
            return np.empty(array.shape, dtype)
        # Start on a cache line, so that no store straddles two, and half a page from the input.
        # An output just ahead of it within the page stalls each load behind the last store.
        buffer = allocate(size + _PAGE)
        return np.ndarray(array.shape, dtype, buffer, _placement[_ANY, _ANY](array, buffer))

    def dtype_for(self, precision: Precision) -> Any:
        return numpy_dtype(precision.name)

    def stack_rows(self, tables: Sequence[Array]) -> Array:
        return np.concatenate(tables)

    def overlap(self, first: Array, second: Array) -> Overlap:
        if first is second:
            return Overlap.EXACT
        if not np.may_share_memory(first, second):
            return Overlap.NONE
        if _footprint(first) == _footprint(second):
            return Overlap.EXACT
        return Overlap.PARTIAL if np.shares_memory(first, second) else Overlap.NONE


@Kernel
def _placement(array: Values, buffer: Values) -> Any:
    """Compiled only because `array.ctypes.data` would take a microsecond each."""
    start = (address(array) + _PAGE // 2) & -_CACHE_LINE
    return (start - address(buffer)) % _PAGE


def _footprint(array: Array) -> tuple[Any, ...]:
    strides = [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
    return array.ctypes.data, array.itemsize, strides
