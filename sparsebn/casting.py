"""Casts, for NumPy arrays and PyTorch tensors alike."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsebn.backends import is_tensor
from sparsebn.backends.interface import Array
from sparsebn.dtypes import BFLOAT16_BITS, dtype_name, is_real
from sparsebn.extras import require
from sparsebn.messages import list_channels


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """A name, NumPy dtype or PyTorch dtype as a NumPy dtype."""
    name = dtype_name(dtype)
    return np.dtype(require("ml_dtypes", "bfloat16").bfloat16 if name == "bfloat16" else name)


def with_numpy_dtype(array: Array) -> Array:
    """An adopted array with a dtype that NumPy can compute in."""
    return array.view(numpy_dtype("bfloat16")) if array.dtype == BFLOAT16_BITS else array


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
