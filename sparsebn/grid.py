"""Where a voxel grid lies in the world."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass(frozen=True, init=False)
class VoxelGrid:
    """Voxel (i, j, k) covers `origin + voxel_size * (i, j, k)` up to the next one.

    A single `voxel_size` stands for every axis.
    """

    voxel_size: tuple[float, ...]
    origin: tuple[float, ...]

    def __init__(self, voxel_size: ArrayLike, origin: ArrayLike = (0.0, 0.0, 0.0)) -> None:
        corner = np.asarray(origin, np.float64)
        size = np.asarray(voxel_size, np.float64)
        if corner.ndim != 1 or not np.isfinite(corner).all():
            raise ValueError(f"origin is {origin!r}, but must be one finite number for each axis")
        if size.shape not in ((), corner.shape) or not (np.isfinite(size) & (size > 0)).all():
            raise ValueError(
                f"voxel_size is {voxel_size!r}, but must be one positive number or {len(corner)}"
            )
        object.__setattr__(self, "voxel_size", tuple(np.broadcast_to(size, corner.shape).tolist()))
        object.__setattr__(self, "origin", tuple(corner.tolist()))

    def centres(self, indices: ArrayLike) -> NDArray[Any]:
        """World coordinates [nnz, axes] of the voxels' centres. A batch row is passed over."""
        cells = np.asarray(indices)[-len(self.origin) :].T
        return np.asarray(self.origin + (cells + 0.5) * self.voxel_size)
