"""The layers."""

from abc import ABCMeta
from itertools import chain
from typing import Any

import torch
from torch import nn

from sparsebn.torch.base import Layer
from sparsebn.torch.distributed import Peers, peers_in
from sparsebn.torch.spconv import expect_sequences
from sparsebn.torch_internals import AnyRank


class BatchNorm(Layer, nn.BatchNorm1d):
    """`nn.BatchNorm1d`, faster and exact, for tensors and sparse containers.

    It takes [N, C] or [N, C, L] input, and is called as `layer(input, residual=None,
    activation=None)`. Its running statistics stay float32 under `.half()`.

    Parameters
    ----------
    num_features : int
        The number of channels.
    eps : float
        Added to the variance.
    momentum : float or None
        The weight of each new batch in the running statistics. None gives their plain average.
    affine : bool
        Whether the layer learns a `weight` and a `bias`.
    track_running_stats : bool
        If False, the layer uses each batch's own statistics in eval mode too.
    device, dtype : optional
        Those of the parameters.
    bias : bool
        Whether an affine layer has a `bias`, in versions of PyTorch that offer the choice.

    Examples
    --------
    >>> x = torch.randn(100, 16)
    >>> BatchNorm(16)(x, residual=x, activation="relu").shape
    torch.Size([100, 16])
    """

    stock = nn.BatchNorm1d


class BatchNorm2d(Layer, nn.BatchNorm2d):
    """`nn.BatchNorm2d`, for [N, C, H, W] input in either memory format.

    It is called as `BatchNorm` is. On a GPU it runs PyTorch's own operator.

    Parameters
    ----------
    num_features, eps, momentum, affine, track_running_stats, device, dtype, bias
        As for `BatchNorm`.

    Examples
    --------
    >>> BatchNorm2d(8)(torch.randn(2, 8, 5, 5), activation="silu").shape
    torch.Size([2, 8, 5, 5])
    """

    stock, on_gpus = nn.BatchNorm2d, False


class BatchNorm3d(Layer, nn.BatchNorm3d):
    """`nn.BatchNorm3d`, for [N, C, D, H, W] input in either memory format.

    It is called as `BatchNorm` is. On a GPU it runs PyTorch's own operator.

    Parameters
    ----------
    num_features, eps, momentum, affine, track_running_stats, device, dtype, bias
        As for `BatchNorm`.

    Examples
    --------
    >>> BatchNorm3d(8)(torch.randn(2, 8, 3, 5, 5), activation=nn.LeakyReLU(0.2)).shape
    torch.Size([2, 8, 3, 5, 5])
    """

    stock, on_gpus = nn.BatchNorm3d, False


class Synchronized(Layer):
    """The base of the synchronized layers, each of which is also one of PyTorch's classes."""

    synchronized = True
    process_group: Any

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._moved({})

    def _peers(self) -> Peers | None:
        return peers_in(self.process_group) if self.training else None

    def _moved(self, buffers: dict[str, Any]) -> None:
        super()._moved(buffers)
        if type(self) in (SyncBatchNorm, DeviceSyncBatchNorm):
            on_cpu = all(tensor.is_cpu for tensor in chain(self.parameters(), self.buffers()))
            self.__class__ = SyncBatchNorm if on_cpu else DeviceSyncBatchNorm


class SyncBatchNorm(
    AnyRank, Synchronized, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, metaclass=ABCMeta
):
    """Batch norm over the rows of all processes, on CPUs or GPUs.

    It is called as `BatchNorm` is, on input of any rank from 2 up. In eval mode, or with no process
    group, it is the plain layer.

    On a GPU it is an instance of `nn.SyncBatchNorm`. DistributedDataParallel refuses that class on
    a CPU, so there it is an instance of `nn.BatchNorm1d`, `nn.BatchNorm2d` and `nn.BatchNorm3d`.

    Parameters
    ----------
    num_features, eps, momentum, affine, track_running_stats
        As for `BatchNorm`.
    process_group : ProcessGroup, optional
        The processes that share their statistics. By default, all of them.
    device, dtype : optional
        Those of the parameters.
    **options
        Any further keywords of PyTorch's layers, such as `bias`.

    Examples
    --------
    >>> SyncBatchNorm(16)(torch.randn(100, 16), activation="relu").shape
    torch.Size([100, 16])
    """

    stock = nn.SyncBatchNorm

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **options
        )
        self.process_group = process_group
        expect_sequences()

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        """Every synchronized layer counts as one, whichever class it was converted from."""
        return (cls is SyncBatchNorm and issubclass(other, Synchronized)) or NotImplemented


class DeviceSyncBatchNorm(Synchronized, nn.SyncBatchNorm):
    stock = nn.SyncBatchNorm


class SyncBatchNorm1d(Synchronized, nn.BatchNorm1d):
    stock = nn.BatchNorm1d


class SyncBatchNorm2d(Synchronized, nn.BatchNorm2d):
    stock = nn.BatchNorm2d


class SyncBatchNorm3d(Synchronized, nn.BatchNorm3d):
    stock = nn.BatchNorm3d
