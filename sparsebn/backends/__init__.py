"""Chooses a backend by where an array lives."""

import logging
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

_LOG = logging.getLogger("sparsebn")


def backend_for(array: Array) -> Backend:
    if type(array) is np.ndarray or not is_tensor(array):
        return NUMPY
    backend = tensor_backend(array.device)
    if backend is None:
        raise ValueError(
            f"x is on {array.device}, but must be on a CPU, or a GPU on which Triton runs"
        )
    return backend


def is_tensor(array: Any) -> TypeGuard[Any]:
    """Whether this is a PyTorch tensor, without importing PyTorch to find out."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


@cache
def tensor_backend(device: Any) -> Backend | None:
    """The backend for PyTorch tensors on `device`, if there is one that can run there."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    # HIP is "cuda" too.
    if (device.type == "cuda" or (device.type == "cpu" and interpreted)) and find_spec("triton"):
        try:
            from sparsebn.backends.gpu.backend import GpuBackend
            from sparsebn.backends.gpu.launch import Interpreter, Launcher

            return GpuBackend(device, Interpreter() if interpreted else Launcher(device.index))
        except Exception as error:  # Triton has no one error for a toolchain that does not work.
            # Not a Python warning, which can be made an error: the layers go on without Triton.
            _LOG.warning("sparsebn cannot run its Triton kernels on %s: %r", device, error)
            return None
    if device.type == "cpu":
        from sparsebn.backends.cpu.tensors import CpuTensorBackend

        return CpuTensorBackend(device)
    return None
