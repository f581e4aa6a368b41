"""The core's forward and backward, on the memory of Paddle's tensors and on its autograd."""

from typing import Any

import numpy as np
import paddle

from sparsebn import core
from sparsebn.backends.interface import Array, Reserve, Update
from sparsebn.coo import same_indices
from sparsebn.core.arguments import Roles

_ROLES = Roles("input", "_mean", "_variance", "weight")
_MAX_COPIED_BYTES = 1 << 19  # Up to here, copying a result is quicker than checking an `out`.

Settings = tuple[Any, Any, float, Update | None]
"""(running mean, running variance, epsilon, update). Without an update the first two are used."""


def normalize(x: Any, weight: Any, bias: Any, settings: Settings) -> Any:
    leaves = [tensor for tensor in (x, weight, bias) if tensor is not None]
    if paddle.is_grad_enabled() and not all(tensor.stop_gradient for tensor in leaves):
        return _BatchNorm.apply(x, weight, bias, settings)
    return _forward(x, weight, bias, settings)[0]


def _forward(x: Any, weight: Any, bias: Any, settings: Settings) -> tuple[Any, Array, Reserve]:
    mean, variance, epsilon, update = settings
    read = _copy if update is None else _view  # A small vector is quicker to copy than to view.
    parameters = read(mean), read(variance), _copy(weight), _copy(bias)
    values, y = _view(x.values()), _with_own_values(x)
    target = _view(y.values())
    out = None if values.nbytes <= _MAX_COPIED_BYTES else target
    result, _, reserve = core.forward(
        values, -1, parameters, epsilon, update, out=out, roles=_ROLES
    )
    if out is None:
        target[...] = result
    return y, values, reserve


class _BatchNorm(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, settings: Settings) -> Any:
        y, ctx.values, ctx.reserve = _forward(x, weight, bias, settings)
        ctx.indices, ctx.shape = x.indices(), x.shape
        ctx.for_input = not x.stop_gradient
        ctx.parameters = [(row, p) for row, p in enumerate((weight, bias), 1) if p is not None]
        return y

    @staticmethod
    def backward(ctx: Any, y_grad: Any) -> tuple[Any, ...]:
        rows = _rows_at(_view(ctx.indices), y_grad)
        gradients = core.backward(ctx.values, rows, ctx.reserve, ctx.for_input)
        x_grad = None
        if ctx.for_input:
            x_grad = _sparse(_tensor(gradients.x_grad), ctx.indices, ctx.shape)
        return x_grad, *(
            None if parameter.stop_gradient else _tensor(gradients[row]).astype(parameter.dtype)
            for row, parameter in ctx.parameters
        )


def _with_own_values(x: Any) -> Any:
    """A tensor like `x`, whose values may be overwritten.

    Only Paddle's own operators hand on the rulebooks of the convolutions before. Without them the
    next convolution would build its own, which takes far longer than this copy.
    """
    if x.dtype in (paddle.float32, paddle.float64) and x.nnz():
        return paddle._C_ops.sparse_scale(x, 1.0, 0.0, True)
    return _sparse(paddle.empty_like(x.values()), x.indices(), x.shape)


def _rows_at(indices: Array, gradient: Any) -> Array:
    """The gradient's row for each site. Paddle sorts the sites when it adds two gradients."""
    theirs, rows = _view(gradient.indices()), _view(gradient.values())
    if same_indices(indices, theirs):
        return rows
    sites = np.ravel_multi_index(np.hstack([indices, theirs]), gradient.shape[: len(indices)])
    distinct, places = np.unique(sites, return_inverse=True)
    summed = np.zeros((len(distinct), rows.shape[1]), rows.dtype)
    np.add.at(summed, places[indices.shape[1] :], rows)
    return summed[places[: indices.shape[1]]]


def _view(tensor: Any) -> Array:
    # Paddle's `size` takes longer than making the view.
    return np.from_dlpack(tensor.detach()) if all(tensor.shape) else tensor.numpy()


def _copy(tensor: Any) -> Array:
    return None if tensor is None else tensor.numpy()


def _tensor(array: Array) -> Any:
    return paddle.from_dlpack(array) if array.size else paddle.to_tensor(array)


_sparse = paddle._C_ops.sparse_sparse_coo_tensor  # The public one fails on no rows.
