"""Instance and group norm layers, in which each cloud of a batch has statistics of its own."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsebn import core
from sparsebn.coo import SparseCOO
from sparsebn.core.arguments import checked_count, checked_epsilon, checked_flag
from sparsebn.core.formulas import activate, per_cloud
from sparsebn.dtypes import precision_of
from sparsebn.torch.activations import ActivationLike, activation_from
from sparsebn.torch.containers import unwrap
from sparsebn.torch.functional import Input
from sparsebn.torch_internals import is_transformed, outside_the_graph


class GroupNorm(nn.Module):
    """Normalizes each group of channels of each cloud by the statistics of all its values.

    It has the state of `nn.GroupNorm`, and does the same in training and in eval mode.

    Parameters
    ----------
    num_groups : int
        Into how many runs of neighbouring channels to divide the channels.
    num_channels : int
        The number of channels.
    eps : float
        Added to the variance. It may be 0.
    affine : bool
        Whether the layer has a `weight` and a `bias`, with one number for each channel.

    Examples
    --------
    >>> GroupNorm(1, 2, eps=0, affine=False)(torch.tensor([[1.0, 3.0]]), torch.tensor([0]))
    tensor([[-1.,  1.]])
    """

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        super().__init__()
        self.num_groups = checked_count(num_groups, "num_groups")
        self.num_channels = checked_count(num_channels, "num_channels")
        if self.num_channels % self.num_groups:
            raise ValueError(f"num_groups is {num_groups}, but must divide {num_channels} channels")
        self.eps, self.affine = checked_epsilon(eps, "eps"), checked_flag(affine, "affine")
        self.weight = nn.Parameter(torch.ones(self.num_channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(self.num_channels)) if affine else None

    def forward(
        self, input: Input, batch: Tensor | None = None, *, activation: ActivationLike = None
    ) -> Input:
        """Normalize, and apply the activation in the same pass.

        Parameters
        ----------
        input : Tensor or container
            [N, C] features, or a sparse container whose first coordinate is each row's cloud.
        batch : Tensor, optional
            Each row's cloud, as N integers in any order. A plain tensor needs it.
        activation : str, tuple or nn.Module, optional
            As for `batch_norm`.

        Returns
        -------
        Tensor or container
            Of the same kind and dtype as `input`.

        Examples
        --------
        >>> x, batch = torch.tensor([[1.0], [9.0], [3.0]]), torch.tensor([0, 4, 0])
        >>> InstanceNorm(1, eps=0, affine=False)(x, batch, activation="relu").ravel()
        tensor([0., 0., 1.])
        """
        container, x, _ = unwrap(input)
        if batch is None:
            if container.sites is None:
                raise ValueError("batch must give each row's cloud, since the input does not")
            by_column = isinstance(input, Tensor | SparseCOO)
            batch = container.sites(input)[0] if by_column else container.sites(input)[:, 0]
        if x.dim() != 2 or x.shape[1] != self.num_channels:
            raise ValueError(f"input has shape {(*x.shape,)}, but must be [N, {self.num_channels}]")
        normalize = _outside_the_graph if torch.compiler.is_compiling() else _normalize
        return container.replace(input, normalize(self, x, batch, activation))  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"


class InstanceNorm(GroupNorm):
    """Normalizes each channel of each cloud by its own mean and variance.

    It keeps no running statistics, and is called as `GroupNorm` is.

    Parameters
    ----------
    num_features : int
        The number of channels.
    eps : float
        Added to the variance. It may be 0.
    affine : bool
        Whether the layer has a `weight` and a `bias`, with one number for each channel.

    Examples
    --------
    >>> InstanceNorm(8)(torch.randn(100, 8), torch.arange(100) // 50).shape
    torch.Size([100, 8])
    """

    def __init__(self, num_features: int, eps: float = 1e-5, affine: bool = True) -> None:
        channels = checked_count(num_features, "num_features")
        super().__init__(channels, channels, eps, affine)
        self.num_features = channels

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, affine={self.affine}"


def _normalize(layer: GroupNorm, x: Tensor, batch: Any, activation: Any) -> Any:
    precision_of(x.dtype, "input")
    clouds = core.checked_clouds(x.shape, batch, layer.num_groups, layer.eps)
    weight, bias, fused = layer.weight, layer.bias, activation_from(activation)
    if x.is_cpu and type(x) in (Tensor, nn.Parameter) and not is_transformed():
        return core.forward_per_cloud(x, clouds, weight, bias, fused)[0]
    z = per_cloud(x, clouds)
    z = z if weight is None else z * weight
    return activate(z if bias is None else z + bias, fused).to(x.dtype)


_outside_the_graph = outside_the_graph(_normalize)
