"""How a backend holds NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsebn.backends.arrays import Overlap, order_by_strides
from sparsebn.backends.interface import Array, Order
from sparsebn.dtypes import FLOAT32, FLOAT64, Precision, numpy_dtype

_PLAIN = frozenset((FLOAT32, FLOAT64))


class NumpyArrays:
    def adopt(self, array: Any, role: str) -> Array:
        if type(array) is np.ndarray:
            return array
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{role} is a masked array, whose mask would be ignored: drop it first")
        if getattr(getattr(array, "device", None), "type", "cpu") != "cpu":
            raise ValueError(f"{role} is on {array.device} but the values are on the CPU")
        if hasattr(array, "xyz"):
            raise TypeError(f"{role} is a PointCloud: pass its features(names), or use a Scaler")
        if hasattr(array, "nnz"):
            raise TypeError(f"{role} is a {type(array).__name__}, but must be a dense array")
        try:
            adopted = np.asarray(array)
        except ValueError as error:
            raise ValueError(f"{role} is not an array of numbers: {error}") from None
        if adopted.dtype == object and hasattr(array, "columns"):
            raise TypeError(
                f"{role} has columns that are not numbers: select some, or use a Scaler"
            )
        return adopted

    adopt_vector = adopt_table = adopt

    def adopt_target(self, array: Any, role: str) -> Array:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{role} is written to, so it must be an array, not {type(array)}")
        if not array.flags.writeable:
            raise ValueError(f"{role} is written to, but it is read-only")
        if not array.flags.c_contiguous and 0 in _footprint(array)[-1]:
            raise ValueError(f"{role} is written to, but it is broadcast along an axis")
        return self.adopt(array, role)

    def as_parameter(self, vector: Array, written: bool) -> Array:
        return np.ascontiguousarray(vector, vector.dtype if vector.dtype in _PLAIN else FLOAT64)

    def needs_gradient(self, x: Array, scale: Any, bias: Any, residual: Any) -> bool:
        return False

    def release(self, array: Array) -> Array:
        return array

    def memory_order(self, array: Array) -> Order:
        return None if array.flags.c_contiguous else order_by_strides(array.strides)

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array.transpose(order)

    def is_packed(self, array: Array) -> bool:
        return array.flags.c_contiguous and array.dtype.isnative  # type: ignore[no-any-return]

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


def _footprint(array: Array) -> tuple[Any, ...]:
    strides = [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
    return array.ctypes.data, array.itemsize, strides
