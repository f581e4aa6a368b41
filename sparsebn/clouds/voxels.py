"""Pools point features over the voxels of a grid: measurements by mean, labels by majority."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sparsebn.clouds.fields import Column, as_column, is_whole, names_a_code
from sparsebn.clouds.lattice import indices_of, keys_of
from sparsebn.clouds.means import means_of
from sparsebn.coo import SparseCOO
from sparsebn.coo.casting import as_numpy
from sparsebn.coo.checks import checked_names
from sparsebn.coo.ranking import Keys, rank
from sparsebn.dtypes import FLOAT32, FLOAT64, PRECISIONS, dtype_name, is_real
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
    """Pool the features of points in each occupied voxel of a grid.

    A voxel holds the mean of its points' features. Missing values (NaN or masked) are skipped,
    and a voxel that has no value for a channel is NaN there. A point on a boundary belongs to
    the voxel that starts there.

    Parameters
    ----------
    xyz : array_like, shape (n, 3)
        The positions, which must be finite.
    features : array_like, shape (n, C)
        Floats keep their dtype. Integers become float32, or float64 if that would lose digits.
    voxel_size : float or three floats, optional
        Left out, it is a round number near a thousandth of the cloud's extent, strays aside.
    origin : three floats, optional
        The grid's lowest corner. Left out, it is a multiple of the size, so that separate tiles
        share one lattice.
    names : iterable of str, optional
        The channels' names. Whole numbers under a name such as "label" or "classification" take
        the voxel's most frequent value, and the lowest in a tie.
    return_inverse : bool
        Whether to return each point's row too.

    Returns
    -------
    x : SparseCOO
        With sorted indices (batch, x, y, z), and its place in the world in `x.grid`.
    rows : ndarray of int64, shape (n,)
        Only with `return_inverse`. `x.values[rows]` goes back to the points.

    Examples
    --------
    >>> x = voxelize([[-0.2, 0, 0], [-0.7, 0, 0], [1.5, 0, 0]], [[1], [2], [7]], 1.0)
    >>> x.indices[1].tolist(), x.values.tolist(), x.grid.origin
    ([0, 2], [[1.5], [7.0]], (-1.0, 0.0, 0.0))
    """
    return pool(xyz, features, voxel_size, origin, names, return_inverse, _is_named_label)


def pool(
    xyz: ArrayLike,
    features: ArrayLike,
    voxel_size: ArrayLike | None,
    origin: ArrayLike | None,
    names: Iterable[str] | None,
    return_inverse: bool,
    is_label: Callable[[str, Column], bool],
) -> SparseCOO | tuple[SparseCOO, Keys]:
    """`voxelize`, with the rule that picks the channels that take the majority."""
    if not isinstance(return_inverse, bool | np.bool_):
        raise TypeError(f"return_inverse must be True or False, not {return_inverse!r}")
    points, matrix = _on_host(xyz, "xyz"), _on_host(features, "features")
    if points.ndim != 2 or points.shape[1] != 3:
        raise ValueError(f"xyz has shape {points.shape}, but must be [n, 3]")
    if matrix.ndim != 2 or len(matrix) != len(points):
        raise ValueError(f"features has shape {matrix.shape}, but must be [{len(points)}, C]")
    dtype, names = feature_dtype(matrix), checked_names(names, matrix.shape[1])
    points = np.ascontiguousarray(points, FLOAT32 if points.dtype == FLOAT32 else FLOAT64)
    matrix = np.ascontiguousarray(matrix, FLOAT64 if dtype == FLOAT64 else FLOAT32)

    voxels, grid, shape = keys_of(points, voxel_size, origin)
    found = rank(voxels, prod(shape))
    pooled = means_of(voxels, len(found), matrix)
    if not np.isfinite(pooled).all():
        _skip_missing(voxels, matrix, pooled, names)
    for channel, name in enumerate(names or ()):
        if is_label(name, matrix[:, channel]):
            pooled[:, channel] = _majority(voxels, len(found), matrix[:, channel])
    values = pooled.astype(dtype, copy=False)
    full_shape = (1, *shape, matrix.shape[1])
    x = SparseCOO(indices_of(found, shape), values, full_shape, grid=grid, channel_names=names)
    return (x, voxels) if return_inverse else x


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
    unmasked = as_column(array) if isinstance(array, np.ma.MaskedArray) else array
    adopted: NDArray[Any] = as_numpy(unmasked, role, "voxelize")
    if not (is_real(adopted.dtype) or adopted.dtype == bool):
        raise TypeError(f"{role} must hold real numbers, not {adopted.dtype}")
    return adopted


def _is_named_label(name: str, column: Column) -> bool:
    return names_a_code(name) and is_whole(column)


def _skip_missing(
    voxels: Keys, features: NDArray[Any], means: NDArray[Any], names: tuple[str, ...] | None
) -> None:
    """Average again, over the points that have a value, each channel that a NaN has spoiled."""
    for channel in np.flatnonzero(~np.isfinite(means).all(axis=0)).tolist():
        known = ~np.isnan(features[:, channel])
        values = features[:, channel][known]
        mended = means_of(voxels[known], len(means), values[:, None])[:, 0]
        if not np.isfinite(mended.take(voxels[known])).all():
            raise ValueError(
                f"features are infinite or overflow in {list_channels([channel], names)}: "
                "replace such values by NaN to have them skipped"
            )
        means[:, channel] = mended


def _majority(voxels: Keys, count: int, labels: Column) -> Column:
    """Each voxel's most frequent label, the lowest in a tie, and NaN if it has none."""
    if (missing := np.isnan(labels)).any():
        voxels, labels = voxels[~missing], labels[~missing]
    kinds = np.unique(labels)
    ballots = voxels * len(kinds) + np.searchsorted(kinds, labels)
    voxel, kind = np.divmod(rank(ballots, count * len(kinds)), max(len(kinds), 1))
    # A score orders by votes and then by lowest label. One of 0 picks the NaN.
    best, choices = np.zeros(count, np.int64), np.append(kinds, np.nan)[::-1]
    np.maximum.at(best, voxel, np.bincount(ballots) * len(choices) + len(kinds) - kind)
    return choices[best % len(choices)]
