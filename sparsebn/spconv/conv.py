"""The convolution layers."""

from collections import deque
from collections.abc import Hashable
from enum import Enum
from math import prod, sqrt
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from sparsebn import core
from sparsebn.conv.finishing import Finish
from sparsebn.conv.geometry import Geometry, PerAxis, per_axis
from sparsebn.conv.kernel_map import Indices, KernelMap, map_for, routes_of
from sparsebn.conv.pairing import Routes
from sparsebn.core.arguments import checked_count, checked_flag
from sparsebn.dtypes import dtype_name, precision_of
from sparsebn.spconv.autograd import convolve, convolve_untracked, finish_of
from sparsebn.spconv.modules import SparseModule
from sparsebn.spconv.tensor import (
    SparseConvTensor,
    check_on_cpu,
    check_sparse,
    features_beside,
    sites_of,
)
from sparsebn.torch.fusion import is_plain_norm, plain_activation
from sparsebn.torch_internals import has_global_hooks, is_called_plainly

_VOXEL_COUNT = "max_num_voxels_during_training"

_geometries: dict[str, Geometry] = {}


class ConvAlgo(Enum):
    """spconv's choice of GPU algorithm. Layers accept any, and compute in the same way.

    Examples
    --------
    >>> SubMConv3d(4, 16, 3, algo=ConvAlgo.MaskImplicitGemm).algo.name
    'MaskImplicitGemm'
    """

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


