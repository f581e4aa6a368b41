"""Averages the features of each voxel's points, adding them in order and in float64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.backends import NUMPY
from sparsebn.coo.ranking import Keys
from sparsebn.dtypes import FLOAT64
from sparsebn.jit import (
    Constant,
    Crew,
    Integers,
    Kernel,
    Matrix,
    Table,
    for_each_chunk,
    inlined,
    prefetch,
)

_BLOCK = 256  # The points whose voxels are fetched ahead together.
_MOST_PARTS = 8  # Each looks at every point's voxel, so more threads would gain little.


def means_of(voxels: Keys, count: int, features: NDArray[Any]) -> NDArray[Any]:
    """For contiguous float32 or float64 features. A voxel without points is NaN."""
    crew = NUMPY.crew(features.size)
    parts = min(1 << crew.threads.bit_length() - 1, _MOST_PARTS)

    totals = NUMPY.empty_like(np.empty((count, features.shape[1] + 1)), FLOAT64)
    means: NDArray[Any] = NUMPY.empty_like(np.empty_like(totals[:, 1:]), features.dtype)
    picked = np.empty((parts, _BLOCK), np.int64)
    average = _average[features.dtype == FLOAT64, features.dtype, picked.dtype, features.dtype]
    average(crew, voxels, features, picked, totals, means)
    return means


@Kernel
def _average(
    pivoted: Constant[bool],
    crew: Crew,
    voxels: Integers,
    features: Matrix,
    picked: Matrix,
    totals: Table,
    means: Matrix,
) -> None:
    """Sums of float64 are rounded, so those are `pivoted`: of differences from a voxel's first
    point, which `means` holds meanwhile. A constant then stays constant."""
    arguments = (pivoted, voxels, features, picked, totals, means)
    for_each_chunk(crew, len(picked), False, _average_part, arguments)


@inlined
def _average_part(
    part: int,
    pivoted: bool,
    voxels: Integers,
    features: Matrix,
    picked: Matrix,
    totals: Table,
    means: Matrix,
) -> None:
    """A thread owns a run of voxels. `totals` has a last column for counting."""
    first, stop = part * len(means) // len(picked), (part + 1) * len(means) // len(picked)
    channels = features.shape[1]
    for row in range(first, stop):
        for channel in range(channels + 1):
            totals[row, channel] = 0
    for start in range(0, len(voxels), _BLOCK):
        count = 0  # Its points are picked without a branch, which would be mispredicted.
        for point in range(start, min(start + _BLOCK, len(voxels))):
            picked[part, np.uint64(count)] = point
            count += int(np.uint64(voxels[np.uint64(point)] - first) < np.uint64(stop - first))
        for place in range(count):
            voxel = voxels[np.uint64(picked[part, place])]
            prefetch(totals, (voxel, 0))
            if pivoted:
                prefetch(means, (voxel, 0))
        for place in range(count):
            _add_point(pivoted, np.uint64(picked[part, place]), voxels, features, totals, means)
    for row in range(first, stop):
        for channel in range(channels):
            mean = totals[row, channel] / totals[row, channels]
            means[row, channel] = means[row, channel] + mean if pivoted else mean


@inlined
def _add_point(
    pivoted: bool, point: Any, voxels: Integers, features: Matrix, totals: Table, means: Matrix
) -> None:
    """In fours, since a loop of unknown length costs more to enter than a few channels to add."""
    voxel, channels, done = np.uint64(voxels[point]), features.shape[1], 0
    is_first = totals[voxel, channels] == 0
    totals[voxel, channels] += 1
    while done < channels:
        for step in range(4):
            if done + step < channels:
                channel = np.uint64(done + step)
                value = features[point, channel]
                if pivoted:
                    means[voxel, channel] = value if is_first else means[voxel, channel]
                    value -= means[voxel, channel]
                totals[voxel, channel] += value
        done += 4
