"""The sparse tensor: one row of values for each column of indices."""

from collections.abc import Iterable, Sequence
from math import prod
from numbers import Real
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from sparsebn.backends import NUMPY, is_tensor
from sparsebn.backends.interface import Array
from sparsebn.coo import checks
from sparsebn.coo.casting import as_float64, as_numpy, cast_values
from sparsebn.coo.coalescing import add_runs, sorted_runs
from sparsebn.core.arguments import checked_flag
from sparsebn.dtypes import checked_dtype, dtype_name, is_numeric
from sparsebn.extras import require
from sparsebn.grid import VoxelGrid
from sparsebn.summaries import card, describe, storage_of

if TYPE_CHECKING:
    import paddle
    from scipy.sparse import sparray
    from spconv.pytorch import SparseConvTensor
    from torch import Tensor

MAX_DENSE_BYTES = 4 << 30

Sparse = TypeVar("Sparse", bound="SparseCOO")


class SparseCOO:
    """A sparse tensor: one row of values for each occupied site of a grid.

    Nothing is copied or sorted, and a repeated site is one more row. The arrays may be NumPy arrays
    or PyTorch tensors. On a GPU, the constructor waits once for the device, to check the indices.

    Parameters
    ----------
    indices : array_like
        [sparse_dim, nnz], int32 or int64. Column `i` is the site of row `i`.
    values : array_like
        [nnz, C].
    shape : sequence of int, optional
        The grid's shape, followed by C. Left out, the grid just holds the indices.
    kmaps : dict, optional
        The cache of kernel maps that were built for these indices.
    indices_dict : dict, optional
        Other libraries' rulebooks, which are only carried along.
    grid : VoxelGrid, optional
        Where the grid lies in the world.
    channel_names : iterable of str, optional
        One for each channel.

    Examples
    --------
    >>> SparseCOO([[0, 2], [1, 3]], np.ones((2, 5), np.float32))
    SparseCOO(shape=(3, 4, 5), nnz=2, dtype=float32)
    """

    __slots__ = ("_grid", "_indices", "_indices_dict", "_kmaps", "_names", "_shape", "_values")

    def __init__(
        self,
        indices: ArrayLike,
        values: ArrayLike,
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
        """The sites, [sparse_dim, nnz]."""
        return self._indices

    @property
    def values(self) -> Array:
        """The features, [nnz, C]."""
        return self._values

    @property
    def shape(self) -> tuple[int, ...]:
        """The grid's shape, followed by the number of channels."""
        return self._shape

    @property
    def nnz(self) -> int:
        """The number of rows."""
        return len(self._values)

    @property
    def dtype(self) -> Any:
        """That of the values."""
        return self._values.dtype

    @property
    def kmaps(self) -> dict[Any, Any]:
        """The cached kernel maps, by key."""
        return self._kmaps

    @property
    def indices_dict(self) -> dict[Any, Any]:
        """Other libraries' rulebooks."""
        return self._indices_dict

    @property
    def grid(self) -> VoxelGrid | None:
        """Where the grid lies in the world, if that is known."""
        return self._grid

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        """One name for each channel, if they have names."""
        return self._names

    def with_values(self, values: ArrayLike, *, keep_names: bool = True) -> Self:
        """Put new values on the same sites, in constant time.

        Parameters
        ----------
        values : array_like
            [nnz, C], with any number of channels.
        keep_names : bool
            Whether to keep the channel names, if the number of channels is the same.

        Returns
        -------
        SparseCOO
            It shares the indices, both dicts and the grid.

        Examples
        --------
        >>> x = SparseCOO([[2, 0, 2]], [[1.0], [5.0], [3.0]])
        >>> x.with_values(2 * x.values).indices is x.indices
        True
        """
        rows = checks.checked_values(values)
        other = on_sites_of(self, rows)
        if not checked_flag(keep_names, "keep_names"):
            other._names = None
        if rows.shape != self._values.shape:
            if len(rows) != self.nnz:
                raise ValueError(f"values has {len(rows)} rows, but there are {self.nnz} sites")
            other._shape, other._names = (*self._shape[:-1], rows.shape[1]), None
        return other

    def astype(self, dtype: DTypeLike) -> Self:
        """Cast the values. A ValueError names any channel that would overflow.

        Parameters
        ----------
        dtype : dtype
            A name such as "bfloat16", or a NumPy or PyTorch dtype.

        Returns
        -------
        SparseCOO

        Examples
        --------
        >>> x = SparseCOO([[2, 0, 2]], [[1.0], [5.0], [3.0]])
        >>> x.astype("float16").dtype
        dtype('float16')
        """
        if not is_numeric(name := checked_dtype(dtype)):
            raise TypeError(f"dtype is {name}, but must be one of numbers")
        return self.with_values(cast_values(self._values, name, self._names))

    def coalesce(self) -> Self:
        """Sort the sites, and add up the rows of any that are repeated.

        Returns
        -------
        SparseCOO
            With empty caches, or the tensor itself if there was nothing to do.

        Examples
        --------
        >>> x = SparseCOO([[2, 0, 2]], [[1.0], [5.0], [3.0]])
        >>> x.coalesce().values.ravel()
        array([5., 4.])
        """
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

    def to_dense(self, max_bytes: int = MAX_DENSE_BYTES) -> NDArray[Any]:
        """Fill an array of `shape`, with repeated sites added and zeros elsewhere.

        Parameters
        ----------
        max_bytes : int
            A larger array is refused. The default is 4 GiB.

        Returns
        -------
        ndarray

        Examples
        --------
        >>> x = SparseCOO([[2, 0, 2]], [[1.0], [5.0], [3.0]])
        >>> x.to_dense().ravel()
        array([5., 0., 4.])
        """
        if not isinstance(max_bytes, Real):
            raise TypeError(f"max_bytes is {max_bytes!r}, but must be a number")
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
        cls,
        coords: ArrayLike,
        values: ArrayLike,
        shape: Sequence[int] | None = None,
        **metadata: Any,
    ) -> Self:
        """Take one row of coordinates for each site, as most other libraries hold them.

        Parameters
        ----------
        coords : array_like
            [nnz, sparse_dim] integers.
        values, shape, **metadata
            As for the constructor.

        Returns
        -------
        SparseCOO

        Examples
        --------
        >>> SparseCOO.from_coords([[0, 4, 2]], [[1.0]]).shape
        (1, 5, 3, 1)
        """
        sites: Array = coords if is_tensor(coords) else NUMPY.adopt(coords, "coords")
        rows = len(checks.checked_values(values))
        if sites.ndim != 2 or len(sites) != rows:
            raise ValueError(
                f"coords has shape {tuple(sites.shape)}, but must be [{rows}, sparse_dim]"
            )
        checks.check_index_dtype(sites, "coords")
        return cls(sites.T, values, shape, **metadata)

    @classmethod
    def from_dense(cls, array: ArrayLike) -> Self:
        """Take the sites of a dense array at which any channel is not zero.

        Parameters
        ----------
        array : array_like
            With the channels last.

        Returns
        -------
        SparseCOO

        Examples
        --------
        >>> SparseCOO.from_dense([[0.0, 0.0], [0.0, 7.0]]).indices
        array([[1]])
        """
        array = np.asarray(NUMPY.adopt(array, "array"))
        if not is_numeric(array.dtype):
            raise TypeError(f"array must hold numbers, not {array.dtype}")
        if array.ndim < 2:
            raise ValueError(f"array has shape {array.shape}, but needs a grid and channels")
        sites = np.nonzero((array != 0).any(axis=-1))
        return cls(np.stack(sites), array[sites], array.shape)

    @classmethod
    def from_scipy(cls, array: "sparray") -> Self:
        """Convert a SciPy sparse array. The sites come out sorted.

        Parameters
        ----------
        array : scipy.sparse.sparray
            Its last axis is the channels.

        Returns
        -------
        SparseCOO

        Examples
        --------
        >>> x = SparseCOO([[2, 0, 2]], [[1.0], [5.0], [3.0]])
        >>> SparseCOO.from_scipy(x.to_scipy()).nnz
        2
        """
        from sparsebn.coo.conversions import scipy

        return cls(*scipy.unpack(array))

    def to_scipy(self) -> "sparray":
        """Convert to SciPy, which gets 16-bit floats as float32.

        Returns
        -------
        scipy.sparse.coo_array
            With one stored entry for each site and channel.

        Examples
        --------
        >>> x = SparseCOO([[2, 0, 2]], [[1.0], [5.0], [3.0]])
        >>> x.to_scipy().shape
        (3, 1)
        """
        from sparsebn.coo.conversions import scipy

        return scipy.pack(*self.on_host("to_scipy"), self._shape)

    @classmethod
    def from_torch(cls, tensor: "Tensor") -> Self:
        """Convert a PyTorch sparse COO tensor, keeping its row order.

        Parameters
        ----------
        tensor : torch.Tensor
            With one dense axis, for the channels.

        Returns
        -------
        SparseCOO
            Its arrays are NumPy views, unless they are on a GPU, bfloat16 or need a gradient.

        Examples
        --------
        >>> x = SparseCOO([[2, 0, 2]], [[1.0], [5.0], [3.0]])
        >>> SparseCOO.from_torch(x.to_torch()).nnz
        3
        """
        from sparsebn.coo.conversions import torch

        return cls(*torch.unpack(tensor))

    def to_torch(self) -> "Tensor":
        """Convert to a PyTorch sparse COO tensor, without coalescing it.

        Returns
        -------
        torch.Tensor

        Examples
        --------
        >>> x = SparseCOO([[2, 0, 2]], [[1.0], [5.0], [3.0]])
        >>> x.to_torch().is_sparse
        True
        """
        require("torch", "torch")
        from sparsebn.coo.conversions import torch

        return torch.pack(self._indices, self._values, self._shape)

    @classmethod
    def from_spconv(cls, tensor: "SparseConvTensor") -> Self:
        """Convert spconv's tensor. Its rulebooks ride along in `indices_dict`.

        Parameters
        ----------
        tensor : SparseConvTensor
            Its arrays are taken as `from_torch` takes them.

        Returns
        -------
        SparseCOO

        Examples
        --------
        >>> x = SparseCOO([[0], [1], [2]], np.float32([[1, 2]]))
        >>> SparseCOO.from_spconv(x.to_spconv()).shape
        (1, 2, 3, 2)
        """
        from sparsebn.coo.conversions import spconv

        return cls(*spconv.unpack(tensor), indices_dict=tensor.indice_dict)

    def to_spconv(self) -> "SparseConvTensor":
        """Convert to spconv's tensor. The first index is the batch.

        Returns
        -------
        spconv.pytorch.SparseConvTensor

        Examples
        --------
        >>> x = SparseCOO([[0], [1], [2]], np.float32([[1, 2]]))
        >>> x.to_spconv().spatial_shape
        [2, 3]
        """
        require("torch", "torch")
        from sparsebn.coo.conversions import spconv

        return spconv.pack(self._indices, self._values, self._shape, self._indices_dict)

    @classmethod
    def from_paddle(cls, tensor: "paddle.Tensor") -> Self:
        """Copy a Paddle sparse COO tensor, keeping its row order.

        Parameters
        ----------
        tensor : paddle.Tensor
            With one dense axis. One that needs a gradient is refused: see `sparsebn.paddle`.

        Returns
        -------
        SparseCOO

        Examples
        --------
        >>> x = SparseCOO([[2, 0, 2]], [[1.0], [5.0], [3.0]])
        >>> SparseCOO.from_paddle(x.to_paddle()).nnz
        3
        """
        from sparsebn.coo.conversions import paddle

        return cls(*paddle.unpack(tensor))

    def to_paddle(self) -> "paddle.Tensor":
        """Copy to a Paddle sparse COO tensor.

        Returns
        -------
        paddle.Tensor

        Examples
        --------
        >>> x = SparseCOO([[2, 0, 2]], [[1.0], [5.0], [3.0]])
        >>> x.to_paddle().is_sparse_coo()
        True
        """
        from sparsebn.coo.conversions import paddle

        return paddle.pack(*self.on_host("to_paddle"), self._shape)

    def _repr_html_(self) -> str:
        values = self._values
        if is_tensor(values):
            values = as_float64(values)
        columns = describe(values.T) if self.nnz else {}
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


def on_sites_of(x: Sparse, values: Array) -> Sparse:
    """`x.with_values`, for values that are known to be like its own."""
    other = object.__new__(type(x))
    other._values, other._shape, other._names = values, x._shape, x._names
    other._indices, other._grid = x._indices, x._grid
    other._kmaps, other._indices_dict = x._kmaps, x._indices_dict
    return other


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
