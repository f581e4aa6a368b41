"""Averages point features over the voxels of a grid.

Each point gets its voxel's row-major number as a key. Sorting the distinct keys leaves the
voxels in lexicographic order.
"""

from collections.abc import Iterable
from math import floor, inf, log10, prod
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sparsebn.backends.cpu.access import get, prefetch, put
from sparsebn.backends.cpu.compiler import Integers, Kernel, Matrix, Table
from sparsebn.backends.cpu.formats import LANES
from sparsebn.casting import as_numpy
from sparsebn.coo import SparseCOO
from sparsebn.dtypes import FLOAT32, FLOAT64, PRECISIONS, dtype_name, is_real
from sparsebn.grid import VoxelGrid
from sparsebn.messages import list_channels
from sparsebn.sorting import distinct

_VOXELS_ACROSS = 1000
_LOOKAHEAD = 16

# Rows of a lattice. Along an axis, a point's cell is floor((x - PHASE) / SIZE) - FIRST.
_PHASE, _SIZE, _FIRST = range(3)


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

    bounds = np.zeros((2, 3))
    if unplaced := _find_bounds[points.dtype](points, bounds):
        raise ValueError(
            f"{unplaced:,} points have a NaN or infinite coordinate: "
            "keep the others with np.isfinite(xyz).all(axis=1)"
        )
    if voxel_size is None:
        voxel_size = default_voxel_size(float(np.ptp(bounds, axis=0).max()))
    grid, lattice, shape = _fit_grid(bounds, voxel_size, origin, occupied=len(points) > 0)
    keys = np.empty(len(points), np.int64)
    _number_cells[points.dtype](points, lattice, shape[1], shape[2], keys)
    keys, inverse = distinct(keys)

    indices = np.zeros((4, len(keys)), np.int32 if max(shape) < 2**31 else np.int64)
    _locate[indices.dtype](keys, shape[1], shape[2], indices)
    means = _means(inverse, len(keys), matrix)
    full_shape = (1, *shape, matrix.shape[1])
    x = SparseCOO(
        indices, means.astype(dtype, copy=False), full_shape, grid=grid, channel_names=names
    )
    if not np.isfinite(x.values).all():
        channels = list_channels(np.flatnonzero(~np.isfinite(means).all(axis=0)), x.channel_names)
        raise ValueError(f"features hold NaN or infinity in {channels}: fill or drop them first")
    return (x, inverse) if return_inverse else x


def default_voxel_size(extent: float) -> float:
    """The largest of 1, 2 and 5 times a power of ten that gives 1000 voxels across `extent`."""
    wanted = extent / _VOXELS_ACROSS
    if not 0 < wanted < inf:
        return 1.0
    exponent = floor(log10(wanted))
    sizes = [float(f"{digit}e{exponent}") for digit in (0.5, 1, 2, 5)]
    return max(size for size in sizes if size <= wanted)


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


def _fit_grid(
    bounds: NDArray[Any], voxel_size: ArrayLike, origin: ArrayLike | None, occupied: bool
) -> tuple[VoxelGrid, NDArray[Any], tuple[int, ...]]:
    asked = VoxelGrid(voxel_size, (0, 0, 0) if origin is None else origin)
    if len(asked.origin) != 3:
        raise ValueError(f"origin is {origin!r}, but must be three numbers")
    size, corner = np.array(asked.voxel_size), np.array(asked.origin)
    with np.errstate(over="ignore", invalid="ignore"):
        # Dividing first and subtracting whole cells after puts a point in the same voxel whichever
        # multiple of the size is the origin.
        first = np.round(corner / size)
        phase = corner - first * size
        phase[abs(phase) <= 4 * np.spacing(abs(corner))] = 0
        lowest, highest = np.floor((bounds - phase) / size)
    if origin is None:
        first, corner = lowest, lowest * size
    if not (abs(np.array([first, lowest, highest])) < 2**52).all():
        raise ValueError(f"voxel_size {voxel_size!r} is finer than float64 at these coordinates")
    if occupied and (lowest < first).any():
        raise ValueError(f"points reach down to {bounds[0].tolist()}, below the origin {origin!r}")
    shape = tuple(int(cells) * occupied for cells in highest - first + 1)
    if prod(shape) >= 2**63:
        raise ValueError(
            f"voxel_size {voxel_size!r} gives a grid of {shape} voxels, too many to index: "
            "choose a larger size, or drop stray points"
        )
    return VoxelGrid(size, corner), np.array([phase, size, first]), shape


def _means(voxels: NDArray[np.int64], count: int, features: NDArray[Any]) -> NDArray[Any]:
    sizes = np.bincount(voxels, minlength=count).astype(np.float64)[:, None]

    def average(values: NDArray[Any]) -> NDArray[Any]:
        sums = np.zeros((count, values.shape[1]))
        _add_up[values.dtype](voxels, values, sums)
        sums /= sizes
        return sums

    with np.errstate(invalid="ignore", over="ignore"):
        means = average(features)
        if features.dtype == FLOAT64:  # Its sums are rounded, and a constant must stay constant.
            means += average(features - means.take(voxels, axis=0))
    return means


@Kernel
def _find_bounds(points: Matrix, bounds: Table) -> int:
    """Fill in the lowest and highest coordinates, and count the points that are not finite."""
    if len(points) == 0:
        return 0
    unplaced = 0
    low = high = (points[0, 0], points[0, 1], points[0, 2])
    for point in range(len(points)):
        x, y, z = points[point, 0], points[point, 1], points[point, 2]
        unplaced += (x - x) + (y - y) + (z - z) != 0
        low = (
            x if x < low[0] else low[0],
            y if y < low[1] else low[1],
            z if z < low[2] else low[2],
        )
        high = (
            x if x > high[0] else high[0],
            y if y > high[1] else high[1],
            z if z > high[2] else high[2],
        )
    bounds[0, 0], bounds[0, 1], bounds[0, 2] = low
    bounds[1, 0], bounds[1, 1], bounds[1, 2] = high
    return unplaced


@Kernel
def _number_cells(points: Matrix, lattice: Table, ny: int, nz: int, keys: Integers) -> None:
    for point in range(len(points)):
        key = 0
        for axis, cells in enumerate((1, ny, nz)):
            position = (points[point, axis] - lattice[_PHASE, axis]) / lattice[_SIZE, axis]
            key = key * cells + int(np.floor(position) - lattice[_FIRST, axis])
        keys[point] = key


@Kernel
def _locate(keys: Integers, ny: int, nz: int, indices: Matrix) -> None:
    for voxel in range(len(keys)):
        column, indices[3, voxel] = divmod(np.uint64(keys[voxel]), np.uint64(nz))
        indices[1, voxel], indices[2, voxel] = divmod(column, np.uint64(ny))


@Kernel
def _add_up(voxels: Integers, features: Matrix, sums: Table) -> None:
    channels = features.shape[1]
    for point in range(len(voxels)):
        prefetch(sums, (voxels[min(point + _LOOKAHEAD, len(voxels) - 1)], 0))
        for channel in range(0, channels, LANES):
            voxel = voxels[point]
            put(sums, voxel, channel, get(sums, voxel, channel) + get(features, point, channel))
