"""How the GPU backend holds the tensors of one device."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from sparsebn.backends.cpu.arrays import NumpyArrays
from sparsebn.backends.interface import Array, Order, Overlap, order_by_strides
from sparsebn.dtypes import Precision


class DeviceTensors:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def adopt(self, array: Any, role: str) -> Array:
        place = array.device if isinstance(array, torch.Tensor) else torch.device("cpu")
        if place != self.device:
            raise ValueError(f"{role} is on {place} but the values are on {self.device}")
        tensor = torch.as_tensor(array)
        if tensor.layout != torch.strided:
            raise TypeError(f"{role} has the layout {tensor.layout}, but must be a dense tensor")
        return tensor.detach() if tensor.requires_grad else tensor

    def adopt_vector(self, vector: Any, role: str) -> Array:
        if not hasattr(vector, "dtype"):  # A list is on no device.
            vector = torch.as_tensor(np.array(vector), device=self.device)
        return self.adopt(vector, role)

    def adopt_target(self, array: Any, role: str) -> Array:
        if not hasattr(array, "dtype"):
            raise TypeError(f"{role} is written to, so it must be a tensor, not {type(array)}")
        tensor = self.adopt(array, role)
        if not tensor.is_contiguous():
            NumpyArrays().adopt_target(_phantom(tensor), role)
        return tensor

    def release(self, array: Array) -> Array:
        return array

    def memory_order(self, array: Array) -> Order:
        return None if array.is_contiguous() else order_by_strides(array.stride())

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array.permute(order)

    def is_packed(self, array: Array) -> bool:
        return bool(array.is_contiguous())

    def pack(self, array: Array) -> Array:
        return array.contiguous()

    def empty_like(self, array: Array, dtype: Any) -> Array:
        return array.new_empty(array.shape, dtype=dtype)

    def dtype_for(self, precision: Precision) -> Any:
        return getattr(torch, precision.name)

    def stack_rows(self, tables: Sequence[Array]) -> Array:
        return torch.cat(tuple(tables))

    def overlap(self, first: Array, second: Array) -> Overlap:
        return NumpyArrays().overlap(_phantom(first), _phantom(second))


def _phantom(tensor: torch.Tensor) -> Array:
    """An array at the tensor's addresses, for NumPy to reason about. It must never be read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() or 1, False),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
