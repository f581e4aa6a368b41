"""The CPU backend for PyTorch tensors, which it reads and writes through NumPy views."""

from typing import Any

import numpy as np
import torch

from sparsebn.backends.cpu.backend import CpuBackend
from sparsebn.backends.interface import Array, Parameters, Update
from sparsebn.dtypes import BFLOAT16_BITS, Precision


class CpuTensorBackend(CpuBackend):
    thread_limit = staticmethod(torch.get_num_threads)

    def adopt(self, array: Any, role: str) -> Array:
        if not isinstance(array, torch.Tensor) or not array.is_cpu:
            return super().adopt(array, role)
        if array.dtype is torch.bfloat16:
            return array.detach().view(torch.int16).numpy().view(BFLOAT16_BITS)
        return array.numpy(force=True)

    def adopt_vector(self, vector: Any, role: str) -> Array:
        if getattr(vector, "dtype", None) is torch.bfloat16:
            vector = vector.float()
        return self.adopt(vector, role)

    def adopt_target(self, array: Any, role: str) -> Array:
        return super().adopt_target(
            self.adopt(array, role) if isinstance(array, torch.Tensor) else array, role
        )

    def release(self, array: Array) -> Array:
        if _is_bfloat16(array):
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def dtype_for(self, precision: Precision) -> Any:
        return BFLOAT16_BITS if precision.name == "bfloat16" else super().dtype_for(precision)

    def finalize(
        self,
        channels: int,
        parts: Array | None,
        parameters: Parameters,
        epsilon: float | None,
        update: Update | None,
        precision: Precision,
    ) -> tuple[Array, Array]:
        running = parameters.mean, parameters.variance
        if running[0] is None or not (_is_bfloat16(running[0]) or _is_bfloat16(running[1])):
            return super().finalize(channels, parts, parameters, epsilon, update, precision)
        # NumPy cannot convert bfloat16 running statistics, so PyTorch does, both ways.
        targets = [self.release(vector) for vector in running]
        mean, variance = (target.float().numpy() for target in targets)
        parameters = parameters._replace(mean=mean, variance=variance)
        results = super().finalize(channels, parts, parameters, epsilon, update, precision)
        for target, updated in zip(targets, (mean, variance), strict=True):
            target.copy_(torch.from_numpy(updated))
        return results


def _is_bfloat16(array: Array) -> bool:
    return bool(array.dtype.kind == "V")
