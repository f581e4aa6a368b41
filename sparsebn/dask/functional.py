"""The two passes as Dask graphs."""

from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from numpy.typing import ArrayLike, DTypeLike

from sparsebn import core, functional
from sparsebn.backends import NUMPY
from sparsebn.backends.interface import Parameters, Update
from sparsebn.backends.tables import MEAN_OUT, USED_INVSTD, USED_MEAN, VARIANCE_OUT
from sparsebn.coo import SparseCOO
from sparsebn.core.arguments import channel_axis, paddle_update
from sparsebn.dask.checksum import checksum
from sparsebn.dask.graphs import Blocks, array_from
from sparsebn.dask.second_pass import again_after
from sparsebn.dtypes import checked_dtype, numpy_dtype, precision_of
from sparsebn.functional import BatchNormResult
from sparsebn.jit import single_threaded
from sparsebn.moments import Moments

_FAN_IN = 8


def moments(x: da.Array | ArrayLike, data_layout: str = "NHWC") -> Delayed:
    """Each channel's count, mean and variance over all blocks, lazily.

    Parameters
    ----------
    x : dask.array.Array
        Floats of rank 2 or more. The number of rows in a block may be unknown.
    data_layout : str
        Where the channels are, as in `sparsebn.batch_norm`: by default, last.

    Returns
    -------
    dask.delayed.Delayed
        Its `compute()` gives a `sparsebn.Moments`.

    Examples
    --------
    >>> total = moments(da.from_array(np.array([[1.0], [2.0], [6.0]]), chunks=2)).compute()
    >>> total.count, total.mean.tolist()
    (3, [3.0])
    """
    blocks = Blocks.of(_whole_channels(x, channel_axis(data_layout)))
    return _first_pass(blocks, data_layout, with_checksums=False).moments


def batch_norm(
    x: da.Array | ArrayLike,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_layout: str = "NHWC",
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    *,
    activation: core.ActivationLike = None,
    residual: da.Array | ArrayLike | None = None,
    unbiased: bool = False,
    dtype: DTypeLike | None = None,
) -> BatchNormResult[da.Array]:
    """`sparsebn.batch_norm` over all the blocks of a Dask array, lazily. There is no gradient.

    Blocks that are computed independently, as from one file each, are computed once for the
    statistics and once for the result, so that they need not stay in memory. A block that comes
    out differently the second time, as with random jitter, is a ValueError: pass `x.persist()`.

    Parameters
    ----------
    x : dask.array.Array
        Floats of rank 2 or more. The number of rows in a block may be unknown.
    mean, variance : array_like, shape (C,), optional
        The running statistics. They are not changed.
    scale, bias : array_like, shape (C,), optional
        Left out, they are 1 and 0.
    is_test, use_global_stats, trainable_statistics : bool
        Whether to normalize by the running statistics, as in `sparsebn.batch_norm`.
    momentum : float
        The weight of the old running value in the new one.
    epsilon : float
        Added to the variance.
    data_layout : str
        Where the channels are: by default, last.
    activation : str or tuple, optional
        Applied last, as in `sparsebn.batch_norm`.
    residual : dask.array.Array, optional
        Added before the activation.
    unbiased : bool
        Whether the new running variance divides by one less than the number of rows.
    dtype : dtype, optional
        That of `y`, in place of `out=`. Left out, it is that of `x`.

    Returns
    -------
    BatchNormResult
        Its `y`, `mean_out`, `variance_out`, `saved_mean` and `saved_variance` are Dask arrays.

    Examples
    --------
    >>> x = da.from_array(np.array([[1.0], [5.0]]), chunks=1)
    >>> batch_norm(x, epsilon=0).y.compute().tolist()
    [[-1.0], [1.0]]
    """
    axis = channel_axis(data_layout)
    array = _whole_channels(x, axis)
    # Copies, since the caller may change them before anything is computed.
    given = {"mean": mean, "variance": variance, "scale": scale, "bias": bias}
    vectors: Any = [v if v is None else NUMPY.adopt(v, role).copy() for role, v in given.items()]
    no_rows = np.empty((0, array.shape[axis]), array.dtype)
    flags = use_global_stats, trainable_statistics
    arguments: Any = *vectors, is_test, momentum, epsilon, "NC", *flags
    checked = functional.batch_norm(no_rows, *arguments, activation=activation)
    dtype = numpy_dtype(
        precision_of(checked_dtype(array.dtype if dtype is None else dtype), "dtype").name
    )
    operands = [Blocks.of(array)]
    if residual is not None:
        operands.append(Blocks.of(_like(array, _whole_channels(residual, axis, "residual"))))

    settings = _Settings(vectors[2], vectors[3], epsilon, data_layout, activation, dtype)
    if checked.reserve_space.batch_statistics:
        summary = _first_pass(operands[0], data_layout, with_checksums=True)
        update = paddle_update(momentum, unbiased, in_place=False)
        report = partial(_report, no_rows, tuple(vectors), epsilon, update)
        rows = _array_of(report, summary, (4, no_rows.shape[1]), checked.saved_mean.dtype)
        statistics = _task(_used)(summary)
        operands[0] = again_after(operands[0], statistics)
    else:
        rows, statistics = da.from_array(np.stack(checked[1:5])), _task(_Used)(*vectors[:2])
    y = _second_pass(array, operands, statistics, settings)
    return BatchNormResult(y, rows[0], rows[1], rows[2], rows[3], checked.reserve_space)


