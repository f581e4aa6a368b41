"""Caffe2's `BatchMoments` and its gradient."""

from math import prod
from typing import TypeVar

from sparsebn import core
from sparsebn.coo import SparseCOO, container_of, values_in
from sparsebn.coo.casting import as_dtype
from sparsebn.core.arguments import channel_axis
from sparsebn.core.operands import Inputs
from sparsebn.dtypes import statistics_dtype
from sparsebn.hints import Dense
from sparsebn.moments import Moments

Input = TypeVar("Input", bound=Dense | SparseCOO)


def batch_moments(x: Dense | SparseCOO, order: str = "NCHW") -> tuple[Dense, Dense]:
    """Each channel's mean and raw second moment, as Caffe2's `BatchMoments` gives them.

    Parameters
    ----------
    x : array, Tensor or SparseCOO
    order : {"NCHW", "NHWC"}
        Whether the channels are axis 1 or the last one.

    Returns
    -------
    mu : array or Tensor
        The mean of `x`.
    var : array or Tensor
        The mean of `x**2`. Despite Caffe2's name for it, this is not the variance.

    Examples
    --------
    >>> batch_moments([[1.0], [3.0]])
    (array([2.]), array([5.]))
    """
    channel_axis(order, "order")
    moments, values = Moments.of(x, order), values_in(x)
    mean, dtype = moments.mean, statistics_dtype(getattr(values, "dtype", "float64"))
    return as_dtype(mean, dtype), as_dtype(moments.variance + mean * mean, dtype)


def batch_moments_gradient(dmu: Dense, dvar: Dense, x: Input, order: str = "NCHW") -> Input:
    """The gradient of `batch_moments`: `(dmu + 2 * x * dvar) / n`, for n numbers in a channel.

    Parameters
    ----------
    dmu, dvar : array or Tensor
        The gradients of the two moments.
    x : array, Tensor or SparseCOO
    order : {"NCHW", "NHWC"}
        Whether the channels are axis 1 or the last one.

    Returns
    -------
    array, Tensor or SparseCOO
        Like `x`.

    Examples
    --------
    >>> batch_moments_gradient([0.0], [1.0], [[1.0], [3.0]]).ravel()
    array([1., 3.])
    """
    values, axis = values_in(x), channel_axis(order, "order")
    inputs = Inputs(values, axis)
    rows = max(1, prod(inputs.shape) // inputs.channels)
    if dmu is None or dvar is None:
        raise TypeError("dmu and dvar must both be given: pass zeros for one that has no gradient")
    bias, half_scale = (
        as_dtype(inputs.vector(vector, role), "float64") / rows
        for vector, role in ((dmu, "dmu"), (dvar, "dvar"))
    )
    # With zero statistics and an epsilon of 1, batch norm is `scale * x + bias`.
    zeros = abs(0 * bias)
    gradient, _, _ = core.forward(values, axis, (zeros, zeros, 2 * half_scale, bias), 1.0, None)
    return container_of(x).replace(x, gradient)  # type: ignore[no-any-return]
