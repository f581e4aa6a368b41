"""How the CPU backend holds NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsebn.backends.cpu.copies import convert
from sparsebn.backends.cpu.memory import MIN_PLACED_BYTES, placed_beside
from sparsebn.backends.cpu.passes import CpuPasses
from sparsebn.backends.cpu.walk import walker_for
from sparsebn.backends.interface import Array, Order, Overlap, Recorder, order_by_strides
from sparsebn.dtypes import FLOAT32, FLOAT64, Precision, numpy_dtype
from sparsebn.jit import thread_limit

_PLAIN = frozenset((FLOAT32, FLOAT64))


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

    adopt_vector = adopt_table = adopt

    def adopt_target(self, array: Any, role: str) -> Array:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{role} is written to, so it must be an array, not {type(array)}")
        if not array.flags.writeable:
            raise ValueError(f"{role} is written to, but it is read-only")
        if not array.flags.c_contiguous and 0 in _footprint(array)[-1]:
            raise ValueError(f"{role} is written to, but it is broadcast along an axis")
        return self.adopt(array, role)

    def are_plain(self, vectors: Sequence[Any], channels: int, written: bool) -> bool:
        shape = (channels,)
        for vector in vectors:
            if vector is not None and not (
                type(vector) is np.ndarray
                and vector.shape == shape
                and vector.dtype in _PLAIN
                and vector.flags.c_contiguous
            ):
                return False
        mean, variance = vectors[0], vectors[1]
        return not written or mean is None or (mean.flags.writeable and variance.flags.writeable)

    def recorder(self, x: Array, scale: Any, bias: Any, residual: Any) -> Recorder | None:
        return None

    def release(self, array: Array) -> Array:
        return array

    def memory_order(self, array: Array) -> Order:
        return None if array.flags.c_contiguous else order_by_strides(array.strides)

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array.transpose(order)

    def is_packed(self, array: Array) -> bool:
        return array.flags.c_contiguous and array.dtype.isnative  # type: ignore[no-any-return]

    def pack(self, array: Array) -> Array:
        packed = self.empty_like(array, array.dtype)
        packed[...] = array
        return packed

    def empty_like(self, array: Array, dtype: Any) -> Array:
        if not dtype.isnative:
            dtype = dtype.newbyteorder()
        if array.nbytes < MIN_PLACED_BYTES:
            return np.empty(array.shape, dtype)
        return placed_beside(array, dtype)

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


class NumpyBackend(NumpyArrays, CpuPasses):
    thread_limit = staticmethod(thread_limit)

    def pack(self, array: Array) -> Array:
        packed = self.packed_quickly(array, array.strides) if array.dtype.isnative else None
        return super().pack(array) if packed is None else packed

    def converted(self, array: Array, precision: Precision) -> Array | None:
        """A packed array of floats in another precision, or None if that may not hold them."""
        target, excess = self.empty_like(array, self.dtype_for(precision)), np.zeros((1, 1))
        layout = (1, 1, array.size)
        kernel = convert[walker_for(layout), array.dtype, target.dtype]
        kernel(self.crew(array.size), layout, array, target, precision.largest, excess)
        return None if excess[0, 0] else target

    def as_plain(self, vector: Array) -> Array:
        return np.ascontiguousarray(vector, vector.dtype if vector.dtype in _PLAIN else FLOAT64)


def _footprint(array: Array) -> tuple[Any, ...]:
    strides = [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
    return array.ctypes.data, array.itemsize, strides
