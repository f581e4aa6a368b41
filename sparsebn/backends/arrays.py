"""What the core asks of a backend about arrays."""

from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from typing import Any, Protocol

from sparsebn.backends.interface import Array, Order
from sparsebn.dtypes import Precision


class Overlap(Enum):
    NONE = "none"
    EXACT = "exact"
    PARTIAL = "partial"


class Arrays(Protocol):
    """How a backend holds arrays."""

    def adopt(self, array: Any, role: str) -> Array:
        """The caller's array as the passes take it, without a copy where there is one to share."""

    def adopt_vector(self, vector: Any, role: str) -> Array:
        """The same for a parameter, which may be a list."""

    def adopt_table(self, table: Any, role: str) -> Array:
        """The same for a table that the passes made."""

    def adopt_target(self, array: Any, role: str) -> Array:
        """The same for an array that will be written to, so never a copy."""

    def as_parameter(self, vector: Array, written: bool) -> Array:
        """An adopted vector as the passes read it, or write it too: itself, or a copy."""

    def needs_gradient(self, x: Array, scale: Any, bias: Any, residual: Any) -> bool:
        """Whether autograd expects to hear of a forward on these."""

    def release(self, array: Array) -> Array:
        """A table, or a part of one, as the kind of array that the caller passed."""

    def memory_order(self, array: Array) -> Order: ...

    def permute(self, array: Array, order: tuple[int, ...]) -> Array: ...

    def is_packed(self, array: Array) -> bool:
        """Whether a pass can take the array as it is."""

    def pack(self, array: Array) -> Array:
        """A packed copy."""

    def empty_like(self, array: Array, dtype: Any) -> Array:
        """A new array laid out like one that is contiguous in some order of its axes."""

    def dtype_for(self, precision: Precision) -> Any: ...

    def stack_rows(self, tables: Sequence[Array]) -> Array: ...

    def overlap(self, first: Array, second: Array) -> Overlap: ...


@lru_cache
def order_by_strides(strides: tuple[int, ...]) -> Order:
    """The axis order in which an array with these strides is closest to contiguous."""
    if 0 in strides:  # A broadcast axis is nowhere in memory.
        return None
    order = tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))
    return None if order == tuple(range(len(strides))) else order


@lru_cache
def inverse_of(order: tuple[int, ...]) -> tuple[int, ...]:
    """The permutation that undoes this one."""
    return tuple(map(order.index, range(len(order))))
