"""The eager route: straight to the core."""

from typing import Any

from torch import Tensor

from sparsebn import core
from sparsebn.backends.interface import Activation, Parameters, Reserve
from sparsebn.core.arguments import PYTORCH, pytorch_update
from sparsebn.torch.distributed import Peers

Settings = tuple[bool, float, float, Activation | None, Peers | None]
"""(training, momentum, eps, activation, peers). A named tuple would slow a small call by 5%."""


def forward(
    x: Tensor,
    parameters: Parameters,
    residual: Any,
    settings: Settings,
    steps: Tensor | None = None,
) -> tuple[Any, Any, Reserve]:
    training, momentum, eps, activation, peers = settings
    update = pytorch_update(momentum) if training else None
    row_major = x.is_contiguous() or not is_channels_last(x)
    return core.forward(
        x, 1, parameters, eps, update, activation, residual, None, peers, row_major, PYTORCH, steps
    )


def is_channels_last(x: Tensor) -> bool:
    """The only case in which PyTorch's output is not row-major, which callers count on."""
    return x.dim() > 3 and not x.is_contiguous() and x.movedim(1, -1).is_contiguous()
