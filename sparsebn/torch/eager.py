"""The eager route: straight to the core."""

from typing import Any, NamedTuple

from torch import Tensor

from sparsebn import core
from sparsebn.backends.interface import Activation, Reserve
from sparsebn.core.arguments import pytorch_update
from sparsebn.torch.distributed import Peers


class Call(NamedTuple):
    """The arguments that have no gradient."""

    running_mean: Tensor | None
    running_var: Tensor | None
    training: bool
    momentum: float
    eps: float
    activation: Activation | None
    steps: Tensor | None = None
    """The batches so far, for a plain average in place of `momentum`."""
    peers: Peers | None = None

    @property
    def batch_weight(self) -> float:
        return self.momentum if self.steps is None else 1 / (int(self.steps) + 1)


def forward(
    x: Tensor, weight: Any, bias: Any, residual: Any, call: Call
) -> tuple[Any, Any, Reserve]:
    mean, variance, training, momentum, eps, activation, steps, peers = call
    update = pytorch_update(momentum if steps is None else call.batch_weight) if training else None
    parameters, row_major = (mean, variance, weight, bias), not is_channels_last(x)
    return core.forward(x, 1, parameters, eps, update, activation, residual, None, peers, row_major)


def is_channels_last(x: Tensor) -> bool:
    """The only case in which PyTorch's output is not row-major, which callers count on."""
    return x.dim() > 3 and not x.is_contiguous() and x.movedim(1, -1).is_contiguous()
