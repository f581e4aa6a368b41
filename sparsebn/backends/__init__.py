"""Chooses a backend by where an array lives."""

import os
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeGuard

import numpy as np

from sparsebn.backends.cpu.backend import NumpyBackend
from sparsebn.backends.interface import Array
from sparsebn.backends.passes import Backend

NUMPY = NumpyBackend()


def backend_for(array: Array) -> Backend:
    if type(array) is np.ndarray or not is_tensor(array):
        return NUMPY
    backend = tensor_backend(array.device)
    if backend is None:
        raise ValueError(
            f"x is on {array.device}, but must be on a CPU, or a GPU with Triton installed"
        )
    return backend


def is_tensor(array: Any) -> TypeGuard[Any]:
    """Whether this is a PyTorch tensor, without importing PyTorch to find out."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


@cache
def tensor_backend(device: Any) -> Backend | None:
    """The backend for PyTorch tensors on `device`, if there is one."""
    interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if (device.type == "cuda" or interpreted) and find_spec("triton"):  # HIP is "cuda" too.
        from sparsebn.backends.gpu.backend import GpuBackend

        return GpuBackend(device)
    if device.type == "cpu":
        from sparsebn.backends.cpu.tensors import CpuTensorBackend

        return CpuTensorBackend(device)
    return None
