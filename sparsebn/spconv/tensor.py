"""spconv's sparse tensor."""

from collections.abc import Hashable, Iterable
from math import prod
from operator import index
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from sparsebn.conv.kernel_map import Indices, KernelMap
from sparsebn.conv.pairing import sorted_sites


class SparseConvTensor:
    """Features on some of the sites of a batch of grids.

    Model code assigns to the attributes and edits `indices` in place, so that they may disagree for
    a while. They are checked whenever a convolution or `dense` reads them.

    Parameters
    ----------
    features : Tensor of shape [rows, channels]
    indices : int32 or int64 Tensor of shape [rows, 1 + axes]
        For each row, its place in the batch and then its site in the grid.
    spatial_shape : sequence of int
        The size of the grid.
    batch_size : int
    indice_dict : dict, optional
        The kernel maps that earlier layers built, by their `indice_key`.
    grid, voxel_num, benchmark, permanent_thrust_allocator, enable_timer, force_algo
        Accepted as in spconv. They have no effect on a CPU.

    Examples
    --------
    >>> SparseConvTensor(torch.ones(1, 4), torch.tensor([[0, 2, 3]]), [8, 8], batch_size=1)
    SparseConvTensor[shape=torch.Size([1, 4])]
    """

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Iterable[int],
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, Any] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: object = None,
    ) -> None:
        self.features = _checked_matrix(features, "features", "[rows, channels]")
        self.indices = _checked_matrix(indices, "indices", "[rows, 1 + axes]")
        self.batch_size, *self.spatial_shape = _checked_shape(batch_size, spatial_shape, indices)
        if not isinstance(indice_dict, dict | None):
            raise TypeError(f"indice_dict must be a dict, not {type(indice_dict).__name__}")
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.benchmark = grid, voxel_num, benchmark

    @classmethod
    def from_dense(cls, x: Tensor) -> Self:
        """The sites of a channels-last tensor at which any channel is not zero.

        Parameters
        ----------
        x : Tensor of shape [batch, *grid, channels]

        Returns
        -------
        SparseConvTensor

        Examples
        --------
        >>> SparseConvTensor.from_dense(torch.tensor([[[0.0], [7.0]]])).indices.tolist()
        [[0, 1]]
        """
        if not isinstance(x, Tensor) or x.ndim < 3:
            raise ValueError("x must be a tensor of shape [batch, *grid, channels]")
        present = (x != 0).any(dim=-1)
        return cls(x[present], present.nonzero().int(), x.shape[1:-1], len(x))

    @property
    def spatial_size(self) -> int:
        """The number of sites in one grid."""
        return prod(self.spatial_shape)

    def replace_feature(self, feature: Tensor) -> Self:
        """A tensor with other features, which shares these indices and kernel maps.

        Parameters
        ----------
        feature : Tensor of shape [rows, channels]

        Returns
        -------
        SparseConvTensor

        Examples
        --------
        >>> x = SparseConvTensor.from_dense(torch.ones(1, 3, 1))
        >>> x.replace_feature(torch.zeros(3, 16)).indices is x.indices
        True
        """
        other = self.shadow_copy()
        other.features = _checked_matrix(feature, "feature", "[rows, channels]")
        other.spatial_shape = list(self.spatial_shape)
        return other

    def shadow_copy(self) -> Self:
        """A new tensor with the same attributes.

        Returns
        -------
        SparseConvTensor

        Examples
        --------
        >>> x = SparseConvTensor.from_dense(torch.ones(1, 3, 1))
        >>> x.shadow_copy().features is x.features
        True
        """
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__)
        return other

    def find_indice_pair(self, key: Hashable | None) -> KernelMap | None:
        """The kernel map that a layer stored.

        Parameters
        ----------
        key : hashable or None
            The layer's `indice_key`.

        Returns
        -------
        KernelMap or None

        Examples
        --------
        >>> SparseConvTensor.from_dense(torch.ones(1, 3, 1)).find_indice_pair("down") is None
        True
        """
        return self.indice_dict.get(key)

    def dense(self, channels_first: bool = True) -> Tensor:
        """The whole grid, with zeros at the empty sites. Gradients flow through it.

        Parameters
        ----------
        channels_first : bool

        Returns
        -------
        Tensor
            Of shape [batch, channels, *grid], or else [batch, *grid, channels].

        Examples
        --------
        >>> SparseConvTensor(torch.ones(1, 1), torch.tensor([[0, 2]]), [4], 1).dense()
        tensor([[[0., 0., 1., 0.]]])
        """
        indices, (batch_size, *grid) = sites_of(self)
        sorted_sites(indices, (batch_size, *grid), repeats=False)
        channels = self.features.shape[1]
        sites = tuple(torch.from_numpy(indices.astype(np.int64)))
        if not channels_first:
            return self.features.new_zeros(batch_size, *grid, channels).index_put_(
                sites, self.features
            )
        dense = self.features.new_zeros(batch_size, channels, *grid)
        dense[sites[0], :, *sites[1:]] = self.features
        return dense

    def __add__(self, other: "SparseConvTensor | Tensor") -> Self:
        return self.replace_feature(self.features + features_beside(self, other, "the other term"))

    __radd__ = __add__

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self.features.shape}]"


