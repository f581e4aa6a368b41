"""Checks a call's arrays, and brings them into the form that the passes take.

Any contiguous array, however its axes are permuted, is taken without a copy. Every other operand
is brought into x's axis order, and so is every result.
"""

from typing import Any

from sparsebn.backends import backend_for, is_tensor
from sparsebn.backends.arrays import Overlap, inverse_of
from sparsebn.backends.interface import Array, Order, Parameters, layout_of
from sparsebn.backends.passes import Backend
from sparsebn.core.arguments import PADDLE, Roles
from sparsebn.dtypes import dtype_name, is_real, precision_of


def arranged(backend: Backend, array: Array, order: Order) -> Array:
    """A checked array, packed in this order of its axes."""
    if order is not None:
        array = backend.permute(array, order)
    return array if backend.is_packed(array) else backend.pack(array)


class Operands:
    """The arrays of one call that have x's `shape`, and whose axes the passes see in `order`."""

    __slots__ = ("backend", "order", "roles", "shape")

    def __init__(
        self, backend: Backend, shape: tuple[int, ...], order: Order, roles: Roles = PADDLE
    ) -> None:
        self.backend, self.shape, self.order, self.roles = backend, shape, order, roles

    def operand(self, array: Any, role: str) -> Array:
        """An input, checked and packed."""
        array = self._checked(self.backend.adopt(array, role), role)
        return arranged(self.backend, array, self.order)

    def target(self, array: Any, role: str, **inputs: Any) -> tuple[Array, list[str]]:
        """The caller's output array in this order, and the names of the inputs that it is."""
        backend, shared = self.backend, []
        array = self._checked(backend.adopt_target(array, role), role)
        for name, other in inputs.items():
            overlap = other is not None and backend.overlap(array, backend.adopt(other, name))
            if overlap is Overlap.PARTIAL:
                raise ValueError(f"{role} partly overlaps {name}: pass {name} itself, or a copy")
            if overlap is Overlap.EXACT:
                shared.append(name)
        return array if self.order is None else backend.permute(array, self.order), shared

    def deliver(self, buffer: Array, target: Array | None = None, given: Any = None) -> Array:
        """A filled buffer as the caller's result: the array they gave, if they gave one."""
        if target is not None:
            if target is not buffer:
                target[...] = buffer
            return given
        if self.order is None:
            return buffer
        return self.backend.permute(buffer, inverse_of(self.order))

    def _checked(self, array: Array, role: str) -> Array:
        precision_of(array.dtype, role)
        if array.shape != self.shape:
            raise ValueError(
                f"{role} has shape {tuple(array.shape)}, but {self.roles.x} has {(*self.shape,)}"
            )
        return array


class Inputs(Operands):
    """A forward's operands. Its values `x` decide the backend, the order and the layout."""

    __slots__ = ("axis", "channels", "copied", "given", "layout", "precision", "x")

    def __init__(self, x: Any, axis: int, row_major: bool = False, roles: Roles = PADDLE) -> None:
        self.given, self.axis, backend = x, axis, backend_for(x)
        name = roles.x
        x = backend.adopt(x, name)
        self.precision, shape = precision_of(x.dtype, name), (*x.shape,)
        if len(shape) < 2:
            raise ValueError(
                f"{name} has shape {shape}, but needs rows and channels: "
                f"for one channel, use {name}[:, None]"
            )
        self.channels = shape[axis]
        if self.channels == 0:
            raise ValueError(f"{name} has shape {shape}, with no channels")

        order = None if row_major else backend.memory_order(x)
        super().__init__(backend, shape, order, roles)
        if order is not None:
            x, axis = backend.permute(x, order), order.index(axis % len(shape))
        self.copied = not backend.is_packed(x)
        self.x = backend.pack(x) if self.copied else x
        self.layout = layout_of((*x.shape,), axis)

    def parameters(self, given: Parameters, written: bool = False) -> Parameters:
        """As the passes take them. The first two may be `written` to."""
        (mean, variance, scale, bias), roles = given, self.roles
        return (
            self.vector(mean, roles.mean, written),
            self.vector(variance, roles.variance, written),
            self.vector(scale, roles.scale),
            self.vector(bias, roles.bias),
        )

    def vector(self, vector: Any, role: str, written: bool = False) -> Array | None:
        """A per-channel parameter, or None."""
        if vector is None:
            return None
        if written:
            precision_of(self.backend.adopt_target(vector, role).dtype, role)
        vector = self.backend.adopt_vector(vector, role)
        if not is_real(vector.dtype):
            raise TypeError(f"{role} must hold real numbers, not {vector.dtype}")
        if vector.shape != (self.channels,):
            raise ValueError(
                f"{role} has shape {tuple(vector.shape)}, but {self.roles.x} has shape "
                f"{self.shape}, with {self.channels} channels, so it must be ({self.channels},)"
            )
        return self.backend.as_parameter(vector, written)

    def is_counter(self, scalar: Any) -> bool:
        """Whether a pass can add to this regular scalar."""
        return (
            is_tensor(scalar)
            and dtype_name(scalar.dtype) == "int64"
            and scalar.device == self.x.device
        )

    def buffer_for(self, target: Array | None) -> Array:
        """Where a pass should write: the target itself if it can, or an array of our own."""
        if target is None:
            return self.x if self.copied else self.backend.empty_like(self.x, self.x.dtype)
        if self.backend.is_packed(target):
            return target
        return self.backend.empty_like(self.x, target.dtype)
