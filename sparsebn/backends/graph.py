"""Puts a finished forward on PyTorch's autograd graph, with no dispatcher in between."""

from typing import Any

import torch
from torch import Tensor

from sparsebn.backends.interface import BIAS, INVSTD, OFFSET, PIVOT, SCALE, Finished, Reserve


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Any, bias: Any, residual: Any, finished: Finished
    ) -> Any:
        y, ctx.reserve, ctx.differentiate = finished
        gated_by_y = residual is not None and ctx.reserve.relu_precision is not None
        ctx.save_for_backward(
            x, scale if isinstance(scale, Tensor) else None, y if gated_by_y else None
        )
        return y

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> Any:
        x, scale, y = ctx.saved_tensors
        for_x, for_scale, for_bias, for_residual, _ = ctx.needs_input_grad
        if torch.is_grad_enabled():
            gradients = differentiable_backward(x, scale, y, y_grad, ctx.reserve)
        else:
            wanted = for_x or for_residual, for_scale or for_bias
            gradients = ctx.differentiate(x, y_grad, ctx.reserve, y, *wanted)
        x_grad, scale_grad, bias_grad, residual_grad = gradients
        return (
            x_grad if for_x else None,
            scale_grad if for_scale else None,
            bias_grad if for_bias else None,
            residual_grad if for_residual else None,
            None,
        )


# Function.apply's Python wrapper is there for vmap, which takes another route.
record: Any = super(torch.autograd.Function, _BatchNorm).apply


def differentiable_backward(
    x: Tensor, scale: Any, y: Any, y_grad: Tensor, reserve: Reserve
) -> tuple[Tensor, ...]:
    """For second derivatives: PyTorch's own backward, in float64, from our statistics."""
    if reserve.peers is not None:
        raise RuntimeError("second derivatives of synchronized batch norm are not supported")
    table, axis = torch.as_tensor(reserve.table).detach(), reserve.axis
    mean, invstd, x, g = table[PIVOT] + table[OFFSET], table[INVSTD], x.double(), y_grad.double()
    if reserve.relu_precision is not None:
        if y is None:
            y = (x.movedim(axis, -1) - mean) * invstd * table[SCALE] + table[BIAS]
            y = y.movedim(-1, axis)
        g = g * (y > 0)
    scale = table[SCALE] if scale is None else scale.double()
    statistics = mean, invstd**-2, mean, invstd, reserve.batch_statistics, 0.0
    x_grad, scale_grad, bias_grad = torch.ops.aten.native_batch_norm_backward(
        g.movedim(axis, 1), x.movedim(axis, 1), scale, *statistics, [True] * 3
    )
    return x_grad.movedim(1, axis), scale_grad, bias_grad, g
