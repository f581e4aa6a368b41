"""KITTI and nuScenes `.bin`: rows of little-endian float32 with no header."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sparsebn.clouds.readers.columns import Columns, unnamed

_NAMES = {4: ["x", "y", "z", "reflectance"], 5: ["x", "y", "z", "intensity", "ring"]}
_SAMPLED_GROUPS = 1000


def read_headerless(path: Path, columns: int | None = None) -> Columns:
    size = path.stat().st_size
    if size == 0:
        raise ValueError("it is empty")
    numbers = np.fromfile(path, "<f4")
    if columns is None:
        columns = 5 if path.name.lower().endswith(".pcd.bin") else _recognize(numbers)
    if columns < 3:
        raise ValueError(f"columns is {columns}, but x, y and z alone take 3")
    if size % (4 * columns):
        raise ValueError(f"it is truncated: {size:,} bytes are not whole rows of {columns} float32")
    fields = list(numbers.reshape(-1, columns).T)
    return dict(zip(_NAMES[columns], fields, strict=True)) if columns in _NAMES else unnamed(fields)


def _recognize(numbers: NDArray[Any]) -> int:
    """The size often fits both layouts, but read with the wrong one the last column is noise."""

    def is_fraction(column: NDArray[Any]) -> bool:
        return not ((column < 0) | (column > 1)).any()

    def is_count(column: NDArray[Any]) -> bool:
        return not ((column < 0) | (column > 65535) | (column > np.floor(column))).any()

    # Twenty numbers are whole rows of either layout.
    groups = numbers[: len(numbers) // 20 * 20].reshape(-1, 20)
    sample = groups[:: 1 + len(groups) // _SAMPLED_GROUPS].ravel() if len(groups) else numbers
    tests = {4: (is_fraction, is_count), 5: (is_count,)}
    with np.errstate(invalid="ignore"):
        fitting = [
            columns
            for columns, kinds in tests.items()
            if any(kind(sample[columns - 1 :: columns]) and not kind(sample) for kind in kinds)
        ]
    if len(fitting) > 1:
        fitting = [columns for columns in fitting if len(numbers) % columns == 0]
    if len(fitting) != 1:
        raise ValueError(
            "it is not clearly KITTI's 4 columns or nuScenes' 5: "
            "give the count as columns=N, or --columns N"
        )
    return fitting[0]
