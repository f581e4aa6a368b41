"""Sorts sites, and adds up the rows of each in float64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.backends import NUMPY
from sparsebn.backends.cpu.copies import flag_excess
from sparsebn.coo.sorting import Keys, in_order, site_keys
from sparsebn.dtypes import FLOAT64, PRECISIONS, dtype_name
from sparsebn.jit import (
    LANES,
    LOOKAHEAD,
    SHARES,
    Crew,
    Integers,
    Kernel,
    Table,
    Values,
    for_each_chunk,
    inlined,
    load,
    prefetch,
    share_of,
    splat,
    store,
)


def sorted_runs(indices: NDArray[Any], grid: tuple[int, ...]) -> tuple[Keys, Keys] | None:
    """The rows in their sites' order, and the bounds of each site's run. None if they are so."""
    keys = site_keys(indices, grid)
    if (keys[1:] > keys[:-1]).all():
        return None
    keys, order = in_order(keys)
    is_bound = np.ones(len(keys) + 1, bool)
    np.not_equal(keys[1:], keys[:-1], out=is_bound[1:-1])
    return order, is_bound.nonzero()[0]


def add_runs(values: NDArray[Any], order: Keys, bounds: Keys) -> NDArray[Any]:
    """Each run's sum: in the values' dtype, or in a wider one if that might be too narrow."""
    precision = PRECISIONS.get(dtype_name(values.dtype))
    if precision is None:
        return np.add.reduceat(values[order], bounds[:-1])
    values = values if NUMPY.is_packed(values) else NUMPY.pack(values)
    crew, channels, excess = NUMPY.crew(values.size), values.shape[1], np.zeros((1, 1))
    for dtype in (values.dtype, FLOAT64):
        sums: NDArray[Any] = NUMPY.empty_like(values[: len(bounds) - 1], dtype)
        arguments = channels, values, order, bounds, sums, precision.largest, excess
        _add_runs[values.dtype, dtype](crew, *arguments)
        if not excess[0, 0]:
            break
    return sums


@Kernel
def _add_runs(
    crew: Crew,
    channels: int,
    values: Values,
    order: Integers,
    bounds: Integers,
    sums: Values,
    largest: float,
    excess: Table,
) -> None:
    arguments = (channels, values, order, bounds, sums, largest, excess)
    for_each_chunk(crew, SHARES, False, _add_share, arguments)


@inlined
def _add_share(
    share: int,
    channels: int,
    values: Values,
    order: Integers,
    bounds: Integers,
    sums: Values,
    largest: float,
    excess: Table,
) -> None:
    first, stop = share_of(len(bounds) - 1, share)
    for run in range(first, stop):
        start, end = bounds[run], bounds[run + 1]
        ahead = order[min(start + LOOKAHEAD, len(order) - 1)]
        for channel in range(0, channels, LANES):
            prefetch(values, ahead * channels + channel)
            total = splat(-0.0)
            for place in range(start, end):
                total += load(values, order[place] * channels + channel, channels - channel)
            flag_excess(total, largest, excess)
            store(sums, run * channels + channel, (stop - run) * channels - channel, total)
