"""Casts, for NumPy arrays and PyTorch tensors alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsebn.backends import NUMPY, backend_for, is_tensor
from sparsebn.backends.cpu.copies import MIN_COPIED_ELEMENTS
from sparsebn.backends.interface import Array
from sparsebn.dtypes import PRECISIONS, dtype_name, is_real, numpy_dtype
from sparsebn.extras import require
from sparsebn.messages import list_channels


def as_numpy(array: Any, role: str = "x", purpose: str = "this") -> Array:
    """Any array on the CPU as a NumPy array, for code that has no GPU backend."""
    if not is_tensor(array):
        return backend_for(array).adopt(array, role)
    torch = require("torch", "torch")
    if not array.is_cpu:
        raise ValueError(f"{purpose} runs on the CPU, but {role} is on {array.device}")
    if array.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{purpose} would cut {role} off from autograd: detach it first")
    if array.dtype is torch.bfloat16:
        return array.detach().view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return array.numpy(force=True)


def as_float64(array: Any) -> Array:
    """Anything numeric, from any device, as a NumPy array."""
    return array.double().numpy(force=True) if is_tensor(array) else np.asarray(array, np.float64)


def as_dtype(array: Array, dtype: Any) -> Array:
    """An array or tensor in `dtype`, unchecked, and without a copy if it has it already."""
    if is_tensor(array):
        return array.to(getattr(require("torch", "torch"), dtype_name(dtype)))
    return array.astype(numpy_dtype(dtype), copy=False)


def cast_values(values: Array, dtype: Any, names: Sequence[str] | None = None) -> Array:
    """`values`, channels last, in `dtype`. A number that does not fit is a ValueError."""
    name = dtype_name(dtype)
    if _converts_quickly(values, name):
        converted = NUMPY.converted(values, PRECISIONS[name])
        if converted is not None:
            return converted
    library: Any = require("torch", "torch") if is_tensor(values) else np
    with np.errstate(over="ignore", invalid="ignore"):
        cast = as_dtype(values, name)
    if cast is values or not (is_real(cast.dtype) and is_real(values.dtype)):
        return cast

    if "float" in name:
        finite = library.isfinite(cast)
        if finite.all():
            return cast
        lost = library.isfinite(values) & ~finite
        advice = ": normalize first and narrow after, by passing out= to batch_norm_coo"
    else:
        limits = np.iinfo(name)
        with np.errstate(over="ignore"):
            lost = ~((values >= float(limits.min)) & (values < float(limits.max + 1)))
        advice = ""
    if lost.any():
        channels = np.flatnonzero(lost.reshape(-1, lost.shape[-1]).any(0).tolist())
        raise ValueError(f"{list_channels(channels, names)} would overflow {name}{advice}")
    return cast


def _converts_quickly(values: Array, name: str) -> bool:
    """Kernels take float64 to 16 bits by way of float32, which rounds twice."""
    if is_tensor(values) or values.size < MIN_COPIED_ELEMENTS or not NUMPY.is_packed(values):
        return False
    pair = {dtype_name(values.dtype), name}
    return len(pair & PRECISIONS.keys()) == 2 and (values.itemsize < 8 or name == "float32")
