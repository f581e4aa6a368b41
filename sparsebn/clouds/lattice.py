"""Fits a voxel grid to points, and gives each point a key: its voxel's row-major number."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sparsebn.backends import NUMPY
from sparsebn.clouds.sizing import default_voxel_size
from sparsebn.coo.ranking import Keys
from sparsebn.grid import VoxelGrid
from sparsebn.jit import (
    SHARES,
    Constant,
    Crew,
    Integers,
    Kernel,
    Matrix,
    Table,
    for_each_chunk,
    inlined,
    share_of,
)

# Rows of a lattice, which has a column for each axis. `_cell` says how they are used.
_PHASE, _DENSITY, _ROUNDING, _FIRST = range(4)

# In binary, 0.3 lies just below three times 0.1. So a point that falls short of a boundary by no
# more than its coordinate's rounding is on that boundary. These limit that slack, in voxels.
_LEAST_SLACK, _MOST_SLACK = 1e-10, 1 / 32
_ROUNDING_OF_FLOAT32, _ROUNDING_OF_FLOAT64 = 2.0**-23, 2.0**-50
# Map coordinates keep their rounding when the tile's corner is subtracted from them.
_ROUNDING_OF_MAPS, _MOST_INHERITED_SLACK = 2.0**-30, 1e-5


def keys_of(
    points: NDArray[Any], voxel_size: ArrayLike | None, origin: ArrayLike | None
) -> tuple[Keys, VoxelGrid, tuple[int, ...]]:
    """The keys, the grid and its shape, for contiguous float32 or float64 points."""
    crew, extremes = NUMPY.crew(points.size), np.zeros((SHARES, 8))
    if len(points):
        _find_extremes[points.dtype](crew, points, extremes)
    if unplaced := int(extremes[:, 6].sum()):
        raise ValueError(
            f"{unplaced:,} points have a NaN or infinite coordinate: "
            "keep the others with np.isfinite(xyz).all(axis=1)"
        )
    bounds = np.array([extremes[:, :3].min(axis=0), extremes[:, 3:6].max(axis=0)])
    if voxel_size is None:
        voxel_size = default_voxel_size(points)
    was_float32 = not extremes[:, 7].any()
    grid, lattice, shape = _fit_grid(bounds, voxel_size, origin, len(points) > 0, was_float32)
    keys = NUMPY.empty_like(points.reshape(-1)[: len(points)], np.dtype(np.int64))
    number_cells = _number_cells[_index_type(shape), points.dtype]
    number_cells(crew, points.reshape(1, -1), lattice, shape[1], shape[2], keys)
    return keys, grid, shape


def indices_of(keys: Keys, shape: tuple[int, ...]) -> NDArray[Any]:
    """(batch, x, y, z), with a batch of 0."""
    indices = np.zeros((4, len(keys)), _index_type(shape))
    _locate[indices.dtype](keys, shape[1], shape[2], indices)
    return indices


def _index_type(shape: tuple[int, ...]) -> type[np.signedinteger[Any]]:
    return np.int32 if max(shape) < 2**31 else np.int64


def _fit_grid(
    bounds: NDArray[Any],
    voxel_size: ArrayLike,
    origin: ArrayLike | None,
    occupied: bool,
    was_float32: bool,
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
        # Multiples of a size such as 0.5 are not rounded in float32.
        rounded = was_float32 & ((size.astype(np.float32) != size) | (phase % 2**-8 != 0))
        rounding = np.where(rounded, _ROUNDING_OF_FLOAT32, _ROUNDING_OF_FLOAT64) / size
        phase -= np.minimum(_ROUNDING_OF_MAPS, _MOST_INHERITED_SLACK * size)
        lowest, highest = np.array([[*map(_cell, x, phase, 1 / size, rounding)] for x in bounds])
    if origin is None:
        first, corner = lowest, lowest * size
    if not (abs(np.array([first, lowest, highest])) < 2**52).all():
        raise ValueError(
            f"voxel_size {voxel_size!r} is finer than float64 at these coordinates: "
            "choose a larger size, or drop stray points"
        )
    if occupied and (lowest < first).any():
        raise ValueError(f"points reach down to {bounds[0].tolist()}, below the origin {origin!r}")
    shape = tuple(int(cells) * occupied for cells in highest - first + 1)
    if prod(shape) >= 2**63:
        raise ValueError(
            f"voxel_size {voxel_size!r} gives a grid of {shape} voxels, too many to index: "
            "choose a larger size, or drop stray points"
        )
    return VoxelGrid(size, corner), np.array([phase, 1 / size, rounding, first]), shape


@inlined
def _cell(x: float, phase: float, density: float, rounding: float) -> Any:
    """Counted from the phase. The bounds and the points go through this same code, and so agree."""
    slack = _lower(abs(x) * rounding + _LEAST_SLACK, _MOST_SLACK)
    return np.floor((x - phase) * density + slack)


@Kernel
def _find_extremes(crew: Crew, points: Matrix, extremes: Table) -> None:
    """For each share: the lowest, the highest, how many are not finite, how many not float32."""
    for_each_chunk(crew, SHARES, False, _extremes_of_share, (points, extremes))


@inlined
def _extremes_of_share(share: int, points: Matrix, extremes: Table) -> None:
    first, stop = share_of(len(points), share)
    unplaced = wide = 0
    low = high = (points[first, 0], points[first, 1], points[first, 2])
    for point in range(first, stop):
        x, y, z = points[point, 0], points[point, 1], points[point, 2]
        unplaced += (x - x) + (y - y) + (z - z) != 0
        wide += (np.float32(x) != x) | (np.float32(y) != y) | (np.float32(z) != z)
        low = (_lower(x, low[0]), _lower(y, low[1]), _lower(z, low[2]))
        high = (_higher(x, high[0]), _higher(y, high[1]), _higher(z, high[2]))
    for axis in range(3):
        extremes[share, axis], extremes[share, 3 + axis] = low[axis], high[axis]
    extremes[share, 6], extremes[share, 7] = unplaced, wide


@inlined
def _lower(a: float, b: float) -> float:
    """One instruction, where `min` takes several to treat NaN as Python does."""
    return a if a < b else b


@inlined
def _higher(a: float, b: float) -> float:
    return a if a > b else b


@Kernel
def _number_cells(
    index: Constant[type], crew: Crew, xyz: Matrix, lattice: Table, ny: int, nz: int, keys: Integers
) -> None:
    """With all coordinates in one row, and 32-bit indices if they do, LLVM vectorizes this."""
    for_each_chunk(crew, SHARES, True, _number_share, (index, xyz, lattice, ny, nz, keys))


@inlined
def _number_share(
    share: int, index: Any, xyz: Matrix, lattice: Table, ny: int, nz: int, keys: Integers
) -> None:
    first, stop = share_of(len(keys), share)
    along_x, along_y, along_z = _axis(lattice, 0), _axis(lattice, 1), _axis(lattice, 2)
    for point in range(first, stop):
        i = index(_from_first(xyz[0, np.uint64(3 * point)], along_x))
        j = index(_from_first(xyz[0, np.uint64(3 * point + 1)], along_y))
        k = index(_from_first(xyz[0, np.uint64(3 * point + 2)], along_z))
        keys[np.uint64(point)] = (i * ny + j) * nz + k


@inlined
def _axis(lattice: Table, axis: int) -> tuple[float, ...]:
    """In registers, where a store to the keys cannot be thought to change it."""
    return lattice[0, axis], lattice[1, axis], lattice[2, axis], lattice[3, axis]


@inlined
def _from_first(x: float, axis: tuple[float, ...]) -> Any:
    return _cell(np.float64(x), axis[_PHASE], axis[_DENSITY], axis[_ROUNDING]) - axis[_FIRST]


@Kernel
def _locate(keys: Integers, ny: int, nz: int, indices: Matrix) -> None:
    for voxel in range(len(keys)):
        column, indices[3, voxel] = divmod(np.uint64(keys[voxel]), np.uint64(nz))
        indices[1, voxel], indices[2, voxel] = divmod(column, np.uint64(ny))
