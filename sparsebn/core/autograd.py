"""Puts a finished forward on PyTorch's autograd graph, for every interface and route."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsebn.backends import backend_for
from sparsebn.backends.interface import RELU, Activation, Reserve
from sparsebn.backends.tables import BIAS, INVSTD, OFFSET, PIVOT, SCALE
from sparsebn.core.gradients import backward
from sparsebn.core.operands import Operands
from sparsebn.dtypes import PRECISIONS
from sparsebn.torch_internals import direct_apply, is_batched

_ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "relu": lambda z, slope: z.relu(),
    "leaky_relu": functional.leaky_relu,
    "gelu": lambda z, slope: functional.gelu(z),
    "gelu_tanh": lambda z, slope: functional.gelu(z, approximate="tanh"),
    "silu": lambda z, slope: functional.silu(z),
}


def activate(z: Tensor, activation: Activation | None) -> Tensor:
    """By PyTorch's own operators."""
    return z if activation is None else _ACTIVATIONS[activation.name](z, activation.slope)


def remember(ctx: Any, x: Tensor, scale: Any, bias: Any, reserve: Reserve) -> None:
    """Save no more than PyTorch's own norm and activation would."""
    activation, kept = reserve.signature.activation, reserve.kept
    ctx.reserve = reserve if kept is None else replace(reserve, kept=None)
    ctx.save_for_backward(
        x,
        scale if isinstance(scale, Tensor) else None,
        bias if activation and activation.is_smooth and isinstance(bias, Tensor) else None,
        kept
        if kept is None or isinstance(kept, Tensor)
        else backend_for(x).adopt(kept, "residual"),
    )


def differentiate(ctx: Any, y_grad: Tensor, first_order: Any = backward) -> tuple[Any, ...]:
    """The gradients that are needed, of x, scale, bias and the residual."""
    x, scale, bias, kept = ctx.saved_tensors
    reserve = ctx.reserve if kept is None else replace(ctx.reserve, kept=kept)
    for_x, for_scale, for_bias, for_residual = ctx.needs_input_grad[:4]
    if torch.is_grad_enabled() or is_batched(y_grad):
        gradients = _by_operators(x, scale, bias, y_grad, reserve)
    else:
        gradients = first_order(x, y_grad, reserve, for_x or for_residual, for_scale or for_bias)
    return (
        gradients[0] if for_x else None,
        gradients[1] if for_scale else None,
        gradients[2] if for_bias else None,
        gradients[3] if for_residual else None,
    )


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Any, bias: Any, residual: Any, finished: tuple[Tensor, Reserve]
    ) -> Tensor:
        remember(ctx, x, scale, bias, finished[1])
        return finished[0]

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> tuple[Any, ...]:
        return *differentiate(ctx, y_grad), None


record = direct_apply(_BatchNorm)


def _by_operators(
    x: Tensor, scale: Any, bias: Any, y_grad: Tensor, reserve: Reserve
) -> tuple[Tensor, ...]:
    """For second derivatives and batched gradients: autograd on the formula, in float64."""
    if reserve.peers is not None:
        raise RuntimeError("second derivatives of synchronized batch norm are not supported")
    table, axis = torch.as_tensor(reserve.table).detach(), reserve.axis
    activation, create_graph = reserve.signature.activation, torch.is_grad_enabled()
    residual = reserve.kept if reserve.signature.kept == "residual" else table.new_zeros(())
    given = x, table[SCALE] if scale is None else scale, table[BIAS] if bias is None else bias
    with torch.enable_grad():
        # Copies, so that a residual that x was computed from gets only its own gradient.
        leaves = [
            leaf.to(torch.float64, copy=True).requires_grad_()
            for leaf in (*given, torch.as_tensor(residual).expand_as(x))
        ]
        deviations, invstd = (
            leaves[0].movedim(axis, -1) - table[PIVOT] - table[OFFSET],
            table[INVSTD],
        )
        if reserve.batch_statistics and x.numel():
            rows = tuple(range(x.dim() - 1))
            deviations = deviations - deviations.mean(rows)
            variance = deviations.square().mean(rows)
            invstd = invstd * (1 + (variance - variance.detach()) * invstd**2).rsqrt()
        z = (deviations * invstd * leaves[1] + leaves[2]).movedim(-1, axis) + leaves[3]
        if activation is None or activation.is_smooth:
            y = activate(z, activation)
        else:
            y = torch.where(_was_positive(x, reserve), z, z * activation.slope)
        return torch.autograd.grad(y, leaves, y_grad.double(), create_graph=create_graph)


def _was_positive(x: Tensor, reserve: Reserve) -> Any:
    """Where a ReLU's input was above zero, as the forward rounded it."""
    if reserve.kept is not None and reserve.signature.kept == "y":
        return reserve.kept > 0
    backend, signature = backend_for(x), reserve.signature._replace(activation=RELU)
    operands = Operands(backend, reserve.shape, reserve.order)
    values = operands.operand(x, "x")
    residual = None if reserve.kept is None else operands.operand(reserve.kept, "residual")
    y = backend.empty_like(values, backend.dtype_for(PRECISIONS[signature.y]))
    table = backend.adopt_table(reserve.table, "the forward's result")
    backend.plan(signature).normalize(values, reserve.layout, table, residual, y)
    return operands.deliver(y) > 0