class _Summary(NamedTuple):
    """What the first pass learns from some blocks."""

    moments: Moments
    checksums: list[int]


class _Used(NamedTuple):
    """The statistics that the second pass uses, and the blocks that they are true of."""

    mean: Any
    variance: Any
    checksums: Any = None


class _Settings(NamedTuple):
    scale: Any
    bias: Any
    epsilon: float
    data_layout: str
    activation: core.ActivationLike
    dtype: Any


def _task(function: Any) -> Any:
    return dask.delayed(function, pure=True)


def _first_pass(blocks: Blocks, data_layout: str, with_checksums: bool) -> Any:
    """A Delayed `_Summary`, from a tree of merges."""
    token = dask.base.tokenize(blocks.keys[0], data_layout, with_checksums)
    name = f"moments-{token}"
    function: Any = partial(_summarize, data_layout, with_checksums)
    inputs, tasks, depth = [[key] for key in blocks.keys], {}, 0
    while True:
        level = [(f"merge{depth}-{token}" if depth else name, n) for n in range(len(inputs))]
        for key, needs in zip(level, inputs, strict=True):
            tasks[key] = Task(key, function, *map(TaskRef, needs))
        if len(level) == 1:
            graph = HighLevelGraph.from_collections(name, tasks, blocks.as_collections())
            return Delayed(level[0], graph, layer=name)
        inputs = [level[at : at + _FAN_IN] for at in range(0, len(level), _FAN_IN)]
        function, depth = _merge, depth + 1


def _second_pass(x: Any, operands: list[Blocks], statistics: Any, settings: _Settings) -> Any:
    firsts = [blocks.keys[0] for blocks in operands]
    name, tasks = f"normalize-{dask.base.tokenize(firsts, statistics.key, settings)}", {}
    for number, needs in enumerate(zip(*(blocks.keys for blocks in operands), strict=True)):
        key, function = (name, *needs[0][1:]), partial(_normalize, settings, number)
        tasks[key] = Task(key, function, *map(TaskRef, (statistics.key, *needs)))
    collections = [statistics, *(part for blocks in operands for part in blocks.as_collections())]
    return array_from(name, tasks, collections, x.chunks, np.empty((0,) * x.ndim, settings.dtype))


def _array_of(function: Any, argument: Any, shape: tuple[int, int], dtype: Any) -> Any:
    name = f"report-{dask.base.tokenize(function, argument.key)}"
    tasks = {(name, 0, 0): Task((name, 0, 0), function, TaskRef(argument.key))}
    chunks = tuple((size,) for size in shape)
    return array_from(name, tasks, [argument], chunks, np.empty((0, 0), dtype))


def _summarize(data_layout: str, with_checksum: bool, block: Any) -> _Summary:
    with single_threaded():
        return _Summary(Moments.of(block, data_layout), [checksum(block)] if with_checksum else [])


def _merge(first: _Summary, *others: _Summary) -> _Summary:
    checksums = [number for part in (first, *others) for number in part.checksums]
    return _Summary(sum((part.moments for part in others), first.moments), checksums)


def _used(summary: _Summary) -> _Used:
    return _Used(summary.moments.mean, summary.moments.variance, np.array(summary.checksums))


def _report(
    no_rows: Any, parameters: Parameters, epsilon: float, update: Update, summary: _Summary
) -> Any:
    report = core.statistics_from(summary.moments.rows, no_rows, parameters, epsilon, update)
    return report[[MEAN_OUT, VARIANCE_OUT, USED_MEAN, USED_INVSTD]]


def _normalize(
    settings: _Settings, number: int, used: _Used, block: Any, residual: Any = None
) -> Any:
    if used.checksums is not None and checksum(block) != used.checksums[number]:
        raise ValueError(
            f"block {number} of x came out differently when it was computed again, so the "
            "statistics are not its own: seed whatever is random in it, or pass x.persist()"
        )
    scale, bias, epsilon, layout, activation, dtype = settings
    out = None if dtype == block.dtype else np.empty(block.shape, dtype)
    frozen: Any = used.mean, used.variance, scale, bias, True, 0.0, epsilon, layout
    with single_threaded():
        return functional.batch_norm(
            block, *frozen, activation=activation, residual=residual, out=out
        ).y


def _whole_channels(x: Any, axis: int, role: str = "x") -> Any:
    if isinstance(x, SparseCOO):
        raise TypeError(f"{role} must be a Dask array, not a SparseCOO: see batch_norm_coo")
    if not isinstance(x, da.Array):
        x = x if hasattr(x, "dtype") or dask.is_dask_collection(x) else NUMPY.adopt(x, role)
        if hasattr(x, "dtype"):  # Dask would fail to choose chunks for objects.
            precision_of(x.dtype, role)
        x = da.asarray(x)
    precision_of(x.dtype, role)
    if x.ndim < 2 or np.isnan(x.shape[axis]):
        raise ValueError(f"{role} has shape {x.shape}, but needs rows and a known channel count")
    return x if x.numblocks[axis] == 1 else x.rechunk({axis: -1})


def _like(x: Any, residual: Any) -> Any:
    """The residual in x's blocks. Where their sizes are unknown, each block checks its own."""
    if residual.shape == x.shape and not np.isnan(x.size):
        return residual.rechunk(x.chunks)
    if not (np.isnan(x.size) or np.isnan(residual.size)) or residual.numblocks != x.numblocks:
        raise ValueError(f"residual has chunks {residual.chunks}, but x has {x.chunks}")
    return residual
