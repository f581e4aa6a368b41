"""The compiled route: `torch.ops.sparsebn.batch_norm`, a pure operator with a gradient."""

from typing import Any

import torch
from torch import Tensor

from sparsebn import core
from sparsebn.backends.interface import Activation, Parameters, Reserve, Signature, layout_of
from sparsebn.backends.tables import TABLE_ROWS
from sparsebn.core import autograd
from sparsebn.dtypes import dtype_name, precision_of
from sparsebn.torch import eager
from sparsebn.torch.eager import Settings, is_channels_last
from sparsebn.torch_internals import outside_the_graph


def batch_norm(x: Tensor, parameters: Parameters, residual: Any, settings: Settings) -> Any:
    training, momentum, eps, activation, peers = settings
    if peers is not None:  # Collectives stay out of the graph.
        return _outside_the_graph(x, parameters, residual, settings)
    mean, variance, weight, bias = parameters
    name, slope = activation or (None, 0.0)
    y, _, new_mean, new_variance = forward(
        x, weight, bias, residual, mean, variance, training, momentum, eps, name, slope
    )
    if training and mean is not None and variance is not None:
        mean.copy_(new_mean)
        variance.copy_(new_variance)
    return y


@outside_the_graph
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
    activation: str | None,
    slope: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """(y, the backward's table, the new running mean and variance)."""
    mean, variance = (None if old is None else old.clone() for old in (running_mean, running_var))
    settings = training, momentum, eps, _activation(activation, slope), None
    y, _, reserve = eager.forward(x, (mean, variance, weight, bias), residual, settings)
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
    kept: Tensor | None,
    y_grad: Tensor,
    table: Tensor,
    training: bool,
    activation: str | None,
    slope: float,
    residual: str | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """(x_grad, the gradients of weight and bias as two rows, residual_grad)."""
    if table.dtype != torch.float64 or table.shape != (TABLE_ROWS, x.shape[1]):
        raise ValueError("table must be the forward's second output")
    reserve = _reserve(x, table.contiguous(), training, _activation(activation, slope), residual)
    if (kept is None) != (reserve.signature.kept is None):
        raise ValueError("kept must be given with both a residual and an activation, and only then")
    reserve.kept = kept
    x_grad, *grads, residual_grad = core.backward(x, y_grad, reserve)
    return x_grad, torch.stack(grads), _or_nothing(residual_grad, x)


@backward.register_fake
def _backward_shapes(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    x_grad, residual = torch.empty_like(_in_standard_layout(x)), arguments[-1]
    statistics = getattr(torch, dtype_name(precision_of(x.dtype).statistics))
    residual_grad = (
        torch.empty_like(x_grad, dtype=getattr(torch, residual)) if residual else x.new_empty(0)
    )
    return x_grad, x.new_empty((2, x.shape[1]), dtype=statistics), residual_grad


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, bias, residual, _, _, training, _, _, activation, slope = inputs
    y, table, *running = output
    addend = None if residual is None else dtype_name(residual.dtype)
    reserve = _reserve(x, table.detach(), training, _activation(activation, slope), addend)
    reserve.kept = {None: None, "y": y, "residual": residual}[reserve.signature.kept]
    autograd.remember(ctx, x, weight, bias, reserve)
    ctx.mark_non_differentiable(table, *running)


def _differentiate(ctx: Any, y_grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    gradients = autograd.differentiate(ctx, y_grad, _by_operator)
    return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))


def _by_operator(x: Tensor, y_grad: Tensor, reserve: Reserve, *wanted: bool) -> tuple[Any, ...]:
    _, _, residual, activation = reserve.signature
    settings = reserve.batch_statistics, *(activation or (None, 0.0)), residual
    x_grad, grads, residual_grad = backward(x, reserve.kept, y_grad, reserve.table, *settings)
    return x_grad, grads[0], grads[1], residual_grad


forward.register_autograd(_differentiate, setup_context=_remember)


def _activation(name: str | None, slope: float) -> Activation | None:
    return core.activation_of((name, slope) if name == "leaky_relu" else name)


def _reserve(
    x: Tensor, table: Tensor, training: bool, activation: Activation | None, residual: str | None
) -> Reserve:
    name, shape = precision_of(x.dtype).name, tuple(x.shape)
    order, layout = None, layout_of(shape, 1)
    if is_channels_last(x):
        order, layout = (0, *range(2, x.dim()), 1), (layout[0] * layout[2], layout[1], 1)
    signature = Signature(name, name, residual, activation)
    return Reserve(signature, table, shape, 1, layout, training, order=order)


def _in_standard_layout(x: Tensor) -> Tensor:
    return x if is_channels_last(x) else x.contiguous()


def _or_nothing(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0) if tensor is None else tensor
