"""The layers."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sparsebn.core import activation_of
from sparsebn.torch import functional, spconv
from sparsebn.torch.distributed import Peers, peers_in
from sparsebn.torch.eager import Call

_RUNNING = ("running_mean", "running_var")


class Layer(_BatchNorm):
    """What both layers share. Its state is exactly PyTorch's, so a class swap converts a layer."""

    _ranks: ClassVar[range]

    def reset_running_stats(self) -> None:  # The constructor calls this too.
        super().reset_running_stats()
        self.widen_running_statistics()

    def forward(self, input: Any, residual: Any = None, activation: str | None = None) -> Any:
        """`activation(norm(input) + residual)` in one pass, in the input's container."""
        try:  # Module.__getattr__ would take a microsecond for each.
            weight, bias = self._parameters["weight"], self._parameters["bias"]
            mean, variance = self._buffers["running_mean"], self._buffers["running_var"]
        except KeyError:  # Pruned or parametrized.
            weight, bias = self.weight, self.bias
            mean, variance = self.running_mean, self.running_var
        steps = None
        if self.training:
            if self.track_running_stats:
                steps = self.num_batches_tracked
            else:
                mean = variance = None
        call = Call(
            mean,
            variance,
            self.training or mean is None,
            self.momentum or 0.0,
            self.eps,
            activation_of(activation),
            steps if self.momentum is None else None,
            self._peers(),
        )
        y = functional.run(input, weight, bias, residual, call, self._ranks)
        if steps is not None:
            steps.add_(1)
        return y

    def widen_running_statistics(self, originals: dict[str, Any] | None = None) -> None:
        """Make 16-bit running statistics float32, from the values they had before rounding."""
        for name in _RUNNING:
            buffer = self._buffers[name]
            if buffer is not None and buffer.itemsize < 4:
                source = buffer if originals is None else originals[name]
                self._buffers[name] = source.to(buffer.device, torch.float32)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        originals = dict(self._buffers)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.widen_running_statistics(originals)
        return self

    def _peers(self) -> Peers | None:
        return None


class BatchNorm(Layer, nn.BatchNorm1d):
    """`nn.BatchNorm1d`, faster and exact, for tensors and sparse containers.

    `momentum` weights the new batch. Running statistics stay float32 under `.half()`.
    """

    _ranks = range(2, 4)


class SyncBatchNorm(Layer):
    """Batch norm over the rows of all ranks, on CPUs or GPUs, for input of rank 2 to 5.

    In eval mode, or with no process group, it is the plain layer. It does not derive from
    `nn.SyncBatchNorm`, which DistributedDataParallel refuses on a CPU.
    """

    _ranks = range(2, 6)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **options
        )
        self.process_group = process_group

    def _peers(self) -> Peers | None:
        return peers_in(self.process_group) if self.training else None


def keep_synchronized(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    """See to it that `parent` calls any synchronized layer in `child`, rows or no rows."""
    if child is not None and spconv.skips_empty_tensors(parent):
        modules = child.modules()
        if any(isinstance(module, SyncBatchNorm) for module in modules):
            spconv.stop_skipping(parent)


nn.modules.module.register_module_module_registration_hook(keep_synchronized)
