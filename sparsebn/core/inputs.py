"""Brings the caller's arrays into the one form that the passes take, and results back."""

from math import prod
from typing import Any

from sparsebn.backends import backend_for
from sparsebn.backends.interface import Array, Overlap, Parameters, PlainParameters
from sparsebn.dtypes import is_real, precision_of


class Batch:
    """The values `x`, packed with their axes in memory order, and the checks on their companions.

    Any contiguous array, however its axes are permuted, is taken without a copy. Every other
    operand is brought into the same order, and so is every result.
    """

    __slots__ = (
        "_copied",
        "backend",
        "channels",
        "given",
        "layout",
        "order",
        "precision",
        "shape",
        "x",
    )

    def __init__(self, x: Any, axis: int, row_major: bool = False) -> None:
        self.backend = backend = backend_for(x)
        self.given = x = backend.adopt(x, "x")
        self.precision = precision_of(x.dtype, "x")
        self.shape = shape = (*x.shape,)
        if len(shape) < 2:
            raise ValueError(
                f"x has shape {shape}, but needs rows and channels: for one channel, use x[:, None]"
            )
        self.channels = shape[axis]
        if self.channels == 0:
            raise ValueError(f"x has shape {shape}, with no channels")

        self.order, self._copied = None, False
        if not backend.is_packed(x):
            self.order = order = None if row_major else backend.memory_order(x)
            if order is not None:
                x = backend.permute(x, order)
                shape, axis = tuple(x.shape), order.index(axis % len(shape))
            if not backend.is_packed(x):
                x, self._copied = backend.pack(x), True
        self.x = x
        if len(shape) == 2 and axis:
            self.layout = (shape[0], shape[1], 1)
        else:
            inner = 1 if axis == -1 else prod(shape[axis + 1 :])
            self.layout = (prod(shape[:axis]), self.channels, inner)

    def parameters(self, vectors: tuple[Any, ...], written: bool = False) -> Parameters:
        """(mean, variance, scale, bias), of which the first two may be `written` to."""
        if self.backend.are_plain(vectors, self.channels, written):
            return tuple.__new__(PlainParameters, vectors)
        mean, variance, scale, bias = vectors
        return Parameters(
            self.vector(mean, "mean", written),
            self.vector(variance, "variance", written),
            self.vector(scale, "scale"),
            self.vector(bias, "bias"),
        )

    def vector(self, vector: Any, role: str, written: bool = False) -> Array | None:
        """A per-channel parameter, or None."""
        if vector is None:
            return None
        if written:
            vector = self.backend.adopt_target(vector, role)
            precision_of(vector.dtype, role)
        else:
            vector = self.backend.adopt_vector(vector, role)
            if not is_real(vector.dtype):
                raise TypeError(f"{role} must hold real numbers, not {vector.dtype}")
        if vector.shape != (self.channels,):
            raise ValueError(
                f"{role} has shape {tuple(vector.shape)}, but x has shape {self.shape}, "
                f"with {self.channels} channels, so it must be ({self.channels},)"
            )
        return vector

    def operand(self, array: Any, role: str) -> Array:
        """An input shaped like x, packed."""
        array = self._like_x(self.backend.adopt(array, role), role)
        return array if self.backend.is_packed(array) else self.backend.pack(array)

    def target(self, array: Any, role: str, **inputs: Any) -> tuple[Array, bool]:
        """The caller's output array in x's order, and whether it is x itself."""
        backend = self.backend
        array = backend.adopt_target(array, role)
        target = self._like_x(array, role)
        overlaps = {"x": backend.overlap(array, self.given)} | {
            name: backend.overlap(array, backend.adopt(other, name))
            for name, other in inputs.items()
            if other is not None
        }
        for name, overlap in overlaps.items():
            if overlap is Overlap.PARTIAL:
                raise ValueError(f"{role} partly overlaps {name}: pass {name} itself, or a copy")
        return target, overlaps["x"] is Overlap.EXACT

    def buffer_for(self, target: Array | None) -> Array:
        """Where a pass should write: the target itself if it can, or an array of our own."""
        if target is None:
            return self.x if self._copied else self.backend.empty_like(self.x, self.x.dtype)
        if self.backend.is_packed(target):
            return target
        return self.backend.empty_like(self.x, target.dtype)

    def deliver(self, buffer: Array, target: Array | None = None, given: Any = None) -> Array:
        """A filled buffer as the caller's result: the array they gave, if they gave one."""
        if target is not None:
            if target is not buffer:
                target[...] = buffer
            return given
        if self.order is not None:
            inverse = tuple(map(self.order.index, range(len(self.order))))
            buffer = self.backend.permute(buffer, inverse)
        return buffer

    def _like_x(self, array: Array, role: str) -> Array:
        precision_of(array.dtype, role)
        if array.shape != self.shape:
            raise ValueError(f"{role} has shape {tuple(array.shape)}, but x has {self.shape}")
        return array if self.order is None else self.backend.permute(array, self.order)
