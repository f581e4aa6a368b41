"""Sparse convolution and its gradients, for a `SparseCOO`."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sparsebn.conv.finishing import Finish, Floats
from sparsebn.conv.geometry import PerAxis
from sparsebn.conv.kernel_map import KernelMap, geometry_for, map_for, routes_of
from sparsebn.conv.products import convolve
from sparsebn.conv.weight_gradient import weight_gradient
from sparsebn.coo import SparseCOO, checked_coo
from sparsebn.coo.casting import as_dtype, as_numpy
from sparsebn.dtypes import is_real, precision_of
from sparsebn.jit import thread_limit


class ConvGradients(NamedTuple):
    """What `sparse_conv_grad` returns.

    Attributes
    ----------
    x_grad : SparseCOO
        On the sites of `x`, and in its dtype.
    weight_grad, bias_grad : ndarray
        float64 for float64 values, and float32 for all others.
    """

    x_grad: SparseCOO
    weight_grad: Floats
    bias_grad: Floats


def sparse_conv(
    x: SparseCOO,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    submanifold: bool = False,
    key: Hashable | None = None,
) -> SparseCOO:
    """Convolve a sparse tensor, as a dense network layer would if the empty sites held zeros.

    Parameters
    ----------
    x : SparseCOO
        Its first axis is the batch, and the others are the grid. 16-bit values are summed in
        float32.
    weight : array of shape [*kernel, Cin, Cout]
    bias : array of shape [Cout], optional
    stride, padding, dilation : int or sequence of int
        One number, or one for each axis of the grid.
    submanifold : bool
        Compute the output only on the sites of `x`, with the kernel centred on each.
    key : hashable, optional
        The `KernelMap` is kept in `x.kmaps[key]`, or taken from there if it was built before.

    Returns
    -------
    SparseCOO
        In the dtype of `x`. A submanifold convolution keeps the rows of `x`, their order and its
        caches. Any other gives the sites that some tap reaches, sorted, with empty caches.

    Examples
    --------
    >>> x = SparseCOO([[0, 0, 0], [4, 5, 9]], np.array([[1.0], [2.0], [3.0]]))
    >>> sparse_conv(x, np.ones((3, 1, 1)), submanifold=True).values.ravel()
    array([3., 3., 3.])
    """
    values, weight = _operands(x, weight)
    taps = weight.reshape(-1, *weight.shape[-2:])
    if bias is not None:
        bias = _real(bias, "bias", values.dtype)
        if bias.shape != taps.shape[2:]:
            raise ValueError(f"bias has shape {bias.shape}, but must be {taps.shape[2:]}")
    kmap = _map(x, key, weight.shape[:-2], stride, padding, dilation, submanifold)
    y = np.empty((kmap.output_indices.shape[1], taps.shape[2]), values.dtype)
    finish = Finish.plain(taps.shape[2], y.dtype, bias)
    convolve(routes_of(kmap), values, taps, finish, y, thread_limit())
    if kmap.geometry.submanifold:
        return x.with_values(as_dtype(y, x.dtype), keep_names=False)
    shape = (*kmap.geometry.output_shape(kmap.shape), y.shape[1])
    grid = kmap.geometry.output_grid(x.grid)
    return SparseCOO(kmap.output_indices.copy(), as_dtype(y, x.dtype), shape, grid=grid)


def sparse_conv_grad(
    x: SparseCOO,
    y_grad: SparseCOO | ArrayLike,
    weight: ArrayLike,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    submanifold: bool = False,
    key: Hashable | None = None,
) -> ConvGradients:
    """The gradients of `sparse_conv`.

    Parameters
    ----------
    x, weight, stride, padding, dilation, submanifold
        As they were given to `sparse_conv`.
    y_grad : SparseCOO or array of shape [output rows, Cout]
        The gradient of the loss with respect to the output, in the output's row order.
    key : hashable, optional
        The key that `sparse_conv` was given, which saves building the map again.

    Returns
    -------
    ConvGradients
        The named tuple (x_grad, weight_grad, bias_grad).

    Examples
    --------
    >>> x = SparseCOO([[0, 0, 0], [4, 5, 9]], np.array([[1.0], [2.0], [3.0]]))
    >>> gradients = sparse_conv_grad(x, np.ones((3, 1)), np.ones((3, 1, 1)), submanifold=True)
    >>> gradients.weight_grad.ravel()
    array([1., 6., 2.])
    """
    values, weight = _operands(x, weight)
    taps = weight.reshape(-1, *weight.shape[-2:])
    kmap = _map(x, key, weight.shape[:-2], stride, padding, dilation, submanifold)
    if isinstance(y_grad, SparseCOO):
        if not np.array_equal(y_grad.host_indices("sparse_conv_grad"), kmap.output_indices):
            raise ValueError(
                "y_grad is on other sites than the output, or has them in another order"
            )
        y_grad = y_grad.values
    gradient = _real(y_grad, "y_grad", values.dtype)
    if gradient.shape != (shape := (kmap.output_indices.shape[1], taps.shape[2])):
        raise ValueError(f"y_grad has shape {gradient.shape}, but the output has {shape}")

    routes, threads = routes_of(kmap), thread_limit()
    x_grad, taps_grad = np.empty_like(values), np.empty_like(taps)
    convolve(routes.reversed(), gradient, taps.transpose(0, 2, 1), None, x_grad, threads)
    weight_gradient(routes, values, gradient, taps_grad, threads)
    return ConvGradients(
        x.with_values(as_dtype(x_grad, x.dtype)),
        taps_grad.reshape(weight.shape),
        gradient.sum(axis=0, dtype=np.float64).astype(values.dtype),
    )


def _operands(x: SparseCOO, weight: ArrayLike) -> tuple[Floats, Floats]:
    """The values and the weight, in the dtype of the sums."""
    dtype = precision_of(checked_coo(x).dtype, "x").statistics
    values = np.ascontiguousarray(x.on_host("sparse_conv")[1], dtype)
    weight = _real(weight, "weight", dtype)
    if weight.ndim != len(x.shape) or weight.shape[-2] != x.shape[-1] or weight.size == 0:
        raise ValueError(
            f"weight has shape {weight.shape}, but for x of shape {x.shape} it must be "
            f"{len(x.shape) - 2} kernel sizes, {x.shape[-1]} input channels, then output channels"
        )
    return values, weight


def _real(array: Any, role: str, dtype: np.dtype[Any]) -> Floats:
    array = as_numpy(array, role, "sparse_conv")
    if not is_real(array.dtype):
        raise TypeError(f"{role} must hold real numbers, not {array.dtype}")
    return np.asarray(array, dtype, order="C")


def _map(x: SparseCOO, key: Hashable | None, *settings: Any) -> KernelMap:
    geometry, shape = geometry_for(x, *settings), x.shape[:-1]
    geometry.check_output(shape)
    indices = x.host_indices("sparse_conv")
    return map_for(indices, shape, geometry, x.kmaps, "kmaps", key, thread_limit())
