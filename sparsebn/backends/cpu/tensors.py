"""The CPU backend for PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sparsebn.backends.cpu.backend import CpuBackend
from sparsebn.backends.cpu.copies import MIN_COPIED_ELEMENTS, copy_vector
from sparsebn.backends.cpu.memory import MIN_HUGE_BYTES, ask_for_huge_pages
from sparsebn.backends.interface import Array
from sparsebn.backends.torch_arrays import TorchArrays, is_packed_16_bit


class CpuTensorBackend(TorchArrays, CpuBackend):
    thread_limit = staticmethod(torch.get_num_threads)
    release = staticmethod(torch.from_numpy)  # type: ignore[assignment]

    def adopt_table(self, table: Any, role: str) -> Array:
        return table if type(table) is np.ndarray else self.adopt(table, role).numpy(force=True)

    def as_parameter(self, vector: Array, written: bool) -> Array:
        """Widens a half model's weights itself, since PyTorch's cast is slow on so few numbers."""
        if written or not is_packed_16_bit(vector):
            return super().as_parameter(vector, written)
        wide = np.empty(size := vector.numel(), np.float32)
        copy_vector[vector.dtype, np.float32](size, vector, wide)
        return wide

    def pack(self, array: Array) -> Array:
        if array.numel() < MIN_COPIED_ELEMENTS:
            return super().pack(array)
        packed = _on_huge_pages(array.new_empty(array.shape))
        strides = tuple(stride * array.itemsize for stride in array.stride())
        return packed if self.pack_quickly(array, strides, packed) else packed.copy_(array.detach())

    def empty_like(self, array: Array, dtype: Any) -> Array:
        if dtype is array.dtype and array.nbytes < MIN_HUGE_BYTES:
            return torch.empty_like(array)
        return _on_huge_pages(torch.empty_like(array, dtype=dtype))

    def stack_rows(self, tables: Sequence[Array]) -> Array:
        return np.concatenate(tables)


def _on_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    if (size := tensor.nbytes) >= MIN_HUGE_BYTES:
        ask_for_huge_pages(tensor.data_ptr(), size)
    return tensor
