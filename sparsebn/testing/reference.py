"""The oracle: batch norm the slow and obvious way, and the accuracy guarantee as code.

It shares no arithmetic with the kernels. It takes two passes over deviations from the first row,
in NumPy's widest float, which leaves it many digits closer to exact than any bound it checks.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.backends import is_tensor
from sparsebn.coo.casting import as_float64
from sparsebn.core.arguments import channel_axis, is_relu
from sparsebn.dtypes import precision_of

Exact = NDArray[np.longdouble]


@dataclass(frozen=True, eq=False)
class Reference:
    """The exact result of one call. Per-channel fields have shape (C,)."""

    y: Exact
    mean: Exact
    variance: Exact
    """Biased. With `mean`, the statistics that were used."""
    invstd: Exact
    normalized: Exact
    _scale: Exact
    _allowance: Exact
    _axis: int
    _from_batch: bool

    def error(self, y: Any) -> float:
        """The largest error of `y`, as a share of what sparsebn guarantees for its dtype."""
        return _share(_exact(y), self.y, precision_of(y.dtype).tolerance * self._allowance)

    def gradients(self, y_grad: Any) -> tuple[Exact, Exact, Exact]:
        """(x_grad, scale_grad, bias_grad). Under a ReLU, pass `y_grad * (y > 0)`."""
        g, h = _exact(y_grad), self.normalized
        bias_grad, scale_grad = _total(g, self._axis), _total(g * h, self._axis)
        if self._from_batch:
            g = g - (bias_grad + h * scale_grad) / _count(g, self._axis)
        return self._gain * g, scale_grad.ravel(), bias_grad.ravel()

    def gradient_error(self, y_grad: Any, x_grad: Any, scale_grad: Any, bias_grad: Any) -> float:
        """The largest error of the three gradients, as a share of what sparsebn guarantees."""
        exact_x, exact_scale, exact_bias = self.gradients(y_grad)
        values = precision_of(x_grad.dtype)
        statistics = precision_of(values.statistics)
        g = abs(_exact(y_grad))
        x_bound = (
            values.tolerance * _peak(abs(exact_x), self._axis)
            + statistics.tolerance * abs(self._gain) * _peak(g, self._axis)
            + 2 * values.largest_zero
        )
        bound = statistics.tolerance * _total(g * (1 + abs(self.normalized)), self._axis).ravel()
        return max(
            _share(_exact(x_grad), exact_x, x_bound),
            _share(_exact(scale_grad), exact_scale, bound),
            _share(_exact(bias_grad), exact_bias, bound),
        )

    @property
    def _gain(self) -> Exact:
        return self._scale * self.invstd.reshape(self._scale.shape)


def reference_batch_norm(
    x: Any,
    mean: Any = None,
    variance: Any = None,
    scale: Any = None,
    bias: Any = None,
    is_test: bool = False,
    *,
    epsilon: float = 1e-5,
    data_layout: str = "NHWC",
    activation: str | None = None,
    residual: Any = None,
) -> Reference:
    """Batch norm of an array or tensor, by `mean` and `variance` if `is_test`.

    >>> x = np.array([[1.0], [3.0]], np.float32)
    >>> reference_batch_norm(x, epsilon=0).error(np.array([[-1.0], [1.0]], np.float32))
    0.0
    """
    x = _exact(x)
    axis = channel_axis(data_layout) % x.ndim
    shape = [size if dimension == axis else 1 for dimension, size in enumerate(x.shape)]

    def per_channel(vector: Any, default: float) -> Exact:
        return _exact(np.full(shape, default) if vector is None else vector).reshape(shape)

    if is_test:
        mean, variance = per_channel(mean, 0), per_channel(variance, 1)
        deviations = x - mean
    else:
        first = x[tuple(map(slice, shape))] if x.size else per_channel(None, 0)
        offset = _total(x - first, axis) / _count(x, axis)
        mean, deviations = first + offset, (x - first) - offset
        variance = _total(deviations**2, axis) / _count(x, axis)

    deviation = np.sqrt(variance + epsilon)
    invstd = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation != 0)
    scale, bias = per_channel(scale, 1), per_channel(bias, 0)
    residual = _exact(0 if residual is None else residual)
    normalized = deviations * invstd
    y = scale * normalized + bias + residual
    if is_relu(activation):
        y = np.maximum(y, 0)
    allowance = np.maximum(1, abs(scale)) + abs(bias) + abs(residual) + abs(y)
    statistics = mean.ravel(), variance.ravel(), invstd.ravel()
    return Reference(y, *statistics, normalized, scale, allowance, axis, not is_test)


def _exact(array: Any) -> Exact:
    return np.asarray(as_float64(array) if is_tensor(array) else array).astype(np.longdouble)


def _by_channel(array: Exact, axis: int) -> tuple[Exact, list[int]]:
    # NumPy adds pairwise only along a contiguous axis.
    rows = np.ascontiguousarray(np.moveaxis(array, axis, 0))
    shape = [size if dimension == axis else 1 for dimension, size in enumerate(array.shape)]
    return rows.reshape(len(rows), array.size // len(rows)), shape


def _total(array: Exact, axis: int) -> Exact:
    rows, shape = _by_channel(array, axis)
    return np.reshape(rows.sum(axis=1), shape)


def _peak(array: Exact, axis: int) -> Exact:
    rows, shape = _by_channel(array, axis)
    return np.reshape(rows.max(axis=1, initial=0), shape)


def _count(array: Exact, axis: int) -> int:
    return max(1, array.size // int(array.shape[axis]))


def _share(actual: Exact, exact: Exact, bound: Any) -> float:
    """Infinite where the shapes differ, or where only one side is NaN."""
    if actual.shape != exact.shape:
        return np.inf
    agree = (actual == exact) | (np.isnan(actual) & np.isnan(exact))
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = np.where(agree, 0, abs(actual - exact) / bound)
    return float(np.where(np.isnan(shares), np.inf, shares).max(initial=0))
