"""Puts a finished forward on PyTorch's autograd graph, for every interface and route."""

from typing import Any

import torch
from torch import Tensor

from sparsebn.backends import backend_for
from sparsebn.backends.interface import Reserve
from sparsebn.core.formulas import activate as activate
from sparsebn.core.formulas import gradients_by_operators
from sparsebn.core.gradients import backward
from sparsebn.torch_internals import direct_apply, is_batched


def remember(ctx: Any, x: Tensor, scale: Any, bias: Any, reserve: Reserve) -> None:
    """Save no more than PyTorch's own norm and activation would."""
    activation, kept = reserve.signature.activation, reserve.kept
    ctx.reserve = reserve if kept is None else reserve.keeping(None)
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
    reserve = ctx.reserve if kept is None else ctx.reserve.keeping(kept)
    for_x, for_scale, for_bias, for_residual = ctx.needs_input_grad[:4]
    if torch.is_grad_enabled() or is_batched(y_grad):
        gradients = gradients_by_operators(x, scale, bias, y_grad, reserve, torch.is_grad_enabled())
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
