"""Batch norm as pure functions, with Paddle's arguments and outputs.

The convention is Paddle's and ONNX's: `momentum` weights the old running value, and the running
variance is biased.
"""

from typing import Any, NamedTuple

from sparsebn import core
from sparsebn.backends.interface import MEAN_OUT, USED_INVSTD, USED_MEAN, VARIANCE_OUT, Reserve
from sparsebn.coo import SparseCOO, checked_coo, facts_of
from sparsebn.core import Gradients
from sparsebn.core.arguments import channel_axis, checked_momentum, is_relu, paddle_update
from sparsebn.dtypes import dtype_name
from sparsebn.summaries import card

_FOR_ARRAYS = ": arrays go to batch_norm"


class BatchNormResult(NamedTuple):
    """Paddle's six outputs."""

    y: Any
    mean_out: Any
    variance_out: Any
    saved_mean: Any
    saved_variance: Any
    """The inverse standard deviation, despite its name."""
    reserve_space: Reserve

    def _repr_html_(self) -> str | None:
        if hasattr(self.y, "dask"):  # Showing must not compute.
            return None
        facts = facts_of(self.y) | {
            "statistics": dtype_name(self.saved_mean.dtype),
            "statistics used": "the batch's" if self.reserve_space.batch_statistics else "running",
        }
        columns = dict(zip(self._fields[1:5], self[1:5], strict=True))
        return card("BatchNormResult", facts, getattr(self.y, "channel_names", None), columns)


def batch_norm(
    x: Any,
    mean: Any = None,
    variance: Any = None,
    scale: Any = None,
    bias: Any = None,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_layout: str = "NHWC",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    *,
    activation: str | None = None,
    residual: Any = None,
    unbiased: bool = False,
    out: Any = None,
) -> BatchNormResult:
    """Normalize each channel of an array of rank 2 or more.

        y = activation(scale * (x - mean) / sqrt(variance + epsilon) + bias + residual)

    The statistics are the batch's own, unless `use_global_stats`, or `is_test` without
    `trainable_statistics`, asks for the running `mean` and `variance`. With the batch's,

        mean_out = momentum * mean + (1 - momentum) * batch_mean

    and likewise `variance_out`, from the biased variance unless `unbiased`. Nothing is written to
    but `out`, which may be `x` itself or have another float dtype.

    >>> batch_norm([[1.0, 10.0], [3.0, 50.0]], epsilon=0).y
    array([[-1., -1.],
           [ 1.,  1.]])
    """
    if use_global_stats or (is_test and not trainable_statistics):
        update = None
        checked_momentum(momentum)
    else:
        update = paddle_update(momentum, unbiased, in_place=False)
    axis, relu = channel_axis(data_layout), is_relu(activation)
    y, report, reserve = core.forward(
        x, axis, mean, variance, scale, bias, epsilon, update, relu, residual, out
    )
    return BatchNormResult(
        y, report[MEAN_OUT], report[VARIANCE_OUT], report[USED_MEAN], report[USED_INVSTD], reserve
    )


def batch_norm_coo(
    x: SparseCOO,
    mean: Any = None,
    variance: Any = None,
    scale: Any = None,
    bias: Any = None,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_layout: str = "NHWC",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    *,
    activation: str | None = None,
    residual: Any = None,
    unbiased: bool = False,
    out: Any = None,
) -> BatchNormResult:
    """`batch_norm` on the values of a sparse tensor. Absent sites count for nothing.

    `y` shares the indices, kernel maps and grid of `x`. `residual` and `out` are arrays shaped like
    the values, or sparse tensors on the same sites. `momentum` weights the old running value.
    """
    y, mean_out, variance_out, saved_mean, saved_variance, reserve = batch_norm(
        checked_coo(x, _FOR_ARRAYS).values,
        mean,
        variance,
        scale,
        bias,
        is_test,
        momentum,
        epsilon,
        data_layout,
        use_global_stats,
        trainable_statistics,
        activation=activation,
        residual=None if residual is None else x.values_of(residual, "residual"),
        unbiased=unbiased,
        out=None if out is None else x.values_of(out, "out"),
    )
    return BatchNormResult(
        x.with_values(y), mean_out, variance_out, saved_mean, saved_variance, reserve
    )


def batch_norm_grad(x: Any, y_grad: Any, result: BatchNormResult) -> Gradients:
    """The gradients of the `batch_norm` call on `x` that gave `result`.

    `x` must be as it was, and so must `result.y` if both a residual and a ReLU were fused.
    """
    return core.backward(x, y_grad, _reserve(result), result.y)


def batch_norm_coo_grad(x: SparseCOO, y_grad: Any, result: BatchNormResult) -> Gradients:
    """`batch_norm_grad` for `batch_norm_coo`. `x_grad` and `residual_grad` are on x's sites."""
    reserve = _reserve(result)
    y = checked_coo(x, _FOR_ARRAYS).values_of(result.y, "the forward's result")
    return on_sites(x, core.backward(x.values, x.values_of(y_grad, "y_grad"), reserve, y))


def on_sites(x: SparseCOO, gradients: Gradients) -> Gradients:
    """Gradients of the values as gradients of the sparse tensor."""
    x_grad, scale_grad, bias_grad, residual_grad = gradients
    if residual_grad is not None:
        residual_grad = x.with_values(residual_grad)
    return Gradients(x.with_values(x_grad), scale_grad, bias_grad, residual_grad)


def _reserve(result: Any) -> Reserve:
    if not isinstance(result, BatchNormResult):
        raise TypeError(f"result must be what the forward returned, not {type(result).__name__}")
    return result.reserve_space
