"""Joins clouds into one batch, and takes a batch apart."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sparsebn.coo.tensor import SparseCOO, checked_coo
from sparsebn.grid import VoxelGrid


def stack(clouds: Iterable[SparseCOO]) -> SparseCOO:
    """One batch from sparse tensors whose first axis is the batch, with their rows in order.

    Clouds on a voxel grid are moved onto one origin, so each voxel keeps its place in the world.

    Parameters
    ----------
    clouds : iterable of SparseCOO
        They must agree in rank, channels and voxel size.

    Returns
    -------
    SparseCOO
        Its first index says which cloud a row came from.

    Examples
    --------
    >>> x = SparseCOO([[0, 0], [1, 3]], [[1.0], [2.0]])
    >>> stack([x, x]).indices.tolist()
    [[0, 0, 1, 1], [1, 3, 1, 3]]
    """
    clouds = list(clouds) if isinstance(clouds, Iterable) else []
    if not clouds or not all(isinstance(cloud, SparseCOO) for cloud in clouds):
        raise ValueError("clouds must be a list of one SparseCOO or more")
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


def unstack(x: SparseCOO) -> list[SparseCOO]:
    """The clouds of a batch, each as a batch of one with its rows in order. It undoes `stack`.

    They keep the batch's shape and grid, so each voxel keeps its place in the world.

    Parameters
    ----------
    x : SparseCOO
        Its first axis is the batch. Its rows may come in any order.

    Returns
    -------
    list of SparseCOO
        One for each index of the first axis. A cloud without rows is there too, empty.

    Examples
    --------
    >>> batch = SparseCOO([[0, 2, 0], [1, 3, 4]], [[1.0], [2.0], [3.0]])
    >>> [cloud.values.tolist() for cloud in unstack(batch)]
    [[[1.0], [3.0]], [], [[2.0]]]
    """
    indices = checked_coo(x).host_indices("unstack")
    if x.grid is not None and len(x.grid.origin) == len(indices):
        raise ValueError("x has no batch axis before its grid's axes")
    order = np.argsort(indices[0], kind="stable")
    bounds = np.searchsorted(indices[0].take(order), np.arange(x.shape[0] + 1))
    clouds, shape = [], (1, *x.shape[1:])
    for start, stop in pairwise(bounds):
        rows = order[start:stop]
        sites = x.indices[:, rows]
        sites[0] = 0
        clouds.append(
            SparseCOO(sites, x.values[rows], shape, grid=x.grid, channel_names=x.channel_names)
        )
    return clouds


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
