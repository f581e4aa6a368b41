"""SciPy's n-D `coo_array`, which stores one entry for each site and channel."""

from typing import Any

import numpy as np
import scipy.sparse

from sparsebn.backends.interface import Array
from sparsebn.dtypes import dtype_name


def pack(indices: Array, values: Array, shape: tuple[int, ...]) -> Any:
    if dtype_name(values.dtype) in ("float16", "bfloat16"):  # SciPy has no 16-bit floats.
        values = values.astype(np.float32)
    rows, channels = values.shape
    coords = (*np.repeat(indices, channels, axis=1), np.tile(np.arange(channels), rows))
    return scipy.sparse.coo_array((values.flatten(), coords), shape=shape)


def unpack(array: Any) -> tuple[Array, Array, tuple[int, ...]]:
    if not scipy.sparse.issparse(array) or array.ndim < 2:
        raise TypeError(f"expected a SciPy sparse array of rank 2 or more, not {array!r}")
    *sites, channels = (entries := array.tocoo()).coords
    indices, rows = np.unique(np.stack(sites), axis=1, return_inverse=True)
    values = np.zeros((indices.shape[1], array.shape[-1]), array.dtype)
    np.add.at(values, (rows.ravel(), channels), entries.data)
    return indices, values, array.shape
