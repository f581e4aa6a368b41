"""Sparse convolution and its gradient: for each tap, gather, multiply by BLAS, and scatter."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsebn.conv.geometry import PerAxis
from sparsebn.conv.kernel_map import KernelMap, Pairs
from sparsebn.coo import SparseCOO, checked_coo
from sparsebn.coo.casting import as_dtype, as_numpy
from sparsebn.coo.sorting import Keys
from sparsebn.dtypes import is_real, precision_of
from sparsebn.jit import LANES, Integers, Kernel, Matrix, get, put

_PIECE_ELEMENTS = 1 << 17  # Gathered rows and their products stay in the cache.


class ConvGradients(NamedTuple):
    x_grad: SparseCOO
    weight_grad: NDArray[Any]
    bias_grad: NDArray[Any]


def sparse_conv(
    x: SparseCOO,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    submanifold: bool = False,
    key: Hashable | None = None,
) -> SparseCOO:
    """Cross-correlate x, on sites (batch, *grid), with `weight` [*kernel, Cin, Cout].

    A submanifold convolution keeps x's rows, their order and its caches. Any other gives the sites
    that some tap reaches, sorted, with empty caches. The KernelMap is cached in `x.kmaps[key]`.
    """
    values, taps, kernel = _operands(x, weight)
    if bias is not None:
        bias = _real(bias, "bias", values.dtype)
        if bias.shape != taps.shape[2:]:
            raise ValueError(f"bias has shape {bias.shape}, but must be {taps.shape[2:]}")
    kmap = KernelMap.of(x, kernel, stride, padding, dilation, submanifold, key)
    y = _spread(values, taps, kmap.pairs, kmap.output_indices.shape[1])
    if bias is not None:
        y += bias
    return _output(x, kmap, as_dtype(y, x.dtype))


def sparse_conv_grad(
    x: SparseCOO,
    y_grad: Any,
    weight: Any,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    submanifold: bool = False,
    key: Hashable | None = None,
) -> ConvGradients:
    """The gradients of `sparse_conv` with the same arguments. The key saves building the map."""
    values, taps, kernel = _operands(x, weight)
    kmap = KernelMap.of(x, kernel, stride, padding, dilation, submanifold, key)
    shape = kmap.output_indices.shape[1], taps.shape[2]
    if isinstance(y_grad, SparseCOO):
        if not np.array_equal(y_grad.host_indices("sparse_conv_grad"), kmap.output_indices):
            raise ValueError(
                "y_grad is on other sites than the output, or has them in another order"
            )
        y_grad = y_grad.values
    gradient = _real(y_grad, "y_grad", values.dtype)
    if gradient.shape != shape:
        raise ValueError(f"y_grad has shape {gradient.shape}, but the output has {shape}")

    transposed = np.ascontiguousarray(taps.transpose(0, 2, 1))
    x_grad = _spread(gradient, transposed, [pair[::-1] for pair in kmap.pairs], x.nnz)
    weight_grad = np.zeros_like(taps)
    for tap, inputs, outputs in _pieces(kmap.pairs, taps):
        weight_grad[tap] += values.take(inputs, axis=0).T @ gradient.take(outputs, axis=0)
    return ConvGradients(
        x.with_values(as_dtype(x_grad, x.dtype)),
        weight_grad.reshape(*kernel, *taps.shape[1:]),
        gradient.sum(axis=0, dtype=np.float64).astype(values.dtype),
    )


def _operands(x: SparseCOO, weight: Any) -> tuple[NDArray[Any], NDArray[Any], tuple[int, ...]]:
    """The values and the weight [taps, Cin, Cout] in the statistics dtype, and the kernel size."""
    dtype = precision_of(checked_coo(x).dtype, "x").statistics
    values = np.ascontiguousarray(x.on_host("sparse_conv")[1], dtype)
    weight = _real(weight, "weight", dtype)
    if weight.ndim != len(x.shape) or weight.shape[-2] != x.shape[-1] or weight.size == 0:
        raise ValueError(
            f"weight has shape {weight.shape}, but for x of shape {x.shape} it must be "
            f"{len(x.shape) - 2} kernel sizes, {x.shape[-1]} input channels, then output channels"
        )
    return values, weight.reshape(-1, *weight.shape[-2:]), weight.shape[:-2]


def _real(array: Any, role: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    array = as_numpy(array, role, "sparse_conv")
    if not is_real(array.dtype):
        raise TypeError(f"{role} must hold real numbers, not {array.dtype}")
    return np.asarray(array, dtype, order="C")


def _output(x: SparseCOO, kmap: KernelMap, values: NDArray[Any]) -> SparseCOO:
    if kmap.geometry.submanifold:
        return x.with_values(values, keep_names=False)
    shape = (*kmap.geometry.output_shape(kmap.shape), values.shape[1])
    grid = kmap.geometry.output_grid(x.grid)
    return SparseCOO(kmap.output_indices.copy(), values, shape, grid=grid)


def _spread(source: NDArray[Any], taps: NDArray[Any], pairs: Pairs, rows: int) -> NDArray[Any]:
    """Sum `source[from] @ taps[tap]` into row `to`, over each tap's pairs (from, to)."""
    total = np.zeros((rows, taps.shape[2]), source.dtype)
    scatter = _scatter_add[total.dtype, total.dtype]
    for tap, sources, targets in _pieces(pairs, taps):
        scatter(source.take(sources, axis=0) @ taps[tap], targets, total)
    return total


def _pieces(pairs: Pairs, taps: NDArray[Any]) -> Iterator[tuple[int, Keys, Keys]]:
    length = max(256, _PIECE_ELEMENTS // sum(taps.shape[1:]))
    for tap, (sources, targets) in enumerate(pairs):
        for start in range(0, len(sources), length):
            yield tap, sources[start : start + length], targets[start : start + length]


@Kernel
def _scatter_add(products: Matrix, rows: Integers, total: Matrix) -> None:
    channels = total.shape[1]
    for pair in range(len(rows)):
        for channel in range(0, channels, LANES):
            row = rows[pair]
            put(total, row, channel, get(total, row, channel) + get(products, pair, channel))
