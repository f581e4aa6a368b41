"""Joins clouds into one batch."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from sparsebn.coo.tensor import SparseCOO
from sparsebn.grid import VoxelGrid


def stack(clouds: Iterable[SparseCOO]) -> SparseCOO:
    """One batch from sparse tensors whose first axis is the batch, with their rows in order.

    Clouds on a voxel grid are moved onto one origin, so each voxel keeps its place in the world.
    """
    clouds = list(clouds)
    if not clouds or not all(isinstance(cloud, SparseCOO) for cloud in clouds):
        raise ValueError("stack needs one SparseCOO or more")
    _check_alike(clouds)
    grid, shifts = _common_grid(clouds)
    shifts[1:, 0] = np.cumsum([cloud.shape[0] for cloud in clouds[:-1]])
    shape = (shifts + [cloud.shape[:-1] for cloud in clouds]).max(axis=0).tolist()

    indices, values = zip(*(cloud.on_host("stack") for cloud in clouds), strict=True)
    index_dtype = np.result_type(*indices) if max(shape) < 2**31 else np.int64
    joined, start = np.concatenate(indices, axis=1, dtype=index_dtype), 0
    for cloud, shift in zip(clouds, shifts.tolist(), strict=True):
        for axis, cells in enumerate(shift):
            if cells:
                joined[axis, start : start + cloud.nnz] += cells
        start += cloud.nnz
    return SparseCOO(
        joined,
        np.concatenate(values),
        (*shape, clouds[0].shape[-1]),
        grid=grid,
        channel_names=clouds[0].channel_names,
    )


def _check_alike(clouds: list[SparseCOO]) -> None:
    traits = {
        "ranks": {len(cloud.shape) for cloud in clouds},
        "channel names": {cloud.channel_names for cloud in clouds},
        "channel counts": {cloud.shape[-1] for cloud in clouds},
        "voxel sizes": {cloud.grid and cloud.grid.voxel_size for cloud in clouds},
    }
    for trait, kinds in traits.items():
        if len(kinds) > 1:  # type: ignore[arg-type]
            raise ValueError(f"cannot stack clouds with differing {trait}: {kinds}")


def _common_grid(clouds: list[SparseCOO]) -> tuple[VoxelGrid | None, NDArray[np.int64]]:
    """The grid at the lowest origin, and how far each cloud's indices move to lie on it."""
    shifts = np.zeros((len(clouds), len(clouds[0].indices)), np.int64)
    grids = [cloud.grid for cloud in clouds if cloud.grid is not None]
    if not grids:
        return None, shifts
    size, origins = grids[0].voxel_size, np.array([grid.origin for grid in grids])
    if len(size) == shifts.shape[1]:
        raise ValueError("cannot stack clouds that have no batch axis before their grid's axes")
    occupied = np.array([cloud.nnz > 0 for cloud in clouds])
    if not occupied.any():
        return grids[0], shifts
    origins = origins[occupied]
    cells = (origins - origins.min(axis=0)) / size
    if (abs(cells - cells.round()) > 1e-9 + 8 * np.spacing(abs(origins).max()) / size).any():
        raise ValueError("cannot stack clouds whose origins are not whole voxels apart")
    shifts[occupied, -len(size) :] = cells.round()
    return VoxelGrid(size, origins.min(axis=0)), shifts
