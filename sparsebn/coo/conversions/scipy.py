"""SciPy's n-D `coo_array`, which stores one entry for each site and channel."""

from typing import Any

import numpy as np
import scipy.sparse

from sparsebn.backends.interface import Array
from sparsebn.coo.sorting import distinct, site_keys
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
    keys, rows = distinct(site_keys(sites, array.shape[:-1]))
    an_entry = np.empty(len(keys), np.intp)
    an_entry[rows] = np.arange(len(rows))
    indices = np.stack([axis.take(an_entry) for axis in sites])
    values = np.zeros((len(keys), array.shape[-1]), array.dtype)
    np.add.at(values.reshape(-1), rows * array.shape[-1] + channels, entries.data)
    return indices, values, array.shape
