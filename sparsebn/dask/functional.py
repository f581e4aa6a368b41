"""The two passes as Dask graphs."""

from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

from sparsebn import core, functional
from sparsebn.backends.interface import Update
from sparsebn.backends.tables import MEAN_OUT, USED_INVSTD, USED_MEAN, VARIANCE_OUT
from sparsebn.coo import SparseCOO
from sparsebn.core.arguments import channel_axis, paddle_update
from sparsebn.dask.second_pass import again_after
from sparsebn.dtypes import numpy_dtype, precision_of
from sparsebn.functional import BatchNormResult
from sparsebn.jit import single_threaded
from sparsebn.moments import Moments

_FAN_IN = 8


def moments(x: Any, data_layout: str = "NHWC") -> Any:
    """The `Moments` of a Dask array, as a Delayed."""
    x = _whole_channels(x, channel_axis(data_layout))
    parts = [_task(_block_moments)(block, data_layout) for block in x.to_delayed().ravel()]
    while len(parts) > 1:
        parts = [_task(sum)(parts[at : at + _FAN_IN]) for at in range(0, len(parts), _FAN_IN)]
    return parts[0]


def batch_norm(
    x: Any,
    mean: Any = None,
    variance: Any = None,
    scale: Any = None,
    bias: Any = None,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_layout: str = "NHWC",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    *,
    activation: str | None = None,
    residual: Any = None,
    unbiased: bool = False,
    dtype: Any = None,
) -> BatchNormResult[Any]:
    """`sparsebn.batch_norm`, lazily: the first five results are Dask arrays. There is no gradient.

    `dtype` narrows `y`, in place of `out`. Blocks that are computed independently, as from
    one file each, are computed once for each pass, so that they need not stay in memory.
    """
    axis = channel_axis(data_layout)
    x = _whole_channels(x, axis)
    # Copies, since the caller may change them before anything is computed.
    vectors: Any = [None if v is None else np.array(v) for v in (mean, variance, scale, bias)]
    no_rows = np.empty((0, x.shape[axis]), x.dtype)
    flags = use_global_stats, trainable_statistics
    arguments: Any = *vectors, is_test, momentum, epsilon, "NC", *flags
    checked = functional.batch_norm(no_rows, *arguments, activation=activation)
    dtype = numpy_dtype(precision_of(x.dtype if dtype is None else dtype, "dtype").name)
    residuals = [] if residual is None else [_like(x, _whole_channels(residual, axis))]

    if checked.reserve_space.batch_statistics:
        total = moments(x, data_layout)
        update = paddle_update(momentum, unbiased, in_place=False)
        reported = _task(_report)(no_rows, vectors, epsilon, update, total)
        rows = da.from_delayed(reported, (4, no_rows.shape[1]), checked.saved_mean.dtype)
        used = total.mean, total.variance
    else:
        rows, used = da.from_array(np.stack(checked[1:5])), vectors[:2]

    recipe = _task(_Recipe)(*used, *vectors[2:], epsilon, data_layout, activation, dtype)
    if checked.reserve_space.batch_statistics:
        x = again_after(x, recipe)
    axes = tuple(range(x.ndim))
    arrays = [item for array in (x, *residuals) for item in (array, axes)]
    meta = np.empty((0,) * x.ndim, dtype)
    y = da.blockwise(_normalize, axes, recipe, None, *arrays, meta=meta, align_arrays=False)
    return BatchNormResult(y, rows[0], rows[1], rows[2], rows[3], checked.reserve_space)


class _Recipe(NamedTuple):
    mean: Any
    variance: Any
    scale: Any
    bias: Any
    epsilon: float
    data_layout: str
    activation: str | None
    dtype: Any


def _task(function: Any) -> Any:
    return dask.delayed(function, pure=True)


def _block_moments(block: Any, data_layout: str) -> Moments:
    with single_threaded():
        return Moments.of(block, data_layout)


def _report(
    no_rows: Any, vectors: list[Any], epsilon: float, update: Update, total: Moments
) -> Any:
    report = core.statistics_from(total.rows, no_rows, tuple(vectors), epsilon, update)
    return report[[MEAN_OUT, VARIANCE_OUT, USED_MEAN, USED_INVSTD]]


def _normalize(recipe: _Recipe, block: Any, residual: Any = None) -> Any:
    mean, variance, scale, bias, epsilon, layout, activation, dtype = recipe
    out = None if dtype == block.dtype else np.empty(block.shape, dtype)
    frozen: Any = mean, variance, scale, bias, True, 0.0, epsilon, layout
    with single_threaded():
        return functional.batch_norm(
            block, *frozen, activation=activation, residual=residual, out=out
        ).y


def _whole_channels(x: Any, axis: int) -> Any:
    if isinstance(x, SparseCOO):
        raise TypeError("expected a Dask array, not a SparseCOO: that goes to batch_norm_coo")
    x = da.asarray(x)
    precision_of(x.dtype, "x")
    if x.ndim < 2 or np.isnan(x.shape[axis]):
        raise ValueError(f"x has shape {x.shape}, but needs rows and a known number of channels")
    return x if x.numblocks[axis] == 1 else x.rechunk({axis: -1})


def _like(x: Any, residual: Any) -> Any:
    """The residual in x's blocks. Where their sizes are unknown, each block checks its own."""
    if residual.shape == x.shape and not np.isnan(x.size):
        return residual.rechunk(x.chunks)
    if not (np.isnan(x.size) or np.isnan(residual.size)) or residual.numblocks != x.numblocks:
        raise ValueError(f"residual has chunks {residual.chunks}, but x has {x.chunks}")
    return residual
