"""Batch norm as pure functions, with Paddle's arguments and outputs.

The convention is Paddle's and ONNX's: `momentum` weights the old running value, and the running
variance is biased.
"""

from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import ArrayLike

from sparsebn import core
from sparsebn.backends import backend_for
from sparsebn.backends.interface import Parameters, Reserve, Update
from sparsebn.backends.tables import MEAN_OUT, USED_INVSTD, USED_MEAN, VARIANCE_OUT
from sparsebn.coo import SparseCOO, checked_coo, container_of, facts_of, values_beside
from sparsebn.coo.containers import BARE, SPARSE_COO, Container
from sparsebn.core import ActivationLike, Gradients, activation_of
from sparsebn.core.arguments import channel_axis, checked_flag, paddle_update
from sparsebn.dtypes import dtype_name
from sparsebn.hints import Dense
from sparsebn.summaries import card

_FOR_ARRAYS = ": arrays go to batch_norm"

Output = TypeVar("Output")


class BatchNormResult(NamedTuple, Generic[Output]):
    """The six outputs of a batch norm, in Paddle's order.

    Attributes
    ----------
    y : array or SparseCOO
        The normalized values, in the container that they came in.
    mean_out, variance_out : array
        The running statistics after this batch. Without running ones, the batch's own.
    saved_mean : array
        The mean that was used.
    saved_variance : array
        The inverse standard deviation that was used, despite Paddle's name for it.
    reserve_space : object
        What the gradient needs to know. It is opaque.

    Examples
    --------
    >>> batch_norm([[1.0], [5.0]], epsilon=0).saved_variance
    array([0.5])
    """

    y: Output
    mean_out: Dense
    variance_out: Dense
    saved_mean: Dense
    saved_variance: Dense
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
    x: ArrayLike,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_layout: str = "NHWC",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    *,
    activation: ActivationLike = None,
    residual: ArrayLike | None = None,
    unbiased: bool = False,
    out: Dense | None = None,
) -> BatchNormResult[Dense]:
    """Normalize each channel of an array.

        y = activation(scale * (x - mean) / sqrt(variance + epsilon) + bias + residual)

    Parameters
    ----------
    x : array_like
        A NumPy array or a PyTorch tensor of floats, of rank 2 or more.
    mean, variance : array_like, optional
        The running statistics, with one number for each channel. They are not changed.
    scale, bias : array_like, optional
        One number for each channel. Left out, they are 1 and 0.
    is_test : bool
        Whether to use the running statistics instead of the batch's own.
    momentum : float
        The weight of the old value: `mean_out = momentum * mean + (1 - momentum) * batch_mean`.
    epsilon : float
        Added to the variance. It may be 0.
    data_layout : str
        "NHWC", "NDHWC", "NLC" or "NC" if the channels are the last axis, and "NCHW", "NCDHW" or
        "NCL" if they are axis 1.
    use_global_stats : bool
        Whether to use the running statistics whatever `is_test` says.
    trainable_statistics : bool
        Whether to use the batch's statistics even if `is_test`.
    activation : str or tuple, optional
        "relu", "leaky_relu", ("leaky_relu", slope), "gelu", "gelu_tanh" or "silu".
    residual : array_like, optional
        Shaped like `x`, and added before the activation.
    unbiased : bool
        Whether `variance_out` takes the unbiased variance, as PyTorch's does.
    out : array, optional
        Where to write `y`. It may have another float dtype, and may be `x` or `residual` itself.

    Returns
    -------
    BatchNormResult
        `y`, the new running statistics, and the statistics that were used.

    Examples
    --------
    >>> batch_norm([[1.0, 10.0], [3.0, 50.0]], epsilon=0).y
    array([[-1., -1.],
           [ 1.,  1.]])
    """
    parameters = mean, variance, scale, bias
    mode = is_test, use_global_stats, trainable_statistics, unbiased, momentum
    return _normalize(BARE, x, parameters, mode, epsilon, data_layout, activation, residual, out)


def batch_norm_coo(
    x: SparseCOO,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_layout: str = "NHWC",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    *,
    activation: ActivationLike = None,
    residual: SparseCOO | ArrayLike | None = None,
    unbiased: bool = False,
    out: SparseCOO | Dense | None = None,
) -> BatchNormResult[SparseCOO]:
    """Normalize each channel of a sparse tensor. Absent sites count for nothing.

        y = activation(scale * (x - mean) / sqrt(variance + epsilon) + bias + residual)

    Parameters
    ----------
    x : SparseCOO
        Its values must be floats.
    mean, variance : array_like, optional
        The running statistics, with one number for each channel. They are not changed.
    scale, bias : array_like, optional
        One number for each channel. Left out, they are 1 and 0.
    is_test : bool
        Whether to use the running statistics instead of the batch's own.
    momentum : float
        The weight of the old value: `mean_out = momentum * mean + (1 - momentum) * batch_mean`.
    epsilon : float
        Added to the variance. It may be 0.
    data_layout : str
        As for `batch_norm`. The values are a matrix, on which all layouts agree.
    use_global_stats : bool
        Whether to use the running statistics whatever `is_test` says.
    trainable_statistics : bool
        Whether to use the batch's statistics even if `is_test`.
    activation : str or tuple, optional
        "relu", "leaky_relu", ("leaky_relu", slope), "gelu", "gelu_tanh" or "silu".
    residual : SparseCOO or array_like, optional
        On the same sites or shaped like the values, and added before the activation.
    unbiased : bool
        Whether `variance_out` takes the unbiased variance, as PyTorch's does.
    out : SparseCOO or array, optional
        Where to write the values. It may have another float dtype, and may be `x` itself.

    Returns
    -------
    BatchNormResult
        Its `y` shares the indices, kernel maps and grid of `x`.

    Examples
    --------
    >>> x = SparseCOO([[0, 7]], [[1.0], [3.0]])
    >>> batch_norm_coo(x, epsilon=0, activation="relu").y.values
    array([[0.],
           [1.]])
    """
    checked_coo(x, _FOR_ARRAYS)
    parameters = mean, variance, scale, bias
    mode = is_test, use_global_stats, trainable_statistics, unbiased, momentum
    return _normalize(
        SPARSE_COO, x, parameters, mode, epsilon, data_layout, activation, residual, out
    )