def sites_of(x: SparseConvTensor) -> tuple[Indices, tuple[int, ...]]:
    """The indices as [1 + axes, rows], and the batch size followed by the grid's shape."""
    indices = _checked_matrix(x.indices, "indices", "[rows, 1 + axes]")
    check_on_cpu(features=x.features, indices=indices)
    if len(indices) != len(x.features):
        raise ValueError(f"features has {len(x.features)} rows, but indices has {len(indices)}")
    return indices.numpy().T, _checked_shape(x.batch_size, x.spatial_shape, indices)


def features_beside(x: SparseConvTensor, other: Any, role: str) -> Any:
    """What to add to the features of `x`, row by row."""
    if not isinstance(other, SparseConvTensor):
        return other
    if other.indices is not x.indices and not torch.equal(other.indices, x.indices):
        raise ValueError(f"{role} is on other sites, or has them in another order")
    return other.features


def check_sparse(x: Any, role: str) -> None:
    if not isinstance(x, SparseConvTensor):
        kind = f"{type(x).__module__}.{type(x).__name__}"
        raise TypeError(f"{role} must be a sparsebn.spconv.SparseConvTensor, not {kind}")


def check_on_cpu(**tensors: Tensor | None) -> None:
    for role, tensor in tensors.items():
        if tensor is not None and not tensor.is_cpu:
            raise ValueError(
                f"sparsebn.spconv runs on the CPU, but {role} is on {tensor.device}: on a GPU, "
                "import spconv.pytorch itself and call sparsebn.torch.convert(model)"
            )


def _checked_matrix(tensor: Any, role: str, shape: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{role} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{role} has the layout {tensor.layout}, but must be a dense tensor")
    if tensor.ndim != 2:
        raise ValueError(f"{role} has shape {tuple(tensor.shape)}, but must be {shape}")
    return tensor


def _checked_shape(batch_size: Any, spatial_shape: Any, indices: Tensor) -> tuple[int, ...]:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices must be int32 or int64, not {indices.dtype}: use indices.int()")
    axes = indices.shape[1] - 1
    try:
        shape = index(batch_size), *map(int, spatial_shape)
    except (TypeError, ValueError, OverflowError):
        shape = ()
    if axes < 1 or len(shape) != 1 + axes or not all(0 <= size < 2**62 for size in shape):
        raise ValueError(
            f"batch_size is {batch_size!r} and spatial_shape is {spatial_shape!r}, but indices of "
            f"shape {tuple(indices.shape)} need a count of clouds and {axes} sizes"
        )
    return shape
