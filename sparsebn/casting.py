"""Casts, for NumPy arrays and PyTorch tensors alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsebn.backends import backend_for, is_tensor
from sparsebn.backends.interface import Array
from sparsebn.dtypes import dtype_name, is_real, numpy_dtype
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
    library: Any = require("torch", "torch") if is_tensor(values) else np
    with np.errstate(over="ignore", invalid="ignore"):
        cast = as_dtype(values, name)
    if cast is values or not (is_real(cast.dtype) and is_real(values.dtype)):
        return cast

    if "float" in name:
        lost = library.isfinite(values) & ~library.isfinite(cast)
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
