"""How a backend holds the PyTorch tensors of one device."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsebn.backends import graph
from sparsebn.backends.cpu.arrays import NumpyArrays
from sparsebn.backends.interface import Array, Order, Overlap, Recorder, order_by_strides
from sparsebn.dtypes import Precision, dtype_name

_NUMPY = NumpyArrays()
_CPU = torch.device("cpu")
_PLAIN = frozenset((torch.float32, torch.float64))
_STRIDED = torch.strided


class Tensors:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def adopt(self, array: Any, role: str) -> Array:
        if isinstance(array, Tensor) and self._is_addressable(array):
            return array
        place = array.device if isinstance(array, Tensor) else _CPU
        if place != self.device:
            raise ValueError(f"{role} is on {place} but the values are on {self.device}")
        if not isinstance(array, Tensor):
            return as_tensor(_NUMPY.adopt(array, role))
        if array.layout is not _STRIDED:
            raise TypeError(f"{role} has the layout {array.layout}, but must be a dense tensor")
        array = array.detach().clone()  # Works out a lazy negation or lazy zeros.
        if array.numel() and not array.data_ptr():
            raise TypeError(f"{role} is a {type(array).__name__}, but must be a plain tensor")
        return array

    adopt_table = adopt

    def adopt_vector(self, vector: Any, role: str) -> Array:
        if not hasattr(vector, "dtype"):  # A list is on no device.
            vector = torch.as_tensor(np.array(vector), device=self.device)
        return self.adopt(vector, role)

    def adopt_target(self, array: Any, role: str) -> Array:
        if not isinstance(array, Tensor):
            _NUMPY.adopt_target(array, role)
        tensor = self.adopt(array, role)
        own = array.data_ptr() if isinstance(array, Tensor) else array.ctypes.data
        if tensor.numel() and tensor.data_ptr() != own:
            raise ValueError(f"{role} is written to, but PyTorch cannot write to its memory")
        if not tensor.is_contiguous():
            _NUMPY.adopt_target(_phantom(tensor), role)
        torch.autograd.graph.increment_version(tensor)  # Autograd cannot see a kernel's writes.
        return _detached(tensor)

    def are_plain(self, vectors: Sequence[Any], channels: int, written: bool) -> bool:
        shape = (channels,)
        for vector in vectors:
            if vector is not None and not (
                isinstance(vector, Tensor)
                and self._is_addressable(vector)
                and vector.shape == shape
                and vector.dtype in _PLAIN
                and vector.is_contiguous()
            ):
                return False
        return True

    def recorder(self, x: Array, scale: Any, bias: Any, residual: Any) -> Recorder | None:
        tracked = torch.is_grad_enabled() and (
            x.requires_grad
            or getattr(scale, "requires_grad", False)
            or getattr(bias, "requires_grad", False)
            or getattr(residual, "requires_grad", False)
        )
        return graph.record if tracked else None

    def release(self, array: Array) -> Array:
        return array

    def memory_order(self, array: Array) -> Order:
        return None if array.is_contiguous() else order_by_strides(array.stride())

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array.permute(order).detach()  # Autograd would refuse in-place work on a view.

    is_packed = staticmethod(Tensor.is_contiguous)

    def pack(self, array: Array) -> Array:
        return _detached(array).contiguous()

    def empty_like(self, array: Array, dtype: Any) -> Array:
        return array.new_empty(array.shape, dtype=dtype)

    def dtype_for(self, precision: Precision) -> Any:
        return getattr(torch, precision.name)

    def stack_rows(self, tables: Sequence[Array]) -> Array:
        return torch.cat(tuple(tables))

    def overlap(self, first: Array, second: Array) -> Overlap:
        return _NUMPY.overlap(_phantom(first), _phantom(second))

    def _is_addressable(self, tensor: Tensor) -> Any:
        """Whether the tensor's numbers are what lies at its address on this device."""
        return (
            tensor.device == self.device
            and tensor.layout is _STRIDED
            and not tensor.is_neg()
            and tensor.data_ptr()
        )


def as_tensor(array: Array) -> Tensor:
    """A tensor on the array's memory, or on a copy where PyTorch cannot share it."""
    if isinstance(array, Tensor):
        return array
    regular = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (regular and array.flags.writeable and array.dtype.isnative):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    if dtype_name(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _phantom(tensor: Tensor) -> Array:
    """An array at the tensor's addresses, for NumPy to reason about. It must never be read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() or 1, False),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
