"""The norms as PyTorch's operators in float64, for what no kernel does.

That is second derivatives, batched gradients, and statistics for each cloud on a GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsebn.backends import backend_for
from sparsebn.backends.interface import RELU, Activation, Clouds, Reserve
from sparsebn.backends.tables import BIAS, INVSTD, OFFSET, PIVOT, SCALE, TABLE_ROWS
from sparsebn.core.operands import Operands
from sparsebn.dtypes import PRECISIONS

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


def per_cloud(x: Tensor, clouds: Clouds) -> Tensor:
    """x [rows, C], normalized in each cloud and group."""
    cloud: Tensor
    _, cloud = torch.as_tensor(clouds.labels, device=x.device).unique(return_inverse=True)
    counts = cloud.bincount()[:, None, None]

    def mean(grouped: Tensor) -> Tensor:
        zeros = grouped.new_zeros(len(counts), clouds.groups, 1)
        return (zeros.index_add(0, cloud, grouped.mean(2, keepdim=True)) / counts)[cloud]

    wide = x.float() if x.is_mps else x.double()  # Apple's GPUs have no float64.
    deviations = wide.reshape(len(x), clouds.groups, x.shape[1] // clouds.groups)
    deviations = deviations - mean(deviations.detach())
    deviations = deviations - mean(deviations)  # What the first mean's rounding left.
    variance = mean(deviations.square()) + clouds.epsilon
    flat = variance == 0
    return (deviations * variance.masked_fill(flat, 1).rsqrt().masked_fill(flat, 0)).flatten(1)


@torch.no_grad()
def forward_by_operators(
    x: Tensor, scale: Any, bias: Any, clouds: Clouds, activation: Activation | None
) -> tuple[Tensor, Tensor]:
    """y, and a table that holds the scale and the bias."""
    table = x.new_zeros((TABLE_ROWS, x.shape[1]), dtype=torch.float64)
    table[SCALE], table[BIAS] = 1 if scale is None else scale, 0 if bias is None else bias
    y = activate(per_cloud(x, clouds) * table[SCALE] + table[BIAS], activation)
    return y.to(x.dtype), table


def gradients_by_operators(
    x: Tensor, scale: Any, bias: Any, y_grad: Tensor, reserve: Reserve, create_graph: bool
) -> tuple[Tensor, ...]:
    """Those of x, scale, bias and the residual, by autograd on the formula."""
    if reserve.peers is not None:
        raise RuntimeError("second derivatives of synchronized batch norm are not supported")
    table, axis = torch.as_tensor(reserve.table).detach(), reserve.axis
    activation = reserve.signature.activation
    residual = reserve.kept if reserve.signature.kept == "residual" else table.new_zeros(())
    given = x, table[SCALE] if scale is None else scale, table[BIAS] if bias is None else bias
    with torch.enable_grad():
        # Copies, so that a residual that x was computed from gets only its own gradient.
        leaves = [
            leaf.to(torch.float64, copy=True).requires_grad_()
            for leaf in (*given, torch.as_tensor(residual).expand_as(x))
        ]
        if reserve.clouds is None:
            normalized = _per_batch(leaves[0].movedim(axis, -1), table, reserve.batch_statistics)
        else:
            normalized = per_cloud(leaves[0], reserve.clouds)
        z = (normalized * leaves[1] + leaves[2]).movedim(-1, axis) + leaves[3]
        if activation is None or activation.is_smooth:
            y = activate(z, activation)
        else:
            y = torch.where(_was_positive(x, z, reserve), z, z * activation.slope)
        return torch.autograd.grad(y, leaves, y_grad.double(), create_graph=create_graph)


def _per_batch(x: Tensor, table: Tensor, from_batch: bool) -> Tensor:
    """With channels last. The statistics have the table's values, and x's derivatives."""
    deviations, invstd = x - table[PIVOT] - table[OFFSET], table[INVSTD]
    if from_batch and x.numel():
        rows = tuple(range(x.dim() - 1))
        deviations = deviations - deviations.mean(rows)
        variance = deviations.square().mean(rows)
        invstd = invstd * (1 + (variance - variance.detach()) * invstd**2).rsqrt()
    return deviations * invstd


def _was_positive(x: Tensor, z: Tensor, reserve: Reserve) -> Any:
    """Where a ReLU's input was above zero, as the forward rounded it."""
    if reserve.clouds is not None:
        return z.to(x.dtype) > 0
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
