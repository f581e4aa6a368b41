"""The oracle: batch norm the slow and obvious way, and the accuracy guarantee as code.

It shares no arithmetic with the kernels. It takes two passes over deviations from the first row,
in NumPy's widest float, which leaves it many digits closer to exact than any bound it checks.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit, ndtr

from sparsebn.backends import NUMPY, is_tensor
from sparsebn.backends.interface import Activation
from sparsebn.coo.casting import as_float64
from sparsebn.core import ActivationLike, activation_of
from sparsebn.core.arguments import channel_axis, checked_epsilon, checked_flag
from sparsebn.dtypes import is_real, precision_of
from sparsebn.hints import Dense

Exact = NDArray[np.longdouble]

_TANH_TERMS = np.array([1, 0.044715])


@dataclass(frozen=True, eq=False)
class Reference:
    """The exact result of one call, from `reference_batch_norm`.

    Attributes
    ----------
    y : ndarray
        The output, in NumPy's widest float.
    mean, variance, invstd : ndarray
        The statistics that were used, one for each channel. The variance is biased.
    normalized : ndarray
        `(x - mean) * invstd`.

    Examples
    --------
    >>> float(reference_batch_norm([[1.0], [5.0]]).variance[0])
    4.0
    """

    y: Exact
    mean: Exact
    variance: Exact
    invstd: Exact
    normalized: Exact
    _scale: Exact
    _allowance: Exact
    _axis: int
    _from_batch: bool
    _derivative: Exact | float
    """A smooth activation's, or 1."""
    _doubt: Exact | float
    """The error that is allowed in that derivative, in units of the statistics' tolerance."""

    def error(self, y: Dense) -> float:
        """Hold an output to the accuracy guarantee.

        Parameters
        ----------
        y : array
            Its dtype decides the bound.

        Returns
        -------
        float
            The largest error as a share of the bound, so at most 1 for a result that meets it.

        Examples
        --------
        >>> reference_batch_norm([[1.0], [3.0]], epsilon=0).error(np.float32([[-1], [1]]))
        0.0
        """
        actual = _exact(y, "y")
        tolerance = precision_of(getattr(y, "dtype", "float64"), "y").tolerance
        return _share(actual, self.y, tolerance * self._allowance)

    def gradients(self, y_grad: ArrayLike) -> tuple[Exact, Exact, Exact]:
        """Differentiate exactly.

        Parameters
        ----------
        y_grad : array_like
            The output's gradient. Rounding decides on which side of a ReLU's corner a value falls,
            so pass `y_grad * (y > 0)` there, and `y_grad * where(y > 0, 1, slope)` if it is leaky.

        Returns
        -------
        tuple of ndarray
            (x_grad, scale_grad, bias_grad).

        Examples
        --------
        >>> float(reference_batch_norm([[1.0], [3.0]]).gradients([[1.0], [1.0]])[2][0])
        2.0
        """
        g, h = _exact(y_grad, "y_grad", self.y.shape) * self._derivative, self.normalized
        bias_grad, scale_grad = _total(g, self._axis), _total(g * h, self._axis)
        if self._from_batch:
            g = g - (bias_grad + h * scale_grad) / _count(g, self._axis)
        return self._gain * g, scale_grad.ravel(), bias_grad.ravel()

    def gradient_error(
        self, y_grad: ArrayLike, x_grad: Dense, scale_grad: Dense, bias_grad: Dense
    ) -> float:
        """Hold gradients to the accuracy guarantee.

        Parameters
        ----------
        y_grad : array_like
            As for `gradients`.
        x_grad, scale_grad, bias_grad : array
            The gradients to check. The dtype of `x_grad` decides the bounds.

        Returns
        -------
        float
            The largest error as a share of its bound.

        Examples
        --------
        >>> exact, zero = reference_batch_norm([[1.0], [3.0]]), np.zeros(1)
        >>> exact.gradient_error(np.ones((2, 1)), np.zeros((2, 1)), zero, zero + 2)
        0.0
        """
        exact_x, exact_scale, exact_bias = self.gradients(y_grad)
        values, axis = precision_of(x_grad.dtype), self._axis
        statistics = precision_of(values.statistics)
        g, h = abs(_exact(y_grad, "y_grad", self.y.shape)) * (1 + self._doubt), abs(self.normalized)
        x_bound = (
            values.tolerance * _peak(abs(exact_x), axis)
            + statistics.tolerance * abs(self._gain) * _peak(g, axis)
            + 2 * values.largest_zero
        )
        bound = statistics.tolerance * _total(g * (1 + h), axis).ravel()
        return max(
            _share(_exact(x_grad, "x_grad"), exact_x, x_bound),
            _share(_exact(scale_grad, "scale_grad"), exact_scale, bound),
            _share(_exact(bias_grad, "bias_grad"), exact_bias, bound),
        )

    @property
    def _gain(self) -> Exact:
        return self._scale * self.invstd.reshape(self._scale.shape)


