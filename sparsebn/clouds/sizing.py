"""Chooses a voxel size for points, whatever strays lie among them."""

from math import cos, floor, inf, log10, radians
from typing import Any

import numpy as np
from numpy.typing import NDArray

_VOXELS_ACROSS = 1000
_SAMPLED = 16384
_SPREAD = np.sort(np.arange(_SAMPLED) * (5**0.5 - 1) / 2 % 1)
_METRES_PER_DEGREE = 111_320
_FEW_CELLS = 256


def default_voxel_size(points: NDArray[Any], degrees: bool = False) -> tuple[float, float, float]:
    """A round size that gives about 1000 voxels across finite points [n, 3]."""
    if len(points) == 0:
        return 1.0, 1.0, 1.0
    sample = sample_of(points)
    units = np.ones(3)
    if degrees:
        latitude = min(abs(float(np.median(sample[:, 1]))), 89.0)
        units[:2] = _METRES_PER_DEGREE * cos(radians(latitude)), _METRES_PER_DEGREE
    with np.errstate(over="ignore", invalid="ignore"):
        low, high = bounds_without_strays(points, units)
        size = _round_down(float(((high - low) * units).max()) / _VOXELS_ACROSS)
        x, y, z = (_round_down(size / unit) for unit in units)
        _check_spread(sample, x, y)
    return x, y, z


def sample_of(rows: NDArray[Any]) -> NDArray[np.float64]:
    """Rows from all over. An even step could keep hitting one beam of a scanner."""
    if len(rows) > _SAMPLED:
        rows = rows.take((_SPREAD * len(rows)).astype(np.intp), axis=0)
    return rows.astype(np.float64)


def bounds_without_strays(points: NDArray[Any], units: NDArray[Any]) -> NDArray[np.float64]:
    """The lowest and highest corner. Strays are up to a tenth, parted from the rest by a gap."""
    sample = sample_of(points)
    ordered = np.sort(sample.T, axis=1)
    tail = (len(sample) + 5) // 10
    bulk = ((ordered[:, -1 - tail] - ordered[:, tail]) * units).max() or inf
    ends = []
    for column, values, unit in zip(points.T, ordered, units, strict=True):
        gap = bulk / unit / 2
        starts = np.flatnonzero(np.diff(values) > gap) + 1
        low = values[starts[starts <= tail].max(initial=0)] - gap
        high = values[starts[starts >= len(values) - tail].min(initial=len(values)) - 1] + gap
        least, most = column.min(), column.max()
        if least < low or most > high:
            near = column[(column >= low) & (column <= high)]
            least, most = near.min(), near.max()
        ends.append((least, most))
    return np.array(ends, np.float64).T


def _round_down(size: float) -> float:
    """The largest of 1, 2 and 5 times a power of ten that is no more than `size`."""
    if not 1e-300 < size < inf:
        return 1.0
    sizes = [float(f"{digit}e{floor(log10(size))}") for digit in (0.5, 1, 2, 5)]
    return max(candidate for candidate in sizes if candidate <= size)


def _check_spread(sample: NDArray[Any], width: float, depth: float) -> None:
    def distinct(plan: NDArray[Any]) -> int:
        return len(np.unique(np.ascontiguousarray(plan).view(np.complex128)))

    cells = distinct(np.floor(sample[:, :2] / (width, depth)))
    if cells < _FEW_CELLS and distinct(sample[:, :2]) >= 4 * cells:
        raise ValueError(
            f"seen from above, the default voxel_size of {width:g} would put all points in about "
            f"{cells} cells. If x and y are degrees, or the cloud has parts far apart, give "
            "voxel_size, which may be one number for each axis"
        )
