"""Averages point features over the voxels of a grid."""

from collections.abc import Iterable
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sparsebn.clouds.lattice import indices_of, keys_of
from sparsebn.coo import SparseCOO
from sparsebn.coo.casting import as_numpy
from sparsebn.coo.sorting import in_order, number, places_in
from sparsebn.dtypes import FLOAT32, FLOAT64, PRECISIONS, dtype_name, is_real
from sparsebn.jit import LOOKAHEAD, Integers, Kernel, Matrix, Table, prefetch
from sparsebn.messages import list_channels


@overload
def voxelize(
    xyz: ArrayLike,
    features: ArrayLike,
    voxel_size: ArrayLike | None = None,
    *,
    origin: ArrayLike | None = None,
    names: Iterable[str] | None = None,
    return_inverse: Literal[False] = False,
) -> SparseCOO: ...


@overload
def voxelize(
    xyz: ArrayLike,
    features: ArrayLike,
    voxel_size: ArrayLike | None = None,
    *,
    origin: ArrayLike | None = None,
    names: Iterable[str] | None = None,
    return_inverse: Literal[True],
) -> tuple[SparseCOO, NDArray[np.int64]]: ...


def voxelize(
    xyz: ArrayLike,
    features: ArrayLike,
    voxel_size: ArrayLike | None = None,
    *,
    origin: ArrayLike | None = None,
    names: Iterable[str] | None = None,
    return_inverse: bool = False,
) -> SparseCOO | tuple[SparseCOO, NDArray[np.int64]]:
    """The mean of `features` [n, C] in each occupied voxel, with indices (batch, x, y, z).

    `voxel_size` is one number or three; left out, it is about a thousandth of the cloud's extent.
    Left out, the origin is a multiple of it, so that separate tiles share one lattice.
    `return_inverse` adds each point's row, so that `x.values[inverse]` goes back to the points.

    >>> x = voxelize([[-0.2, 0, 0], [-0.7, 0, 0], [1.5, 0, 0]], [[1], [2], [7]], 1.0)
    >>> x.indices[1].tolist(), x.values.tolist(), x.grid.origin
    ([0, 2], [[1.5], [7.0]], (-1.0, 0.0, 0.0))
    """
    points, matrix = _on_host(xyz, "xyz"), _on_host(features, "features")
    if points.ndim != 2 or points.shape[1] != 3:
        raise ValueError(f"xyz has shape {points.shape}, but must be [n, 3]")
    if matrix.ndim != 2 or len(matrix) != len(points):
        raise ValueError(f"features has shape {matrix.shape}, but must be [{len(points)}, C]")
    dtype = feature_dtype(matrix)
    points = np.ascontiguousarray(points, FLOAT32 if points.dtype == FLOAT32 else FLOAT64)
    matrix = np.ascontiguousarray(matrix, FLOAT64 if dtype == FLOAT64 else FLOAT32)

    voxels, grid, shape = keys_of(points, voxel_size, origin)
    # Numbered as they appear, the voxels of neighbouring points are neighbours in memory too.
    found = number(voxels)
    means = _means(voxels, len(found), matrix).astype(dtype, copy=False)
    keys, order = in_order(found)
    full_shape = (1, *shape, matrix.shape[1])
    indices, values = indices_of(keys, shape), means.take(order, axis=0)
    x = SparseCOO(indices, values, full_shape, grid=grid, channel_names=names)
    if not np.isfinite(x.values).all():
        channels = list_channels(np.flatnonzero(~np.isfinite(means).all(axis=0)), x.channel_names)
        raise ValueError(f"features hold NaN or infinity in {channels}: fill or drop them first")
    return (x, places_in(order).take(voxels)) if return_inverse else x


def feature_dtype(features: NDArray[Any]) -> np.dtype[Any]:
    """Floats keep their dtype. Integers become float32, or float64 if that would lose digits."""
    if dtype_name(features.dtype) in PRECISIONS:
        return features.dtype if features.dtype.isnative else features.dtype.newbyteorder()
    if features.dtype.kind not in "biu":
        raise TypeError(f"features must hold real numbers, not {features.dtype}")
    if features.itemsize <= 2 or features.size == 0:
        return FLOAT32
    return FLOAT64 if max(-int(features.min()), int(features.max())) > 2**24 else FLOAT32


def _on_host(array: Any, role: str) -> NDArray[Any]:
    adopted: NDArray[Any] = as_numpy(array, role, "voxelize")
    if not (is_real(adopted.dtype) or adopted.dtype == bool):
        raise TypeError(f"{role} must hold real numbers, not {adopted.dtype}")
    return adopted


def _means(voxels: NDArray[np.int64], count: int, features: NDArray[Any]) -> NDArray[Any]:
    def average(values: NDArray[Any]) -> NDArray[Any]:
        totals, means = np.zeros((count, values.shape[1] + 1)), np.empty_like(values[:count])
        _average[values.dtype, values.dtype](voxels, values, totals, means)
        return means

    means = average(features)
    if features.dtype == FLOAT64:  # Its sums are rounded, and a constant must stay constant.
        with np.errstate(invalid="ignore", over="ignore"):
            means += average(features - means.take(voxels, axis=0))
    return means


@Kernel
def _average(voxels: Integers, features: Matrix, totals: Table, means: Matrix) -> None:
    """`totals` has a last column for counting. Unsigned indices spare a check for negative ones."""
    channels = np.uint64(features.shape[1])
    for point in range(len(voxels)):
        prefetch(totals, (voxels[min(point + LOOKAHEAD, len(voxels) - 1)], 0))
        voxel = np.uint64(voxels[point])
        totals[voxel, channels] += 1
        for channel in range(channels):
            totals[voxel, channel] += features[point, channel]
    for row in range(len(means)):
        for channel in range(channels):
            means[row, channel] = totals[row, channel] / totals[row, channels]
