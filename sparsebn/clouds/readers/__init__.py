"""Opens a point-cloud file by its extension. Each reader gives a dict of named columns."""

import os
from pathlib import Path
from typing import Any

from sparsebn.clouds.cloud import PointCloud
from sparsebn.clouds.readers.columns import columns_of, standardized
from sparsebn.clouds.readers.headerless import read_headerless
from sparsebn.clouds.readers.las import read_las
from sparsebn.clouds.readers.npy import read_npy
from sparsebn.clouds.readers.pcd import read_pcd
from sparsebn.clouds.readers.ply import read_ply
from sparsebn.clouds.readers.text import read_text

READERS = {
    **dict.fromkeys((".las", ".laz"), read_las),
    ".ply": read_ply,
    ".pcd": read_pcd,
    ".bin": read_headerless,
    ".npy": read_npy,
    **dict.fromkeys((".xyz", ".csv", ".txt", ".pts"), read_text),
}


def read_points(source: Any, *, columns: int | None = None) -> PointCloud:
    """Read a LAS, LAZ, PLY, PCD, `.bin`, `.npy` or text file, or take a DataFrame or an array.

    `columns` is the number of float32 values for each point of a `.bin` file, which has no header.
    It is needed only where the contents do not tell.
    """
    if not isinstance(source, str | os.PathLike):
        return PointCloud(standardized(columns_of(source)))
    path = Path(source)
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(f"cannot read {path}: its extension must be one of {', '.join(READERS)}")
    try:
        fields = read_headerless(path, columns) if reader is read_headerless else reader(path)
        return PointCloud(standardized(fields))
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
