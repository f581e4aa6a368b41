"""Averages the features of each voxel's points, adding them in order and in float64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.backends import NUMPY
from sparsebn.coo.sorting import Keys
from sparsebn.dtypes import FLOAT64
from sparsebn.jit import (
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

    def average(values: NDArray[Any]) -> NDArray[Any]:
        totals = NUMPY.empty_like(np.empty((count, values.shape[1] + 1)), FLOAT64)
        means: NDArray[Any] = NUMPY.empty_like(np.empty_like(totals[:, 1:]), values.dtype)
        picked = np.empty((parts, _BLOCK), np.int64)
        kernel = _average[values.dtype, picked.dtype, values.dtype]
        kernel(crew, voxels, values, picked, totals, means)
        return means

    means = average(features)
    if features.dtype == FLOAT64:  # Its sums are rounded, and a constant must stay constant.
        with np.errstate(invalid="ignore", over="ignore"):
            residuals = means.take(voxels, axis=0)
            means += average(np.subtract(features, residuals, out=residuals))
    return means


@Kernel
def _average(
    crew: Crew, voxels: Integers, features: Matrix, picked: Matrix, totals: Table, means: Matrix
) -> None:
    arguments = (voxels, features, picked, totals, means)
    for_each_chunk(crew, len(picked), False, _average_part, arguments)


@inlined
def _average_part(
    part: int, voxels: Integers, features: Matrix, picked: Matrix, totals: Table, means: Matrix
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
            prefetch(totals, (voxels[np.uint64(picked[part, place])], 0))
        for place in range(count):
            _add_point(totals, voxels, features, np.uint64(picked[part, place]))
    for row in range(first, stop):
        for channel in range(channels):
            means[row, channel] = totals[row, channel] / totals[row, channels]


@inlined
def _add_point(totals: Table, voxels: Integers, features: Matrix, point: Any) -> None:
    """In fours, since a loop of unknown length costs more to enter than a few channels to add."""
    voxel, channels, done = np.uint64(voxels[point]), features.shape[1], 0
    totals[voxel, channels] += 1
    while done < channels:
        for step in range(4):
            if done + step < channels:
                channel = np.uint64(done + step)
                totals[voxel, channel] += features[point, channel]
        done += 4
