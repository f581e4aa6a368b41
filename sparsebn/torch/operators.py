"""The compiled route: `torch.ops.sparsebn.batch_norm`, a pure operator with a gradient."""

from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # The public one imports the whole compiler.

from sparsebn import core
from sparsebn.backends.interface import TABLE_ROWS
from sparsebn.dtypes import dtype_name, precision_of
from sparsebn.torch import autograd
from sparsebn.torch.autograd import Call, in_standard_layout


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
    return autograd.batch_norm(*arguments)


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
    y, reserve = autograd.forward(in_standard_layout(x), weight, bias, residual, call)
    table = torch.as_tensor(reserve.table[:TABLE_ROWS])
    return y, table, _or_nothing(mean, x), _or_nothing(variance, x)


@forward.register_fake
def _forward_shapes(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    table = x.new_empty((TABLE_ROWS, x.shape[1]), dtype=torch.float64)
    running = (torch.empty_like(_or_nothing(old, x)) for old in arguments[3:5])
    return torch.empty_like(in_standard_layout(x)), table, *running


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
    precision = precision_of(x.dtype)
    reserve = core.Reserve(
        table.contiguous(),
        tuple(x.shape),
        1,
        precision,
        training,
        precision if relu else None,
        precision if has_residual else None,
    )
    x_grad, *grads, residual_grad = core.backward(in_standard_layout(x), y_grad, reserve, y)
    return x_grad, torch.stack(grads), _or_nothing(residual_grad, x)


@backward.register_fake
def _backward_shapes(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    x_grad, has_residual = torch.empty_like(in_standard_layout(x)), arguments[-1]
    statistics = getattr(torch, dtype_name(precision_of(x.dtype).statistics))
    residual_grad = torch.empty_like(x_grad) if has_residual else x.new_empty(0)
    return x_grad, x.new_empty((2, x.shape[1]), dtype=statistics), residual_grad


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, _, residual, _, _, *settings = inputs
    y, table, *running = output
    ctx.call, ctx.has_residual = Call(None, None, *settings[:-1]), residual is not None
    ctx.save_for_backward(x, weight, y if ctx.call.relu and ctx.has_residual else None, table)
    ctx.mark_non_differentiable(table, *running)


def _differentiate(ctx: Any, y_grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    (x, weight, y, table), call = ctx.saved_tensors, ctx.call
    if torch.is_grad_enabled():
        gradients = autograd.differentiable_backward(x, weight, y, y_grad, table, call)
    else:
        x_grad, grads, residual_grad = backward(
            x, y, y_grad, table, call.training, call.relu, ctx.has_residual
        )
        gradients = core.Gradients(x_grad, grads[0], grads[1], residual_grad)
    return tuple(gradients[n] if needed else None for n, needed in enumerate(ctx.needs_input_grad))


forward.register_autograd(_differentiate, setup_context=_remember)


def _or_nothing(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if tensor is None else tensor
