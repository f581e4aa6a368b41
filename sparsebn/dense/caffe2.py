"""Caffe2's `BatchMoments` and its gradient."""

from math import prod
from typing import Any

from sparsebn import core
from sparsebn.coo import container_of, values_in
from sparsebn.coo.casting import as_dtype
from sparsebn.core.arguments import channel_axis
from sparsebn.core.operands import Inputs
from sparsebn.dtypes import statistics_dtype
from sparsebn.moments import Moments


def batch_moments(x: Any, order: str = "NCHW") -> tuple[Any, Any]:
    """Each channel's mean and **raw** second moment, `mean(x**2)`, of an array or a SparseCOO.

    >>> batch_moments([[1.0], [3.0]])
    (array([2.]), array([5.]))
    """
    channel_axis(order, "order")
    moments, values = Moments.of(x, order), values_in(x)
    mean, dtype = moments.mean, statistics_dtype(getattr(values, "dtype", "float64"))
    return as_dtype(mean, dtype), as_dtype(moments.variance + mean * mean, dtype)


def batch_moments_gradient(dmu: Any, dvar: Any, x: Any, order: str = "NCHW") -> Any:
    """`(dmu + 2 * x * dvar) / n`, in the container that `x` came in."""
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
    return container_of(x).replace(x, gradient)
