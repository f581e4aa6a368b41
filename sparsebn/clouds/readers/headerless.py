"""`.bin`: rows of numbers with no header, such as KITTI's and nuScenes' float32."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from sparsebn.clouds.fields import is_whole
from sparsebn.clouds.readers.columns import Columns, unnamed

_NAMES = {4: ["x", "y", "z", "reflectance"], 5: ["x", "y", "z", "intensity", "ring"]}
_GROUP, _SAMPLED_GROUPS = 120, 32  # A group is whole rows, pairs and triples of either layout.


def read_headerless(
    path: Path,
    count: int | np.integer[Any] | None,
    names: list[str] | None,
    dtype: DTypeLike | None,
) -> Columns:
    kind, size = _checked_dtype(dtype), path.stat().st_size
    if size == 0:
        raise ValueError("it is empty")
    numbers = np.fromfile(path, kind)
    with np.errstate(invalid="ignore", over="ignore"):
        count = _recognize(numbers) if count is None else int(count)
        if count < 3:
            raise ValueError(f"columns is {count}, but x, y and z alone take 3")
        if size % (kind.itemsize * count):
            raise ValueError(
                f"it is truncated: {size:,} bytes are not whole rows of {count} {kind}"
            )
        rows = numbers.reshape(-1, count)
        places = [n for n, name in enumerate(names or "xyz") if name.lower() in ("x", "y", "z")]
        sample = rows[:: 1 + len(rows) // 1000, places]
        if dtype is None and (_is_garbage(sample) or _has_empty_halves(numbers[:4000], count)):
            raise ValueError(
                "its coordinates do not look like float32: give their type, as in "
                "dtype='float64' or --raw-dtype float64"
            )
    return unnamed(list(rows.T), names or _NAMES.get(count))


def _checked_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    try:
        kind = np.dtype("<f4" if dtype is None else dtype)
    except (TypeError, ValueError, SyntaxError):
        kind = np.dtype(object)
    if kind.kind not in "iuf":
        raise ValueError(f"dtype must be a type of number, such as 'float64', not {dtype!r:.60}")
    return kind


def _recognize(numbers: NDArray[Any]) -> int:
    """The size often fits both layouts, but read with the wrong one the last column is noise."""

    def is_fraction(column: NDArray[Any]) -> bool:
        return not ((column < 0) | (column > 1)).any()

    def is_count(column: NDArray[Any]) -> bool:
        return not ((column < 0) | (column > 65535)).any() and is_whole(column)

    groups = numbers[: len(numbers) // _GROUP * _GROUP].reshape(-1, _GROUP)
    sample = groups[:: 1 + len(groups) // _SAMPLED_GROUPS].ravel() if len(groups) else numbers
    fitting = [
        count
        for count, kinds in {4: (is_fraction, is_count), 5: (is_count,)}.items()
        if any(kind(sample[count - 1 :: count]) and not kind(sample) for kind in kinds)
        and not _rows_alternate(sample, count)
    ]
    if len(fitting) > 1:
        fitting = [count for count in fitting if len(numbers) % count == 0]
    if len(fitting) != 1 or _is_garbage(sample):
        raise ValueError(
            "it is not clearly KITTI's 4 columns of float32 or nuScenes' 5: give their count or "
            "names as columns=N or --columns N, and another type as dtype= or --raw-dtype"
        )
    return fitting[0]


def _rows_alternate(sample: NDArray[Any], count: int) -> bool:
    """If a row really has two or three times `count` numbers, its parts hold unlike values."""
    for parts in (2, 3):
        rows = sample[: len(sample) // (parts * count) * parts * count].reshape(-1, parts, count)
        if len(rows) >= 8:
            xyz = np.ascontiguousarray(rows[:, :, :3].T)
            low, high = np.fmin.reduce(xyz, axis=2), np.fmax.reduce(xyz, axis=2)
            shared, spanned = high.min(axis=1) - low.max(axis=1), high.max(axis=1) - low.min(axis=1)
            whole = (xyz == np.floor(xyz)).all(axis=2)
            if (shared < spanned / 8).any() or (whole != whole[:, :1]).any():
                return True
    return False


def _is_garbage(numbers: NDArray[Any]) -> bool:
    """Integers and the halves of a float64, read as float32, have exponents all over the range."""
    size = np.abs(numbers[np.isfinite(numbers)])
    return bool(np.count_nonzero((size > 1e12) | ((size > 0) & (size < 1e-18))) > len(size) / 20)


def _has_empty_halves(numbers: NDArray[Any], count: int) -> bool:
    """Short float64 numbers have no bits in their first half, unlike a flat cloud's x and z."""
    return bool(len(numbers) >= 2 * count and numbers.any() and not numbers[::2].any())
