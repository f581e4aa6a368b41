"""The compiled route: `torch.ops.sparsebn.batch_norm`, a pure operator with a gradient."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # The public one imports the whole compiler.

from sparsebn import core
from sparsebn.backends.graph import differentiable_backward
from sparsebn.backends.interface import TABLE_ROWS, Reserve
from sparsebn.dtypes import dtype_name, precision_of
from sparsebn.torch import eager
from sparsebn.torch.eager import Call, is_channels_last


def batch_norm(x: Tensor, weight: Any, bias: Any, residual: Any, call: Call) -> Any:
    if call.peers is not None:  # Collectives stay out of the graph.
        return _outside_the_graph(x, weight, bias, residual, call)
    y, _, mean, variance = forward(x, weight, bias, residual, *call[:-1])
    if call.training and call.running_mean is not None and call.running_var is not None:
        call.running_mean.copy_(mean)
        call.running_var.copy_(variance)
    return y


@_disable_dynamo
def _outside_the_graph(*arguments: Any) -> Any:
    return eager.forward(*arguments)[0]


@torch.library.custom_op("sparsebn::batch_norm", mutates_args=())
def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    relu: bool,
    steps: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(y, the backward's table, the new running mean and variance)."""
    mean, variance = (None if old is None else old.clone() for old in (running_mean, running_var))
    call = Call(mean, variance, training, momentum, eps, relu, steps)
    y, _, reserve = eager.forward(x, weight, bias, residual, call)
    table = torch.as_tensor(reserve.table[:TABLE_ROWS])
    return y, table, _or_nothing(mean, x), _or_nothing(variance, x)


@forward.register_fake
def _forward_shapes(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    table = x.new_empty((TABLE_ROWS, x.shape[1]), dtype=torch.float64)
    running = (torch.empty_like(_or_nothing(old, x)) for old in arguments[3:5])
    return torch.empty_like(_in_standard_layout(x)), table, *running


@torch.library.custom_op("sparsebn::batch_norm_backward", mutates_args=())
def backward(
    x: Tensor,
    y: Tensor | None,
    y_grad: Tensor,
    table: Tensor,
    training: bool,
    relu: bool,
    has_residual: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """(x_grad, the gradients of weight and bias as two rows, residual_grad)."""
    if table.dtype != torch.float64 or table.shape != (TABLE_ROWS, x.shape[1]):
        raise ValueError("table must be the forward's second output")
    reserve = _reserve(x, table, training, relu, has_residual)
    x_grad, *grads, residual_grad = core.backward(_in_standard_layout(x), y_grad, reserve, y)
    return x_grad, torch.stack(grads), _or_nothing(residual_grad, x)


@backward.register_fake
def _backward_shapes(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    x_grad, has_residual = torch.empty_like(_in_standard_layout(x)), arguments[-1]
    statistics = getattr(torch, dtype_name(precision_of(x.dtype).statistics))
    residual_grad = torch.empty_like(x_grad) if has_residual else x.new_empty(0)
    return x_grad, x.new_empty((2, x.shape[1]), dtype=statistics), residual_grad


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, _, residual, _, _, training, _, _, relu, _ = inputs
    y, table, *running = output
    ctx.flags = training, relu, residual is not None
    ctx.save_for_backward(x, weight, y if relu and residual is not None else None, table)
    ctx.mark_non_differentiable(table, *running)


def _differentiate(ctx: Any, y_grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    x, weight, y, table = ctx.saved_tensors
    if torch.is_grad_enabled():
        gradients = differentiable_backward(x, weight, y, y_grad, _reserve(x, table, *ctx.flags))
    else:
        x_grad, grads, residual_grad = backward(x, y, y_grad, table, *ctx.flags)
        gradients = x_grad, grads[0], grads[1], residual_grad
    return tuple(gradients[n] if needed else None for n, needed in enumerate(ctx.needs_input_grad))


forward.register_autograd(_differentiate, setup_context=_remember)


def _reserve(x: Tensor, table: Tensor, training: bool, relu: bool, has_residual: bool) -> Reserve:
    precision = precision_of(x.dtype)
    fused = precision if relu else None, precision if has_residual else None
    return Reserve(table.contiguous(), tuple(x.shape), 1, precision, training, *fused)


def _in_standard_layout(x: Tensor) -> Tensor:
    return x if is_channels_last(x) else x.contiguous()


def _or_nothing(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if tensor is None else tensor
