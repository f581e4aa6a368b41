"""The CPU backend for PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sparsebn.backends.cpu.memory import MIN_PLACED_BYTES, placed_beside
from sparsebn.backends.cpu.passes import CpuPasses
from sparsebn.backends.interface import Array
from sparsebn.backends.tensors import Tensors

_FLOATS_BY_SIZE = {size: np.dtype(f"f{size}") for size in (2, 4, 8)}


class CpuTensorBackend(Tensors, CpuPasses):
    thread_limit = staticmethod(torch.get_num_threads)
    release = staticmethod(torch.from_numpy)  # type: ignore[assignment]

    def adopt_table(self, table: Any, role: str) -> Array:
        return table if type(table) is np.ndarray else self.adopt(table, role).numpy(force=True)

    def as_plain(self, vector: Array) -> Array:
        narrow = vector.itemsize <= 4 and vector.is_floating_point()
        return (vector.float() if narrow else vector.double()).contiguous()

    def pack(self, array: Array) -> Array:
        packed = self.packed_quickly(array, tuple(n * array.itemsize for n in array.stride()))
        return super().pack(array) if packed is None else packed

    def empty_like(self, array: Array, dtype: Any) -> Array:
        if array.nbytes >= MIN_PLACED_BYTES:
            output = torch.from_numpy(placed_beside(array, _FLOATS_BY_SIZE[dtype.itemsize]))
            return output.view(dtype) if dtype is torch.bfloat16 else output
        if dtype is array.dtype and array.is_contiguous():
            return torch.empty_like(array)
        return super().empty_like(array, dtype)

    def stack_rows(self, tables: Sequence[Array]) -> Array:
        return np.concatenate(tables)
