"""The eager route: straight to the core."""

from typing import Any

import torch
from torch import Tensor

from sparsebn import core
from sparsebn.backends.interface import Activation, Parameters, Reserve
from sparsebn.core.arguments import PYTORCH, pytorch_update
from sparsebn.torch.distributed import Peers

Settings = tuple[bool, float, float, Activation | None, Peers | None]
"""(training, momentum, eps, activation, peers). A named tuple would slow a small call by 5%."""

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def forward(
    x: Tensor,
    parameters: Parameters,
    residual: Any,
    settings: Settings,
    steps: Tensor | None = None,
) -> tuple[Any, Any, Reserve]:
    training, momentum, eps, activation, peers = settings
    update = pytorch_update(momentum) if training else None
    row_major = not is_channels_last(x)
    out, reported = None, False  # Keywords would slow a small call.
    return core.forward(
        x, 1, parameters, eps, update, activation, residual, out,
        peers, row_major, PYTORCH, steps, reported,
    )  # fmt: skip


def is_channels_last(x: Tensor) -> bool:
    """The only case in which PyTorch's output is not row-major, which callers count on."""
    memory_format = _CHANNELS_LAST.get(x.dim())
    if memory_format is None or x.is_contiguous():
        return False
    return x.is_contiguous(memory_format=memory_format)
