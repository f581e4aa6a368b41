"""Checks on the parts of a sparse tensor, as its constructor gets them."""

from collections.abc import Iterable, Sequence
from operator import index
from typing import Any

import numpy as np

from sparsebn.backends import NUMPY, backend_for, is_tensor
from sparsebn.backends.interface import Array
from sparsebn.dtypes import dtype_name, is_numeric
from sparsebn.extras import require
from sparsebn.grid import VoxelGrid


def checked_values(values: Any) -> Array:
    if type(values) is not np.ndarray and not is_tensor(values):
        values = backend_for(values).adopt(values, "values")
    if values.ndim != 2:
        raise ValueError(
            f"values has shape {tuple(values.shape)}, but must be [nnz, C]: "
            "for one channel, use values[:, None]"
        )
    if not is_numeric(values.dtype):
        raise TypeError(f"values must hold numbers, not {values.dtype}")
    return values


def checked_indices(indices: Any, rows: int) -> Array:
    if not is_tensor(indices):
        from_lists = isinstance(indices, list | tuple)
        indices = NUMPY.adopt(indices, "indices")
        indices = indices.astype(np.int64) if from_lists and indices.size == 0 else indices
    check_index_dtype(indices, "indices")
    shape = tuple(indices.shape)
    if len(shape) != 2 or shape[0] == 0 or shape[1] != rows:
        transposed = len(shape) == 2 and shape[0] == rows
        hint = ": they look transposed, so use SparseCOO.from_coords" if transposed else ""
        raise ValueError(f"indices has shape {shape}, but must be [sparse_dim, {rows}]{hint}")
    return indices


def check_index_dtype(indices: Array, role: str) -> None:
    if dtype_name(indices.dtype) not in ("int32", "int64"):
        raise TypeError(
            f"{role} must be int32 or int64, not {dtype_name(indices.dtype)}: "
            "cast integers, and pass coordinates to voxelize"
        )


def checked_shape(shape: Sequence[int] | None, indices: Array, channels: int) -> tuple[int, ...]:
    needed = [0] * len(indices)
    if indices.shape[1]:
        lowest, highest = _extremes(indices)
        if (least := min(lowest)) < 0:
            axis = lowest.index(least)
            raise ValueError(
                f"indices reach {least} on axis {axis}, but coords must not be negative"
            )
        needed = [most + 1 for most in highest]
    if shape is None:
        return (*needed, channels)

    try:
        shape = tuple(map(index, shape))
    except TypeError:
        raise TypeError(f"shape is {shape!r}, but must be a sequence of whole numbers") from None
    if len(shape) != len(needed) + 1 or shape[-1] != channels or min(shape) < 0:
        raise ValueError(
            f"shape is {shape}, but must be {len(needed)} grid sizes and then {channels} channels"
        )
    for axis, size in enumerate(needed):
        if size > shape[axis]:
            raise ValueError(f"indices reach {size - 1} on axis {axis}, outside the shape {shape}")
    return shape


def _extremes(indices: Array) -> Any:
    """Each axis's lowest index, and each one's highest. A GPU is waited for once."""
    if is_tensor(indices):
        return require("torch", "torch").stack(indices.aminmax(dim=1)).tolist()
    if indices.flags.c_contiguous:
        return indices.min(axis=1).tolist(), indices.max(axis=1).tolist()
    return [int(row.min()) for row in indices], [int(row.max()) for row in indices]


def checked_dict(mapping: Any, role: str) -> dict[Any, Any]:
    if mapping is not None and not isinstance(mapping, dict):
        raise TypeError(f"{role} must be a dict, not {type(mapping).__name__}")
    return {} if mapping is None else mapping


def checked_grid(grid: Any, sparse_dim: int) -> VoxelGrid | None:
    if grid is None:
        return None
    if not isinstance(grid, VoxelGrid):
        raise TypeError(f"grid must be a VoxelGrid(voxel_size, origin), not {type(grid).__name__}")
    if len(grid.origin) > sparse_dim:
        raise ValueError(f"grid has {len(grid.origin)} axes, but the indices have {sparse_dim}")
    return grid


def checked_names(names: Iterable[str] | None, channels: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    listed = (
        tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    )
    if len(listed) != channels or not all(isinstance(name, str) for name in listed):
        raise ValueError(f"channel_names is {listed}, but must be {channels} names")
    return tuple(map(str, listed))
