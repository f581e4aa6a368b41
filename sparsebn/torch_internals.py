"""Every private name of PyTorch that sparsebn uses. Check these first on a new PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo  # The public one imports the whole compiler.
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm

BatchNormBase = _BatchNorm
synchronized_batch_norm: Any = SyncBatchNorm.apply
outside_the_graph: Callable[[Callable[..., Any]], Callable[..., Any]] = _disable_dynamo
dispatch_modes = torch._C._len_torch_dispatch_stack

_is_tracing = torch._C._is_tracing
_transforms_are_active = torch._C._are_functorch_transforms_active
_forward_ad = torch.autograd.forward_ad
_functorch = torch._C._functorch


def is_exporting() -> bool:
    """In PyTorch 2.11, the public function of this name is true under torch.compile too."""
    return torch.compiler._is_exporting_flag


def is_transformed() -> bool:
    """Whether tracing, vmap or forward-mode AD needs operators that it has rules for."""
    return _is_tracing() or _transforms_are_active() or _forward_ad._current_level >= 0


def is_batched(gradient: torch.Tensor) -> bool:
    """Whether one gradient stands for many, as in `jacobian(vectorize=True)`."""
    return _functorch.is_legacy_batchedtensor(gradient) or _transforms_are_active()


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without its Python wrapper, which is there for vmap."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