def reference_batch_norm(
    x: ArrayLike,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    is_test: bool = False,
    *,
    epsilon: float = 1e-5,
    data_layout: str = "NHWC",
    activation: ActivationLike = None,
    residual: ArrayLike | None = None,
) -> Reference:
    """Compute batch norm slowly, and many digits more exactly than any bound that it checks.

    Parameters
    ----------
    x : array_like
        An array or a tensor of rank 2 or more.
    mean, variance : array_like, optional
        The statistics to use if `is_test`. Nothing is updated, so there is no momentum.
    scale, bias : array_like, optional
        As for `sparsebn.batch_norm`.
    is_test : bool
        Whether to use `mean` and `variance` instead of the batch's own.
    epsilon, data_layout, activation, residual
        As for `sparsebn.batch_norm`, but by keyword only.

    Returns
    -------
    Reference
        The exact result, with methods that hold another to the accuracy guarantee.

    Examples
    --------
    >>> x = np.array([[1.0], [3.0]], np.float32)
    >>> reference_batch_norm(x, epsilon=0).error(np.array([[-1.0], [1.0]], np.float32))
    0.0
    """
    x = _exact(x, "x")
    if x.ndim < 2 or x.shape[channel_axis(data_layout)] == 0:
        raise ValueError(f"x has shape {x.shape}, but needs rows and channels")
    epsilon, is_test = checked_epsilon(epsilon), checked_flag(is_test, "is_test")
    axis = channel_axis(data_layout) % x.ndim
    shape = [size if dimension == axis else 1 for dimension, size in enumerate(x.shape)]

    def per_channel(vector: Any, default: float, role: str = "") -> Exact:
        if vector is None:
            return np.full(shape, default, np.longdouble)
        return _exact(vector, role, (shape[axis],)).reshape(shape)

    if is_test:
        mean, variance = per_channel(mean, 0, "mean"), per_channel(variance, 1, "variance")
        deviations = x - mean
    else:
        first = x[tuple(map(slice, shape))] if x.size else per_channel(None, 0)
        offset = _total(x - first, axis) / _count(x, axis)
        mean, deviations = first + offset, (x - first) - offset
        variance = _total(deviations**2, axis) / _count(x, axis)

    deviation = np.sqrt(variance + epsilon)
    invstd = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation != 0)
    scale, bias = per_channel(scale, 1, "scale"), per_channel(bias, 0, "bias")
    residual = (
        np.zeros((), np.longdouble) if residual is None else _exact(residual, "residual", x.shape)
    )
    normalized = deviations * invstd
    z, fused = scale * normalized + bias + residual, activation_of(activation)
    y, derivative = _activated(z, fused)
    terms = np.maximum(1, abs(scale)) + abs(bias) + abs(residual)
    allowance = terms * max(1, abs(fused.slope) if fused else 1) + abs(y)
    doubt = terms if fused and fused.is_smooth else 0.0
    statistics = mean.ravel(), variance.ravel(), invstd.ravel()
    hidden: Any = scale, allowance, axis, not is_test, derivative, doubt
    return Reference(y, *statistics, normalized, *hidden)


def _activated(z: Exact, activation: Activation | None) -> tuple[Exact, Any]:
    """The output, and the derivative if it is smooth."""
    if activation is None:
        return z, 1.0
    if not activation.is_smooth:
        return np.where(z < 0, z * activation.slope if activation.slope else 0, z), 1.0
    if activation.name == "gelu":
        share, rate = ndtr(z.astype(np.float64)), np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    else:
        linear, cubic = (1, 0) if activation.name == "silu" else np.sqrt(8 / np.pi) * _TANH_TERMS
        share = expit(linear * z + cubic * z**3)
        rate = share * (1 - share) * (linear + 3 * cubic * z**2)
    return z * share, share + z * rate


def _exact(array: Any, role: str, shape: tuple[int, ...] | None = None) -> Exact:
    numbers = as_float64(array) if is_tensor(array) else NUMPY.adopt(array, role)
    if not is_real(numbers.dtype):
        raise TypeError(f"{role} must hold real numbers, not {numbers.dtype}")
    if shape not in (None, numbers.shape):
        raise ValueError(f"{role} has shape {numbers.shape}, but must have {shape}")
    return np.asarray(numbers, np.longdouble)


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