class SparseConvolution(SparseModule):
    """The base of all the convolution layers, for a grid with any number of axes.

    Parameters
    ----------
    ndim : int
        The number of axes in the grid.
    in_channels, out_channels : int
    kernel_size, stride, padding, dilation : int or sequence of int
        One number, or one for each axis. A submanifold layer ignores `stride` and `padding`.
    groups, output_padding, transposed
        Only their defaults are supported.
    bias : bool
    subm : bool
        Whether the output keeps the input's sites.
    inverse : bool
        Whether the layer leads back to the input sites of the layer with the same `indice_key`.
    indice_key : str, optional
        The name under which the kernel map travels with the tensor, for later layers to reuse.
    record_voxel_count : bool
        Keep the largest number of output rows in the buffer `max_num_voxels_during_training`.
    algo, fp32_accum, large_kernel_fast_algo, name
        Accepted as in spconv. 16-bit values are always summed in float32.
    device, dtype
        Of the parameters.

    Attributes
    ----------
    weight : Parameter of shape [out_channels, *kernel_size, in_channels]
    bias : Parameter of shape [out_channels], or None

    Examples
    --------
    >>> layer = SparseConvolution(1, 2, 8, kernel_size=3, subm=True)
    >>> layer(SparseConvTensor.from_dense(torch.ones(1, 5, 2)))
    SparseConvTensor[shape=torch.Size([5, 8])]
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: object = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(name)
        self.ndim = checked_count(ndim, "ndim")
        self.in_channels = checked_count(in_channels, "in_channels")
        self.out_channels = checked_count(out_channels, "out_channels")
        self.kernel_size = list(per_axis(kernel_size, "kernel_size", ndim, 1))
        self.stride = list(per_axis(stride, "stride", ndim, 1))
        self.padding = list(per_axis(padding, "padding", ndim, 0))
        self.dilation = list(per_axis(dilation, "dilation", ndim, 1))
        self.output_padding = list(per_axis(output_padding, "output_padding", ndim, 0))
        self.groups = checked_count(groups, "groups")
        self.transposed = checked_flag(transposed, "transposed")
        if self.groups != 1 or self.transposed or any(self.output_padding):
            raise ValueError("groups, transposed and output_padding must keep their defaults")
        if not isinstance(indice_key, Hashable):
            raise TypeError(f"indice_key must be a str, not {type(indice_key).__name__}")
        self.subm, self.inverse = checked_flag(subm, "subm"), checked_flag(inverse, "inverse")
        self.record_voxel_count = checked_flag(record_voxel_count, "record_voxel_count")
        self.indice_key, self.fp32_accum = indice_key, fp32_accum
        self.algo = ConvAlgo.Native if algo is None else algo
        self.conv1x1 = prod(self.kernel_size) == 1 and (subm or prod(self.stride) == 1)
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError(f"padding is {padding}, but must be 0 for a kernel and stride of 1")

        if record_voxel_count and not subm and not inverse:
            self.register_buffer(_VOXEL_COUNT, torch.zeros(1, dtype=torch.int32, device=device))
            self.register_load_state_dict_pre_hook(_count_from_zero)  # type: ignore[no-untyped-call]
        self.weight_shape = [self.out_channels, *self.kernel_size, self.in_channels]
        self.weight = nn.Parameter(torch.empty(self.weight_shape, device=device, dtype=dtype))
        offset = nn.Parameter(self.weight.new_empty(self.out_channels))
        self.register_parameter("bias", offset if checked_flag(bias, "bias") else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters as spconv does: the same seed gives the same numbers.

        Examples
        --------
        >>> layer = SubMConv2d(4, 8, 3)
        >>> layer.reset_parameters()
        >>> bool(layer.weight.abs().max() <= 1 / 6)
        True
        """
        nn.init.kaiming_uniform_(self.weight, a=sqrt(5))
        if self.bias is not None:
            bound = 1 / sqrt(self.in_channels * prod(self.kernel_size))
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        """Convolve a tensor.

        Parameters
        ----------
        input : SparseConvTensor
        add_input : SparseConvTensor, optional
            A tensor on the output's sites, which is added to it.

        Returns
        -------
        SparseConvTensor
            In the input's dtype, or in autocast's.

        Examples
        --------
        >>> x = SparseConvTensor.from_dense(torch.ones(1, 4, 4, 2))
        >>> SparseConv2d(2, 8, kernel_size=2, stride=2)(x).spatial_shape
        [2, 2]
        """
        if torch.compiler.is_compiling():  # The number of output rows depends on the data.
            return torch.compiler.disable(self._convolve)(input, add_input)  # type: ignore[no-any-return]
        return self._convolve(input, add_input)

    def extra_repr(self) -> str:
        shown = "kernel_size", "stride", "padding", "dilation", "indice_key"
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"

    def _run_before(self, x: SparseConvTensor, following: deque[nn.Module]) -> Any:
        watched = not is_called_plainly(self) or has_global_hooks() or torch.compiler.is_compiling()
        if (
            watched
            or torch.is_grad_enabled()
            or type(self).forward is not SparseConvolution.forward
        ):
            return self(x)
        return self._convolve(x, None, following)

    def _convolve(
        self,
        x: SparseConvTensor,
        addend: SparseConvTensor | None,
        following: deque[nn.Module] | None = None,
    ) -> SparseConvTensor:
        check_sparse(x, "input")
        indices, shape = sites_of(x)
        if len(shape) != 1 + self.ndim or x.features.shape[1] != self.in_channels:
            raise ValueError(
                f"input has {len(shape) - 1} axes and {x.features.shape[1]} channels, "
                f"but the layer takes {self.ndim} and {self.in_channels}"
            )
        dtype = x.features.dtype
        summed = dtype_name(precision_of(dtype, "features").statistics)
        taps, bias = self._operands(getattr(torch, summed))
        y = x.shadow_copy()
        routes = self._move(y, indices, shape)
        if following:
            finish = _absorb(following, taps, bias)
            features = convolve_untracked(routes, x.features, taps, finish)
        else:
            features = convolve(routes, x.features, taps, bias)
        if torch.is_autocast_enabled("cpu") and dtype != torch.float64:
            dtype = torch.get_autocast_dtype("cpu")
        if addend is not None:
            check_sparse(addend, "add_input")
            if addend.features.shape != features.shape:
                raise ValueError(
                    f"add_input has features of shape {tuple(addend.features.shape)}, "
                    f"but the output has {tuple(features.shape)}"
                )
            features = features + features_beside(y, addend, "add_input")
        return y.replace_feature(features if features.dtype is dtype else features.to(dtype))

    def _operands(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The weight as [taps, in_channels, out_channels], and the bias."""
        weight, bias = self.weight, self.bias
        check_on_cpu(weight=weight, bias=bias)
        shape = self.out_channels, *self.kernel_size, self.in_channels
        if weight.shape != shape:
            raise ValueError(f"weight has shape {tuple(weight.shape)}, but must be {shape}")
        if bias is not None and bias.shape != shape[:1]:
            raise ValueError(f"bias has shape {tuple(bias.shape)}, but must be {shape[:1]}")
        if self.conv1x1:  # spconv reads this one without transposing it, so checkpoints rely on it.
            return weight.to(dtype).reshape(1, self.in_channels, self.out_channels), bias
        return weight.to(dtype).reshape(shape[0], -1, shape[-1]).permute(1, 2, 0), bias

    def _move(self, y: SparseConvTensor, indices: Indices, shape: tuple[int, ...]) -> Routes:
        """Move `y` from the input's sites to the output's, and give the routes between them."""
        if self.conv1x1:
            return Routes.pointwise(indices.shape[1])
        y.indice_dict = dict(y.indice_dict)  # Two branches from one tensor may use the same key.
        if self.inverse:
            kmap = self._map_to_invert(y.indice_dict.get(self.indice_key), indices, shape)
            y.indices, y.spatial_shape = _as_rows(kmap.input_indices), list(kmap.shape[1:])
            return routes_of(kmap).reversed()

        geometry = self._geometry()
        geometry.check_output(shape)
        cache = y.indice_dict, "indice_dict", self.indice_key
        kmap = map_for(indices, shape, geometry, *cache, torch.get_num_threads(), repeats=False)
        if not self.subm:
            y.indices = _as_rows(kmap.output_indices)
            y.spatial_shape = list(geometry.output_shape(shape)[1:])
            if self.record_voxel_count:
                self.get_buffer(_VOXEL_COUNT).clamp_(min=len(y.indices))
        return routes_of(kmap)

    def _geometry(self) -> Geometry:
        stride = 1 if self.subm else self.stride
        settings = self.ndim, self.kernel_size, stride, self.padding, self.dilation, self.subm
        if (spelling := repr(settings)) not in _geometries:  # They are lists, and may be edited.
            _geometries[spelling] = Geometry.checked(*settings)
        return _geometries[spelling]

    def _map_to_invert(self, kmap: Any, indices: Indices, shape: tuple[int, ...]) -> KernelMap:
        entry = f"indice_dict[{self.indice_key!r}]"
        if not isinstance(kmap, KernelMap) or kmap.geometry.submanifold:
            raise ValueError(
                f"{entry} holds no strided map: an inverse convolution needs the indice_key of a "
                "SparseConv2d or SparseConv3d that the tensor has passed through"
            )
        if list(kmap.geometry.kernel) != self.kernel_size:
            raise ValueError(
                f"{entry} was built for a kernel of size {kmap.geometry.kernel}, "
                f"not {tuple(self.kernel_size)}"
            )
        same_grid = shape == kmap.geometry.output_shape(kmap.shape)
        if not same_grid or not np.array_equal(indices, kmap.output_indices):
            raise ValueError(
                f"{entry} leads to other rows than the input's, so it cannot lead back"
            )
        return kmap


def _absorb(following: deque[nn.Module], taps: Tensor, bias: Tensor | None) -> Finish:
    """Take a norm in eval mode and an activation from the front, as far as they are there."""
    finish = finish_of(taps, bias)
    norm: Any = following[0]
    if type(norm) is nn.Identity and is_called_plainly(norm):  # Where `fold` has been.
        following.popleft()
    elif isinstance(norm, nn.BatchNorm1d) and is_plain_norm(norm, stock=True):
        parameters = norm.running_mean, norm.running_var, norm.weight, norm.bias
        if norm.training or parameters[0] is None:
            return finish
        no_rows = taps.new_empty(0, taps.shape[2])
        table = core.forward(no_rows, -1, parameters, norm.eps, None)[2].table
        if (normalized := finish.with_norm(np.asarray(table))) is None:
            return finish
        finish = normalized
        following.popleft()
    if following and (activation := plain_activation(following[0])):
        following.popleft()
        return finish._replace(activation=activation)
    return finish


def _count_from_zero(_layer: nn.Module, state_dict: Any, prefix: str, *_: Any) -> None:
    """A checkpoint may be from before the counting of voxels was turned on."""
    state_dict.setdefault(prefix + _VOXEL_COUNT, torch.zeros(1, dtype=torch.int32))


def _as_rows(indices: Indices) -> Tensor:
    """A copy, since model code edits a tensor's indices in place."""
    return torch.tensor(indices.T).contiguous()


class _Forward(SparseConvolution):
    _axes: ClassVar[int]
    _submanifold: ClassVar[bool]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: object = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = self._axes, in_channels, out_channels, kernel_size, stride, padding, dilation
        super().__init__(
            *sizes,
            groups,
            bias,
            self._submanifold,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _Inverse(SparseConvolution):
    _axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: str,
        bias: bool = True,
        algo: object = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = self._axes, in_channels, out_channels, kernel_size
        super().__init__(
            *sizes,
            bias=bias,
            inverse=True,
            indice_key=indice_key,
            algo=algo,
            fp32_accum=fp32_accum,
            name=name,
        )


class SubMConv2d(_Forward):
    """A submanifold convolution over two axes: the output has the input's sites, in their order.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, dilation, groups, bias, indice_key
        As in `SparseConvolution`.
    stride, padding, record_voxel_count, algo, fp32_accum, large_kernel_fast_algo, name
        Accepted as in spconv, with no effect.

    Examples
    --------
    >>> x = SparseConvTensor.from_dense(torch.eye(4).reshape(1, 4, 4, 1))
    >>> SubMConv2d(1, 8, 3)(x).indices is x.indices
    True
    """

    _axes, _submanifold = 2, True


class SubMConv3d(_Forward):
    """A submanifold convolution over three axes: the output has the input's sites, in their order.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, dilation, groups, bias, indice_key
        As in `SparseConvolution`.
    stride, padding, record_voxel_count, algo, fp32_accum, large_kernel_fast_algo, name
        Accepted as in spconv, with no effect.

    Examples
    --------
    >>> x = SparseConvTensor.from_dense(torch.ones(1, 2, 2, 2, 4))
    >>> list(SubMConv3d(4, 16, 3, indice_key="fine")(x).indice_dict)
    ['fine']
    """

    _axes, _submanifold = 3, True


class SparseConv2d(_Forward):
    """A convolution over two axes, whose output has every site that a tap reaches, in order.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, indice_key
        As in `SparseConvolution`.
    record_voxel_count : bool
        Keep the largest number of output rows in a buffer.
    algo, fp32_accum, large_kernel_fast_algo, name
        Accepted as in spconv, with no effect on a CPU.

    Examples
    --------
    >>> x = SparseConvTensor.from_dense(torch.eye(4).reshape(1, 4, 4, 1))
    >>> SparseConv2d(1, 8, 2, stride=2)(x).indices.tolist()
    [[0, 0, 0], [0, 1, 1]]
    """

    _axes, _submanifold = 2, False


class SparseConv3d(_Forward):
    """A convolution over three axes, whose output has every site that a tap reaches, in order.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, indice_key
        As in `SparseConvolution`.
    record_voxel_count : bool
        Keep the largest number of output rows in a buffer.
    algo, fp32_accum, large_kernel_fast_algo, name
        Accepted as in spconv, with no effect on a CPU.

    Examples
    --------
    >>> x = SparseConvTensor.from_dense(torch.ones(1, 4, 4, 4, 1))
    >>> SparseConv3d(1, 8, 3, stride=2, padding=1)(x).spatial_shape
    [2, 2, 2]
    """

    _axes, _submanifold = 3, False


class SparseInverseConv2d(_Inverse):
    """Leads back to the input sites of the `SparseConv2d` with the same key and kernel size.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, indice_key, bias
        As in `SparseConvolution`.
    algo, fp32_accum, large_kernel_fast_algo, name
        Accepted as in spconv, with no effect on a CPU.

    Examples
    --------
    >>> x = SparseConvTensor.from_dense(torch.eye(4).reshape(1, 4, 4, 1))
    >>> coarse = SparseConv2d(1, 8, 2, stride=2, indice_key="down")(x)
    >>> torch.equal(SparseInverseConv2d(8, 1, 2, "down")(coarse).indices, x.indices)
    True
    """

    _axes = 2


class SparseInverseConv3d(_Inverse):
    """Leads back to the input sites of the `SparseConv3d` with the same key and kernel size.

    Parameters
    ----------
    in_channels, out_channels, kernel_size, indice_key, bias
        As in `SparseConvolution`.
    algo, fp32_accum, large_kernel_fast_algo, name
        Accepted as in spconv, with no effect on a CPU.

    Examples
    --------
    >>> x = SparseConvTensor.from_dense(torch.ones(1, 4, 4, 4, 1))
    >>> coarse = SparseConv3d(1, 8, 2, stride=2, indice_key="down")(x)
    >>> SparseInverseConv3d(8, 1, 2, "down")(coarse).spatial_shape
    [4, 4, 4]
    """

    _axes = 3
