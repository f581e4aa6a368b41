"""How a backend holds the PyTorch tensors of one device."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsebn.backends.arrays import Overlap, order_by_strides
from sparsebn.backends.interface import Array, Order
from sparsebn.backends.numpy_arrays import NumpyArrays
from sparsebn.dtypes import Precision, dtype_name, is_numeric
from sparsebn.torch_internals import is_transformed

_NUMPY = NumpyArrays()
_CPU = torch.device("cpu")
_STRIDED = torch.strided


class TorchArrays:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def adopt(self, array: Any, role: str) -> Array:
        if isinstance(array, Tensor) and self._is_addressable(array):
            return array
        place = array.device if isinstance(array, Tensor) else _CPU
        if place != self.device:
            raise ValueError(f"{role} is on {place} but the values are on {self.device}")
        if not isinstance(array, Tensor):
            if not is_numeric((array := _NUMPY.adopt(array, role)).dtype):
                raise TypeError(f"{role} must hold real numbers, not {array.dtype}")
            return as_tensor(array)
        if array.layout is not _STRIDED:
            raise TypeError(f"{role} has the layout {array.layout}, but must be a dense tensor")
        array = array.detach().clone()  # Works out a lazy negation or lazy zeros.
        if array.numel() and not array.data_ptr():
            raise TypeError(f"{role} is a {type(array).__name__}, but must be a plain tensor")
        return array

    adopt_table = adopt

    def adopt_vector(self, vector: Any, role: str) -> Array:
        if not hasattr(vector, "dtype"):  # A list is on no device.
            vector = TorchArrays(_CPU).adopt(vector, role).to(self.device)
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

    def as_parameter(self, vector: Array, written: bool) -> Array:
        if vector.dtype not in (torch.float32, torch.float64):
            narrow = vector.itemsize < 4 and vector.is_floating_point()
            vector = vector.detach().to(torch.float32 if narrow else torch.float64)
        return vector if vector.is_contiguous() else vector.detach().contiguous()

    def needs_gradient(self, x: Array, scale: Any, bias: Any, residual: Any) -> bool:
        required = torch.is_grad_enabled() and (
            x.requires_grad
            or getattr(scale, "requires_grad", False)
            or getattr(bias, "requires_grad", False)
            or getattr(residual, "requires_grad", False)
        )
        # Under forward-mode AD, the record refuses a tangent that would otherwise be lost.
        return required or is_transformed()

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
        return (
            torch.empty_like(array)
            if dtype is array.dtype
            else torch.empty_like(array, dtype=dtype)
        )

    def dtype_for(self, precision: Precision) -> Any:
        return getattr(torch, precision.name)

    def stack_rows(self, tables: Sequence[Array]) -> Array:
        return torch.cat(tuple(tables))

    def overlap(self, first: Array, second: Array) -> Overlap:
        if first is second:
            return Overlap.EXACT
        if first.is_contiguous() and second.is_contiguous():
            gap = second.data_ptr() - first.data_ptr()
            if not -second.nbytes < gap < first.nbytes:
                return Overlap.NONE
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


def is_packed_16_bit(vector: Tensor) -> bool:
    return vector.dtype in (torch.float16, torch.bfloat16) and vector.is_contiguous()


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