def _normalize(
    container: Container,
    x: Any,
    parameters: Parameters,
    mode: tuple[bool, bool, bool, bool, float],
    epsilon: float,
    data_layout: str,
    activation: Any,
    residual: Any,
    out: Any,
) -> BatchNormResult[Any]:
    is_test, use_global_stats, trainable_statistics, unbiased, momentum = mode
    update: Update | None = paddle_update(momentum, unbiased, False)
    if checked_flag(use_global_stats, "use_global_stats") or (
        checked_flag(is_test, "is_test")
        and not checked_flag(trainable_statistics, "trainable_statistics")
    ):
        update = None
    axis, activation = channel_axis(data_layout), activation_of(activation)
    if residual is not None or out is not None:
        residual, out = values_beside(x, residual, "residual"), values_beside(x, out, "out")
    values = container.features(x)
    y, report, reserve = core.forward(
        values, axis, parameters, epsilon, update, activation, residual, out
    )
    report = backend_for(y).release(report)
    return BatchNormResult(
        container.replace(x, y),
        report[MEAN_OUT],
        report[VARIANCE_OUT],
        report[USED_MEAN],
        report[USED_INVSTD],
        reserve,
    )


def batch_norm_grad(x: ArrayLike, y_grad: ArrayLike, result: BatchNormResult[Dense]) -> Gradients:
    """The gradients of a `batch_norm` call.

    Parameters
    ----------
    x : array_like
        The call's input, unchanged. If both a residual and an activation were fused, `result.y`
        (for a ReLU) or the residual (for any other) must be unchanged too.
    y_grad : array_like
        The gradient of the loss with respect to `y`.
    result : BatchNormResult
        What the call returned.

    Returns
    -------
    Gradients
        Those of `x`, `scale`, `bias` and `residual`.

    Examples
    --------
    >>> x = [[1.0], [3.0]]
    >>> batch_norm_grad(x, [[0.0], [1.0]], batch_norm(x, epsilon=0)).scale_grad
    array([1.])
    """
    return core.backward(x, y_grad, _reserve(result, BatchNormResult))


def batch_norm_coo_grad(
    x: SparseCOO, y_grad: SparseCOO | ArrayLike, result: BatchNormResult[SparseCOO]
) -> Gradients:
    """The gradients of a `batch_norm_coo` call.

    Parameters
    ----------
    x : SparseCOO
        The call's input, unchanged, as for `batch_norm_grad`.
    y_grad : SparseCOO or array_like
        The gradient of the loss with respect to `y`, on the same sites or shaped like the values.
    result : BatchNormResult
        What the call returned.

    Returns
    -------
    Gradients
        `x_grad` and `residual_grad` are sparse tensors on the sites of `x`.

    Examples
    --------
    >>> x = SparseCOO([[0, 7]], [[1.0], [3.0]])
    >>> batch_norm_coo_grad(x, [[1.0], [1.0]], batch_norm_coo(x)).bias_grad
    array([2.])
    """
    return gradients_on_sites(x, y_grad, result, BatchNormResult)


def gradients_on_sites(x: SparseCOO, y_grad: Any, result: Any, kind: type) -> Gradients:
    reserve = _reserve(result, kind)
    values_beside(checked_coo(x, _FOR_ARRAYS), result.y, "the forward's result")
    return gradients_of(x, y_grad, reserve)


def gradients_of(x: Any, y_grad: Any, reserve: Reserve, for_parameters: bool = True) -> Gradients:
    """The core's backward, in the container that `x` came in."""
    features, replace, _ = container_of(x)
    x_grad, scale_grad, bias_grad, residual_grad = core.backward(
        features(x), values_beside(x, y_grad, "y_grad"), reserve, True, for_parameters
    )
    if residual_grad is not None:
        residual_grad = replace(x, residual_grad)
    return Gradients(replace(x, x_grad), scale_grad, bias_grad, residual_grad)


def _reserve(result: Any, kind: Any) -> Reserve:
    if not isinstance(result, kind):
        raise TypeError(f"result must be what the forward returned, not {type(result).__name__}")
    return result.reserve_space  # type: ignore[no-any-return]
