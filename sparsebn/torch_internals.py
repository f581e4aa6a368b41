"""Every private name of PyTorch that sparsebn uses. Check these first on a new PyTorch."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo  # The public one imports the whole compiler.
from torch.nn.modules import module as _module
from torch.nn.modules._functions import SyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm

Function = TypeVar("Function", bound=Callable[..., Any])

synchronized_batch_norm: Any = SyncBatchNorm.apply
outside_the_graph: Callable[[Callable[..., Any]], Callable[..., Any]] = _disable_dynamo
dispatch_modes = torch._C._len_torch_dispatch_stack
assert_on_device = torch._assert_async
traceable_assert: Callable[[bool, str], None] = torch._assert

is_tracing = torch._C._is_tracing
_transforms_are_active = torch._C._are_functorch_transforms_active
_forward_ad = torch.autograd.forward_ad
_functorch = torch._C._functorch


class BatchNormBase(_BatchNorm):
    """The base of PyTorch's batch norms, which hears when `.to()` or the like has moved it."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        buffers = dict(self._buffers)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._moved(buffers)
        return self

    def _moved(self, buffers: dict[str, Any]) -> None:
        """`buffers` are those from before the move."""


class AnyRank:
    """Lets a batch norm take input of any rank from 2 up."""

    _check_input_dim = nn.SyncBatchNorm._check_input_dim


def state_for(norm: _BatchNorm, x: Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
    """A norm's parameters and buffers by name, once it has accepted the rank of `x`."""
    norm._check_input_dim(x)
    return norm._parameters, norm._buffers


def children_of(sequence: nn.Module) -> dict[str, Any]:
    """Unlike `named_children()`, this lists a module each time that it occurs."""
    return sequence._modules


def is_called_plainly(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward`, and nothing else."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in module.__dict__
    )


def has_global_hooks() -> bool:
    return bool(_module._has_any_global_hook())


def stored_indices(sparse: Tensor) -> Tensor:
    """Those of a sparse COO tensor, coalesced or not."""
    return sparse._indices()


def stored_values(sparse: Tensor) -> Tensor:
    """The same for its values, which have no gradient."""
    return sparse._values()


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_exporting() -> bool:
    """In PyTorch 2.11, the public function of this name is true under torch.compile too."""
    return torch.compiler._is_exporting_flag


def is_transformed() -> bool:
    """Whether tracing, vmap or forward-mode AD needs operators that it has rules for."""
    return is_tracing() or _transforms_are_active() or _forward_ad._current_level >= 0


def is_batched(gradient: Tensor) -> bool:
    """Whether one gradient stands for many, as in `jacobian(vectorize=True)`."""
    return _functorch.is_legacy_batchedtensor(gradient) or _transforms_are_active()


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply`, with the Python wrappers around it and its backward taken off.

    They are there for vmap, and for a `vjp` in the backward's place.
    """
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
