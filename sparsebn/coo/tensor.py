"""The sparse tensor: one row of values for each column of indices."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, Self

import numpy as np

from sparsebn import core
from sparsebn.backends import is_tensor
from sparsebn.backends.interface import Array
from sparsebn.backends.tables import OFFSET, PIVOT, VARIANCE
from sparsebn.coo import checks
from sparsebn.coo.casting import as_numpy, cast_values
from sparsebn.coo.coalescing import add_runs, sorted_runs
from sparsebn.dtypes import PRECISIONS, dtype_name
from sparsebn.extras import require
from sparsebn.grid import VoxelGrid
from sparsebn.summaries import card, storage_of

MAX_DENSE_BYTES = 4 << 30


class SparseCOO:
    """Indices [sparse_dim, nnz], values [nnz, C], and the kernel maps built for those indices.

    Nothing is copied or sorted, and a repeated site is one more row. `shape` is the grid's shape
    followed by C; left out, the grid just holds the indices. `kmaps` caches sparsebn's kernel
    maps, and `indices_dict` carries other libraries' rulebooks.

    >>> SparseCOO([[0, 2], [1, 3]], np.ones((2, 5), np.float32))
    SparseCOO(shape=(3, 4, 5), nnz=2, dtype=float32)
    """

    __slots__ = ("_grid", "_indices", "_indices_dict", "_kmaps", "_names", "_shape", "_values")

    def __init__(
        self,
        indices: Any,
        values: Any,
        shape: Sequence[int] | None = None,
        *,
        kmaps: dict[Any, Any] | None = None,
        indices_dict: dict[Any, Any] | None = None,
        grid: VoxelGrid | None = None,
        channel_names: Iterable[str] | None = None,
    ) -> None:
        self._values = checks.checked_values(values)
        rows, channels = self._values.shape
        self._indices = checks.checked_indices(indices, rows)
        self._shape = checks.checked_shape(shape, self._indices, channels)
        self._kmaps = checks.checked_dict(kmaps, "kmaps")
        self._indices_dict = checks.checked_dict(indices_dict, "indices_dict")
        self._grid = checks.checked_grid(grid, len(self._indices))
        self._names = checks.checked_names(channel_names, channels)

    @property
    def indices(self) -> Array:
        return self._indices

    @property
    def values(self) -> Array:
        return self._values

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def nnz(self) -> int:
        return len(self._values)

    @property
    def dtype(self) -> Any:
        return self._values.dtype

    @property
    def kmaps(self) -> dict[Any, Any]:
        return self._kmaps

    @property
    def indices_dict(self) -> dict[Any, Any]:
        return self._indices_dict

    @property
    def grid(self) -> VoxelGrid | None:
        return self._grid

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        return self._names

    def with_values(self, values: Any, *, keep_names: bool = True) -> Self:
        """New values on the same sites, in O(1). Names are kept if the channel count is."""
        other = object.__new__(type(self))
        other._values = values = checks.checked_values(values)
        other._shape, other._names = self._shape, self._names if keep_names else None
        if values.shape != self._values.shape:
            if len(values) != self.nnz:
                raise ValueError(f"values has {len(values)} rows, but there are {self.nnz} sites")
            other._shape, other._names = (*self._shape[:-1], values.shape[1]), None
        other._indices, other._grid = self._indices, self._grid
        other._kmaps, other._indices_dict = self._kmaps, self._indices_dict
        return other

    def astype(self, dtype: Any) -> Self:
        """The values in another dtype. A ValueError names any channel that would overflow."""
        return self.with_values(cast_values(self._values, dtype, self._names))

    def coalesce(self) -> Self:
        """Sites in lexicographic order, each once, with repeated sites' values added."""
        indices, values = self.on_host("coalesce")
        runs = sorted_runs(indices, self._shape[:-1])
        if runs is None:
            return self
        order, bounds = runs
        other = self.with_values(values)
        other._indices = indices.take(order.take(bounds[:-1]), axis=1)
        other._values = cast_values(add_runs(values, order, bounds), values.dtype, self._names)
        other._kmaps, other._indices_dict = {}, {}
        return other

    def to_dense(self, max_bytes: int = MAX_DENSE_BYTES) -> Array:
        """An array of `shape`, with repeated sites added and zeros elsewhere."""
        size = prod(self._shape) * self._values.itemsize
        if size > max_bytes:
            raise ValueError(
                f"a dense {self._shape} array takes {size:,} bytes, over max_bytes={max_bytes:,}"
            )
        indices, values = self.coalesce().on_host("to_dense")
        dense = np.zeros(self._shape, values.dtype)
        dense[tuple(indices)] = values
        return dense

    def on_host(self, purpose: str) -> tuple[Array, Array]:
        """(indices, values) as NumPy arrays, for code that runs on the CPU only."""
        return self.host_indices(purpose), as_numpy(self._values, "x", purpose)

    def host_indices(self, purpose: str) -> Array:
        return as_numpy(self._indices, "x", purpose)

    @classmethod
    def from_coords(
        cls, coords: Any, values: Any, shape: Sequence[int] | None = None, **metadata: Any
    ) -> Self:
        """From one row of coordinates for each site, [nnz, sparse_dim]."""
        coords = coords if is_tensor(coords) else np.asarray(coords)
        values = checks.checked_values(values)
        if coords.ndim != 2 or len(coords) != len(values):
            raise ValueError(
                f"coords has shape {tuple(coords.shape)}, but must be [{len(values)}, sparse_dim]"
            )
        return cls(coords.T, values, shape, **metadata)

    @classmethod
    def from_dense(cls, array: Any) -> Self:
        """The sites of a channels-last array at which any channel is not zero."""
        array = np.asarray(array)
        if array.ndim < 2:
            raise ValueError(f"array has shape {array.shape}, but needs a grid and channels")
        sites = np.nonzero((array != 0).any(axis=-1))
        return cls(np.stack(sites), array[sites], array.shape)

    @classmethod
    def from_scipy(cls, array: Any) -> Self:
        """From a SciPy sparse array whose last axis is the channels. Sites come out sorted."""
        from sparsebn.coo.conversions import scipy

        return cls(*scipy.unpack(array))

    def to_scipy(self) -> Any:
        """An n-D `scipy.sparse.coo_array` with one stored entry for each site and channel."""
        from sparsebn.coo.conversions import scipy

        return scipy.pack(*self.on_host("to_scipy"), self._shape)

    @classmethod
    def from_torch(cls, tensor: Any) -> Self:
        """From a PyTorch sparse COO tensor with one dense axis, keeping its row order.

        The arrays are NumPy views, unless they are on a GPU, bfloat16 or need a gradient.
        """
        from sparsebn.coo.conversions import torch

        return cls(*torch.unpack(tensor))

    def to_torch(self) -> Any:
        require("torch", "torch")
        from sparsebn.coo.conversions import torch

        return torch.pack(self._indices, self._values, self._shape)

    @classmethod
    def from_spconv(cls, tensor: Any) -> Self:
        """As `from_torch`. spconv's rulebooks ride along in `indices_dict`."""
        from sparsebn.coo.conversions import spconv

        return cls(*spconv.unpack(tensor), indices_dict=tensor.indice_dict)

    def to_spconv(self) -> Any:
        require("torch", "torch")
        from sparsebn.coo.conversions import spconv

        return spconv.pack(self._indices, self._values, self._shape, self._indices_dict)

    @classmethod
    def from_paddle(cls, tensor: Any) -> Self:
        """A copy of a Paddle sparse COO tensor with one dense axis, keeping its row order."""
        from sparsebn.coo.conversions import paddle

        return cls(*paddle.unpack(tensor))

    def to_paddle(self) -> Any:
        from sparsebn.coo.conversions import paddle

        return paddle.pack(*self.on_host("to_paddle"), self._shape)

    def _repr_html_(self) -> str:
        columns = {}
        if self.nnz and self._shape[-1] and dtype_name(self.dtype) in PRECISIONS:
            rows = core.measure(self._values, -1)
            columns = {"mean": rows[PIVOT] + rows[OFFSET], "deviation": rows[VARIANCE] ** 0.5}
        return card("SparseCOO", facts_of(self), self._names, columns)

    def __repr__(self) -> str:
        extras = {
            "channel_names": self._names,
            "grid": self._grid,
            "kmaps": list(self._kmaps),
            "indices_dict": list(self._indices_dict),
        }
        details = "".join(f", {name}={value}" for name, value in extras.items() if value)
        dtype = dtype_name(self.dtype)
        return f"SparseCOO(shape={self._shape}, nnz={self.nnz}, dtype={dtype}{details})"


def checked_coo(x: Any, advice: str = "") -> SparseCOO:
    if not isinstance(x, SparseCOO):
        raise TypeError(f"x must be a SparseCOO, not {type(x).__name__}{advice}")
    return x


def facts_of(x: Any) -> dict[str, Any]:
    """What a notebook summary says about a sparse tensor or an array."""
    values = x.values if isinstance(x, SparseCOO) else x
    facts: dict[str, Any] = {"shape": tuple(x.shape), "values": storage_of(values)}
    if isinstance(x, SparseCOO):
        facts |= {
            "rows": f"{x.nnz:,}",
            "indices": storage_of(x.indices),
            "voxel size": x.grid and x.grid.voxel_size,
            "origin": x.grid and x.grid.origin,
            "kernel maps": ", ".join(map(str, [*x.kmaps, *x.indices_dict])) or "none",
        }
    return facts


def same_indices(first: Array, second: Array) -> bool:
    if first is second:
        return True
    if is_tensor(first) != is_tensor(second):
        first, second = (a.numpy(force=True) if is_tensor(a) else a for a in (first, second))
    return first.shape == second.shape and bool((first == second).all())
