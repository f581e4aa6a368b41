"""The eager route: the core behind an autograd function, with no dispatcher in between."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsebn import core
from sparsebn.arguments import pytorch_update
from sparsebn.backends.interface import BIAS, INVSTD, OFFSET, PIVOT, SCALE, VARIANCE
from sparsebn.torch.distributed import Peers


class Call(NamedTuple):
    """The arguments that have no gradient."""

    running_mean: Tensor | None
    running_var: Tensor | None
    training: bool
    momentum: float
    eps: float
    relu: bool
    steps: Tensor | None = None
    """The batches so far, for a plain average in place of `momentum`."""
    peers: Peers | None = None

    @property
    def batch_weight(self) -> float:
        return self.momentum if self.steps is None else 1 / (int(self.steps) + 1)


def batch_norm(x: Tensor, weight: Any, bias: Any, residual: Any, call: Call) -> Any:
    x = in_standard_layout(x)
    if torch.is_grad_enabled():
        return _apply(x, weight, bias, residual, call)
    return forward(x, weight, bias, residual, call)[0]


def in_standard_layout(x: Tensor) -> Tensor:
    """The output follows x's layout, and callers count on one that PyTorch would have given."""
    if x.is_contiguous() or (x.dim() > 3 and x.movedim(1, -1).is_contiguous()):
        return x
    return x.contiguous()


def forward(x: Any, weight: Any, bias: Any, residual: Any, call: Call) -> tuple[Any, core.Reserve]:
    mean, variance, training, _, eps, relu, _, peers = call
    update = pytorch_update(call.batch_weight) if training else None
    y, _, reserve = core.forward(
        x, 1, mean, variance, weight, bias, eps, update, relu, residual, None, peers
    )
    return y, reserve


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, call: Call) -> Any:
        y, ctx.reserve = forward(x, weight, bias, residual, call)
        ctx.call = call
        ctx.save_for_backward(x, weight, y if call.relu and residual is not None else None)
        return y

    @staticmethod
    def backward(ctx: Any, y_grad: Tensor) -> Any:
        x, weight, y = ctx.saved_tensors
        for_x, for_weight, for_bias, for_residual, _ = ctx.needs_input_grad
        if torch.is_grad_enabled():
            gradients = differentiable_backward(x, weight, y, y_grad, ctx.reserve.table, ctx.call)
        else:
            gradients = core.backward(
                x,
                y_grad,
                ctx.reserve,
                y,
                for_input=for_x or for_residual,
                for_parameters=for_weight or for_bias,
                peers=ctx.call.peers,
            )
        x_grad, weight_grad, bias_grad, residual_grad = gradients
        return (
            x_grad if for_x else None,
            weight_grad if for_weight else None,
            bias_grad if for_bias else None,
            residual_grad if for_residual else None,
            None,
        )


# Function.apply's Python wrapper is there for vmap, which takes another route.
_apply: Any = super(torch.autograd.Function, _BatchNorm).apply


def differentiable_backward(
    x: Tensor, weight: Any, y: Any, y_grad: Tensor, table: Any, call: Call
) -> core.Gradients:
    """For second derivatives: PyTorch's own backward, in float64, from our statistics."""
    if call.peers is not None:
        raise RuntimeError("second derivatives of synchronized batch norm are not supported")
    table = torch.as_tensor(table).detach()
    mean, x, g = table[PIVOT] + table[OFFSET], x.double(), y_grad.double()
    if call.relu:
        if y is None:
            y = (x.movedim(1, -1) - mean) * table[INVSTD] * table[SCALE] + table[BIAS]
            y = y.movedim(-1, 1)
        g = g * (y > 0)
    scale = table[SCALE] if weight is None else weight.double()
    x_grad, scale_grad, bias_grad = torch.ops.aten.native_batch_norm_backward(
        g, x, scale, mean, table[VARIANCE], mean, table[INVSTD], call.training, call.eps, [True] * 3
    )
    return core.Gradients(x_grad, scale_grad, bias_grad, g)
