"""Where a voxel grid lies in the world."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, init=False)
class VoxelGrid:
    """Voxel (i, j, k) covers `origin + voxel_size * (i, j, k)` up to the next one.

    Parameters
    ----------
    voxel_size : float or sequence of float
        A voxel's side along each axis. A single number stands for every axis.
    origin : sequence of float
        The lowest corner of voxel (0, 0, 0).

    Examples
    --------
    >>> VoxelGrid(0.5, (10, 20, 0))
    VoxelGrid(voxel_size=(0.5, 0.5, 0.5), origin=(10.0, 20.0, 0.0))
    """

    voxel_size: tuple[float, ...]
    origin: tuple[float, ...]

    def __init__(self, voxel_size: ArrayLike, origin: ArrayLike = (0.0, 0.0, 0.0)) -> None:
        corner, size = _numbers(origin, "origin"), _numbers(voxel_size, "voxel_size")
        if str(getattr(voxel_size, "dtype", "")).endswith("float32"):  # Its 0.1 is 0.100000001.
            size = size.astype(np.float32).astype(str).astype(np.float64)
        if corner.ndim != 1 or not np.isfinite(corner).all():
            raise ValueError(f"origin is {origin!r}, but must be one finite number for each axis")
        if size.shape not in ((), corner.shape) or not (np.isfinite(size) & (size > 0)).all():
            raise ValueError(
                f"voxel_size is {voxel_size!r}, but must be one positive number or {len(corner)}"
            )
        object.__setattr__(self, "voxel_size", tuple(np.broadcast_to(size, corner.shape).tolist()))
        object.__setattr__(self, "origin", tuple(corner.tolist()))

    def centres(self, indices: ArrayLike) -> NDArray[np.float64]:
        """The world coordinates of voxels' centres.

        Parameters
        ----------
        indices : array_like, shape (sparse_dim, nnz)
            As a `SparseCOO` holds them. A leading batch row is passed over.

        Returns
        -------
        ndarray of float64, shape (nnz, axes)

        Examples
        --------
        >>> VoxelGrid(2, (10, 20, 0)).centres([[0], [1], [0], [3]]).tolist()
        [[13.0, 21.0, 7.0]]
        """
        cells, axes = _numbers(indices, "indices"), len(self.origin)
        if cells.ndim not in (1, 2) or len(cells) < axes:
            raise ValueError(f"indices has shape {cells.shape}, but must be [{axes} or more, nnz]")
        return np.asarray(self.origin + (cells[-axes:].T + 0.5) * self.voxel_size)


def _numbers(value: ArrayLike, role: str) -> NDArray[np.float64]:
    try:
        if np.iscomplexobj(value):
            raise TypeError("they are complex")
        return np.asarray(value, np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{role} must be real numbers, not {value!r:.60}") from error
