"""The CPU backend for PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sparsebn.backends.cpu.backend import CpuBackend
from sparsebn.backends.cpu.memory import MIN_HUGE_BYTES, ask_for_huge_pages
from sparsebn.backends.interface import Array
from sparsebn.backends.torch_arrays import TorchArrays


class CpuTensorBackend(TorchArrays, CpuBackend):
    traits = CpuBackend.traits
    thread_limit = staticmethod(torch.get_num_threads)
    release = staticmethod(torch.from_numpy)  # type: ignore[assignment]

    def adopt_table(self, table: Any, role: str) -> Array:
        return table if type(table) is np.ndarray else self.adopt(table, role).numpy(force=True)

    def pack(self, array: Array) -> Array:
        packed = self.packed_quickly(array, tuple(n * array.itemsize for n in array.stride()))
        return super().pack(array) if packed is None else packed

    def empty_like(self, array: Array, dtype: Any) -> Array:
        if dtype is array.dtype and array.is_contiguous():
            output = torch.empty_like(array)
        else:
            output = array.new_empty(array.shape, dtype=dtype)
        if (size := output.nbytes) >= MIN_HUGE_BYTES:
            ask_for_huge_pages(output.data_ptr(), size)
        return output

    def stack_rows(self, tables: Sequence[Array]) -> Array:
        return np.concatenate(tables)
